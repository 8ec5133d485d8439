//! The executor of GPU ranks: it turns calls into kernel launches, and never waits for a peer.
//!
//! All that changes from call to call on the device (counters, flags, the sequence) stays there, so a launch
//! can be captured in a graph and replayed.

mod calls;
mod flagged;
mod launch;
mod layout;
mod links;
mod list;
mod memo;
mod offer;
mod order;
mod outline;
mod part;
mod program;
mod stamp;
mod suspend;
mod transfer;
mod windows;

use std::sync::Arc;

use self::flagged::FlaggedGroup;
pub(crate) use self::launch::launch;
use self::layout::{Link, STATE_BYTES};
pub(crate) use self::layout::{MAX_LANES, MAX_LINKS};
pub(crate) use self::links::Inboxes;
use self::links::Links;
use self::list::List;
use self::memo::Memo;
use self::offer::Offer;
use self::order::{Opening, Order};
pub(crate) use self::part::{Part, Target};
use self::suspend::Offloaded;
pub(crate) use self::windows::Window;
use self::windows::Windows;
use super::plan::Plans;
use super::reported::Reported;
use super::{Outboxes, Paths, Setting};
use crate::call::request::Route;
use crate::call::{SENDS, is_transfer};
use crate::device::gpu::{Coherence, Gpu, Memory};
use crate::error::Result;
use crate::status::Abort;

/// One GPU rank's device memory and plans.
pub(crate) struct Launcher {
    /// First, so that the rank retires before any of its memory is dropped.
    pub order: Order,
    setting: Arc<Setting>,
    gpu: Arc<Gpu>,
    /// The `State`; the collectives' links by lane, then peer; the transfers' links by route, then lane.
    state: Arc<Memory>,
    scratch: Memory,
    /// For the inputs of an all-to-all in place.
    staging: Vec<Memory>,
    /// The rank as kernels see it.
    layout: layout::Rank,
    /// The ranks behind the collectives' links.
    peers: Vec<usize>,
    has_route: Vec<bool>,
    links: Links,
    /// Present while the rank is suspended.
    offloaded: Option<Offloaded>,
    /// The waits of data that [`is_idle`](Self::is_idle) has found unsent.
    reported: Reported,
    plans: Plans<Vec<u64>>,
    offers: Memo<Offer>,
    flagged_groups: Memo<FlaggedGroup>,
    windows: Windows,
    /// Whether the log has said that peers could not reach its buffers.
    has_declined: bool,
    /// Where kernels find the ring of its trace.
    ring: Option<u64>,
    /// Absent only during a launch.
    list: Option<Box<List>>,
}

impl Launcher {
    /// `peers` are in order of rank.
    pub fn new(
        setting: Arc<Setting>,
        gpu: Arc<Gpu>,
        peers: Vec<(usize, Paths)>,
        routes: Vec<(Route, Paths)>,
        outboxes: &Outboxes,
    ) -> Result<Self> {
        let (sizing, route_count) = (setting.sizing, setting.topology.ranks() * Route::KINDS);
        let mut links = Links::new(setting.rank, gpu.clone());
        let (link_count, first_route) = (peers.len(), sizing.lanes * peers.len());
        let mut table = vec![Link::default(); first_route + route_count * sizing.transfer_lanes];
        let ranks = peers.iter().map(|(peer, _)| *peer).collect();
        let pin_outbox =
            |links: &mut Links, rank| outboxes.get(&rank).map_or(Ok(0), |pages| links.pin(pages));
        for (index, (peer, paths)) in peers.into_iter().enumerate() {
            let first_outbox = pin_outbox(&mut links, peer)?;
            for (lane, path) in paths.into_iter().enumerate() {
                let outbox = first_outbox + (lane * sizing.outbox_bytes()) as u64;
                table[lane * link_count + index] =
                    Link { outbox, ..links.open(peer, path, sizing.geometry)? };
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
        let scratch = gpu.allocate(sizing.lanes * sizing.scratch_bytes, Coherence::Device)?;
        let layout = layout::Rank {
            state: state.address(),
            status: links.pin(setting.health.status().pages())?,
            links: state.address() + STATE_BYTES as u64,
            scratch: scratch.address(),
            outbox: pin_outbox(&mut links, setting.rank)?,
            scratch_bytes: sizing.scratch_bytes as u32,
            outbox_bytes: sizing.outbox_bytes() as u32,
            lines_at: sizing.geometry.lines_at() as u32,
            line_bytes: sizing.geometry.line_bytes as u32,
            rank: setting.rank as u16,
            ranks: setting.topology.ranks() as u16,
            link_count: link_count as u16,
            spare: 0,
        };
        Ok(Self {
            scratch,
            layout,
            ring: setting.trace.as_ref().map(|trace| links.pin(trace.ring.pages())).transpose()?,
            staging: Vec::new(),
            order: Order::new(state.clone(), setting.health.status(), setting.network.is_some())?,
            peers: ranks,
            windows: Windows::default(),
            reported: Reported::new(setting.topology.ranks()),
            has_declined: false,
            offloaded: None,
            plans: Plans::new(),
            offers: Memo::new(),
            flagged_groups: Memo::new(),
            list: Some(List::new()),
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
        let mut unsent = self.setting.network.as_ref().map_or(Vec::new(), |network| network.unsent());
        unsent.iter_mut().filter(|(_, call)| is_transfer(*call)).for_each(|(_, call)| call[1] |= SENDS);
        self.reported.beat(self.setting.health.status(), &unsent);
        Ok(unsent.is_empty())
    }

    /// Readies the rank for a launch of `blocks` blocks, as [`Order::before`] does.
    #[inline]
    fn approach(
        &mut self,
        Target { stream, capture }: Target,
        blocks: u32,
        may_open: bool,
    ) -> Result<Opening> {
        self.setting.network.iter().for_each(|network| network.wake());
        self.order.before(stream, capture, blocks, may_open)
    }

    fn route_offset(&self, route: Route) -> usize {
        let sizing = &self.setting.sizing;
        STATE_BYTES
            + (sizing.lanes * self.peers.len() + route.index() * sizing.transfer_lanes) * size_of::<Link>()
    }
}

impl Drop for Launcher {
    /// Every later replay finds the abort word raised, and does nothing.
    fn drop(&mut self) {
        self.setting.health.status().raise(Abort::Stop);
    }
}
