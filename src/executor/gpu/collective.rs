//! The launch of a collective: a part in the kernel's arguments for each rank.

use std::ops::DerefMut;
use std::sync::Arc;

use convoke_transports::Segment;

use super::layout::{Head, Link, Moves, STATE_BYTES, Task};
use super::{Launcher, flagged, program};
use crate::algorithms::MAX_FLAGGED_GPUS;
use crate::device::gpu::{Arguments, Gpu, Kernel, RawStream};
use crate::error::{Error, Result, error};
use crate::executor::Setting;
use crate::executor::plan::Plan;
use crate::request::{Request, Scalar};
use crate::schedule::{Schedule, Wire};
use crate::status::Fault;

/// The most ranks in one launch. Each may need room for a task and its fallback.
const MAX_PARTS: usize = size_of::<Arguments>() / (2 * size_of::<Task>());
const FLAGGED_PART_BYTES: usize = size_of::<Head>() + size_of::<Moves>();
const _: () = assert!(MAX_FLAGGED_GPUS * FLAGGED_PART_BYTES <= size_of::<Arguments>());

/// A schedule, in the form of the kernel that runs it.
#[derive(Default)]
pub(super) struct Program {
    /// For the flagged wire.
    moves: Moves,
    /// For the others.
    words: Vec<u32>,
    /// A copy of the words in pinned memory, once a launch has had no room for them.
    pinned: Option<u64>,
}

/// Launches one call for each of `ranks`, in one kernel.
///
/// Several ranks go together only when a group has put them on one stream, where the first would wait
/// forever for the second.
///
/// # Safety
/// The requests have been checked, and their buffers stay valid until the stream has run them.
#[inline]
pub(crate) unsafe fn launch_collectives<L: DerefMut<Target = Launcher>>(
    ranks: &mut [(L, &Request)],
    stream: RawStream,
) -> Result<()> {
    if ranks.len() > 1 {
        check_fit(ranks)?;
    }
    let room = size_of::<Arguments>() / 16 / ranks.len() * 16;
    let capture = ranks[0].0.gpu.capture(stream)?;
    let (mut blocks, mut kernel) = (0, Kernel::Collective);
    for index in 0..ranks.len() {
        let (launcher, request) = &mut ranks[index];
        kernel = launcher.pack(request, room, capture.is_none())?;
        let lanes = launcher.packed().lanes;
        launcher.approach(stream, capture, lanes)?;
        launcher.uses(request);
        blocks += lanes;
        if let ([(first, _), ..], [(launcher, _), ..]) = ranks.split_at_mut(index) {
            first.packer.push(&launcher.packer.arguments.0[..launcher.packer.used / 8]);
        }
    }
    let first @ Launcher { gpu, packer, .. } = &*ranks[0].0;
    gpu.launch(kernel, blocks, first.packed().threads, &packer.arguments, packer.used, stream)?;
    ranks.iter_mut().map(|(launcher, _)| launcher.order.after()).fold(Ok(()), Result::and)
}

/// Whether these ranks can share a kernel. With different calls they might not even need the same one.
fn check_fit<L: DerefMut<Target = Launcher>>(ranks: &[(L, &Request)]) -> Result<()> {
    if ranks.len() > MAX_PARTS {
        return Err(error!(InvalidUsage, "{} ranks cannot share one stream; {MAX_PARTS} can", ranks.len()));
    }
    let (first, request) = &ranks[0];
    let Some((other, theirs)) = ranks.iter().find(|(_, other)| other.call != request.call) else {
        return Ok(());
    };
    let [mine, theirs] = [request, theirs].map(|request| request.call.descriptor(first.calls));
    Err(first.setting.health.mismatch(Fault { peer: other.setting.rank, mine, theirs }))
}

impl Launcher {
    /// Packs this rank's part, in at most `room` bytes, for the kernel that it returns.
    #[inline]
    fn pack(&mut self, request: &Request, room: usize, counted: bool) -> Result<Kernel> {
        let compile =
            |schedule, wire| Program::new(&schedule, wire, &self.setting, &self.gpu, &self.first_lane);
        let plan = self.plans.find(&self.setting, &request.call, compile);
        let mapped = plan.wire == Wire::Mapped;
        let fallback = mapped.then(|| self.plans.fallback(&self.setting, &request.call, &plan, compile));
        (self.packer.used, self.calls) = (0, self.calls.wrapping_add(1));
        if plan.wire == Wire::Flagged {
            self.pack_moves(request, &plan, counted);
            return Ok(Kernel::Flagged);
        }

        let mut task = self.task(request, &plan, room >> u8::from(mapped), counted)?;
        task.fallback_word = task.head.words;
        let staged = |plan| self.task(request, &plan, room / 2, counted).map(|task| (task, plan));
        let fallback = fallback.map(staged).transpose()?;
        if let Some((fallback, _)) = &fallback {
            task.head.words += fallback.head.words;
            let shifts = self.windows.reach(&self.gpu, &self.setting, request)?;
            if shifts.is_none() && !std::mem::replace(&mut self.has_declined, true) {
                let (rank, call) = (self.setting.rank, request.call);
                tracing::info!(
                    "peers cannot reach the buffers of rank {rank} in {call}; such calls go through slots"
                );
            }
            (task.shifts, task.declines) = (shifts.unwrap_or_default(), shifts.is_none().into());
        }
        for (task, plan) in [(task, plan)].into_iter().chain(fallback) {
            self.packer.push(&[task]);
            if task.program == 0 {
                self.packer.push(&self.plans.get(&plan).words);
            }
        }
        Ok(Kernel::Collective)
    }

    /// The head of the part that was packed last.
    #[inline]
    fn packed(&self) -> &Head {
        bytemuck::from_bytes(&bytemuck::cast_slice(&self.packer.arguments.0)[..size_of::<Head>()])
    }

    #[inline]
    fn pack_moves(&mut self, request: &Request, plan: &Plan, counted: bool) {
        let lines = (plan.cut.share_bytes / 8).next_power_of_two();
        // A warp for the links, and if possible a thread for each line of each rank.
        let wanted = 32 + (lines * self.setting.topology.ranks()).next_multiple_of(32);
        let threads = self.gpu.max_threads(Kernel::Flagged).min(wanted as u32);
        self.packer.push(&[self.head(request, plan, FLAGGED_PART_BYTES, threads, counted)]);
        self.packer.push(&[Moves { shift: lines.trailing_zeros() as u8, ..self.plans.get(plan).moves }]);
    }

    /// The task for `plan`. Its program follows it if both fit in `room` bytes.
    #[inline]
    fn task(&mut self, request: &Request, plan: &Plan, room: usize, counted: bool) -> Result<Task> {
        let words = &self.plans.get(plan).words;
        let (program_words, bytes) = (words.len() as u32, size_of::<Task>() + size_of_val(&**words));
        let (program, bytes) =
            if bytes <= room { (0, bytes) } else { (self.pin_program(plan)?, size_of::<Task>()) };
        let (scalar, scalar_is_address) = match request.scalar {
            Scalar::Value(bytes) => (u64::from_le_bytes(bytes), 0),
            Scalar::At(address) => (address as u64, 1),
        };
        Ok(Task {
            head: self.head(request, plan, bytes, self.gpu.max_threads(Kernel::Collective), counted),
            program,
            bias: request.bias as u64,
            scratch: self.scratch.address(),
            scalar,
            slice_bytes: plan.cut.slice_bytes as u32,
            scratch_bytes: self.setting.sizing.scratch_bytes as u32,
            program_words,
            scalar_is_address,
            mapped: (plan.wire == Wire::Mapped).into(),
            shifts: [0; 2],
            declines: 0,
            fallback_word: 0,
        })
    }

    #[inline]
    fn head(
        &self,
        request: &Request,
        Plan { cut, .. }: &Plan,
        bytes: usize,
        threads: u32,
        counted: bool,
    ) -> Head {
        Head {
            words: bytes.div_ceil(8) as u32,
            lanes: cut.lanes as u32,
            state: self.state.address(),
            links: self.state.address() + STATE_BYTES as u64,
            link_count: self.first_lane.len() as u16,
            threads,
            status: self.status,
            count: request.call.count as u64,
            shape: request.call.shape(),
            ranks: self.setting.topology.ranks() as u32,
            counted: counted.into(),
            input: request.input as u64,
            output: request.output as u64,
            total_bytes: cut.total_bytes as u64,
            chunk_bytes: cut.chunk_bytes as u64,
            share_bytes: cut.share_bytes as u64,
        }
    }

    fn pin_program(&mut self, plan: &Plan) -> Result<u64> {
        let program = self.plans.get_mut(plan);
        if let Some(address) = program.pinned {
            return Ok(address);
        }
        let pages = Segment::private(size_of_val(&*program.words))
            .map_err(|cause| Error::system("map a schedule", cause))?;
        // SAFETY: the pages are new, and long enough.
        unsafe {
            pages.as_ptr().cast::<u32>().copy_from_nonoverlapping(program.words.as_ptr(), program.words.len())
        };
        Ok(*program.pinned.insert(self.links.pin(&Arc::new(pages))?))
    }
}

impl Program {
    fn new(schedule: &Schedule, wire: Wire, setting: &Setting, gpu: &Gpu, links: &[Link]) -> Self {
        if wire == Wire::Flagged {
            let moves = flagged::encode(schedule, setting.rank, links, setting.sizing.geometry);
            return Self { moves, ..Self::default() };
        }
        let peers: Vec<_> = links.iter().map(|link| link.peer as usize).collect();
        Self {
            words: program::encode(schedule, &peers, gpu.max_threads(Kernel::Collective)),
            ..Self::default()
        }
    }
}
