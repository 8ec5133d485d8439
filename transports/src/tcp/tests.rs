use std::net::{TcpListener, TcpStream};

use super::*;
use crate::fifo::tests::{GEOMETRY, pair};

/// A loopback connection whose buffers are far smaller than a slot.
fn connection() -> (Sender, Receiver) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    net::sockopt::set_socket_send_buffer_size(&near, 4096).unwrap();
    let [near, far] = [near, listener.accept().unwrap().0].map(|stream| {
        stream.set_nonblocking(true).unwrap();
        stream.set_nodelay(true).unwrap();
        Arc::new(Fd::open(|| Ok(stream.into())).unwrap())
    });
    (Sender::new(near), Receiver::new(Box::new(move || Some(far.clone()))))
}

#[test]
fn carriers_deliver_slots_whole_and_in_order_through_a_narrow_connection() {
    let (sender, receiver) = connection();
    let ((mut source, near), (far, mut sink)) = (pair(), pair());
    let (mut outbound, mut inbound) = (Outbound { fifo: near, sender }, Inbound { fifo: far, receiver });
    let lens = [0, 1, GEOMETRY.slot_bytes, 40_000, 16];
    let (mut sent, mut received) = (0, 0);
    while received < lens.len() {
        if sent < lens.len() && source.has_slot() {
            // SAFETY: the slot is free and long enough.
            unsafe { source.outgoing(false).write_bytes(sent as u8 + 1, lens[sent]) };
            source.post([sent as u64, 7], Some([lens[sent] as u64, 0]));
            sent += 1;
        }
        outbound.carry().unwrap();
        inbound.carry().unwrap();
        if let Some(label) = sink.label() {
            assert_eq!((label, sink.extra()), ([received as u64, 7], Some([lens[received] as u64, 0])));
            // SAFETY: the slot is ours until it is consumed.
            let data = unsafe { std::slice::from_raw_parts(sink.incoming(false), lens[received]) };
            assert!(data.iter().all(|&byte| byte == received as u8 + 1));
            sink.consume();
            received += 1;
        }
    }
    assert!(outbound.is_flushed());
}

#[test]
fn a_length_beyond_the_slot_and_a_closed_connection_are_errors() {
    let first_error = |mut inbound: Inbound| loop {
        if let Err(error) = inbound.carry() {
            break error.kind();
        }
    };
    let (mut sender, receiver) = connection();
    let mut data = vec![0; GEOMETRY.slot_bytes + 1];
    // SAFETY: the piece is `data`.
    unsafe { sender.send([0, 0], &[Piece { start: data.as_mut_ptr(), len: data.len() }]) }.unwrap();
    assert_eq!(first_error(Inbound { fifo: pair().0, receiver }), io::ErrorKind::InvalidData);

    let (_, receiver) = connection();
    assert_eq!(first_error(Inbound { fifo: pair().0, receiver }), io::ErrorKind::UnexpectedEof);
}
