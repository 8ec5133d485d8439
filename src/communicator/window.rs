//! The registration of a window, by which GPU ranks in separate processes get the mapped wire.

use std::ops::Range;

use super::derive::Turn;
use super::{Communicator, Executor};
use crate::algorithms::Mapping;
use crate::device::gpu::{Coherence, Gpu, IpcHandle, Memory};
use crate::error::Result;
use crate::executor::gpu::Window;

/// An allocation, and where a window starts in it.
type Offer = Option<(IpcHandle, u64)>;

impl Communicator {
    /// A registration's place in the order of this rank's splits and windows. `None` if these ranks have no use
    /// for windows.
    pub(crate) fn window_turn(&self) -> Option<Turn> {
        (self.rank.window_mapping != Mapping::None).then(|| self.next_turn())
    }

    /// Lets peers work on `range` directly, and returns the window's number if it has one. All ranks call it,
    /// each with a buffer of its own.
    ///
    /// A range that cannot be shared is no error: calls on it go through slots.
    pub(crate) fn register_window(&self, turn: Turn, range: Range<u64>) -> Result<Option<u64>> {
        let (me, mapping) = (self.rank(), self.rank.window_mapping);
        let turn = turn.begin();
        let Executor::Gpu(launcher) = &self.rank.executor else { return Ok(None) };
        let (gpu, open) = {
            let launcher = launcher.lock();
            (launcher.gpu().clone(), launcher.open_windows())
        };
        let (offers, open): (Vec<Offer>, Vec<Vec<u64>>) =
            turn.all_gather(&(tolerate(me, gpu.export_range(&range)), open))?.into_iter().unzip();
        launcher.lock().close_windows(|number| open.iter().any(|open| open.contains(number)));

        let mut imports = Vec::new();
        let mut import = |(peer, offer): (usize, Offer)| {
            let (handle, offset) = offer.filter(|_| peer != me)?;
            imports.push(tolerate(peer, gpu.import(&handle, None))?);
            imports.last().map(|memory| memory.address().wrapping_add(offset))
        };
        let starts = turn.all_gather(&offers.into_iter().enumerate().map(&mut import).collect::<Vec<_>>())?;

        let shift = |peer: usize| Some((*starts[peer].get(me)?)?.wrapping_sub(range.start));
        let shifts: Option<Vec<_>> = (0..self.ranks()).filter(|&peer| peer != me).map(shift).collect();
        let shifts = shifts.and_then(|shifts| tolerate(me, upload(&gpu, &shifts)));
        Ok(Some(launcher.lock().add_window(Window { range, shifts, _imports: imports }, mapping)))
    }

    /// Waits for nobody. Peers keep their mappings until the next registration, or the communicator's end.
    pub(crate) fn release_window(&self, number: u64) {
        if let (Executor::Gpu(launcher), false) = (&self.rank.executor, self.rank.epoch.is_inherited()) {
            launcher.lock().release_window(number);
        }
    }
}

fn upload(gpu: &std::sync::Arc<Gpu>, words: &[u64]) -> Result<Memory> {
    let memory = gpu.allocate(size_of_val(words), Coherence::Device)?;
    memory.write(0, bytemuck::cast_slice(words)).map(|()| memory)
}

fn tolerate<T>(owner: usize, outcome: Result<T>) -> Option<T> {
    outcome
        .inspect_err(|why| tracing::info!("calls on a window of rank {owner} will go through slots: {why}"))
        .ok()
}
