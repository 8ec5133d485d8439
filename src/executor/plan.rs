//! The look-up in front of every call: a schedule is built once, in the form that its executor wants.

use rustc_hash::FxHashMap;

use super::Setting;
use super::sizing::Cut;
use crate::algorithms::{self, Choice, Topology};
use crate::call::Call;
use crate::call::number::{DataType, Op};
use crate::schedule::{Layout, Schedule, Wire};

/// How to run one call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    /// The schedule's index in [`Plans`].
    pub index: usize,
    pub choice: Choice,
    pub cut: Cut,
}

/// A rank's schedules, each compiled to a `P`. They last as long as the rank, and so outlive its graphs.
pub(super) struct Plans<P> {
    compiled: Vec<P>,
    known: FxHashMap<(Choice, Call), (usize, Layout)>,
    latest: Option<(Call, Plan)>,
    /// It replaces the communicator's, once ranks can map more than they could at the start.
    remapped: Option<Topology>,
}

impl<P> Plans<P> {
    pub fn new() -> Self {
        Self { compiled: Vec::new(), known: FxHashMap::default(), latest: None, remapped: None }
    }

    #[inline]
    pub fn find(
        &mut self,
        setting: &Setting,
        call: &Call,
        compile: impl FnOnce(Schedule, Wire) -> P,
    ) -> Plan {
        if let Some((latest, plan)) = &self.latest
            && latest == call
        {
            return *plan;
        }
        let choice = algorithms::choose(self.remapped.as_ref().unwrap_or(&setting.topology), call);
        let (index, layout) = self.schedule(setting, call, choice, "choice", compile);
        // The barrier that precedes transfers moves none of the call's bytes.
        let moved = if choice.needs_transfers() { Call { count: 0, ..*call } } else { *call };
        let plan = Plan { index, choice, cut: setting.sizing.cut(&moved, layout, choice.wire, None) };
        self.latest = Some((*call, plan));
        plan
    }

    /// The same call on slots and on exactly these `lanes`, for when a rank declines its mapped plan.
    #[inline]
    pub fn fallback(
        &mut self,
        setting: &Setting,
        call: &Call,
        lanes: usize,
        compile: impl FnOnce(Schedule, Wire) -> P,
    ) -> Plan {
        let choice = algorithms::on_slots(&setting.topology, call, lanes);
        self.fixed(setting, call, (choice, lanes), "fallback", compile)
    }

    /// The call by this `choice` and on exactly these `lanes`. The log names that `role`.
    #[inline]
    pub fn fixed(
        &mut self,
        setting: &Setting,
        call: &Call,
        (choice, lanes): (Choice, usize),
        role: &str,
        compile: impl FnOnce(Schedule, Wire) -> P,
    ) -> Plan {
        let (index, layout) = self.schedule(setting, call, choice, role, compile);
        Plan { index, choice, cut: setting.sizing.cut(call, layout, choice.wire, Some(lanes)) }
    }

    pub fn remap(&mut self, topology: Topology) {
        (self.remapped, self.latest) = (Some(topology), None);
    }

    /// The index and the layout of the schedule, which is built if this is its first use.
    fn schedule(
        &mut self,
        setting: &Setting,
        call: &Call,
        choice: Choice,
        role: &str,
        compile: impl FnOnce(Schedule, Wire) -> P,
    ) -> (usize, Layout) {
        let key = (choice, Call { count: 0, data_type: DataType::U8, op: Op::Sum, ..*call });
        *self.known.entry(key).or_insert_with(|| {
            if setting.rank == 0 {
                tracing::info!(
                    "{choice} is the {role} for {call}: {}",
                    choice.reason(&setting.topology, call)
                );
            }
            let schedule = algorithms::schedule(&setting.topology, choice, call, setting.rank);
            let layout = schedule.layout;
            self.compiled.push(compile(schedule, choice.wire));
            (self.compiled.len() - 1, layout)
        })
    }

    #[inline]
    pub fn get(&self, plan: &Plan) -> &P {
        &self.compiled[plan.index]
    }
}
