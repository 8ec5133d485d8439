//! Decides whether a communicator's hosts talk through libfabric: all ranks do, or none.
//!
//! Ranks agree on a provider, each opens an endpoint on a card near its GPU, and then proves that it reaches
//! its peers. A setback of any rank's, at any step, sends all of them to TCP.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use convoke_transports::Backoff;
use convoke_transports::fabric::{self, Endpoint, Fabric, Observer, Offer, Plan};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::LONGEST_SLEEP;
use crate::call::Descriptor;
use crate::config::Config;
use crate::control::{Health, Member, Need, own_addresses};
use crate::error::{Error, Result, error};
use crate::executor::{Network, Path, Sizing};
use crate::request::Route;

/// How long the proof may take, unless that is more than half the deadline of start-up.
const PROOF: Duration = Duration::from_secs(20);

/// One rank's part in the decision.
pub(super) struct Trial<'a> {
    pub member: &'a Member,
    pub health: &'a Arc<Health>,
    pub config: &'a Config,
    pub sizing: Sizing,
    /// The communicator's identity.
    pub key: u64,
    /// The bus id of the rank's GPU.
    pub gpu: Option<&'a str>,
    /// The ranks of other hosts that its collectives use.
    pub peers: &'a [usize],
}

enum Setback {
    /// Why all ranks use TCP.
    Declined(String),
    Fatal(Error),
}

/// What endpoints must have in common: a provider, and the format of their addresses.
type Kind = (String, u32);

/// Tells a rank's health of its fabric's troubles, but not while TCP may still take over.
struct Witness {
    health: Arc<Health>,
    /// The first trouble of the trial; `None` once that is over.
    trial: Mutex<Option<Option<io::Error>>>,
}

impl Trial<'_> {
    pub fn run(&self) -> Result<Option<Fabric>> {
        match self.try_fabric() {
            Ok(fabric) => Ok(Some(fabric)),
            Err(Setback::Fatal(error)) => Err(error),
            Err(Setback::Declined(why)) => {
                if self.member.rank() == 0 {
                    tracing::info!("hosts talk over TCP, not libfabric: {why}");
                }
                Ok(None)
            }
        }
    }

    fn try_fabric(&self) -> Result<Fabric, Setback> {
        let (rank, ranks) = (self.member.rank(), self.member.peers().len());
        let (offers, kinds) = self.agree(self.offers(), |offers| {
            let mut kinds: Vec<_> = offers.iter().map(kind).collect();
            kinds.dedup();
            kinds
        })?;
        let common = kinds[0].iter().find(|kind| kinds.iter().all(|theirs| theirs.contains(kind)));
        let offer = common.and_then(|common| self.choose_card(&offers, common));
        let offer = offer.ok_or_else(|| Setback::Declined("no provider is common to all ranks".into()))?;

        let (endpoint, names) =
            self.agree(Endpoint::open(offer, ranks), |endpoint| endpoint.name().to_vec())?;
        let names: Vec<_> = (0..ranks).map(|peer| self.is_remote(peer).then_some(&names[peer][..])).collect();
        let witness = Arc::new(Witness { health: self.health.clone(), trial: Mutex::new(Some(None)) });
        let plan = Plan {
            rank,
            key: self.key,
            channels: self.sizing.channels(),
            lanes: self.sizing.lanes,
            geometries: [self.sizing.geometry, self.sizing.transfer_geometry],
        };
        let (fabric, _) = self.agree(Fabric::new(endpoint, plan, &names, witness.clone()), |_| ())?;
        self.agree(self.prove(&fabric, &witness), |()| ())?;

        if let Some(Some(cause)) = witness.trial.lock().take() {
            return Err(Setback::Fatal(unusable(&cause)));
        }
        tracing::info!("rank {rank} reaches other hosts through libfabric's {offer}");
        Ok(fabric)
    }

    /// Tells all ranks how a step went. Returns its result here and every rank's `summary`, if all succeeded.
    fn agree<T, S: Serialize + DeserializeOwned>(
        &self,
        step: io::Result<T>,
        summary: impl FnOnce(&T) -> S,
    ) -> Result<(T, Vec<S>), Setback> {
        if let Some(cause) = step.as_ref().err().filter(|cause| cause.kind() == io::ErrorKind::OutOfMemory) {
            // The cards are there and a limit keeps them idle, which nobody should have to find out by timing.
            return Err(Setback::Fatal(unusable(cause)));
        }
        let declined =
            |rank, why: &dyn ToString| Setback::Declined(format!("rank {rank}: {}", why.to_string()));
        let reports = self
            .member
            .all_gather(&step.as_ref().map(summary).map_err(ToString::to_string))
            .map_err(Setback::Fatal)?;
        let summaries =
            reports.into_iter().enumerate().map(|(rank, report)| report.map_err(|why| declined(rank, &why)));
        let summaries = summaries.collect::<Result<_, _>>()?;
        Ok((step.map_err(|cause| declined(self.member.rank(), &cause))?, summaries))
    }

    /// What this rank may use, best first.
    fn offers(&self) -> io::Result<Vec<Offer>> {
        // A list that starts with `^` only excludes.
        let is_selected = self.config.provider.as_ref().is_some_and(|list| !list.starts_with('^'));
        if !self.config.fabric {
            return Err(io::Error::other("NCCL_IB_DISABLE is set"));
        }
        if !is_selected && !fabric::has_hardware() {
            return Err(io::Error::other("its host has no RDMA card, and FI_PROVIDER selects no provider"));
        }
        // A software provider gets the address that TCP would try first.
        let addresses = own_addresses(self.config).map_err(io::Error::other)?;
        let mut offers = fabric::offers(self.sizing.geometry.slot_bytes)?;
        // A link-local address means nothing on another host.
        offers.retain(|offer| !matches!(offer.ip, Some(IpAddr::V6(ip)) if ip.is_unicast_link_local()));
        offers.retain(|offer| {
            offer.is_hardware() || is_selected && offer.ip.is_none_or(|ip| addresses.first() == Some(&ip))
        });
        match (offers.is_empty(), &self.config.provider) {
            (false, _) => Ok(offers),
            (true, Some(list)) => {
                Err(io::Error::other(format!("FI_PROVIDER is {list:?}, which leaves no usable provider")))
            }
            (true, None) => Err(io::Error::other("libfabric has no usable hardware provider")),
        }
    }

    /// The card that is nearest to the GPU. The ranks of a host deal equally good ones out among them.
    fn choose_card<'o>(&self, offers: &'o [Offer], wanted: &Kind) -> Option<&'o Offer> {
        let nearness = |offer: &Offer| self.gpu.map_or(0, |gpu| offer.nearness(gpu));
        let mut cards: Vec<_> = offers.iter().filter(|offer| kind(offer) == *wanted).collect();
        let best = cards.iter().map(|card| nearness(card)).max()?;
        cards.retain(|card| nearness(card) == best);
        let seat = (0..self.member.rank()).filter(|&peer| !self.is_remote(peer)).count();
        cards.get(seat.checked_rem(cards.len())?).copied()
    }

    /// Opens the collectives' channels, and waits until each has carried something both ways.
    fn prove(&self, fabric: &Fabric, witness: &Witness) -> io::Result<()> {
        let mut waiting: Vec<_> = self
            .peers
            .iter()
            .flat_map(|&peer| (0..self.sizing.lanes).map(move |lane| (peer, lane)))
            .collect();
        if waiting.is_empty() {
            // Its sends and receives may still leave the host.
            let remote: Vec<_> =
                (0..self.member.peers().len()).filter(|&peer| self.is_remote(peer)).collect();
            waiting.push((remote[self.member.rank() % remote.len()], 0));
        }
        waiting.iter().try_for_each(|&(peer, lane)| fabric.open(peer, lane).map(drop))?;

        let (patience, since, mut backoff) =
            (PROOF.min(self.config.start_up() / 2), Instant::now(), Backoff::default());
        while let Some(&(peer, lane)) = waiting.last() {
            self.health.check().map_err(io::Error::other)?;
            if let Some(cause) = witness.trial.lock().as_mut().and_then(Option::take) {
                return Err(cause);
            }
            if fabric.is_proven(peer, lane) {
                waiting.pop();
            } else if since.elapsed() >= patience {
                return Err(io::Error::other(format!("it did not reach rank {peer} within {patience:.0?}")));
            } else if !fabric.carry() {
                backoff.rest(LONGEST_SLEEP);
            }
        }
        Ok(())
    }

    fn is_remote(&self, peer: usize) -> bool {
        let peers = self.member.peers();
        peers[peer].host != peers[self.member.rank()].host
    }
}

/// As within a host, a send and a receive use the two halves of the same ports.
impl Network for Fabric {
    fn open_lane(&self, _: &Member, peer: usize, lane: usize) -> Result<Path> {
        let [mine, theirs] = self.open(peer, lane).map_err(|cause| unusable(&cause))?;
        Ok(Path::Shared { mine, theirs })
    }

    fn open_route(&self, member: &Arc<Member>, route: Route, channel: usize) -> Result<Path> {
        self.open_lane(member, route.peer, channel)
    }

    fn carry(&self) -> bool {
        Fabric::carry(self)
    }

    fn wake(&self) {
        Fabric::wake(self);
    }

    fn unsent(&self) -> Vec<(usize, Descriptor)> {
        Fabric::unsent(self)
    }
}

impl Witness {
    fn hear(&self, cause: io::Error, after_trial: impl FnOnce(io::Error)) {
        match &mut *self.trial.lock() {
            Some(first) => _ = first.get_or_insert(cause),
            None => after_trial(cause),
        }
    }
}

impl Observer for Witness {
    fn has_left(&self, peer: usize) -> bool {
        self.health.has_left(peer)
    }

    fn lost(&self, peer: usize, cause: io::Error) {
        self.hear(io::Error::other(format!("its channel with rank {peer} failed: {cause}")), |_| {
            self.health.severed(peer, &cause, Need::Unknown)
        });
    }

    fn failed(&self, cause: io::Error) {
        self.hear(cause, |cause| drop(self.health.fail(unusable(&cause))));
    }
}

fn kind(offer: &Offer) -> Kind {
    (offer.provider.clone(), offer.address_format)
}

fn unusable(cause: &io::Error) -> Error {
    error!(System, "cannot use libfabric: {cause}; NCCL_IB_DISABLE=1 selects TCP instead")
}
