//! Whether the calls of a group end sooner side by side, each on lanes of its own, and on which.

use std::ops::Range;

use super::{Choice, Topology, cost, on_slots, trip};
use crate::call::Call;
use crate::device::host::in_default_float_mode;

/// The trips of a flag that it takes ranks to agree on spreading.
const OFFER_TRIPS: f64 = 2.0;

/// A call, as it would run alone.
#[derive(Clone, Copy)]
pub(crate) struct Alone {
    pub call: Call,
    pub choice: Choice,
    pub lanes: usize,
}

/// Each call's part of the `lanes`, in rising order, or `None` if the calls had better run one after the other.
pub(crate) fn spread(topology: &Topology, calls: &[Alone], lanes: usize) -> Option<Vec<Range<usize>>> {
    let mesh = topology.mesh().filter(|_| calls.len() > 1 && topology.ranks() > 1)?;
    let on = |call: &Call, lanes| cost(mesh, topology.ranks(), on_slots(topology, call, lanes), call);
    in_default_float_mode(|| {
        let weights: Vec<_> = calls.iter().map(|alone| on(&alone.call, 1).on(1).ceil() as u128 + 1).collect();
        let total: u128 = weights.iter().sum();
        let (mut before, mut loads, mut link) = (0, vec![0.0; lanes], 0.0);
        let place = |(alone, weight): (&Alone, &u128)| {
            let [first, end] =
                [before, before + weight].map(|weight| (weight * lanes as u128 / total) as usize);
            let range = first..first + (end - first).clamp(1, alone.lanes);
            let cost = on(&alone.call, range.len());
            loads[range.clone()]
                .iter_mut()
                .for_each(|load| *load += cost.latency + cost.block / range.len() as f64);
            (before, link) = (before + weight, link + cost.link);
            range
        };
        let ranges = calls.iter().zip(&weights).map(place).collect();

        let side_by_side = loads.into_iter().fold(link, f64::max) + OFFER_TRIPS * trip(mesh);
        let alone = |alone: &Alone| cost(mesh, topology.ranks(), alone.choice, &alone.call).on(alone.lanes);
        (side_by_side < calls.iter().map(alone).sum()).then_some(ranges)
    })
}
