//! A rank's offer to spread the calls of a group.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use super::calls::compiler;
use super::{Launcher, Part};
use crate::algorithms::{self, Alone};
use crate::executor::plan::Plan;

/// How the calls of one group run side by side.
pub(super) struct Offer {
    /// Each call's lanes, and its plan on them.
    pub spreads: Vec<(Range<usize>, Plan)>,
    /// Each lane's calls. A lane that has none has the empty range behind the last call.
    pub lane_tasks: Vec<Range<usize>>,
    /// What peers compare. Never zero.
    pub hash: u32,
}

impl Launcher {
    /// The offer for `parts` in a list, if spreading them pays.
    pub(super) fn offer_on_slots(&mut self, parts: &[Part]) -> Option<Arc<Offer>> {
        self.offers.get(parts).unwrap_or_else(|| {
            let offer = self.offer(parts, false);
            self.offers.insert(parts, offer)
        })
    }

    /// Works the offer out. All calls are on slots, or if they `may_flag` perhaps all flagged.
    pub(super) fn offer(&mut self, parts: &[Part], may_flag: bool) -> Option<Offer> {
        let alone = |part: &Part| {
            let call = part.request.call;
            let Plan { choice, cut, .. } = self.plan(&call);
            Alone { call, choice, lanes: cut.lanes }
        };
        let (calls, sizing): (Vec<_>, _) = (parts.iter().map(alone).collect(), self.setting.sizing);
        let room = if may_flag { sizing.flagged_bytes() } else { 0 };
        let places = algorithms::spread(&self.setting.topology, &calls, sizing.lanes, room)?;

        // Calls with one output may run side by side only if they give the same bytes, so only if they repeat each
        // other on every rank. The hash covers that too.
        let mut hasher = DefaultHasher::new();
        let (mut spreads, mut lane_tasks) = (Vec::new(), vec![parts.len()..parts.len(); sizing.lanes]);
        for (index, (Part { request, repeats, .. }, (lanes, choice))) in parts.iter().zip(places).enumerate()
        {
            let call = &request.call;
            (call.descriptor(0), repeats, &lanes, choice).hash(&mut hasher);
            let compile = compiler(&self.setting, &self.gpu, &self.peers);
            let plan =
                self.plans.fixed(&self.setting, call, (choice, lanes.len()), "choice in a group", compile);
            lane_tasks[lanes.clone()].iter_mut().for_each(|tasks| *tasks = tasks.start.min(index)..index + 1);
            spreads.push((lanes, plan));
        }
        Some(Offer { spreads, lane_tasks, hash: hasher.finish() as u32 | 1 })
    }
}
