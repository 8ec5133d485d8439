//! Test data over a link between two GPUs. One end writes, both meet on the host, and the other end
//! checks: no kernel waits for another.

use std::sync::Arc;
use std::time::{Duration, Instant};

use convoke_transports::{Backoff, Segment};

use crate::bootstrap::Health;
use crate::config::Config;
use crate::device::gpu::{Gpu, Memory};
use crate::error::{Error, Result, error};
use crate::executor::DevicePort;

/// The test data goes to the end of a region, and is wiped afterwards.
const WORDS: usize = 32;
const BYTES: usize = WORDS * size_of::<u64>();

/// A test kernel takes microseconds, once the program's own kernels have left it room.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// One rank's end of its links' tests.
pub(super) struct LinkTest<'a> {
    gpu: &'a Arc<Gpu>,
    health: &'a Health,
    rank: usize,
    /// Of the test data in a region.
    offset: usize,
    patience: Duration,
    /// Where a kernel puts what it has read.
    seen: Memory,
}

impl<'a> LinkTest<'a> {
    pub fn new(
        gpu: &'a Arc<Gpu>,
        health: &'a Health,
        config: &Config,
        rank: usize,
        region_bytes: usize,
    ) -> Result<Self> {
        let pages = Segment::private(BYTES).map_err(|cause| Error::system("map a page", cause))?;
        // This must run out before the peers' deadline does, since it knows the cause.
        let patience = LONGEST_WAIT.min(config.start_up() / 2);
        Ok(Self {
            gpu,
            health,
            rank,
            offset: region_bytes - BYTES,
            patience,
            seen: gpu.pin(Arc::new(pages))?,
        })
    }

    /// Writes to `peer`'s region and flush register, as the collectives will.
    pub fn write(&self, peer: usize, theirs: &DevicePort, flush: Option<u64>) -> Result<()> {
        self.gpu.probe(None, self.address(theirs), WORDS, seed(self.rank, peer), flush)?;
        self.finish(peer)
    }

    /// Whether a kernel finds what `peer` wrote.
    pub fn has_arrived(&self, peer: usize, mine: &DevicePort) -> Result<bool> {
        self.gpu.probe(Some(self.address(mine)), self.seen.address(), WORDS, 0, None)?;
        self.finish(peer)?;
        let mut words = [0u64; WORDS];
        self.seen.read(0, bytemuck::cast_slice_mut(&mut words))?;
        mine.memory.write(mine.offset + self.offset, &[0; BYTES])?;
        Ok(words.into_iter().eq((seed(peer, self.rank)..).take(WORDS)))
    }

    /// A kernel that is stuck holds our stream for good, so there is no falling back from that.
    fn finish(&self, peer: usize) -> Result<()> {
        let (deadline, mut backoff) = (Instant::now() + self.patience, Backoff::default());
        while !self.gpu.is_idle(self.gpu.own_stream())? {
            self.health.check()?;
            if Instant::now() >= deadline {
                return Err(error!(
                    Timeout,
                    "the GPU of rank {} has not finished testing its link to rank {peer} after {:?}; \
                     NCCL_P2P_DISABLE=1 does without peer access",
                    self.rank,
                    self.patience
                ));
            }
            backoff.rest(LONGEST_SLEEP);
        }
        Ok(())
    }

    fn address(&self, port: &DevicePort) -> u64 {
        port.memory.address() + (port.offset + self.offset) as u64
    }
}

/// The first word of the test data, which differs by link and direction.
fn seed(from: usize, to: usize) -> u64 {
    0x5eed << 48 | (from as u64) << 32 | (to as u64) << 16
}
