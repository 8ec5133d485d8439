//! The launch of a collective: a task in the kernel's arguments, followed by its program.

use std::ops::DerefMut;
use std::sync::Arc;

use convoke_transports::Segment;

use super::layout::{STATE_BYTES, Task};
use super::{Launcher, announced, program};
use crate::device::gpu::{Arguments, Kernel, RawStream};
use crate::error::{Error, Result, error};
use crate::executor::plan::Plan;
use crate::request::{Request, Scalar};

/// A schedule for the kernel.
pub(super) struct Program {
    words: Vec<u32>,
    /// A copy in pinned memory, once a launch has had no room for it.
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
    let room = (size_of::<Arguments>() / 8 / ranks.len() * 8).checked_sub(size_of::<Task>());
    let room = room.ok_or_else(|| error!(InvalidUsage, "{} ranks cannot share one stream", ranks.len()))?;
    let capture = ranks[0].0.gpu.capture(stream)?;
    let mut blocks = 0;
    for index in 0..ranks.len() {
        let (launcher, request) = &mut ranks[index];
        launcher.prepare(request, room, capture.is_none())?;
        launcher.approach(stream, capture)?;
        blocks += launcher.blocks();
        if let ([(first, _), ..], [(launcher, _), ..]) = ranks.split_at_mut(index) {
            first.packer.push(&launcher.packer.arguments.0[..launcher.packer.used / 8]);
        }
    }
    let Launcher { gpu, packer, .. } = &*ranks[0].0;
    let counted = ranks
        .iter()
        .filter(|_| capture.is_none())
        .map(|(launcher, _)| (&*launcher.activity, launcher.blocks()));
    announced(counted, || {
        gpu.launch(Kernel::Collective, blocks, threads(gpu), &packer.arguments, packer.used, stream)
    })
}

fn threads(gpu: &crate::device::gpu::Gpu) -> u32 {
    static T: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    gpu.info().max_threads.min(*T.get_or_init(|| crate::executor::sizing::tune("T_THREADS", 512)) as u32)
}

impl Launcher {
    /// Packs the task, and its program too if that is at most `room` bytes.
    #[inline]
    fn prepare(&mut self, request: &Request, room: usize, counted: bool) -> Result<()> {
        let call = &request.call;
        let compile = |schedule| Program { words: program::encode(&schedule, &self.peers), pinned: None };
        let plan @ Plan { cut, wire, .. } = self.plans.find(&self.setting, call, compile);
        let pinned =
            if size_of_val(&*self.plans.get(&plan).words) > room { self.pin_program(&plan)? } else { 0 };
        let words = &self.plans.get(&plan).words;
        let inline = if pinned == 0 { &words[..] } else { &[] };
        let (scalar, scalar_is_address) = match request.scalar {
            Scalar::Value(bytes) => (u64::from_le_bytes(bytes), 0),
            Scalar::At(address) => (address as u64, 1),
        };
        let task = Task {
            words: (size_of::<Task>() + size_of_val(inline)).div_ceil(8) as u32,
            lanes: cut.lanes as u32,
            state: self.state.address(),
            links: self.state.address() + STATE_BYTES as u64,
            link_count: self.peers.len() as u32,
            threads: threads(&self.gpu),
            status: self.status,
            buffers: [request.input as u64, request.output as u64, request.bias as u64],
            scratch: self.scratch.address(),
            program: pinned,
            scalar,
            count: call.count as u64,
            total_bytes: cut.total_bytes as u64,
            chunk_bytes: cut.chunk_bytes as u64,
            share_bytes: cut.share_bytes as u64,
            slice_bytes: cut.slice_bytes as u32,
            scratch_bytes: self.setting.sizing.scratch_bytes as u32,
            shape: call.shape(),
            ranks: self.setting.topology.ranks() as u32,
            program_words: words.len() as u32,
            wire: wire as u32,
            counted: counted.into(),
            scalar_is_address,
        };
        self.packer.used = 0;
        self.packer.push(&[task]);
        self.packer.push(inline);
        Ok(())
    }

    /// The lanes of the task that was packed last.
    #[inline]
    fn blocks(&self) -> u32 {
        (self.packer.arguments.0[0] >> 32) as u32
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
