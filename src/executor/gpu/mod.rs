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
use crate::device::gpu::{Activity, Coherence, Gpu, Memory, RawStream};
use crate::error::Result;
use crate::request::Route;
use crate::status::Abort;

/// One GPU rank's device memory and plans.
pub(crate) struct Launcher {
    /// First, so that it retires before any memory goes to the driver proxy.
    activity: Arc<Activity>,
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
    order: Order,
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
            activity: Activity::new(state.clone()),
            status: links.pin(setting.health.status().pages())?,
            scratch: gpu.allocate(sizing.lanes * sizing.scratch_bytes, Coherence::Device)?,
            order: Order::new(&gpu)?,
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

    /// Whether every launch so far has ended, and all that it sent has left the process. Graphs aside.
    ///
    /// No kernel is left to report a peer that does not take such data, so asking again and again does.
    pub fn is_idle(&mut self) -> Result<bool> {
        let mut finished = [0; 8];
        if self.activity.launched() > 0 {
            self.state.read(0, &mut finished)?;
        }
        if u64::from_ne_bytes(finished) < self.activity.launched() {
            return Ok(false);
        }
        let on_fabric = self.setting.fabric.iter().flat_map(Fabric::unsent);
        let unsent: Vec<_> = self.links.unsent().chain(on_fabric).collect();
        self.reported.beat(self.setting.health.status(), &unsent);
        Ok(unsent.is_empty())
    }

    /// The GPU, if graphs may be replaying this rank's kernels there, which only it can tell.
    pub fn replayer(&self) -> Option<Arc<Gpu>> {
        self.order.has_captured().then(|| self.gpu.clone())
    }

    /// Readies the rank for a launch on `stream`.
    #[inline]
    fn approach(&mut self, stream: RawStream, capture: Option<u64>) -> Result<()> {
        self.links.expect_traffic();
        self.setting.fabric.iter().for_each(Fabric::wake);
        self.order.follow(&self.gpu, &self.activity, self.state.address(), stream, capture)
    }

    fn route_offset(&self, route: Route) -> usize {
        let sizing = &self.setting.sizing;
        STATE_BYTES
            + (sizing.lanes * self.first_lane.len() + route.index() * sizing.transfer_lanes)
                * size_of::<Link>()
    }
}

impl Drop for Launcher {
    /// A graph may be replayed before the driver proxy has closed the rank, and at exit that never happens.
    fn drop(&mut self) {
        self.setting.health.status().raise(Abort::Stop);
    }
}

/// Runs `launch` with each rank's `blocks` announced to the driver proxy, unless it is being captured.
#[inline]
fn announced<'a>(
    mut ranks: impl Iterator<Item = (&'a Activity, u32)>,
    launch: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let Some((activity, blocks)) = ranks.next() else { return launch() };
    let launching = activity.launching(blocks);
    announced(ranks, launch).inspect_err(|_| launching.cancel())
}
