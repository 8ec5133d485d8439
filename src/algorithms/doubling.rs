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

    // Guests give this rank their totals and wait for the result.
    let mut guests = Vec::new();
    if rank == leader(host) {
        guests.extend((host + swapping < hosts).then(|| leader(host + swapping)));
        guests.extend(topology.neighbours(rank));
    }

    let mut builder = Builder::new(rank);
    let mut time = 0;
    let mut total = vec![Input(0)];
    total.extend(guests.iter().map(|&guest| builder.receive(time, guest)));

    let action = if rank == leader(host) && host < swapping {
        for other in (0..hosts.ilog2()).map(|bit| host ^ (1 << bit)) {
            // The total waits in the output, unless it is still just the input.
            let mine = if total.len() == 1 { Input(0) } else { Output(0) };
            let mut targets = vec![builder.send(time, leader(other))];
            targets.extend((mine == Output(0)).then_some(mine));
            builder.step(time, 0, Action::Combine, total, targets);

            // Both sides put the lower host first, and so compute the same bits.
            time += 1;
            let theirs = builder.receive(time, leader(other));
            total = if host < other { vec![mine, theirs] } else { vec![theirs, mine] };
        }
        Action::Complete
    } else {
        let above = if rank == leader(host) { leader(host - swapping) } else { leader(host) };
        let target = builder.send(time, above);
        builder.step(time, 0, Action::Combine, total, vec![target]);

        time += 1;
        total = vec![builder.receive(time, above)];
        Action::Combine
    };

    let targets = guests.iter().map(|&guest| builder.send(time, guest)).chain([Output(0)]).collect();
    builder.step(time, 0, action, total, targets);
    builder.finish(Layout { chunks: 1, width: 1, scratch: 0 })
}
