//! TCP as a [`Network`]: a connection for each channel.
//!
//! A kernel cannot use a socket, so a GPU rank has FIFOs in host memory, which proxies carry. A host rank reads and
//! writes its first lane and its routes itself, without a copy. Any further lanes are there for the proxies' sake.

use std::sync::Arc;

use convoke_transports::progress::Driven;
use convoke_transports::tcp::{Inbound, Outbound, Receiver, Sender};
use convoke_transports::{Carriers, Fifo, Geometry, Port, Segment};

use crate::call::Descriptor;
use crate::call::request::Route;
use crate::control::{Health, Member, Need};
use crate::device::gpu::host_pages;
use crate::error::{Error, Result};
use crate::executor::{Network, Path, Sizing};

/// The most threads that work on a process's connections.
const MAX_THREADS: usize = 8;

pub(super) struct Tcp {
    sizing: Sizing,
    /// The bus id of the rank's GPU.
    gpu: Option<String>,
    /// Absent if the rank drives all its connections itself.
    proxies: Option<(Arc<Carriers>, Driven)>,
}

impl Tcp {
    /// `cores` is the process's share of those of its host. The program keeps half of them.
    pub fn new(sizing: Sizing, gpu: Option<&str>, cores: usize, health: Arc<Health>) -> Result<Self> {
        let start = || -> Result<_> {
            let on_loss = move |peer, cause| health.severed(peer, &cause, Need::Unknown);
            let carriers = Carriers::new((cores / 2).clamp(1, MAX_THREADS), on_loss)
                .map_err(|cause| Error::system("watch a rank's connections", cause))?;
            let driven = Driven::new(carriers.clone());
            Ok((carriers, driven.map_err(|cause| Error::system("start the progress proxy", cause))?))
        };
        let proxies = (gpu.is_some() || sizing.has_copied_lanes).then(start).transpose()?;
        Ok(Self { sizing, gpu: gpu.map(str::to_owned), proxies })
    }

    /// The halves of a connection as they are, or if `is_carried` behind FIFOs of this geometry.
    fn path(
        &self,
        peer: usize,
        (sender, receiver): (Option<Sender>, Option<Receiver>),
        geometry: Geometry,
        is_carried: bool,
    ) -> Result<Path> {
        let Some((carriers, _)) = self.proxies.as_ref().filter(|_| is_carried) else {
            return Ok(Path::Socket { sender, receiver });
        };
        let bytes = 2 * geometry.port_bytes();
        let pages = match &self.gpu {
            Some(bus_id) => host_pages(bytes, bus_id),
            None => Segment::private(bytes).map(Arc::new),
        };
        let mine =
            Port { pages: pages.map_err(|cause| Error::system("map a network's slots", cause))?, offset: 0 };
        let theirs = Port { offset: geometry.port_bytes(), ..mine.clone() };
        let far_side = || Fifo::new(theirs.clone(), mine.clone(), geometry);
        if let Some(sender) = sender {
            carriers.add(peer, Box::new(Outbound::new(far_side(), sender)));
        }
        if let Some(receiver) = receiver {
            carriers.add(peer, Box::new(Inbound { fifo: far_side(), receiver }));
        }
        Ok(Path::Shared { mine, theirs })
    }
}

impl Network for Tcp {
    /// The lower rank dials, so a rank has made all its dials before it waits for any.
    fn open_lane(&self, member: &Member, peer: usize, lane: usize) -> Result<Path> {
        let socket = Arc::new(match member.rank() < peer {
            true => member.dial(peer, lane as u32)?,
            false => member.accept(peer, lane as u32)?,
        });
        let (sender, receiver) =
            (Sender::new(socket.clone()), Receiver::new(Box::new(move || Some(socket.clone()))));
        self.path(peer, (Some(sender), Some(receiver)), self.sizing.geometry, self.gpu.is_some() || lane > 0)
    }

    /// The sender dials, and the receiver takes the connection once it is there.
    fn open_route(&self, member: &Arc<Member>, route: Route, channel: usize) -> Result<Path> {
        let halves = if route.sends {
            (Some(Sender::new(Arc::new(member.dial(route.peer, channel as u32)?))), None)
        } else {
            let member = Arc::downgrade(member);
            let listener = move || member.upgrade()?.try_accept(route.peer, channel as u32).map(Arc::new);
            (None, Some(Receiver::new(Box::new(listener))))
        };
        self.path(route.peer, halves, self.sizing.transfer_geometry, self.gpu.is_some())
    }

    /// A caller has its own lane to copy.
    fn carry(&self) -> bool {
        false
    }

    fn wake(&self) {
        self.proxies.iter().for_each(|(_, driven)| driven.wake());
    }

    fn unsent(&self) -> Vec<(usize, Descriptor)> {
        self.proxies.iter().flat_map(|(carriers, _)| carriers.unsent()).collect()
    }
}
