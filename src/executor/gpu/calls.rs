//! A rank's collectives as the tasks of a launch.

use super::layout::{Calls, Cut, Extras, MAX_LANES, Task};
use super::list::List;
use super::{Launcher, Part, outline, program};
use crate::call::Call;
use crate::call::request::{Request, Scalar};
use crate::device::gpu::{Gpu, Kernel};
use crate::error::Result;
use crate::executor::Setting;
use crate::executor::plan::Plan;
use crate::schedule::{Schedule, Wire};

/// The most calls that are spread together. A lane's first one is named in 16 bits.
const MAX_SPREAD: usize = u16::MAX as usize;

/// Where a rank's calls are in a list, and how many lanes they need.
pub(super) struct Packed {
    pub place: usize,
    pub lanes: usize,
    pub has_offer: bool,
}

impl Launcher {
    #[inline]
    pub(super) fn plan(&mut self, call: &Call) -> Plan {
        self.plans.find(&self.setting, call, compiler(&self.setting, &self.gpu, &self.peers))
    }

    /// Whether peers may work on the buffers of such a call.
    pub fn maps(&mut self, call: &Call) -> bool {
        self.plan(call).choice.wire == Wire::Mapped
    }

    /// Adds an item with `parts`, which are all this rank's. If it `may_offer`, they are spread where that pays.
    #[inline]
    pub(super) fn pack_calls(&mut self, list: &mut List, parts: &[Part], may_offer: bool) -> Result<Packed> {
        let place = list.push(&[Calls { rank: self.layout, count: parts.len() as u32, ..Calls::default() }]);
        let mut packed = Packed { place, lanes: 0, has_offer: false };
        let may_offer = may_offer && (2..=MAX_SPREAD).contains(&parts.len());
        let offer = may_offer.then(|| self.offer_on_slots(parts)).flatten();
        let threads = self.gpu.max_threads(Kernel::Collective);
        for (index, part) in parts.iter().enumerate() {
            let plan = self.plan(&part.request.call);
            let mut task = task(&part.request, &plan);
            task.cut = self.cut(list, part.rank, &plan);
            if let Some(cut) = self.flagged_cut(&plan, 0, threads) {
                (task.shift, task.messages) = (cut.shift, cut.messages);
            }
            task.extras = self.extras(list, part, &plan)?;
            packed.lanes = packed.lanes.max(plan.cut.lanes);
            if let Some((lanes, plan)) = offer.as_ref().map(|offer| &offer.spreads[index]) {
                task.spread = self.cut(list, part.rank, plan);
                task.spread_from = lanes.start as u8;
                packed.lanes = packed.lanes.max(lanes.end);
            }
            list.push(&[task]);
        }
        if let Some(offer) = offer {
            let mut first_tasks = [0; MAX_LANES];
            first_tasks
                .iter_mut()
                .zip(&offer.lane_tasks)
                .for_each(|(first, tasks)| *first = tasks.start as u16);
            list.push(&first_tasks[..offer.lane_tasks.len()]);
            (list.at::<Calls>(place).offer, packed.has_offer) = (offer.hash, true);
        }
        list.end_item(place);
        Ok(packed)
    }

    /// Adds the plan's program to the list. The rank has the index `rank` in the launch.
    #[inline]
    fn cut(&self, list: &mut List, rank: usize, plan: &Plan) -> Cut {
        Cut { program: list.add_program((rank, plan.index), self.plans.get(plan)), ..cut(plan) }
    }

    /// Adds the task's extras to the list if it has any, and returns their word.
    #[inline]
    fn extras(&mut self, list: &mut List, Part { rank, request, .. }: &Part, plan: &Plan) -> Result<u32> {
        let (call, is_mapped) = (&request.call, plan.choice.wire == Wire::Mapped);
        if !is_mapped && !call.premultiplied && !call.biased {
            return Ok(0);
        }
        let (scalar, scalar_is_address) = match request.scalar {
            Scalar::Value(bytes) => (u64::from_le_bytes(bytes), 0),
            Scalar::At(address) => (address as u64, 1),
        };
        let mut extras = Extras { bias: request.bias as u64, scalar, scalar_is_address, ..Extras::default() };
        if is_mapped {
            let compile = compiler(&self.setting, &self.gpu, &self.peers);
            let fallback = self.plans.fallback(&self.setting, call, plan.cut.lanes, compile);
            extras.fallback = self.cut(list, *rank, &fallback);
            let shifts = self.shifts(request)?;
            (extras.shifts, extras.declines) = (shifts.unwrap_or_default(), shifts.is_none().into());
        }
        Ok(list.add_data(&[extras]))
    }

    /// As [`Windows::reach`](super::Windows::reach).
    #[inline]
    fn shifts(&mut self, request: &Request) -> Result<Option<[u64; 2]>> {
        // Peers would overwrite an all-to-all in place. On slots, a slice of every block leaves before any arrives.
        if request.staged_input(self.setting.topology.ranks()).is_some() {
            return Ok(None);
        }
        let shifts = self.windows.reach(&self.gpu, &self.setting, request)?;
        if shifts.is_none() && !std::mem::replace(&mut self.has_declined, true) {
            let (rank, call) = (self.setting.rank, request.call);
            tracing::info!(
                "peers cannot reach the buffers of rank {rank} in {call}; such calls go through slots"
            );
        }
        Ok(shifts)
    }
}

/// With no program yet.
#[inline]
fn task(request: &Request, plan: &Plan) -> Task {
    Task {
        count: request.call.count as u64,
        input: request.input as u64,
        output: request.output as u64,
        total_bytes: plan.cut.total_bytes as u64,
        shape: request.call.shape(),
        wire: plan.choice.wire as u8,
        lanes: plan.cut.lanes as u8,
        cut: cut(plan),
        ..Task::default()
    }
}

#[inline]
fn cut(Plan { cut, .. }: &Plan) -> Cut {
    Cut {
        chunk_bytes: cut.chunk_bytes as u64,
        share_bytes: cut.share_bytes as u64,
        slice_bytes: cut.slice_bytes as u32,
        program: 0,
    }
}

/// Turns a schedule into the words that a kernel runs. `peers` are the ranks behind the links.
#[inline]
pub(super) fn compiler(
    setting: &Setting,
    gpu: &Gpu,
    peers: &[usize],
) -> impl FnOnce(Schedule, Wire) -> Vec<u64> {
    move |schedule, wire| match wire {
        Wire::Flagged => bytemuck::cast::<_, [u64; 2]>(outline::encode(&schedule, setting.rank)).into(),
        _ => {
            let kind = |peer| setting.topology.mesh().map(|mesh| mesh.kind(setting.rank, peer));
            let links: Vec<_> = peers.iter().map(|&peer| (peer, kind(peer))).collect();
            program::encode(&schedule, &links, gpu.max_threads(Kernel::Collective))
        }
    }
}
