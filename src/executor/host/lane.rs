//! One lane of a host rank: its collectives in order, each round by round and slice by slice.

use std::collections::VecDeque;

use convoke_transports::{Fifo, Segment};

use super::link::Link;
use super::mapped::MappedCall;
use super::slice::{Links, Operands, Slice, link};
use super::{Pass, Ticket};
use crate::call::Descriptor;
use crate::call::request::Request;
use crate::error::{Error, Result};
use crate::executor::Setting;
use crate::executor::plan::{Plan, Plans};
use crate::schedule::{Round, Schedule, Wire};

/// From this size for all ranks together, an output will have left the caches before anyone reads it, so it is
/// written past them.
const STREAMING_FROM: usize = 32 << 20;
/// The most of a message that is asked for ahead of its use.
const PREFETCHED_BYTES: usize = 1024;

pub(super) struct Lane {
    index: usize,
    links: Box<Links>,
    /// The ranks that it has links with.
    peers: Vec<usize>,
    has_sockets: bool,
    scratch: Segment,
    operands: Operands,
    mapping: MappedCall,
    runs: VecDeque<Run>,
}

/// A collective, and how far one lane has come in it.
pub(super) struct Run {
    ticket: Ticket,
    request: Request,
    plan: Plan,
    call: Descriptor,
    /// Bytes of the lane's share that have been through all rounds.
    done: usize,
    round: usize,
    /// Whether the round's messages have their places on the sockets.
    laid_out: bool,
}

impl Run {
    #[inline]
    pub fn new(ticket: Ticket, request: Request, plan: Plan, call: Descriptor) -> Self {
        Self { ticket, request, plan, call, done: 0, round: 0, laid_out: false }
    }

    /// Even an empty share goes through the rounds once, to compare descriptors.
    fn is_over(&self) -> bool {
        self.done > 0 && self.done >= self.plan.cut.share_bytes
    }
}

impl Lane {
    pub fn new(index: usize, setting: &Setting, pids: Option<Vec<u32>>) -> Result<Self> {
        let ranks = setting.topology.ranks();
        Ok(Self {
            index,
            links: (0..ranks).map(|_| None).collect(),
            peers: Vec::new(),
            has_sockets: false,
            scratch: Segment::private(setting.sizing.scratch_bytes)
                .map_err(|cause| Error::system("map scratch memory", cause))?,
            operands: Operands::new(ranks),
            mapping: MappedCall::new(ranks, pids),
            runs: VecDeque::with_capacity(1),
        })
    }

    pub fn attach(&mut self, peer: usize, link: Link) {
        self.has_sockets |= matches!(link, Link::Socket(_));
        self.links[peer] = Some(link);
        self.peers.push(peer);
    }

    #[inline]
    pub fn submit(&mut self, run: Run) {
        self.runs.push_back(run);
    }

    /// Whether all collectives before `ticket` have ended here.
    pub fn has_reached(&self, ticket: Ticket) -> bool {
        self.runs.front().is_none_or(|run| run.ticket >= ticket)
    }

    #[inline]
    pub fn advance(&mut self, setting: &Setting, plans: &mut Plans<Schedule>, pass: &mut Pass) -> Result<()> {
        'runs: while let Some(run) = self.runs.front_mut().filter(|run| !pass.holds_back(run.ticket)) {
            let call = run.call;
            if self.mapping.is_lost && run.plan.choice.wire == Wire::Mapped {
                run.plan = plans.fallback(setting, &run.request.call, 1, |schedule, _| schedule);
            }
            let rounds = &plans.get(&run.plan).rounds;
            while !run.is_over() {
                let (offset, bytes) = run.plan.cut.slice(self.index, run.done);
                let slice = Slice {
                    request: &run.request,
                    plan: &run.plan,
                    ranks: self.links.len(),
                    offset,
                    bytes,
                    scratch: self.scratch.as_ptr(),
                    peers: &[],
                    streams: run.plan.cut.total_bytes * self.links.len() >= STREAMING_FROM
                        && setting.topology.hosts() == 1,
                };
                if run.plan.choice.wire == Wire::Mapped {
                    // SAFETY: the buffers of a submitted request are valid until it ends.
                    if !unsafe {
                        self.mapping.advance(
                            &slice,
                            &rounds[0],
                            call,
                            &mut self.links,
                            &mut self.operands,
                            pass,
                        )
                    }? {
                        return Ok(());
                    }
                    if self.mapping.is_lost {
                        continue 'runs;
                    }
                    run.done = usize::MAX;
                    break;
                }
                while let Some(round) = rounds.get(run.round) {
                    if self.has_sockets && !std::mem::replace(&mut run.laid_out, true) {
                        slice.lay_out(round, &mut self.links);
                    }
                    // SAFETY: as above, and the round has been laid out.
                    if !unsafe { try_round(&slice, round, call, &mut self.links, &mut self.operands, pass) }?
                    {
                        if self.has_sockets {
                            flush(&mut self.links, &self.peers, call, pass);
                        }
                        return Ok(());
                    }
                    (run.round, run.laid_out) = (run.round + 1, false);
                }
                (run.round, run.done) = (0, run.done + run.plan.cut.slice_bytes);
                pass.watch.count_slice()?;
            }
            if setting.network.is_some() && !flush(&mut self.links, &self.peers, call, pass) {
                return Ok(());
            }
            pass.finish_part(run.ticket);
            pass.moved = true;
            self.runs.pop_front();
        }
        Ok(())
    }

    pub fn withdraw(&self) {
        self.mapping.withdraw(&self.links);
    }
}

/// Runs the round if all its links are ready.
///
/// # Safety
/// The slice's buffers are valid, and its messages on sockets have been laid out.
#[inline]
unsafe fn try_round(
    slice: &Slice<'_>,
    round: &Round,
    call: Descriptor,
    links: &mut Links,
    operands: &mut Operands,
    pass: &mut Pass,
) -> Result<bool> {
    let mut ready = true;
    for &peer in &round.sends {
        ready &= link(links, peer).has_room(peer, call, slice.is_inline(), pass);
    }
    // With more senders, this would hold up those that are still writing.
    if !slice.is_inline() && slice.bytes <= PREFETCHED_BYTES && round.receives.len() == 1 {
        fifos(links, &round.receives).for_each(|fifo| fifo.expect(slice.bytes));
    }
    for &peer in &round.receives {
        // SAFETY: passed on from the caller.
        ready &= unsafe { link(links, peer).has_arrived(peer, call, pass) }?;
    }
    if !ready {
        return Ok(false);
    }
    let fans_out = round.sends.len() > 1;
    if fans_out {
        let bytes = if slice.is_inline() { 0 } else { slice.bytes.min(PREFETCHED_BYTES) };
        fifos(links, &round.sends).for_each(|fifo| fifo.prepare(slice.is_inline(), bytes));
    }
    for step in &round.steps {
        // SAFETY: the FIFOs were just found ready.
        unsafe { slice.run(round, step, links, operands) };
    }
    if fans_out && !slice.is_inline() {
        fifos(links, &round.sends).for_each(|fifo| fifo.prepare(true, 0));
    }
    for &peer in &round.sends {
        let bytes = (!slice.is_inline()).then(|| round.positions(peer) * slice.stride_with(round, peer));
        // SAFETY: passed on from the caller.
        unsafe { link(links, peer).post(peer, call, bytes, pass) };
    }
    round.receives.iter().for_each(|&peer| link(links, peer).consume());
    pass.moved = true;
    Ok(true)
}

#[inline]
fn fifos<'a>(links: &'a Links, peers: &'a [usize]) -> impl Iterator<Item = &'a Fifo> {
    peers.iter().filter_map(|&peer| links[peer].as_ref()?.fifo())
}

/// Pushes on what sockets still hold of earlier rounds. Returns whether all of it has left.
fn flush(links: &mut Links, peers: &[usize], call: Descriptor, pass: &mut Pass) -> bool {
    peers.iter().filter(|&&peer| !link(links, peer).is_flushed(peer, call, pass)).count() == 0
}
