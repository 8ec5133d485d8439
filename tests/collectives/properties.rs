//! Set-ups drawn at random, each with random calls: any ranks, counts, types, offsets and wires.

use convoke::Transport::{PeerMemory, SharedMemory, Tcp};

use crate::cases::Cases;
use crate::random::Random;
use crate::setup::{Drive, Setup, seed};

#[test]
fn any_number_of_host_ranks_gives_the_reference() {
    for ranks in 1..=8 {
        check(Setup::new(Drive::Group, &"h".repeat(ranks), if ranks > 1 { &[SharedMemory] } else { &[] }));
    }
}

#[test]
fn any_ranks_on_any_gpus_give_the_reference() {
    let mut random = Random::new(seed());
    for ranks in 2..=7 {
        let drive = random.pick(&[Drive::Threads, Drive::Processes, Drive::Group, Drive::SharedStream]);
        let setup = Setup::new(drive, &letters(&mut random, ranks, &['0', '1', '2']), &[PeerMemory]);
        check(setup.with("NCCL_MAX_CTAS", random.pick(&["1", "2", "3"])).thinned(4));
    }
}

#[test]
fn any_layout_of_hosts_gives_the_reference() {
    let mut random = Random::new(seed());
    for ranks in 3..=8 {
        // At least two hosts, one of which has several ranks.
        let mut hosts: Vec<_> =
            ("aab".to_owned() + &letters(&mut random, ranks - 3, &['a', 'b', 'c', 'd', 'e'])).into_bytes();
        hosts.sort_by_cached_key(|_| random.bits());
        let setup = Setup::new(Drive::Processes, &"h".repeat(ranks), &[SharedMemory, Tcp]);
        let setup = setup.on_hosts(str::from_utf8(&hosts).unwrap()).thinned(2);
        check(if random.one_in(3) { setup.reproducible() } else { setup });
    }
}

fn check(setup: Setup) {
    setup.check(&Cases::medley(setup.ranks(), setup.scope));
}

fn letters(random: &mut Random, count: usize, choices: &[char]) -> String {
    (0..count).map(|_| random.pick(choices)).collect()
}
