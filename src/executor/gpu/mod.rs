//! The executor of GPU ranks: it turns calls into kernel launches, and never waits for a peer.
//!
//! All that changes from call to call on the device (counters, flags, the sequence) stays there, so a launch
//! can be captured in a graph and replayed.

mod collective;
mod flagged;
mod layout;
mod links;
mod order;
mod program;
mod transfer;
mod windows;

use std::sync::Arc;

use convoke_transports::fabric::Fabric;

use self::collective::Program;
pub(crate) use self::collective::launch_collectives;
use self::layout::{Link, Packer, STATE_BYTES};
pub(crate) use self::layout::{MAX_LANES, MAX_LINKS};
use self::links::Links;
use self::order::Order;
pub(crate) use self::transfer::launch_transfers;
pub(crate) use self::windows::Window;
use self::windows::Windows;
use super::plan::Plans;
use super::reported::Reported;
use super::{Paths, Setting};
use crate::device::gpu::{Coherence, Gpu, Memory, RawStream};
use crate::error::Result;
use crate::request::{Request, Route, Scalar};
use crate::status::Abort;

/// One GPU rank's device memory and plans.
pub(crate) struct Launcher {
    /// First, so that the rank retires before any of its memory is dropped.
    pub order: Order,
    setting: Arc<Setting>,
    gpu: Arc<Gpu>,
    /// The `State`; the collectives' links by lane, then peer; the transfers' links by route, then lane.
    state: Arc<Memory>,
    status: u64,
    scratch: Memory,
    /// The collectives' links in lane 0, as they were at the start.
    first_lane: Vec<Link>,
    has_route: Vec<bool>,
    links: Links,
    /// The waits of data that [`is_idle`](Self::is_idle) has found unsent.
    reported: Reported,
    plans: Plans<Program>,
    windows: Windows,
    /// Whether the log has said that peers could not reach its buffers.
    has_declined: bool,
    /// The collectives made so far, for an error to number. The device also counts replays.
    calls: u32,
    packer: Box<Packer>,
}

impl Launcher {
    /// `peers` are in order of rank.
    pub fn new(
        setting: Arc<Setting>,
        gpu: Arc<Gpu>,
        peers: Vec<(usize, Paths)>,
        routes: Vec<(Route, Paths)>,
    ) -> Result<Self> {
        let (sizing, route_count) = (setting.sizing, setting.topology.ranks() * Route::KINDS);
        let mut links = Links::new(gpu.clone(), setting.health.clone());
        let (link_count, first_route) = (peers.len(), sizing.lanes * peers.len());
        let mut table = vec![Link::default(); first_route + route_count * sizing.transfer_lanes];
        for (index, (peer, paths)) in peers.into_iter().enumerate() {
            for (lane, path) in paths.into_iter().enumerate() {
                table[lane * link_count + index] = links.open(peer, path, sizing.geometry)?;
            }
        }
        let mut has_route = vec![false; route_count];
        for (route, paths) in routes {
            has_route[route.index()] = true;
            for (link, path) in
                table[first_route + route.index() * sizing.transfer_lanes..].iter_mut().zip(paths)
            {
                *link = links.open(route.peer, path, sizing.transfer_geometry)?;
            }
        }
        let state = Arc::new(gpu.allocate(STATE_BYTES + size_of_val(&*table), Coherence::Device)?);
        state.write(STATE_BYTES, bytemuck::cast_slice(&table))?;
        Ok(Self {
            status: links.pin(setting.health.status().pages())?,
            scratch: gpu.allocate(sizing.lanes * sizing.scratch_bytes, Coherence::Device)?,
            order: Order::new(state.clone(), setting.health.status())?,
            first_lane: table[..link_count].to_vec(),
            windows: Windows::default(),
            reported: Reported::new(setting.topology.ranks()),
            has_declined: false,
            calls: 0,
            plans: Plans::new(),
            packer: Packer::new(),
            setting,
            gpu,
            state,
            has_route,
            links,
        })
    }

    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    /// The device memory that is this rank's own.
    pub fn allocated_bytes(&self) -> usize {
        self.state.size() + self.scratch.size() + self.links.allocated_bytes()
    }

    pub fn has_route(&self, route: Route) -> bool {
        self.has_route[route.index()]
    }

    pub fn add_route(&mut self, route: Route, paths: Paths) -> Result<()> {
        let geometry = self.setting.sizing.transfer_geometry;
        let links = paths
            .into_iter()
            .map(|path| self.links.open(route.peer, path, geometry))
            .collect::<Result<Vec<_>>>()?;
        self.state.write(self.route_offset(route), bytemuck::cast_slice(&links))?;
        self.has_route[route.index()] = true;
        Ok(())
    }

    /// Whether every launch and replay so far has ended, and all that it sent has left the process.
    ///
    /// No kernel is left to report a peer that does not take such data, so asking again and again does.
    pub fn is_idle(&mut self) -> Result<bool> {
        if !self.order.is_finished()? {
            return Ok(false);
        }
        let on_fabric = self.setting.fabric.iter().flat_map(Fabric::unsent);
        let unsent: Vec<_> = self.links.unsent().chain(on_fabric).collect();
        self.reported.beat(self.setting.health.status(), &unsent);
        Ok(unsent.is_empty())
    }

    /// Readies the rank for a launch on `stream`, in which it has `blocks` blocks.
    #[inline]
    fn approach(&mut self, stream: RawStream, capture: Option<u64>, blocks: u32) -> Result<()> {
        self.links.expect_traffic();
        self.setting.fabric.iter().for_each(Fabric::wake);
        self.order.before(stream, capture, blocks)
    }

    /// Names the buffers of a call in the launch that has been approached.
    #[inline]
    fn uses(&self, request: &Request) {
        let (inputs, outputs) = request.blocks(self.setting.rank, self.setting.topology.ranks());
        let uses = |start: *const u8, len: usize| self.order.uses(start as u64..start as u64 + len as u64);
        uses(request.input, inputs * request.call.bytes());
        uses(request.output, outputs * request.call.bytes());
        if !request.bias.is_null() {
            uses(request.bias, outputs * request.call.bytes());
        }
        if let Scalar::At(address) = request.scalar {
            uses(address, request.call.data_type.size());
        }
    }

    fn route_offset(&self, route: Route) -> usize {
        let sizing = &self.setting.sizing;
        STATE_BYTES
            + (sizing.lanes * self.first_lane.len() + route.index() * sizing.transfer_lanes)
                * size_of::<Link>()
    }
}

impl Drop for Launcher {
    /// Every later replay finds the abort word raised, and does nothing.
    fn drop(&mut self) {
        self.setting.health.status().raise(Abort::Stop);
    }
}
