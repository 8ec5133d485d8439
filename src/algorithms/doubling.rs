//! Recursive doubling: the all-reduce with the fewest hops between hosts, for small sizes and barriers.
//!
//! The first rank of each host, its leader, reduces the host's inputs. Leaders then swap running totals
//! with the leaders 1, 2, 4, ... hosts away, and hand the result to their hosts. A host beyond the largest
//! power of two sits the swaps out: it is one more guest of the leader that many hosts below it.

use super::Topology;
use crate::schedule::Place::{Input, Output};
use crate::schedule::{Action, Builder, Layout, Schedule};

pub(super) fn schedule(topology: &Topology, rank: usize) -> Schedule {
    let (hosts, host) = (topology.hosts(), topology.host_of(rank));
    let leader = |host| topology.ranks_on(host)[0];
    let swapping = 1 << hosts.ilog2();

    // The ranks that the leader of `host` counts once it has swapped `swaps` times.
    let counted = |host: usize, swaps: u32| {
        let first = host >> swaps << swaps;
        let own = (first..first + (1 << swaps)).flat_map(|host| [host, host + swapping]);
        own.filter(|&host| host < hosts).map(|host| topology.ranks_on(host).len()).sum()
    };

    // Guests give this rank their totals and wait for the result.
    let mut guests = Vec::new();
    if rank == leader(host) {
        let beyond = (host + swapping < hosts).then_some(host + swapping);
        guests.extend(beyond.map(|host| (leader(host), counted(host, 0))));
        guests.extend(topology.neighbours(rank).map(|neighbour| (neighbour, 1)));
    }

    let mut builder = Builder::new(rank);
    let mut time = 0;
    let mut total = vec![(Input(0), 1)];
    total.extend(guests.iter().map(|&(guest, count)| (builder.receive(time, guest), count)));

    let action = if rank == leader(host) && host < swapping {
        for swaps in 0..hosts.ilog2() {
            let other = host ^ (1 << swaps);
            // The total waits in the output, unless it is still just the input.
            let mine = if total.len() == 1 { Input(0) } else { Output(0) };
            let mut targets = vec![builder.send(time, leader(other))];
            targets.extend((mine == Output(0)).then_some(mine));
            builder.merge(time, 0, Action::Combine, total, targets);

            // Both sides put the lower host first, and so compute the same bits.
            time += 1;
            let mine = (mine, counted(host, swaps));
            let theirs = (builder.receive(time, leader(other)), counted(other, swaps));
            total = if host < other { vec![mine, theirs] } else { vec![theirs, mine] };
        }
        Action::Complete
    } else {
        let above = if rank == leader(host) { leader(host - swapping) } else { leader(host) };
        let target = builder.send(time, above);
        builder.merge(time, 0, Action::Combine, total, vec![target]);

        time += 1;
        total = vec![(builder.receive(time, above), topology.ranks())];
        Action::Combine
    };

    let targets = guests.iter().map(|&(guest, _)| builder.send(time, guest)).chain([Output(0)]).collect();
    builder.merge(time, 0, action, total, targets);
    builder.finish(Layout { chunks: 1, width: 1, scratch: 0 })
}
