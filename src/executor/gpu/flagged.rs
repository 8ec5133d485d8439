//! The arguments of the flagged kernels, which run the small collectives of one rank.

use super::layout::{FlaggedCall, FlaggedCut, FlaggedLaunch, FlaggedTask, MAX_LANES, Outline, Replay};
use super::offer::Offer;
use super::{Launcher, Part};
use crate::device::gpu::{Arguments, Kernel};
use crate::executor::plan::Plan;
use crate::schedule::Wire;

const HEAD_WORDS: usize = size_of::<FlaggedLaunch>() / 8;
const TASK_WORDS: usize = size_of::<FlaggedTask>() / 8;
/// The most calls that fit in the arguments.
const MAX_TASKS: usize = (size_of::<Arguments>() / 8 - HEAD_WORDS - MAX_LANES / 4) / TASK_WORDS;

/// `kLinkThreads` of `kernels/line.h`. They move data only if the others are too few.
const LINK_THREADS: u32 = 64;

/// The launch of a flagged kernel.
#[derive(Clone, Copy)]
pub(super) struct Flagged {
    pub kernel: Kernel,
    pub blocks: u32,
    pub threads: u32,
    /// Of the arguments, behind their head.
    words: usize,
    offer: u32,
}

/// A group's launch, with the words behind the head. Its tasks have no calls yet.
pub(super) struct FlaggedGroup {
    launch: Flagged,
    words: Vec<u64>,
}

impl Flagged {
    pub fn argument_bytes(&self) -> usize {
        8 * (HEAD_WORDS + self.words)
    }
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
        let (head, rest) = words.split_at_mut(HEAD_WORDS);
        let launch = match parts.len() {
            1 => self.pack_cuts(rest, parts, Kernel::Flagged)?,
            2..=MAX_TASKS => self.pack_group(rest, parts)?,
            _ => return None,
        };
        for (task, Part { request, .. }) in tasks_in(rest, parts).0.iter_mut().zip(parts) {
            let (input, output) = (request.input as u64, request.output as u64);
            task.call =
                FlaggedCall { input, output, count: request.call.count as u32, shape: request.call.shape() };
        }
        head.copy_from_slice(bytemuck::cast_slice(&[FlaggedLaunch {
            replay: Replay::default(),
            rank: self.layout,
            threads: launch.threads as u16,
            blocks: launch.blocks as u16,
            tasks: parts.len() as u16,
            counted: counted.into(),
            offer: launch.offer.into(),
        }]));
        Some(launch)
    }

    /// As [`pack_cuts`](Self::pack_cuts), once for each group.
    fn pack_group(&mut self, words: &mut [u64], parts: &[Part]) -> Option<Flagged> {
        let group = self.flagged_groups.get(parts).unwrap_or_else(|| {
            let launch = self.pack_cuts(words, parts, Kernel::FlaggedGroup);
            let group = launch.map(|launch| FlaggedGroup { launch, words: words[..launch.words].to_vec() });
            self.flagged_groups.insert(parts, group)
        })?;
        words[..group.words.len()].copy_from_slice(&group.words);
        Some(group.launch)
    }

    /// Writes all that follows the head, but for the tasks' calls.
    #[inline]
    fn pack_cuts(&mut self, words: &mut [u64], parts: &[Part], kernel: Kernel) -> Option<Flagged> {
        let (max_threads, (tasks, table)) = (self.gpu.max_threads(kernel), tasks_in(words, parts));
        for (task, part) in tasks.iter_mut().zip(parts) {
            let plan = self.plan(&part.request.call);
            *task = FlaggedTask { cut: self.flagged_cut(&plan, 0, max_threads)?, ..FlaggedTask::default() };
        }
        let offer = (parts.len() > 1).then(|| self.offer(parts, true)).flatten();
        if let Some(Offer { spreads, lane_tasks, .. }) = &offer {
            for (task, (lanes, plan)) in tasks.iter_mut().zip(spreads) {
                task.spread = self.flagged_cut(plan, lanes.start, max_threads)?;
            }
            for (entry, tasks) in bytemuck::cast_slice_mut::<_, [u8; 2]>(table).iter_mut().zip(lane_tasks) {
                *entry = [tasks.start as u8, tasks.end as u8];
            }
        }

        let cuts = || tasks.iter().flat_map(|task| [&task.cut, &task.spread]);
        let blocks = cuts().map(|cut| cut.first_lane + cut.lanes).max()?;
        let movers = cuts().map(|cut| u32::from(cut.messages) << cut.shift).max()?;
        let table_words = offer.as_ref().map_or(0, |_| usize::from(blocks).div_ceil(4));
        Some(Flagged {
            kernel,
            blocks: blocks.into(),
            threads: max_threads.min(LINK_THREADS + movers.next_multiple_of(LINK_THREADS)),
            words: parts.len() * TASK_WORDS + table_words,
            offer: offer.map_or(0, |offer| offer.hash),
        })
    }

    /// `None` on another wire. A block has up to so many `threads`, and as far as they go each line gets one.
    #[inline]
    pub(super) fn flagged_cut(
        &self,
        plan @ Plan { cut, .. }: &Plan,
        first_lane: usize,
        threads: u32,
    ) -> Option<FlaggedCut> {
        if plan.choice.wire != Wire::Flagged {
            return None;
        }
        let outline = [0, 1].map(|word| self.plans.get(plan)[word]);
        let Outline { pushes, pulls, keeps, .. } = bytemuck::cast(outline);
        let messages = (pushes.count + keeps).max(pulls.count).max(1);
        let lines = (cut.share_bytes as u32 / 8).next_power_of_two();
        Some(FlaggedCut {
            total_bytes: cut.total_bytes as u32,
            chunk_bytes: cut.chunk_bytes as u32,
            share_bytes: cut.share_bytes as u32,
            shift: lines.min(threads / u32::from(messages)).ilog2() as u8,
            first_lane: first_lane as u8,
            lanes: cut.lanes as u8,
            messages,
            outline,
        })
    }
}

/// The tasks of `parts` at the start of `words`, and the words behind them.
#[inline]
fn tasks_in<'a>(words: &'a mut [u64], parts: &[Part]) -> (&'a mut [FlaggedTask], &'a mut [u64]) {
    let (tasks, rest) = words.split_at_mut(parts.len() * TASK_WORDS);
    (bytemuck::cast_slice_mut(tasks), rest)
}
