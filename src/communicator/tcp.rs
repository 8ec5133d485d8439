//! Links between hosts. Each lane has a *channel* of its own: a TCP connection, or a part of the fabric.

use std::sync::Arc;

use convoke_transports::fabric::Fabric;
use convoke_transports::tcp::{Receiver, Sender};

use super::fabric::unusable;
use crate::control::Member;
use crate::error::Result;
use crate::executor::{Path, Paths, Setting, Sizing};
use crate::request::Route;

/// How many channels two ranks may have: the collectives', then those of the user's routes and of internal ones.
pub(super) fn channels(sizing: &Sizing) -> usize {
    sizing.lanes + 2 * sizing.transfer_lanes
}

/// The collectives' paths to `peers`. Over TCP, the lower rank of each pair dials.
pub(super) fn connect(
    member: &Member,
    fabric: Option<&Fabric>,
    peers: &[usize],
    lanes: usize,
) -> Result<Vec<(usize, Paths)>> {
    let path = |peer, lane| {
        if let Some(fabric) = fabric {
            return through(fabric, peer, lane);
        }
        let socket = if member.rank() < peer {
            member.dial(peer, lane as u32)
        } else {
            member.accept(peer, lane as u32)
        };
        let socket = Arc::new(socket?);
        let sender = Some(Sender::new(socket.clone()));
        Ok(Path::Socket { sender, receiver: Some(Receiver::new(Box::new(move || Some(socket.clone())))) })
    };
    // From the highest down, so that a rank has made all its dials before it waits for any.
    let paths = |&peer| Ok((peer, (0..lanes).map(|lane| path(peer, lane)).collect::<Result<_>>()?));
    peers.iter().rev().map(paths).collect()
}

/// The paths of a route, made when it is first used. Over TCP the sender dials; the receiver waits for nothing.
pub(super) fn open_route(
    member: &Arc<Member>,
    Setting { sizing, fabric, .. }: &Setting,
    route: Route,
) -> Result<Paths> {
    let path = |lane| {
        let channel = sizing.lanes + usize::from(route.internal) * sizing.transfer_lanes + lane;
        if let Some(fabric) = fabric {
            return through(fabric, route.peer, channel);
        }
        if route.sends {
            let socket = Arc::new(member.dial(route.peer, channel as u32)?);
            return Ok(Path::Socket { sender: Some(Sender::new(socket)), receiver: None });
        }
        let member = Arc::downgrade(member);
        let listener = move || member.upgrade()?.try_accept(route.peer, channel as u32).map(Arc::new);
        Ok(Path::Socket { sender: None, receiver: Some(Receiver::new(Box::new(listener))) })
    };
    (0..sizing.transfer_lanes).map(path).collect()
}

/// As within a host, a send and a receive use the two halves of the same ports.
fn through(fabric: &Fabric, peer: usize, channel: usize) -> Result<Path> {
    let [mine, theirs] = fabric.open(peer, channel).map_err(|cause| unusable(&cause))?;
    Ok(Path::Shared { mine, theirs })
}
