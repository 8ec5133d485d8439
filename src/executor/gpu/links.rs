//! A GPU rank's links as its kernels see them, and all the memory that they point into.

use std::collections::BTreeMap;
use std::sync::Arc;

use convoke_transports::progress::Driven;
use convoke_transports::tcp::{Inbound, Outbound};
use convoke_transports::{Fifo, Geometry, Network, Port, Segment};

use super::layout::Link;
use crate::call::Descriptor;
use crate::control::{Health, Need};
use crate::device::gpu::{Gpu, Memory, host_pages};
use crate::error::{Error, Result};
use crate::executor::{DevicePort, Path};

/// Inboxes in device memory, by the rank that reads them.
pub(crate) type Inboxes = BTreeMap<usize, Arc<Memory>>;

pub(super) struct Links {
    rank: usize,
    gpu: Arc<Gpu>,
    health: Arc<Health>,
    /// Peers' memory is among these, so it lives until its last user lets go.
    pub inboxes: Inboxes,
    pinned: Vec<(Arc<Segment>, Memory)>,
    network: Option<(Arc<Network>, Driven)>,
}

impl Links {
    pub fn new(rank: usize, gpu: Arc<Gpu>, health: Arc<Health>) -> Self {
        Self { rank, gpu, health, inboxes: Inboxes::new(), pinned: Vec::new(), network: None }
    }

    /// Makes `path` something that a kernel can use.
    pub fn open(&mut self, peer: usize, path: Path, geometry: Geometry) -> Result<Link> {
        let (mine, theirs, flush) = match path {
            Path::Device { mine, theirs, flush } => {
                (self.hold(self.rank, mine), self.hold(peer, theirs), flush)
            }
            Path::Shared { mine, theirs } => (self.pin_port(&mine)?, self.pin_port(&theirs)?, None),
            Path::Socket { sender, receiver } => {
                let pages = host_pages(2 * geometry.port_bytes(), &self.gpu.info().identity.bus_id)
                    .map_err(|cause| Error::system("map a network's slots", cause))?;
                let mine = Port { pages, offset: 0 };
                let theirs = Port { offset: geometry.port_bytes(), ..mine.clone() };
                let (far_side, network) =
                    (|| Fifo::new(theirs.clone(), mine.clone(), geometry), self.network()?);
                if let Some(sender) = sender {
                    network.add(peer, Box::new(Outbound { fifo: far_side(), sender }));
                }
                if let Some(receiver) = receiver {
                    network.add(peer, Box::new(Inbound { fifo: far_side(), receiver }));
                }
                (self.pin_port(&mine)?, self.pin_port(&theirs)?, None)
            }
        };
        let (peer, depth, slot_bytes) = (peer as u16, geometry.depth as u16, geometry.slot_bytes as u32);
        Ok(Link { mine, theirs, flush: flush.unwrap_or(0), peer, depth, slot_bytes, ..Link::default() })
    }

    /// The address of `pages` for kernels.
    pub fn pin(&mut self, pages: &Arc<Segment>) -> Result<u64> {
        if let Some((_, memory)) = self.pinned.iter().find(|(known, _)| Arc::ptr_eq(known, pages)) {
            return Ok(memory.address());
        }
        let memory = self.gpu.pin(pages.clone())?;
        let address = memory.address();
        self.pinned.push((pages.clone(), memory));
        Ok(address)
    }

    /// Tells the progress proxy that a kernel is about to post.
    #[inline]
    pub fn expect_traffic(&self) {
        if let Some((_, driven)) = &self.network {
            driven.wake();
        }
    }

    /// What kernels have posted that has not left this process: for whom, and in which call.
    pub fn unsent(&self) -> impl Iterator<Item = (usize, Descriptor)> {
        self.network.iter().flat_map(|(network, _)| network.unsent())
    }

    fn pin_port(&mut self, port: &Port) -> Result<u64> {
        Ok(self.pin(&port.pages)? + port.offset as u64)
    }

    fn hold(&mut self, owner: usize, DevicePort { memory, offset }: DevicePort) -> u64 {
        self.inboxes.entry(owner).or_insert(memory).address() + offset as u64
    }

    fn network(&mut self) -> Result<Arc<Network>> {
        if let Some((network, _)) = &self.network {
            return Ok(network.clone());
        }
        let health = self.health.clone();
        let network = Network::new(move |peer, cause| health.severed(peer, &cause, Need::Unknown));
        let driven =
            Driven::new(network.clone()).map_err(|cause| Error::system("start the progress proxy", cause))?;
        self.network = Some((network.clone(), driven));
        Ok(network)
    }
}
