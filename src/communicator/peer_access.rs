//! Links between GPUs of one host, in each other's memory. They are proven, not believed: drivers claim
//! peer access that loses writes. Both ends of a link reach the same verdict.

use std::collections::BTreeMap;
use std::sync::Arc;

use convoke_transports::Segment;

use super::card::Card;
use super::neighbours::{Neighbours, unreadable};
use crate::bootstrap::Parcel;
use crate::device::gpu::{Arguments, Coherence, Gpu, IpcHandle, Kernel, Memory, Reach};
use crate::error::{Error, Result};
use crate::executor::{DevicePort, Path};

/// Words of test data on each link. They go to the end of a region, and are wiped afterwards.
const PROBE_WORDS: usize = 32;

/// Why a link cannot be in device memory.
type Refusal = String;

/// What came of trying every link.
#[derive(Default)]
pub(super) struct PeerAccess {
    /// The proven links, with this rank's own among them.
    pub regions: Vec<(usize, Reach, Path)>,
    pub refusals: BTreeMap<usize, Refusal>,
}

struct Attempt {
    reach: Reach,
    mine: DevicePort,
    theirs: DevicePort,
}

pub(super) fn connect(gpu: &Arc<Gpu>, neighbours: &Neighbours<'_>, cards: &[Card]) -> Result<PeerAccess> {
    let me = neighbours.member.rank();
    let vendor = |rank: usize| cards[rank].gpu.as_ref().filter(|_| cards[rank].offers_device_memory).map(|info| info.vendor);
    if vendor(me).is_none() {
        return Ok(PeerAccess::default());
    }
    let peers: Vec<_> = neighbours.ranks.iter().copied().filter(|&peer| vendor(peer) == vendor(me)).collect();
    let mut attempts = map_inboxes(gpu, neighbours, cards, &peers)?;
    let end = neighbours.region_bytes() - PROBE_WORDS * 8;
    let seed = |from: usize, to: usize| 0x5eed << 48 | (from as u64) << 32 | (to as u64) << 16;

    // Write, synchronise, meet on the host, check: no kernel waits for another.
    for (&peer, attempt) in attempts.iter().filter(|(peer, _)| **peer != me) {
        let Ok(Attempt { theirs, reach, .. }) = attempt else { continue };
        if *reach != Reach::Same {
            // A false claim can fault the process, and this line is then its last.
            tracing::info!("rank {me} tests its link to rank {peer}; if that ends the process, set NCCL_P2P_DISABLE=1");
        }
        probe(gpu, 0, address(theirs) + end as u64, seed(me, peer))?;
    }
    gpu.synchronize(gpu.own_stream())?;
    agree(neighbours, &peers, &mut attempts)?;

    let seen = Segment::private(peers.len() * PROBE_WORDS * 8).map_err(|cause| Error::system("map a page", cause))?;
    let seen = Arc::new(seen);
    let pinned = gpu.pin(seen.clone())?;
    let tested = || attempts.iter().enumerate().filter_map(|(index, (&peer, attempt))| Some((index, peer, attempt.as_ref().ok()?))).filter(|entry| entry.1 != me);
    for (index, _, Attempt { mine, .. }) in tested() {
        probe(gpu, address(mine) + end as u64, pinned.address() + (index * PROBE_WORDS * 8) as u64, 0)?;
    }
    gpu.synchronize(gpu.own_stream())?;
    let mut lost = Vec::new();
    for (index, peer, Attempt { mine, .. }) in tested() {
        // SAFETY: the words are within the pages, and the kernels that wrote them have ended.
        let words = unsafe { seen.as_ptr().cast::<[u64; PROBE_WORDS]>().add(index).read() };
        if !words.into_iter().eq((0..).map(|i| seed(peer, me) + i).take(PROBE_WORDS)) {
            lost.push(peer);
        }
        mine.memory.write(mine.offset + end, &[0; PROBE_WORDS * 8])?;
    }
    for peer in lost {
        let why = format!(
            "the driver claims peer access, but test data from rank {peer} did not reach rank {me}; the likely cause \
             is an IOMMU that is not in passthrough mode (iommu=pt), or PCIe access control services (ACS)"
        );
        attempts.insert(peer, Err(why));
    }
    agree(neighbours, &peers, &mut attempts)?;

    let mut access = PeerAccess::default();
    for (peer, attempt) in attempts {
        match (attempt, &cards[peer].gpu) {
            (Ok(Attempt { reach, mine, theirs }), Some(info)) => {
                access.regions.push((peer, reach, Path::Device { mine, theirs, flush: gpu.hdp_flush_register(info)? }));
            }
            (attempt, _) => access.refusals.extend(attempt.err().map(|why| (peer, why))),
        }
    }
    Ok(access)
}

type Attempts = BTreeMap<usize, Result<Attempt, Refusal>>;

/// Asks the driver about each link, makes an inbox for those that it allows, and maps the peers' inboxes.
fn map_inboxes(gpu: &Arc<Gpu>, neighbours: &Neighbours<'_>, cards: &[Card], peers: &[usize]) -> Result<Attempts> {
    let member = neighbours.member;
    let infos = peers.iter().filter_map(|&peer| Some((peer, cards[peer].gpu.as_ref()?)));
    let reaches = infos.map(|(peer, info)| Ok((peer, gpu.reach(info)?))).collect::<Result<BTreeMap<_, _>>>()?;
    let allowed: Vec<_> = peers.iter().copied().filter(|peer| !matches!(reaches[peer], Reach::None(_))).collect();
    let (offsets, bytes) = neighbours.lay_out(&allowed);
    let inbox = Arc::new(gpu.allocate(bytes, Coherence::System)?);
    let mine = |peer| match &reaches[&peer] {
        Reach::None(why) => Err(why.clone()),
        _ => Ok(DevicePort { memory: inbox.clone(), offset: offsets[allowed.partition_point(|&other| other < peer)] }),
    };

    let me = member.rank();
    let own = mine(me).map(|port| Attempt { reach: Reach::Same, mine: port.clone(), theirs: port });
    let mut attempts = Attempts::from([(me, own)]);
    let offer = |peer: usize| {
        let is_thread = member.peers()[peer].same_process;
        let region = mine(peer).and_then(|port| {
            let handle = (!is_thread).then(|| inbox.export()).transpose().map_err(|error| error.to_string())?;
            Ok((port.offset, handle))
        });
        Ok((region, Parcel { object: is_thread.then(|| inbox.clone() as _), ..Parcel::default() }))
    };
    neighbours.trade(peers, offer, |peer, region: Result<(usize, Option<IpcHandle>), Refusal>, parcel| {
        let attempt = mine(peer).and_then(|mine| {
            let (offset, handle) = region?;
            let memory = match handle {
                Some(handle) => gpu.import(&handle).map(Arc::new),
                None => parcel.object.and_then(|object| object.downcast::<Memory>().ok()).ok_or_else(|| unreadable(peer)),
            };
            let theirs = DevicePort { memory: memory.map_err(|error| error.to_string())?, offset };
            Ok(Attempt { reach: reaches[&peer].clone(), mine, theirs })
        });
        attempts.insert(peer, attempt);
        Ok(())
    })?;
    Ok(attempts)
}

/// Meets each peer, and gives a link up if either end has.
fn agree(neighbours: &Neighbours<'_>, peers: &[usize], attempts: &mut Attempts) -> Result<()> {
    let mut refusals = Vec::new();
    let offer = |peer| Ok((attempts[&peer].as_ref().err().cloned(), Parcel::default()));
    neighbours.trade(peers, offer, |peer, refusal: Option<Refusal>, _| {
        refusals.extend(refusal.map(|why| (peer, Err(why))));
        Ok(())
    })?;
    attempts.extend(refusals);
    Ok(())
}

/// Queues a copy of the test data, adding `seed` to each word. Without a source, word `i` is `i`.
fn probe(gpu: &Gpu, from: u64, to: u64, seed: u64) -> Result<()> {
    let mut arguments = Arguments([0; _]);
    arguments.0[..4].copy_from_slice(&[from, to, PROBE_WORDS as u64, seed]);
    gpu.launch(Kernel::Probe, 1, 1, &arguments, 32, gpu.own_stream())
}

fn address(port: &DevicePort) -> u64 {
    port.memory.address() + port.offset as u64
}
