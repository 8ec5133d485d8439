//! Links between hosts. Each lane has a connection of its own, which the control plane knows by a channel.

use std::sync::Arc;

use convoke_transports::tcp::{Receiver, Sender};

use crate::bootstrap::Member;
use crate::error::Result;
use crate::executor::gpu::MAX_LANES;
use crate::executor::{Path, Paths};
use crate::request::Route;

/// The collectives' paths to `peers`. The lower rank of each pair dials.
pub(super) fn connect(member: &Member, peers: &[usize], lanes: usize) -> Result<Vec<(usize, Paths)>> {
    let path = |peer, lane| {
        let socket = Arc::new(if member.rank() < peer { member.dial(peer, lane) } else { member.accept(peer, lane) }?);
        let sender = Some(Sender::new(socket.clone()));
        Ok(Path::Socket { sender, receiver: Some(Receiver::new(Box::new(move || Some(socket.clone())))) })
    };
    // From the highest down, so that a rank has made all its dials before it waits for any.
    let paths = |&peer| Ok((peer, (0..lanes as u32).map(|lane| path(peer, lane)).collect::<Result<_>>()?));
    peers.iter().rev().map(paths).collect()
}

/// The paths of a route, made when it is first used. The sender dials; the receiver waits for nothing.
pub(super) fn open_route(member: &Arc<Member>, route: Route, lanes: usize) -> Result<Paths> {
    let path = |lane| {
        let channel = ((1 + usize::from(route.internal)) * MAX_LANES + lane) as u32;
        if route.sends {
            return Ok(Path::Socket { sender: Some(Sender::new(Arc::new(member.dial(route.peer, channel)?))), receiver: None });
        }
        let member = Arc::downgrade(member);
        let listener = move || member.upgrade()?.try_accept(route.peer, channel).map(Arc::new);
        Ok(Path::Socket { sender: None, receiver: Some(Receiver::new(Box::new(listener))) })
    };
    (0..lanes).map(path).collect()
}
