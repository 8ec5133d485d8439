//! The look-up in front of every call: a schedule is built once, in the form that its executor wants.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::Setting;
use super::sizing::Cut;
use crate::algorithms::{self, Choice};
use crate::call::Call;
use crate::number::{DataType, Op};
use crate::schedule::{Layout, Schedule, Wire};

/// How to run one call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    /// The schedule's index in [`Plans`].
    pub index: usize,
    pub wire: Wire,
    pub cut: Cut,
}

/// A rank's schedules, each compiled to a `P`. They last as long as the rank, and so outlive its graphs.
pub(super) struct Plans<P> {
    compiled: Vec<P>,
    known: HashMap<(Choice, Call), (usize, Layout)>,
    latest: Option<(Call, Plan)>,
}

impl<P> Plans<P> {
    pub fn new() -> Self {
        Self { compiled: Vec::new(), known: HashMap::new(), latest: None }
    }

    #[inline]
    pub fn find(&mut self, setting: &Setting, call: &Call, compile: impl FnOnce(Schedule) -> P) -> Plan {
        if let Some((latest, plan)) = &self.latest
            && latest == call
        {
            return *plan;
        }
        let choice = algorithms::choose(&setting.topology, call);
        let (index, layout) = match self
            .known
            .entry((choice, Call { count: 0, data_type: DataType::U8, op: Op::Sum, ..*call }))
        {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => {
                if setting.rank == 0 {
                    tracing::info!(
                        "{choice} is the choice for {call}: {}",
                        choice.reason(&setting.topology, call)
                    );
                }
                let schedule = algorithms::schedule(&setting.topology, choice, call, setting.rank);
                let layout = schedule.layout;
                self.compiled.push(compile(schedule));
                *entry.insert((self.compiled.len() - 1, layout))
            }
        };
        // The barrier that precedes transfers moves none of the call's bytes.
        let moved = if choice.needs_transfers() { Call { count: 0, ..*call } } else { *call };
        let plan = Plan { index, wire: choice.wire, cut: setting.sizing.cut(&moved, layout, choice.wire) };
        self.latest = Some((*call, plan));
        plan
    }

    #[inline]
    pub fn get(&self, plan: &Plan) -> &P {
        &self.compiled[plan.index]
    }

    pub fn get_mut(&mut self, plan: &Plan) -> &mut P {
        &mut self.compiled[plan.index]
    }
}
