//! The HIP runtime, versions 5.2 to 7: the functions that we call, and what HIP does its own way.

use std::ffi::{c_char, c_int, c_uint, c_void};

functions! {
    /// The HIP runtime. Functions that CUDA has too go by the same names in both tables.
    Hip {
        init = hipInit(flags: c_uint);
        version = hipRuntimeGetVersion(version: *mut c_int);
        error_name = hipGetErrorName(code: c_int) -> *const c_char;
        take_last_error = hipGetLastError() -> c_int;

        device_count = hipGetDeviceCount(count: *mut c_int);
        get_device = hipGetDevice(device: *mut c_int);
        set_device = hipSetDevice(device: c_int);
        // This unversioned symbol keeps HIP 5's layout in every later version.
        device_properties = hipGetDeviceProperties(properties: *mut Properties, device: c_int);
        device_attribute = hipDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
        device_name = hipDeviceGetName(name: *mut c_char, len: c_int, device: c_int);
        device_bus_id = hipDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: c_int);
        device_uuid = hipDeviceGetUuid(uuid: *mut [u8; 16], device: c_int);
        device_synchronize = hipDeviceSynchronize();

        can_access_peer = hipDeviceCanAccessPeer(can: *mut c_int, device: c_int, peer: c_int);
        enable_peer_access = hipDeviceEnablePeerAccess(peer: c_int, flags: c_uint);
        link_type = hipExtGetLinkTypeAndHopCount(from: c_int, to: c_int, kind: *mut u32, hops: *mut u32);

        memory_info = hipMemGetInfo(free: *mut usize, total: *mut usize);
        allocate = hipMalloc(address: *mut Handle, len: usize);
        allocate_with_flags = hipExtMallocWithFlags(address: *mut Handle, len: usize, flags: c_uint);
        free = hipFree(address: Handle);
        fill = hipMemsetD8Async(target: Handle, byte: u8, len: usize, stream: Handle);
        copy_in = hipMemcpyHtoDAsync(target: Handle, source: *mut c_void, len: usize, stream: Handle);
        copy_out = hipMemcpyDtoHAsync(target: *mut c_void, source: Handle, len: usize, stream: Handle);
        pin = hipHostRegister(start: *mut c_void, len: usize, flags: c_uint);
        pinned_address = hipHostGetDevicePointer(address: *mut Handle, start: *mut c_void, flags: c_uint);
        unpin = hipHostUnregister(start: *mut c_void);
        ipc_export = hipIpcGetMemHandle(handle: *mut IpcBytes, address: Handle);
        ipc_open = hipIpcOpenMemHandle(address: *mut Handle, handle: IpcBytes, flags: c_uint);
        ipc_close = hipIpcCloseMemHandle(address: Handle);

        module_load = hipModuleLoadData(module: *mut Handle, image: *const c_void);
        module_function = hipModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
        function_attribute = hipFuncGetAttribute(value: *mut c_int, attribute: c_int, function: Handle);
        launch = hipModuleLaunchKernel(
            function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
            block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
            stream: Handle, parameters: *mut *mut c_void, extra: *mut *mut c_void
        );

        stream_create = hipStreamCreateWithPriority(stream: *mut Handle, flags: c_uint, priority: c_int);
        stream_destroy = hipStreamDestroy(stream: Handle);
        stream_query = hipStreamQuery(stream: Handle);
        stream_synchronize = hipStreamSynchronize(stream: Handle);
        stream_wait = hipStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
        event_create = hipEventCreateWithFlags(event: *mut Handle, flags: c_uint);
        event_record = hipEventRecord(event: Handle, stream: Handle);
        event_destroy = hipEventDestroy(event: Handle);

        exchange_capture_mode = hipThreadExchangeStreamCaptureMode(mode: *mut c_int);
        capture_info = hipStreamGetCaptureInfo(stream: Handle, status: *mut c_int, id: *mut u64);
        capture_begin = hipStreamBeginCapture(stream: Handle, mode: c_int);
        capture_end = hipStreamEndCapture(stream: Handle, graph: *mut Handle);
        graph_instantiate = hipGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
        graph_launch = hipGraphLaunch(executable: Handle, stream: Handle);
        graph_destroy = hipGraphDestroy(graph: Handle);
        executable_destroy = hipGraphExecDestroy(executable: Handle);
    }
}

// Values of `hipDeviceAttribute_t`. HIP 6 and 7 keep placeholders for those that they dropped.
const MAX_THREADS_PER_BLOCK: c_int = 56;
const MULTIPROCESSOR_COUNT: c_int = 63;
/// The runtime stores a whole pointer through the `int *` for this one.
const HDP_FLUSH_REGISTER: c_int = 10005;
const IS_LARGE_BAR: c_int = 10011;

const MALLOC_FINE_GRAINED: c_uint = 1;
/// Known from HIP 5.7 (version 50700000) on.
const MALLOC_UNCACHED: c_uint = 3;
const LINK_XGMI: u32 = 4;
/// Launches pass `extra` as [1, arguments, 2, &size, 3].
const LAUNCH_END: usize = 3;

/// `hipDeviceProp_t` as HIP 5 laid it out (792 bytes), less what attributes tell us.
#[repr(C, align(8))]
struct Properties {
    _before: [u8; 396],
    architecture: [u8; 256],
    _after: [u8; 140],
}
