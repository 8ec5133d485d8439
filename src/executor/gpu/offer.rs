//! A rank's offer to spread the calls of a group. Programs make the same groups again and again, so offers are kept.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::calls::compiler;
use super::{Launcher, Part};
use crate::algorithms::{self, Alone};
use crate::call::Call;
use crate::executor::plan::Plan;

/// The most calls, in all groups together, whose offers are kept.
const KEPT_CALLS: usize = 8192;

/// How the calls of one group run side by side.
pub(super) struct Offer {
    /// Each call's lanes, and its plan on them.
    pub spreads: Vec<(Range<usize>, Plan)>,
    /// Each lane's calls. A lane that has none has the empty range behind the last call.
    pub lane_tasks: Vec<Range<usize>>,
    /// What peers compare. Never zero.
    pub hash: u32,
}

/// A call, and how many calls ago the rank made it with the same buffers.
type Key = (Call, usize);

#[derive(Default)]
pub(super) struct Offers {
    /// Those on slots, and those on the better wire. `None` for calls that had better run one after the other.
    known: [FxHashMap<Vec<Key>, Option<Arc<Offer>>>; 2],
    kept_calls: usize,
    /// Room for a look-up.
    keys: Vec<Key>,
}

impl Launcher {
    /// The offer for `parts`, if spreading them pays. All are on slots, or if they `may_flag` perhaps all flagged.
    pub(super) fn offer(&mut self, parts: &[Part], may_flag: bool) -> Option<Arc<Offer>> {
        let Offers { known, keys, .. } = &mut self.offers;
        keys.clear();
        keys.extend(parts.iter().map(|part| (part.request.call, part.repeats)));
        if let Some(offer) = known[usize::from(may_flag)].get(keys) {
            return offer.clone();
        }
        let keys = keys.clone();
        let offer = self.work_out(&keys, may_flag).map(Arc::new);
        if self.offers.kept_calls > KEPT_CALLS {
            self.offers = Offers::default();
        }
        self.offers.kept_calls += keys.len();
        self.offers.known[usize::from(may_flag)].insert(keys, offer.clone());
        offer
    }

    fn work_out(&mut self, keys: &[Key], may_flag: bool) -> Option<Offer> {
        let alone = |&(call, _): &Key| {
            let Plan { choice, cut, .. } = self.plan(&call);
            Alone { call, choice, lanes: cut.lanes }
        };
        let (calls, sizing): (Vec<_>, _) = (keys.iter().map(alone).collect(), self.setting.sizing);
        let room = if may_flag { sizing.flagged_bytes() } else { 0 };
        let places = algorithms::spread(&self.setting.topology, &calls, sizing.lanes, room)?;

        // Calls with one output may run side by side only if they give the same bytes, so only if they repeat each
        // other on every rank. The hash covers that too.
        let mut hasher = DefaultHasher::new();
        let (mut spreads, mut lane_tasks) = (Vec::new(), vec![keys.len()..keys.len(); sizing.lanes]);
        for (index, ((call, repeats), (lanes, choice))) in keys.iter().zip(places).enumerate() {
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
