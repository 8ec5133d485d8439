//! Whether the calls of a group end sooner side by side, each on lanes of its own, and on which.

use std::ops::Range;

use super::choice::on_lines;
use super::{Choice, Mesh, Topology, cost, on_slots, trip};
use crate::call::Call;
use crate::device::host::in_default_float_mode;
use crate::schedule::Wire;

/// The trips of a flag that it takes ranks to agree on spreading.
const OFFER_TRIPS: f64 = 2.0;

/// A call, as it would run alone.
#[derive(Clone, Copy)]
pub(crate) struct Alone {
    pub call: Call,
    pub choice: Choice,
    pub lanes: usize,
}

/// Each call's part of the `lanes`, in rising order, and its choice there; or `None` if the calls had better run one
/// after the other. All get the same wire. On the flagged one, a lane has room for `flagged_bytes` from each peer.
pub(crate) fn spread(
    topology: &Topology,
    calls: &[Alone],
    lanes: usize,
    flagged_bytes: usize,
) -> Option<Vec<(Range<usize>, Choice)>> {
    let (mesh, ranks) = (topology.mesh()?, topology.ranks());
    if calls.len() < 2 || ranks < 2 {
        return None;
    }
    in_default_float_mode(|| {
        let ranges = divide(topology, mesh, calls, lanes);
        let on = |wire| {
            let (mut loads, mut link, mut places) = (vec![0.0; lanes], 0.0, Vec::new());
            for (Alone { call, .. }, range) in calls.iter().zip(&ranges) {
                let choice = match wire {
                    Wire::Flagged => on_lines(mesh, ranks, call, range.len(), flagged_bytes)?,
                    _ => on_slots(topology, call, range.len()),
                };
                let cost = cost(mesh, ranks, choice, call);
                loads[range.clone()]
                    .iter_mut()
                    .for_each(|load| *load += cost.latency + cost.block / range.len() as f64);
                link += cost.link;
                places.push((range.clone(), choice));
            }
            Some((loads.into_iter().fold(link, f64::max) + OFFER_TRIPS * trip(mesh), places))
        };
        let (time, places) =
            [Wire::Slots, Wire::Flagged].into_iter().filter_map(on).min_by(|a, b| a.0.total_cmp(&b.0))?;
        let alone = |alone: &Alone| cost(mesh, ranks, alone.choice, &alone.call).on(alone.lanes);
        (time < calls.iter().map(alone).sum()).then_some(places)
    })
}

/// Gives each call lanes in proportion to its time on one, but no more than it would have alone.
fn divide(topology: &Topology, mesh: &Mesh, calls: &[Alone], lanes: usize) -> Vec<Range<usize>> {
    let time = |call| cost(mesh, topology.ranks(), on_slots(topology, call, 1), call).on(1);
    let weights: Vec<_> = calls.iter().map(|alone| time(&alone.call).ceil() as u128 + 1).collect();
    let (total, mut before) = (weights.iter().sum::<u128>(), 0);
    let place = |(alone, weight): (&Alone, &u128)| {
        let [first, end] = [before, before + weight].map(|weight| (weight * lanes as u128 / total) as usize);
        before += weight;
        first..first + (end - first).clamp(1, alone.lanes)
    };
    calls.iter().zip(&weights).map(place).collect()
}
