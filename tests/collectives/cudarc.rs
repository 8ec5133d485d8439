//! The buffers and streams of cudarc.

use convoke::{Collectives, Communicator, Device, ErrorKind, Op, Stream};
use cudarc::driver::CudaContext;

use crate::typed::assert_refused;

#[test]
#[ignore = "needs a real GPU of NVIDIA's"]
fn on_a_real_gpu_a_call_is_ordered_with_other_streams_and_with_a_free() {
    const LEN: usize = 16 << 20;
    let ranks = Communicator::threads(&[Device::Cuda(0); 2]).unwrap();
    let context = CudaContext::new(0).unwrap();
    let other = context.new_stream().unwrap();
    let stream = Stream::from_cudarc(&context.new_stream().unwrap()).unwrap();
    let ones = other.clone_htod(&vec![1u32; LEN]).unwrap();
    for _ in 0..10 {
        let inputs = [(); 2].map(|()| other.clone_dtod(&ones).unwrap());
        let mut outputs = [(); 2].map(|()| other.alloc_zeros::<u32>(LEN).unwrap());
        let (read, mut written) =
            (inputs.each_ref().map(|it| it.slice(1..)), outputs.each_mut().map(|it| it.slice_mut(1..)));
        let mut calls = ranks.iter().zip(&read).zip(&mut written);
        convoke::scope(|scope| {
            calls.try_for_each(|((rank, input), output)| {
                scope.with(rank).on(&stream).all_reduce(input, output, Op::Sum)
            })
        })
        .unwrap();
        drop(inputs);
        let _reuses_their_memory = [(); 2].map(|()| other.alloc_zeros::<u32>(LEN).unwrap());
        for output in &outputs {
            let sums = other.clone_dtoh(output).unwrap();
            other.synchronize().unwrap();
            assert!(sums[0] == 0 && sums[1..] == vec![2; LEN - 1]);
        }
    }

    // The peer is late, and meanwhile a second read of the input takes the place of the call's.
    let [mut input, mut copy, mut output] = [(); 3].map(|()| other.clone_dtod(&ones).unwrap());
    let late = Stream::from_cudarc(&context.new_stream().unwrap()).unwrap();
    other.memset_zeros(&mut output).unwrap();
    ranks[0].on(&stream).send(&input, 1).unwrap();
    other.memcpy_dtod(&input, &mut copy).unwrap();
    other.memset_zeros(&mut input).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(100));
    ranks[1].on(&late).receive(&mut output, 0).unwrap();
    let received = other.clone_dtoh(&output).unwrap();
    other.synchronize().unwrap();
    assert!(received == vec![1; LEN]);

    let plain = Stream::new(Device::Cuda(0)).unwrap();
    assert_refused(ranks[0].on(&plain).send(&ones, 1), "Stream::from_cudarc");
    assert_eq!(stream.capture(|| Ok(())).unwrap_err().kind(), ErrorKind::InvalidUsage);
}
