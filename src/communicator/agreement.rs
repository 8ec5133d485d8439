//! How the ranks of a host keep in step while they try their links, and come to the same verdicts.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::neighbours::{Neighbours, unreadable};
use crate::control::Parcel;
use crate::error::{Result, error};

/// Why a link is not in device memory.
pub(super) type Refusal = String;

/// How far the link to each peer has come, this rank's own among them.
pub(super) type Attempts<T> = BTreeMap<usize, Result<T, Refusal>>;

/// What a rank is to do in [`take_turns`].
pub(super) enum Duty {
    /// It is this rank's turn, in which it may [`ask`] others for help.
    Lead,
    /// The rank whose turn it is has asked, and waits.
    Help { leader: usize, request: u32 },
}

/// Meets each peer, and gives a link up if either end has.
pub(super) fn agree<T>(neighbours: &Neighbours<'_>, attempts: &mut Attempts<T>) -> Result<()> {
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

/// Gives each of `ranks`, this one among them, a turn in which the others do nothing but help it.
pub(super) fn take_turns(
    neighbours: &Neighbours<'_>,
    ranks: &[usize],
    mut work: impl FnMut(Duty) -> Result<()>,
) -> Result<()> {
    let me = neighbours.member.rank();
    for &leader in ranks {
        if leader == me {
            work(Duty::Lead)?;
            let mut others = ranks.iter().filter(|&&peer| peer != me);
            others.try_for_each(|&peer| send(neighbours, peer, &None::<u32>))?;
        } else {
            while let Some(request) = receive(neighbours, leader)? {
                work(Duty::Help { leader, request })?;
                send(neighbours, leader, &())?;
            }
        }
    }
    Ok(())
}

/// In this rank's turn: returns when all of `helpers` have done what `request` stands for.
pub(super) fn ask(neighbours: &Neighbours<'_>, helpers: &[usize], request: u32) -> Result<()> {
    helpers.iter().try_for_each(|&peer| send(neighbours, peer, &Some(request)))?;
    helpers.iter().try_for_each(|&peer| receive(neighbours, peer))
}

fn send(neighbours: &Neighbours<'_>, peer: usize, value: &impl Serialize) -> Result<()> {
    let bytes =
        postcard::to_stdvec(value).map_err(|cause| error!(Internal, "cannot encode a turn: {cause}"))?;
    neighbours.member.send(peer, Parcel { bytes, ..Parcel::default() })
}

fn receive<T: DeserializeOwned>(neighbours: &Neighbours<'_>, peer: usize) -> Result<T> {
    postcard::from_bytes(&neighbours.member.receive(peer)?.bytes).map_err(|_| unreadable(peer))
}
