//! Work on a communicator that may wait for peers, when its caller must not: in a group, where one thread may
//! go on to the peers' part, and on a non-blocking communicator. A communicator's tasks run in their order.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use convoke_proxy::Epoch;
use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::comm::Comm;
use super::group;
use crate::error::{Error, Result, error};

/// Work that a proxy has been given.
#[derive(Clone)]
pub(super) struct Task {
    outcome: Arc<OnceLock<Result<()>>>,
    /// Disconnects when the work has ended, and has let go of the communicator.
    running: Receiver<()>,
    epoch: Epoch,
}

/// Does `work` now, or starts it for the end of the open group to wait for.
pub(super) fn run(comm: Arc<Comm>, work: impl FnOnce(&Comm) -> Result<()> + Send + 'static) -> Result<()> {
    if group::is_open() {
        return Task::start(&comm, work).map(group::wait_at_end);
    }
    comm.wait_for_tasks();
    work(&comm)
}

impl Task {
    pub fn start(comm: &Arc<Comm>, work: impl FnOnce(&Comm) -> Result<()> + Send + 'static) -> Result<Self> {
        let (lasts, running) = crossbeam_channel::bounded(0);
        let task = Self { outcome: Arc::default(), running, epoch: Epoch::now() };
        let mut latest = comm.latest_task.lock();
        let (earlier, outcome, comm) = (latest.clone(), task.outcome.clone(), comm.clone());
        let body = move |_: &_| {
            let _ = earlier.map(|earlier| earlier.wait());
            outcome.get_or_init(|| work(&comm));
            drop((comm, lasts));
        };
        // An abort, and exit, fail the rank. That ends this proxy's waits, so it needs no waking.
        convoke_proxy::spawn("convoke-task", || (), body)
            .map_err(|cause| Error::system("start a thread", cause))?;
        Ok(latest.insert(task).clone())
    }

    /// The outcome, if it comes within `patience`.
    pub fn poll(&self, patience: Duration) -> Option<Result<()>> {
        if self.epoch.is_inherited() {
            return Some(self.epoch.check().map_err(Error::from));
        }
        let has_ended = self.running.recv_timeout(patience) == Err(RecvTimeoutError::Disconnected);
        has_ended
            .then(|| self.outcome.get().cloned().unwrap_or_else(|| Err(error!(Internal, "a task panicked"))))
    }

    pub fn wait(&self) -> Result<()> {
        loop {
            if let Some(outcome) = self.poll(Duration::MAX) {
                return outcome;
            }
        }
    }
}
