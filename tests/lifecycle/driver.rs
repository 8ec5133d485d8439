//! The calls of a GPU runtime that a program makes and the Rust API lacks, on HIP and on CUDA.

use std::ffi::{CString, c_int};

use convoke::{Device, Stream};

/// Calls the function of `device`'s runtime with that name for HIP, or that for CUDA. It must succeed.
///
/// # Safety
/// The arguments must be the function's, and at most three.
#[track_caller]
pub unsafe fn call(device: Device, [hip, cuda]: [&str; 2], arguments: &[usize]) {
    let (library, name) =
        if matches!(device, Device::Hip(_)) { (c"libamdhip64.so.6", hip) } else { (c"libcuda.so.1", cuda) };
    let [a, b, c] = [0, 1, 2].map(|index| arguments.get(index).copied().unwrap_or(0));
    let symbol = CString::new(name).unwrap();
    // SAFETY: integers and pointers are passed alike, and a function ignores those that it does not take.
    unsafe {
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let function: Option<unsafe extern "C" fn(usize, usize, usize) -> c_int> =
            std::mem::transmute(libc::dlsym(library, symbol.as_ptr()));
        assert_eq!(function.expect(name)(a, b, c), 0, "{name}");
    }
}

/// Makes the stream's device the thread's own.
pub fn select(stream: &Stream) {
    let (device, mut target) = (stream.device(), 0);
    // SAFETY: a context is a pointer.
    unsafe {
        match device {
            Device::Hip(number) => target = number,
            _ => call(device, ["", "cuStreamGetCtx"], &[stream.as_raw() as _, &raw mut target as _]),
        }
        call(device, ["hipSetDevice", "cuCtxSetCurrent"], &[target]);
    }
}

/// Makes `later` wait for what is on `earlier` now, and join its capture.
pub fn join(earlier: &Stream, later: &Stream) {
    const WITHOUT_TIMING: usize = 2;
    let (device, mut event) = (earlier.device(), 0);
    select(earlier);
    // SAFETY: an event is a pointer, and the streams are live.
    unsafe {
        call(device, ["hipEventCreateWithFlags", "cuEventCreate"], &[&raw mut event as _, WITHOUT_TIMING]);
        call(device, ["hipEventRecord", "cuEventRecord"], &[event, earlier.as_raw() as _]);
        call(device, ["hipStreamWaitEvent", "cuStreamWaitEvent"], &[later.as_raw() as _, event, 0]);
    }
}

/// Destroys the stream now, whatever it holds.
pub fn destroy(stream: Stream) {
    // SAFETY: the stream's owner is forgotten.
    unsafe { call(stream.device(), ["hipStreamDestroy", "cuStreamDestroy_v2"], &[stream.as_raw() as _]) };
    std::mem::forget(stream);
}

/// How many nodes `record` puts in a graph.
pub fn count_nodes(stream: &Stream, record: impl FnOnce()) -> usize {
    let (device, handle, mut graph, mut count) = (stream.device(), stream.as_raw() as usize, 0, 0);
    select(stream);
    // SAFETY: a graph is a pointer, and the count is a `size_t`.
    unsafe {
        call(device, ["hipStreamBeginCapture", "cuStreamBeginCapture_v2"], &[handle, 0]);
        record();
        call(device, ["hipStreamEndCapture", "cuStreamEndCapture"], &[handle, &raw mut graph as _]);
        call(device, ["hipGraphGetNodes", "cuGraphGetNodes"], &[graph, 0, &raw mut count as _]);
        call(device, ["hipGraphDestroy", "cuGraphDestroy"], &[graph]);
    }
    count
}
