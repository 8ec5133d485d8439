//! The arguments of the flagged kernels, which run the small collectives of one rank.

use super::layout::{FlaggedCall, FlaggedCut, FlaggedLaunch, FlaggedTask, MAX_LANES, Replay};
use super::offer::Offer;
use super::{Launcher, Part};
use crate::device::gpu::{Arguments, Kernel};
use crate::executor::plan::Plan;
use crate::schedule::Wire;

const HEAD_WORDS: usize = size_of::<FlaggedLaunch>() / 8;
const TASK_WORDS: usize = size_of::<FlaggedTask>() / 8;
/// The most calls that fit in the arguments.
const MAX_TASKS: usize = (size_of::<Arguments>() / 8 - HEAD_WORDS - MAX_LANES / 4) / TASK_WORDS;

/// A launch of a flagged kernel whose arguments have been written.
pub(super) struct Flagged {
    pub kernel: Kernel,
    pub blocks: u32,
    pub threads: u32,
    pub argument_bytes: usize,
}

impl Launcher {
    /// Writes the arguments for `parts`, which are all this rank's, unless they need the collective kernel.
    /// Blocks count themselves out if they are `counted`.
    #[inline]
    pub(super) fn pack_flagged(
        &mut self,
        Arguments(words): &mut Arguments,
        parts: &[Part],
        counted: bool,
    ) -> Option<Flagged> {
        if parts.len() > MAX_TASKS {
            return None;
        }
        let (head, rest) = words.split_at_mut(HEAD_WORDS);
        let (tasks, table) = rest.split_at_mut(parts.len() * TASK_WORDS);
        let tasks: &mut [FlaggedTask] = bytemuck::cast_slice_mut(tasks);
        for (task, Part { request, .. }) in tasks.iter_mut().zip(parts) {
            let plan = Some(self.plan(&request.call)).filter(|plan| plan.choice.wire == Wire::Flagged)?;
            let (input, output) = (request.input as u64, request.output as u64);
            let call =
                FlaggedCall { input, output, count: request.call.count as u32, shape: request.call.shape() };
            *task = FlaggedTask { call, cut: self.flagged_cut(&plan, 0), spread: FlaggedCut::default() };
        }
        let offer = (parts.len() > 1).then(|| self.offer(parts, true)).flatten();
        if let Some(Offer { spreads, lane_tasks, .. }) = offer.as_deref() {
            for (task, (lanes, plan)) in tasks.iter_mut().zip(spreads) {
                let plan = Some(plan).filter(|plan| plan.choice.wire == Wire::Flagged)?;
                task.spread = self.flagged_cut(plan, lanes.start);
            }
            for (entry, tasks) in bytemuck::cast_slice_mut::<_, [u8; 2]>(table).iter_mut().zip(lane_tasks) {
                *entry = [tasks.start as u8, tasks.end as u8];
            }
        }

        let cuts = || tasks.iter().flat_map(|task| [&task.cut, &task.spread]);
        let blocks = cuts().map(|cut| cut.first_lane + cut.lanes).max()?;
        // A warp for the links, and if possible a thread for each line of each rank.
        let lines = self.setting.topology.ranks() << cuts().map(|cut| cut.shift).max()?;
        let kernel = if parts.len() == 1 { Kernel::Flagged } else { Kernel::FlaggedGroup };
        let threads = self.gpu.max_threads(kernel).min(32 + lines.next_multiple_of(32) as u32);
        head.copy_from_slice(bytemuck::cast_slice(&[FlaggedLaunch {
            replay: Replay::default(),
            rank: self.layout,
            threads: threads as u16,
            blocks: blocks.into(),
            tasks: parts.len() as u16,
            counted: counted.into(),
            offer: offer.as_ref().map_or(0, |offer| offer.hash.into()),
        }]));
        let table_words = offer.map_or(0, |_| usize::from(blocks).div_ceil(4));
        let argument_bytes = 8 * (HEAD_WORDS + parts.len() * TASK_WORDS + table_words);
        Some(Flagged { kernel, blocks: blocks.into(), threads, argument_bytes })
    }

    #[inline]
    fn flagged_cut(&self, plan @ Plan { cut, .. }: &Plan, first_lane: usize) -> FlaggedCut {
        let outline = self.plans.get(plan);
        FlaggedCut {
            total_bytes: cut.total_bytes as u32,
            chunk_bytes: cut.chunk_bytes as u32,
            share_bytes: cut.share_bytes as u32,
            shift: shift(plan),
            first_lane: first_lane as u8,
            lanes: cut.lanes as u8,
            spare: 0,
            outline: [outline[0], outline[1]],
        }
    }
}

/// On the flagged wire, a lane's share has at most two to this power of lines.
#[inline]
pub(super) fn shift(plan: &Plan) -> u8 {
    (plan.cut.share_bytes / 8).next_power_of_two().trailing_zeros() as u8
}
