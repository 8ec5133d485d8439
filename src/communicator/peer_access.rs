//! Links between GPUs of one host, in each other's memory. They are proven, not believed: drivers claim
//! peer access that loses writes. Both ends of a link reach the same verdict.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::card::Card;
use super::link_test::LinkTest;
use super::neighbours::{Neighbours, unreadable};
use crate::algorithms::{LinkKind, Speed};
use crate::bootstrap::{Health, Parcel};
use crate::config::Config;
use crate::device::gpu::{Coherence, Gpu, Info, IpcHandle, Memory, Reach};
use crate::error::Result;
use crate::executor::{DevicePort, Path};

const NO_COHERENT_MEMORY: &str = "this HIP has no uncached memory, which peer access needs; ROCm 6 has it";

/// Why a link cannot be in device memory.
type Refusal = String;

/// How far the link to each peer has come, this rank's own among them.
type Attempts<T> = BTreeMap<usize, Result<T, Refusal>>;

/// What came of trying every link.
#[derive(Default)]
pub(super) struct PeerAccess {
    /// The proven links, with this rank's own among them.
    pub regions: Vec<(usize, Reach, Path)>,
    pub refusals: BTreeMap<usize, Refusal>,
    /// Of each kind of link that joins this rank to another of its host.
    pub speeds: BTreeMap<LinkKind, Speed>,
}

impl PeerAccess {
    /// The kind of the link to `peer`, which is on this host.
    pub fn kind(&self, peer: usize) -> LinkKind {
        match self.regions.iter().find(|(linked, ..)| *linked == peer) {
            Some((_, Reach::Same, _)) => LinkKind::OwnMemory,
            Some((_, Reach::Fast, _)) => LinkKind::Fast,
            Some((_, Reach::Pcie, _)) => LinkKind::PciePeer,
            Some((_, Reach::None(_), _)) | None => LinkKind::HostMemory,
        }
    }
}

/// What the driver says of a link.
#[derive(Clone)]
struct Claim {
    reach: Reach,
    flush: Option<u64>,
}

struct Link {
    claim: Claim,
    mine: DevicePort,
    theirs: DevicePort,
}

pub(super) fn connect(
    gpu: &Arc<Gpu>,
    neighbours: &Neighbours<'_>,
    cards: &[Card],
    config: &Config,
    health: &Health,
) -> Result<PeerAccess> {
    let mut access = link_up(gpu, neighbours, cards, config, health)?;
    let others = neighbours.ranks.iter().filter(|&&peer| peer != neighbours.member.rank());
    access.speeds = others.map(|&peer| access.kind(peer)).map(|kind| (kind, kind.nominal())).collect();
    Ok(access)
}

fn link_up(
    gpu: &Arc<Gpu>,
    neighbours: &Neighbours<'_>,
    cards: &[Card],
    config: &Config,
    health: &Health,
) -> Result<PeerAccess> {
    let me = neighbours.member.rank();
    let kin = neighbours.ranks.iter().filter_map(|&peer| Some((peer, cards[peer].gpu.as_ref()?)));
    let kin = kin.filter(|(_, info)| info.vendor == gpu.info().vendor);
    if !cards[me].offers_device_memory {
        // What the user has turned off needs no warning.
        let others = kin.filter(|&(peer, _)| config.peer_access && peer != me);
        let refusals = others.map(|(peer, _)| (peer, NO_COHERENT_MEMORY.into())).collect();
        return Ok(PeerAccess { refusals, ..PeerAccess::default() });
    }

    let willing = kin.filter(|&(peer, _)| cards[peer].offers_device_memory);
    let mut claims = willing.map(|(peer, info)| Ok((peer, ask(gpu, info)?))).collect::<Result<_>>()?;
    // This also puts every enabling of access before every inbox. HIP gives a peer no mapping of memory
    // that is being allocated while the peer's access is being enabled.
    agree(neighbours, &mut claims)?;
    let mut links = map_inboxes(gpu, neighbours, &claims)?;
    agree(neighbours, &mut links)?;
    prove(&LinkTest::new(gpu, health, config, me, neighbours.region_bytes())?, neighbours, &mut links)?;

    let mut access = PeerAccess::default();
    for (peer, link) in links {
        match link {
            Ok(Link { claim: Claim { reach, flush }, mine, theirs }) => {
                access.regions.push((peer, reach, Path::Device { mine, theirs, flush }));
            }
            Err(why) => drop(access.refusals.insert(peer, why)),
        }
    }
    Ok(access)
}

/// Asks the driver about the link to `peer`, and enables it.
fn ask(gpu: &Gpu, peer: &Info) -> Result<Result<Claim, Refusal>> {
    Ok(match gpu.reach(peer)? {
        Reach::None(why) => Err(why),
        reach => Ok(Claim { reach, flush: gpu.hdp_flush_register(peer)? }),
    })
}

/// Makes an inbox for the links that the drivers allow, and maps those peers' inboxes.
fn map_inboxes(
    gpu: &Arc<Gpu>,
    neighbours: &Neighbours<'_>,
    claims: &Attempts<Claim>,
) -> Result<Attempts<Link>> {
    let (member, peers) = (neighbours.member, standing(claims));
    let (offsets, bytes) = neighbours.lay_out(&peers);
    let inbox = Arc::new(gpu.allocate(bytes, Coherence::System)?);
    let offset = |peer| offsets[peers.partition_point(|&other| other < peer)];
    let mine = |peer| DevicePort { memory: inbox.clone(), offset: offset(peer) };

    let offer = |peer: usize| {
        let is_thread = member.peers()[peer].same_process;
        let handle = (!is_thread).then(|| inbox.export()).transpose().map_err(|error| error.to_string());
        let object = is_thread.then(|| inbox.clone() as _);
        Ok(((offset(peer), handle), Parcel { object, ..Parcel::default() }))
    };
    let mut regions = Attempts::from([(member.rank(), Ok(mine(member.rank())))]);
    neighbours.trade(
        &peers,
        offer,
        |peer, (offset, handle): (_, Result<Option<IpcHandle>, _>), parcel| {
            let memory = match handle {
                Ok(Some(handle)) => gpu.import(&handle).map(Arc::new).map_err(|error| error.to_string()),
                Ok(None) => {
                    let memory = parcel.object.and_then(|object| object.downcast::<Memory>().ok());
                    Ok(memory.ok_or_else(|| unreadable(peer))?)
                }
                Err(why) => Err(why),
            };
            regions.insert(peer, memory.map(|memory| DevicePort { memory, offset }));
            Ok(())
        },
    )?;

    let link = |peer, claim| Ok(Link { claim, mine: mine(peer), theirs: regions[&peer].clone()? });
    Ok(claims
        .iter()
        .map(|(&peer, claim)| (peer, claim.clone().and_then(|claim| link(peer, claim))))
        .collect())
}

/// Gives up the links over which test data does not arrive, in either direction.
fn prove(test: &LinkTest<'_>, neighbours: &Neighbours<'_>, links: &mut Attempts<Link>) -> Result<()> {
    let me = neighbours.member.rank();
    if links.values().flatten().any(|link| link.claim.reach != Reach::Same) {
        // A false claim can fault the process, and this line is then its last.
        tracing::info!(
            "rank {me} tests its links to other GPUs; if that ends the process, set NCCL_P2P_DISABLE=1"
        );
    }
    for (&peer, link) in links.iter().filter(|(peer, _)| **peer != me) {
        let Ok(Link { claim, theirs, .. }) = link else { continue };
        test.write(peer, theirs, claim.flush)?;
    }
    agree(neighbours, links)?;

    for (&peer, link) in links.iter_mut().filter(|(peer, _)| **peer != me) {
        if let Ok(Link { mine, .. }) = link
            && !test.has_arrived(peer, mine)?
        {
            *link = Err(format!(
                "the driver claims peer access, but test data from rank {peer} did not reach rank {me}; the \
                 likely cause is an IOMMU that is not in passthrough mode (iommu=pt), or PCIe access control \
                 services (ACS)"
            ));
        }
    }
    agree(neighbours, links)
}

/// Meets each peer, and gives a link up if either end has.
fn agree<T>(neighbours: &Neighbours<'_>, attempts: &mut Attempts<T>) -> Result<()> {
    let peers: Vec<_> = attempts.keys().copied().collect();
    let mut refusals = Vec::new();
    let offer = |peer| Ok((attempts[&peer].as_ref().err().cloned(), Parcel::default()));
    neighbours.trade(&peers, offer, |peer, refusal: Option<Refusal>, _| {
        refusals.extend(refusal.filter(|_| attempts[&peer].is_ok()).map(|why| (peer, Err(why))));
        Ok(())
    })?;
    attempts.extend(refusals);
    Ok(())
}

fn standing<T>(attempts: &Attempts<T>) -> Vec<usize> {
    attempts.iter().filter(|(_, attempt)| attempt.is_ok()).map(|(&peer, _)| peer).collect()
}
