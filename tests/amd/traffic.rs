//! The bytes that kernels move over each kind of link, counted on the stand-in.

use convoke::{Communicator, Device, Stream};

use crate::stand_in;
use crate::support::in_child;
use crate::workload::Queued;

/// Elements of four bytes: enough for slots.
const LARGE: usize = 1 << 18;

/// In buffers of the call, rounded to a tenth, which hides headers and credits.
#[derive(Debug, Default, PartialEq)]
struct Traffic {
    to_peers: f64,
    to_host: f64,
}

#[test]
fn peers_are_only_written_and_16_bytes_at_a_time() {
    check(4, "full", Traffic { to_peers: 6.0, to_host: 0.0 });
}

#[test]
fn without_peer_access_each_rank_writes_one_buffer_to_the_host() {
    check(4, "none", Traffic { to_peers: 0.0, to_host: 4.0 });
}

/// Half of each input crosses, to be reduced in rank order. The result crosses once.
#[test]
fn two_islands_cross_as_little_as_the_order_of_reduction_allows() {
    check(4, "partial", Traffic { to_peers: 3.0, to_host: 3.0 });
}

#[test]
fn twelve_ranks_keep_the_flagged_wire() {
    on_cards(12, "full", |ranks| {
        // Each word of 8 bytes has 4 of data. Slots would carry the data alone.
        let sent = all_reduce(ranks, 64).to_peers;
        assert!(sent >= 2.0 * 12.0 * 11.0, "{sent} buffers went to peers");
    });
}

fn check(cards: usize, access: &str, expected: Traffic) {
    on_cards(cards, access, |ranks| assert_eq!(all_reduce(ranks, LARGE), expected));
}

fn on_cards(cards: usize, access: &str, body: impl FnOnce(&[Communicator])) {
    let cards = cards.to_string();
    let settings =
        [("STAND_IN_DEVICES", &*cards), ("STAND_IN_PEER_ACCESS", access), ("STAND_IN_TRAFFIC", "1")];
    let Some(variables) = stand_in(&settings) else { return };
    in_child(
        |command| _ = command.envs(variables.clone()),
        || body(&Communicator::threads(&Device::gpus().unwrap()).unwrap()),
    );
}

fn all_reduce(ranks: &[Communicator], count: usize) -> Traffic {
    let streams: Vec<_> = ranks.iter().map(|rank| Stream::new(rank.device()).unwrap()).collect();
    (0..8).for_each(|bits| _ = take(bits & 1 != 0, bits & 2 != 0, bits & 4 != 0));
    let queued = ranks.iter().zip(&streams).map(|(rank, stream)| Queued::all_reduce(rank, stream, count));
    queued.collect::<Vec<_>>().into_iter().for_each(Queued::check);

    assert_eq!([false, true].map(|is_wide| take(false, false, is_wide)), [0, 0], "loads from peers");
    let [narrow, to_peers] = [false, true].map(|is_wide| take(false, true, is_wide));
    assert!(50 * narrow <= to_peers, "{narrow} bytes went in narrow stores, and {to_peers} in wide ones");
    let buffers = |bytes| (bytes as f64 / (4 * count) as f64 * 10.0).round() / 10.0;
    Traffic { to_peers: buffers(to_peers), to_host: buffers(take(true, true, true)) }
}

/// The bytes of one kind since they were last taken.
fn take(is_hosts: bool, is_store: bool, is_wide: bool) -> i64 {
    type Take = extern "C" fn(bool, bool, bool) -> i64;
    // SAFETY: the stand-in is loaded, and its function has this signature.
    let function = unsafe {
        let hip = libc::dlopen(c"libamdhip64.so.6".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        std::mem::transmute::<*mut libc::c_void, Option<Take>>(libc::dlsym(
            hip,
            c"stand_in_take_traffic".as_ptr(),
        ))
    };
    function.unwrap()(is_hosts, is_store, is_wide)
}
