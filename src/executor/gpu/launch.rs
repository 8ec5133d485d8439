//! One kernel for all that a group has for the ranks of one GPU.
//!
//! Ranks of one communicator wait for each other, so each gets blocks of its own. Different communicators use the
//! same blocks, one call after the other. Transfers get further blocks while the GPU has room for them, and
//! otherwise follow the collectives.

use std::ops::DerefMut;

use super::layout::{Item, Replay};
use super::list::{List, Sealed};
use super::order::Opening;
use super::{Launcher, Part, Target, transfer};
use crate::call::request::Request;
use crate::device::gpu::{Kernel, RawStream};
use crate::error::Result;

impl Launcher {
    /// Launches one collective.
    ///
    /// # Safety
    /// As for [`launch`].
    #[inline]
    pub unsafe fn launch_one(&mut self, request: Request, stream: RawStream) -> Result<()> {
        let target = Target { stream, capture: self.gpu.capture(stream)? };
        // SAFETY: passed on from the caller.
        unsafe { launch(&mut [self], &[Part { rank: 0, request, repeats: 0 }], &[], target) }
    }
}

/// Launches `calls`, each rank's in their order, and `transfers`. Every rank has a part in one of them.
///
/// # Safety
/// The requests have been checked, their routes added, and their buffers stay valid until they have run. No part
/// writes what another touches, unless it repeats that one.
#[inline]
pub(crate) unsafe fn launch<L: DerefMut<Target = Launcher>>(
    ranks: &mut [L],
    calls: &[Part],
    transfers: &[Part],
    target: Target,
) -> Result<()> {
    let mut list = ranks[0].list.take().unwrap_or_else(List::new);
    let outcome = launch_with(&mut list, ranks, calls, transfers, target);
    ranks[0].list = Some(list);
    outcome
}

#[inline]
fn launch_with<L: DerefMut<Target = Launcher>>(
    list: &mut List,
    ranks: &mut [L],
    calls: &[Part],
    transfers: &[Part],
    target @ Target { stream, capture }: Target,
) -> Result<()> {
    let flagged = match (&mut *ranks, transfers) {
        ([launcher], []) => launcher.pack_flagged(&mut list.arguments, calls, capture.is_none()),
        _ => None,
    };
    let (kernel, blocks, threads, sealed);
    if let Some(launch) = flagged {
        sealed = Sealed { argument_bytes: launch.argument_bytes(), memory: None };
        (kernel, blocks, threads) = (launch.kernel, launch.blocks, launch.threads);
    } else {
        (kernel, blocks) = (Kernel::Collective, fill(list, ranks, calls, transfers)? as u32);
        threads = ranks[0].gpu.max_threads(kernel);
        let states = ranks.iter().filter(|_| capture.is_none()).map(|launcher| launcher.layout.state);
        sealed = list.seal(&ranks[0].gpu, blocks, states)?;
    }
    // The arguments of each kernel start with room for one rank's `Replay`.
    let is_alone = ranks.len() == 1;
    for (rank, launcher) in ranks.iter_mut().enumerate() {
        let stamps = launcher.stamps(rank, [calls, transfers]);
        if launcher.approach(target, blocks + stamps, is_alone)? == Opening::ByTheLaunch {
            let replay = Replay { state: launcher.layout.state, status: launcher.layout.status };
            list.arguments.0[..2].copy_from_slice(bytemuck::cast_slice(&[replay]));
        }
    }
    for parts in calls.chunk_by(|a, b| a.rank == b.rank).chain(transfers.chunk_by(|a, b| a.rank == b.rank)) {
        let Launcher { order, setting, .. } = &*ranks[parts[0].rank];
        let ranges = |part: &Part| part.request.ranges(setting.rank, setting.topology.ranks());
        let used = parts.iter().filter(|part| part.repeats == 0).flat_map(ranges);
        order.uses(used.filter(|range| !range.is_empty()).map(|range| range.start as u64..range.end as u64));
    }
    if let Some(memory) = sealed.memory {
        ranks[0].order.keep(memory);
    }
    ranks
        .iter()
        .filter(|launcher| launcher.ring.is_some())
        .try_for_each(|launcher| launcher.stamp_begin(target))?;
    ranks[0].gpu.launch(kernel, blocks, threads, &list.arguments, sealed.argument_bytes, stream)?;
    for (rank, launcher) in ranks.iter_mut().enumerate().filter(|(_, launcher)| launcher.ring.is_some()) {
        launcher.stamp_end(rank, [calls, transfers], target)?;
    }
    ranks.iter_mut().map(|launcher| launcher.order.after()).fold(Ok(()), Result::and)
}

/// Writes the items, and returns the blocks that they need.
#[inline]
fn fill<L: DerefMut<Target = Launcher>>(
    list: &mut List,
    ranks: &mut [L],
    calls: &[Part],
    transfers: &[Part],
) -> Result<usize> {
    list.clear();
    let mut blocks = 0;
    if let [launcher] = ranks {
        if !calls.is_empty() {
            let packed = launcher.pack_calls(list, calls, true)?;
            blocks = packed.lanes;
            list.at::<Item>(packed.place).blocks = blocks as u32;
        }
    } else {
        blocks = fill_for_several(list, ranks, calls)?;
    }
    if transfers.is_empty() {
        return Ok(blocks);
    }
    let (place, wanted) = transfer::pack(list, ranks, transfers);
    let spare = ranks[0].setting.sizing.resident_blocks.saturating_sub(blocks);
    let own = if spare > 0 { blocks..blocks + wanted.min(spare) } else { 0..wanted };
    let item: &mut Item = list.at(place);
    (item.first_block, item.blocks) = (own.start as u32, own.len() as u32);
    Ok(blocks.max(own.end))
}

/// All items of one rank have the same blocks, so that each FIFO is one block's. Only one of them has an offer.
fn fill_for_several<L: DerefMut<Target = Launcher>>(
    list: &mut List,
    ranks: &mut [L],
    calls: &[Part],
) -> Result<usize> {
    let (mut lanes, mut has_offered, mut items) =
        (vec![0; ranks.len()], vec![false; ranks.len()], Vec::new());
    for parts in calls.chunk_by(|a, b| a.rank == b.rank) {
        let rank = parts[0].rank;
        let packed = ranks[rank].pack_calls(list, parts, !has_offered[rank])?;
        lanes[rank] = packed.lanes.max(lanes[rank]);
        has_offered[rank] |= packed.has_offer;
        items.push((rank, packed.place));
    }
    let mut blocks = 0;
    for (rank, place) in items {
        let is_mate = |other: &usize| ranks[*other].setting.identity == ranks[rank].setting.identity;
        let first: usize = (0..rank).filter(is_mate).map(|other| lanes[other]).sum();
        let item: &mut Item = list.at(place);
        (item.first_block, item.blocks) = (first as u32, lanes[rank] as u32);
        blocks = blocks.max(first + lanes[rank]);
    }
    Ok(blocks)
}
