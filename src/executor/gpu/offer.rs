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
    /// Each lane's first call.
    pub first_tasks: Vec<u16>,
    /// What peers compare. Never zero.
    pub hash: u32,
}

/// A call, and how many calls ago the rank made it with the same buffers.
type Key = (Call, usize);

#[derive(Default)]
pub(super) struct Offers {
    /// `None` for calls that had better run one after the other.
    known: FxHashMap<Vec<Key>, Option<Arc<Offer>>>,
    kept_calls: usize,
    /// Room for a look-up.
    keys: Vec<Key>,
}

impl Launcher {
    /// The offer for `parts`, if spreading them pays.
    pub(super) fn offer(&mut self, parts: &[Part]) -> Option<Arc<Offer>> {
        let Offers { known, keys, .. } = &mut self.offers;
        keys.clear();
        keys.extend(parts.iter().map(|part| (part.request.call, part.repeats)));
        if let Some(offer) = known.get(keys) {
            return offer.clone();
        }
        let keys = keys.clone();
        let offer = self.work_out(&keys).map(Arc::new);
        if self.offers.kept_calls > KEPT_CALLS {
            self.offers = Offers::default();
        }
        self.offers.kept_calls += keys.len();
        self.offers.known.insert(keys, offer.clone());
        offer
    }

    fn work_out(&mut self, keys: &[Key]) -> Option<Offer> {
        let alone = |&(call, _): &Key| {
            let Plan { choice, cut, .. } = self.plan(&call);
            Alone { call, choice, lanes: cut.lanes }
        };
        let (calls, lanes): (Vec<_>, _) = (keys.iter().map(alone).collect(), self.setting.sizing.lanes);
        let ranges = algorithms::spread(&self.setting.topology, &calls, lanes)?;

        // Calls with one output may run side by side only if they give the same bytes, so only if they repeat each
        // other on every rank. The hash covers that too.
        let mut hasher = DefaultHasher::new();
        let (mut spreads, mut first_tasks) = (Vec::new(), vec![keys.len() as u16; lanes]);
        for (index, ((call, repeats), range)) in keys.iter().zip(ranges).enumerate() {
            (call.descriptor(0), repeats, &range).hash(&mut hasher);
            let compile = compiler(&self.setting, &self.gpu, &self.peers);
            let plan = self.plans.on_slots(&self.setting, call, range.len(), "choice in a group", compile);
            first_tasks[range.clone()].iter_mut().for_each(|first| *first = (index as u16).min(*first));
            spreads.push((range, plan));
        }
        Some(Offer { spreads, first_tasks, hash: hasher.finish() as u32 | 1 })
    }
}
