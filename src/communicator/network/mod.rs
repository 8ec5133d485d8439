//! Chooses what carries a communicator's data between hosts: a network plugin, else libfabric, else TCP.
//!
//! All ranks take the same one. A setback of any rank's, at any step of a [`Trial`], sends all on to the next.

pub(crate) mod fabric;
mod plugin;
mod tcp;
mod trial;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use self::tcp::Tcp;
use self::trial::Setback;
pub(super) use self::trial::Trial;
use super::Transport;
use super::rank_info::{self, RankInfo};
use crate::algorithms::Topology;
use crate::error::Result;
use crate::executor::{Network, Sizing};

/// A network that all ranks have reached each other on.
pub(super) struct Opened {
    pub network: Box<dyn Network>,
    pub transport: Transport,
    /// The sizes that suit it.
    pub sizing: Sizing,
    /// The lowest speed that any rank's card states.
    pub megabits_per_second: Option<u32>,
}

pub(super) fn open(trial: &Trial<'_>, topology: &Topology, infos: &[RankInfo]) -> Result<Opened> {
    let (mut missed, mut opened) = (Vec::new(), None);
    for (what, open) in [("a network plugin", plugin::open as fn(&_) -> _), ("libfabric", fabric::open)] {
        match open(trial) {
            Ok(network) => {
                opened = Some(network);
                break;
            }
            Err(Setback::Fatal(error)) => return Err(error),
            Err(Setback::Absent(why)) if trial.member.rank() == 0 => {
                tracing::info!("hosts do not use {what}: {why}")
            }
            Err(Setback::Absent(_)) => {}
            Err(Setback::Failed(why)) => missed.push(why),
        }
    }
    let mut opened = opened.map_or_else(|| over_tcp(trial, topology, infos), Ok)?;
    opened.megabits_per_second = opened.megabits_per_second.or(rank_info::megabits_per_second(infos));

    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    // Relaxed: it guards no data.
    if !missed.is_empty() && trial.member.rank() == 0 && !HAS_WARNED.swap(true, Relaxed) {
        tracing::warn!("hosts talk over {}, since {}", opened.transport, missed.join("; and "));
    }
    Ok(opened)
}

fn over_tcp(trial: &Trial<'_>, topology: &Topology, infos: &[RankInfo]) -> Result<Opened> {
    let cores = |rank| rank_info::cores(infos, topology, rank);
    let sizing = trial.sizing.over_tcp(topology, (0..infos.len()).map(cores).min().unwrap_or(0));
    // The ranks of a process share its proxies.
    let (me, peers) = (trial.member.rank(), trial.member.peers());
    let mates = topology.ranks_on(topology.host_of(me)).iter().filter(|&&rank| peers[rank].same_process);
    let tcp = Tcp::new(sizing, trial.bus_id(), cores(me) * mates.count(), trial.health.clone())?;
    Ok(Opened { network: Box::new(tcp), transport: Transport::Tcp, sizing, megabits_per_second: None })
}
