//! A network plugin of NCCL's or RCCL's as a [`Network`].
//!
//! Each rank starts the plugin, takes a card near its GPU, and trades test data with its peers. The slots are on the
//! GPU where the card reaches it. If that test fails anywhere, all ranks try again with host memory.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use convoke_proxy::Fd;
use convoke_transports::plugin::{Arena, Card, Connections, Ends, Host, Library, Net, TEST_GEOMETRY};
use convoke_transports::polled::Observer;
use convoke_transports::{Fifo, Geometry, Nearness, whole_pages};

use super::Opened;
use super::trial::{Setback, Trial, Witness};
use crate::call::Descriptor;
use crate::call::request::Route;
use crate::communicator::Transport;
use crate::config::GpuReach;
use crate::control::Member;
use crate::device::gpu::{Coherence, Gpu, Memory, Vendor};
use crate::error::{Error, Result, error};
use crate::executor::{Network, Path};

/// The GPU memory for the slots of sends and receives. Allocating more while kernels wait could deadlock.
const ROUTES_BYTES: usize = 32 << 20;
/// Each try dials with numbers of its own, above TCP's, so that none takes a connection that was meant for another.
const NUMBERS_PER_TRY: u32 = 256;

struct Plugin {
    connections: Connections,
    /// What is added to a channel's number when it is dialled.
    first_number: u32,
    /// The slots on the GPU. Kernels may use them after the connections have failed.
    memory: Option<Arc<Memory>>,
}

/// The rank, as its connections see it.
struct Rank {
    witness: Witness,
    gpu: Option<Arc<Gpu>>,
    numbers: Range<u32>,
}

pub(super) fn open(trial: &Trial<'_>) -> Result<Opened, Setback> {
    let found = start(trial);
    let config = trial.config;
    let is_wanted = found.is_ok()
        || config.plugins.as_ref().is_some_and(|names| !names.eq_ignore_ascii_case("none"))
        || config.network.is_some() && !["IB", "Socket"].iter().any(|name| config.asks_for_network(name));
    let is_wanted = trial.gather(&(is_wanted && !config.asks_for_network("Socket")))?.contains(&true);
    let ((library, net, card), summaries) =
        match trial.agree(found, |(it, _, card)| (it.name(), card.megabits_per_second)) {
            Err(Setback::Failed(why)) if !is_wanted => return Err(Setback::Absent(why)),
            outcome => outcome.map_err(|setback| setback.within("no network plugin can be used"))?,
        };
    let name = library.name();
    if let Some(other) = summaries.iter().position(|(name, _)| *name != summaries[0].0) {
        let (first, second) = (&summaries[0].0, &summaries[other].0);
        return Err(Setback::Failed(format!(
            "rank 0 has the network plugin {first}, and rank {other} has {second}"
        )));
    }

    let (partners, on_gpu) = (trial.partners()?, reaches_gpu(trial, &card));
    let any_on_gpu = trial.gather(&on_gpu)?.contains(&true);
    let network = match connect(trial, Ok(net), &card, &partners, on_gpu, 1) {
        Err(Setback::Failed(why)) if any_on_gpu => {
            let second = connect(
                trial,
                on_device(trial.gpu, || Net::start(library, !trial.key)),
                &card,
                &partners,
                false,
                2,
            );
            if second.is_ok() && trial.member.rank() == 0 {
                tracing::warn!(
                    "the network plugin {name} goes through host memory, since GPU memory failed its test: {why}"
                );
            }
            second
        }
        outcome => outcome,
    };
    Ok(Opened {
        network: Box::new(
            network.map_err(|setback| setback.within(&format!("the network plugin {name} failed")))?,
        ),
        transport: Transport::Plugin,
        sizing: trial.sizing,
        megabits_per_second: summaries.iter().map(|(_, speed)| *speed).filter(|&speed| speed > 0).min(),
    })
}

/// The first plugin that the settings allow and that starts, and its best card.
fn start(trial: &Trial<'_>) -> io::Result<(Library, Net, Card)> {
    let config = trial.config;
    let prefixes: &[&str] = match trial.gpu.map(|gpu| gpu.info().vendor) {
        Some(Vendor::Cuda) => &["libnccl-net"],
        Some(Vendor::Hip) => &["librccl-net", "libnccl-net"],
        None => &["libnccl-net", "librccl-net"],
    };
    let names = match &config.plugins {
        Some(names) if names.eq_ignore_ascii_case("none") => {
            return Err(io::Error::other("NCCL_NET_PLUGIN is none"));
        }
        Some(names) => names.split(',').map(|name| Some(name.trim())).collect(),
        None if !config.fabric && config.network.is_none() => {
            return Err(io::Error::other("NCCL_IB_DISABLE is set"));
        }
        None => vec![None],
    };
    let start = |name| {
        let library = Library::find(name, prefixes)?;
        if let Some(wanted) = config.network.as_ref().filter(|_| !config.asks_for_network(&library.name())) {
            return Err(io::Error::other(format!(
                "NCCL_NET is {wanted:?}, and the plugin is {:?}",
                library.name()
            )));
        }
        let net = Net::start(library.clone(), trial.key)?;
        let card = trial.choose_card(net.cards()?, |card| card.bus_id.as_deref());
        Ok((library, net, card.ok_or_else(|| io::Error::other("it has found no card"))?))
    };
    let mut failures = Vec::new();
    for name in names {
        match on_device(trial.gpu, || start(name)) {
            Ok(started) => return Ok(started),
            Err(cause) => failures.push(cause.to_string()),
        }
    }
    Err(io::Error::other(failures.join("; ")))
}

/// Through the CPU, a card's reads of GPU memory are often slower than the way through host memory.
fn reaches_gpu(trial: &Trial<'_>, card: &Card) -> bool {
    let nearness = card.bus_id.as_ref().zip(trial.bus_id()).and_then(|(card, gpu)| Nearness::of(card, gpu));
    let is_near_enough = match trial.config.gpu_reach {
        GpuReach::Never => false,
        GpuReach::UnderOneSwitch => nearness.is_none_or(Nearness::shares_switch),
        GpuReach::Anywhere => true,
    };
    card.reaches_gpu && is_near_enough && trial.gpu.is_some_and(|gpu| gpu.has_coherent_memory())
}

/// Connects the collectives' channels, and tests the path to each partner.
fn connect(
    trial: &Trial<'_>,
    net: io::Result<Net>,
    card: &Card,
    partners: &[usize],
    on_gpu: bool,
    attempt: u32,
) -> Result<Plugin, Setback> {
    let (plan, first_number) = (trial.plan(trial.sizing), attempt * NUMBERS_PER_TRY);
    let numbers = first_number..first_number + plan.channels as u32 + 1;
    let rank =
        Arc::new(Rank { witness: Witness::new(trial.health, unusable), gpu: trial.gpu.cloned(), numbers });
    let lanes: Vec<_> =
        trial.peers.iter().flat_map(|&peer| (0..plan.lanes).map(move |lane| (peer, lane))).collect();
    let tests: Vec<_> = partners.iter().map(|&peer| (peer, plan.channels)).collect();

    let prepare = || {
        let both_ways = |geometry: Geometry| 2 * whole_pages(geometry.depth * geometry.slot_bytes);
        let bytes = lanes.len() * both_ways(trial.sizing.geometry) + tests.len() * both_ways(TEST_GEOMETRY);
        let allocate =
            |gpu: &Arc<Gpu>| gpu.allocate(whole_pages(bytes + ROUTES_BYTES), Coherence::System).map(Arc::new);
        let memory = trial.gpu.filter(|_| on_gpu).map(allocate).transpose().map_err(io::Error::other)?;
        let arena = memory.as_ref().map(|memory| Arena {
            address: memory.address(),
            len: memory.size(),
            dma_buf: card.takes_dma_buf.then(|| memory.dma_buf()).flatten(),
            owner: memory.clone(),
        });
        Ok(Plugin {
            connections: Connections::new(net?, card, plan, arena, rank.clone())?,
            first_number,
            memory,
        })
    };
    let (plugin, _) = trial.agree(prepare(), |_| ())?;

    let prove = || {
        let open = |&(peer, number): &(usize, usize)| {
            plugin.open(trial.member, peer, number, true).map_err(io::Error::other)
        };
        let mut probes = Vec::new();
        for test in &tests {
            probes.push(Probe::send(open(test)?, plugin.memory.as_deref(), pattern(trial, plan.rank))?);
        }
        lanes.iter().try_for_each(|lane| open(lane).map(drop))?;
        let (connections, witness) = (&plugin.connections, &rank.witness);
        let has_come = |peer, _| {
            probes[partners.partition_point(|&other| other < peer)].check(peer, &pattern(trial, peer))
        };
        trial.wait_for(witness, &tests, has_come, || connections.carry())?;
        trial.wait_for(
            witness,
            &lanes,
            |peer, lane| Ok(connections.is_connected(peer, lane)),
            || connections.carry(),
        )
    };
    trial.agree(prove(), |()| ())?;
    rank.witness.commit()?;
    let place = if on_gpu { "GPU" } else { "host" };
    tracing::info!(
        "rank {} reaches other hosts through a plugin's card {}, from {place} memory",
        plan.rank,
        card.name
    );
    Ok(plugin)
}

/// Test data that differs between ranks and communicators.
fn pattern(trial: &Trial<'_>, rank: usize) -> Vec<u8> {
    let word = |index: usize| (trial.key ^ (rank << 32 | index) as u64).to_le_bytes();
    (0..TEST_GEOMETRY.slot_bytes / 8).flat_map(word).collect()
}

/// The rank's side of a test channel.
struct Probe<'a> {
    fifo: Fifo,
    /// The GPU's memory, and the offset of the incoming slot in it.
    on_gpu: Option<(&'a Memory, usize)>,
}

impl<'a> Probe<'a> {
    fn send(
        Ends { ports: [mine, theirs], slots }: Ends,
        memory: Option<&'a Memory>,
        data: Vec<u8>,
    ) -> io::Result<Self> {
        let on_gpu = memory
            .zip(slots)
            .map(|(memory, slots)| (memory, slots.map(|at| (at - memory.address()) as usize)));
        let slot_bytes = if on_gpu.is_some() { 0 } else { data.len() };
        let mut fifo = Fifo::new(mine, theirs, Geometry { slot_bytes, ..TEST_GEOMETRY });
        match on_gpu {
            Some((memory, [_, outgoing])) => memory.write(outgoing, &data).map_err(io::Error::other)?,
            // SAFETY: the slot is free, and as long as the data.
            None => unsafe { fifo.outgoing(false).copy_from(data.as_ptr(), data.len()) },
        }
        fifo.post([0; 2], Some([data.len() as u64, 0]));
        Ok(Self { fifo, on_gpu: on_gpu.map(|(memory, [incoming, _])| (memory, incoming)) })
    }

    /// Whether the message has come. It is an error if it is not the `expected` one.
    fn check(&self, peer: usize, expected: &[u8]) -> io::Result<bool> {
        if self.fifo.label().is_none() {
            return Ok(false);
        }
        let mut found = vec![0; expected.len()];
        match self.on_gpu {
            Some((memory, offset)) => memory.read(offset, &mut found).map_err(io::Error::other)?,
            // SAFETY: the slot is full, and as long as the data.
            None => unsafe { self.fifo.incoming(false).copy_to(found.as_mut_ptr(), found.len()) },
        }
        (found == expected)
            .then_some(true)
            .ok_or_else(|| io::Error::other(format!("the data from rank {peer} is wrong")))
    }
}

impl Plugin {
    fn open(&self, member: &Member, peer: usize, channel: usize, dials: bool) -> Result<Ends> {
        let dialled = dials.then(|| member.dial(peer, self.first_number + channel as u32)).transpose()?;
        self.connections.open(peer, channel, dialled).map_err(|cause| unusable(&cause))
    }
}

impl Network for Plugin {
    /// The trial has connected it.
    fn open_lane(&self, member: &Member, peer: usize, lane: usize) -> Result<Path> {
        self.open(member, peer, lane, false).map(path)
    }

    fn open_route(&self, member: &Arc<Member>, route: Route, channel: usize) -> Result<Path> {
        self.open(member, route.peer, channel, route.sends).map(path)
    }

    fn carry(&self) -> bool {
        self.connections.carry()
    }

    fn wake(&self) {
        self.connections.wake();
    }

    fn unsent(&self) -> Vec<(usize, Descriptor)> {
        self.connections.unsent()
    }
}

impl Observer for Rank {
    fn has_left(&self, peer: usize) -> bool {
        self.witness.has_left(peer)
    }

    fn lost(&self, peer: usize, cause: io::Error) {
        self.witness.lost(peer, cause);
    }

    fn failed(&self, cause: io::Error) {
        self.witness.failed(cause);
    }
}

impl Host for Rank {
    fn take_dialled(&self) -> Option<(usize, usize, Fd)> {
        let (peer, number, socket) = self.witness.health.take_dialled(&self.numbers)?;
        Some((peer, (number - self.numbers.start) as usize, socket))
    }

    fn on_device(&self, calls: &mut dyn FnMut()) {
        // This fails only at exit, or once the GPU has.
        let _ = on_device(self.gpu.as_ref(), || {
            calls();
            Ok(())
        });
    }
}

fn on_device<T>(gpu: Option<&Arc<Gpu>>, calls: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    match gpu {
        Some(gpu) => gpu.while_current(calls).map_err(io::Error::other)?,
        None => calls(),
    }
}

fn path(Ends { ports: [mine, theirs], slots }: Ends) -> Path {
    match slots {
        Some(slots) => Path::Split { mine, theirs, slots },
        None => Path::Shared { mine, theirs },
    }
}

fn unusable(cause: &io::Error) -> Error {
    error!(System, "cannot use the network plugin: {cause}; NCCL_NET_PLUGIN=none does without it")
}
