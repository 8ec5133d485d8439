//! Keeps a rank's launches in order when its caller changes streams. They share FIFOs, so they must not
//! overlap.
//!
//! An event after every launch would do it, at about the cost of a second launch. Instead blocks count
//! themselves out, and only a change of stream pays: for a one-thread kernel that waits for the count. That
//! also needs nothing of the old stream, which may be gone.

use std::thread::{self, ThreadId};

use crate::device::gpu::{Activity, Arguments, Event, Gpu, Kernel, RawStream};
use crate::error::Result;

pub(super) struct Order {
    event: Event,
    /// The stream of the last launch, with its thread if the handle means another stream on each.
    launched_on: Option<(RawStream, Option<ThreadId>)>,
    /// The capture and the stream of the last captured launch.
    captured_on: Option<(u64, RawStream)>,
}

impl Order {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { event: gpu.event()?, launched_on: None, captured_on: None })
    }

    /// Makes what is next on `stream` follow the rank's earlier launches, or those of the same capture.
    #[inline]
    pub fn follow(
        &mut self,
        gpu: &Gpu,
        activity: &Activity,
        state: u64,
        stream: RawStream,
        capture: Option<u64>,
    ) -> Result<()> {
        if let Some(capture) = capture {
            activity.mark_captured();
            return match self.captured_on.replace((capture, stream)) {
                Some((same, earlier)) if same == capture => self.join(earlier, stream),
                _ => Ok(()),
            };
        }
        let here = (stream, stream.is_per_thread().then(|| thread::current().id()));
        if self.launched_on.is_some_and(|earlier| earlier != here) {
            let mut arguments = Arguments([0; _]);
            arguments.0[..2].copy_from_slice(&[state, activity.launched()]);
            gpu.launch(Kernel::Wait, 1, 1, &arguments, 16, stream)?;
        }
        self.launched_on = Some(here);
        Ok(())
    }

    pub fn has_captured(&self) -> bool {
        self.captured_on.is_some()
    }

    /// Makes what is next on `later` follow what is on `earlier` now.
    pub fn join(&self, earlier: RawStream, later: RawStream) -> Result<()> {
        if earlier == later {
            return Ok(());
        }
        self.event.record(earlier)?;
        self.event.hold(later)
    }
}
