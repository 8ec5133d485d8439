//! Keeps a communicator that is made from another from waiting for ranks which that one has lost.
//!
//! The child's own links would not do. Survivors that heard of different losses first make different children, in
//! which they never meet, and each may have no link to the lost rank that it has kept.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::dial::Miss;
use super::group::Group;
use super::handshake::Purpose;
use super::health::Health;
use super::message::{Departure, Fate};
use super::report;

/// The pause before each knock. All ranks may have aborted the parent, and a child that links at once needs none.
const PACE: Duration = Duration::from_millis(20);

/// The pause before the same ranks are tried again.
const REST: Duration = Duration::from_millis(500);

/// How long a rank has to answer. It covers a lost packet, and the head starts of all its addresses.
const LAST_CALL: Duration = Duration::from_secs(3);

/// What a rank knows of one communicator.
pub(super) type Side = (Arc<Group>, Arc<Health>);

/// Fails the child once one of its `members`, which are ranks of the parent, has gone from there for good.
pub(super) async fn losses((parent, parent_health): Side, members: Vec<usize>, (child, child_health): Side) {
    loop {
        let fates = parent_health.mailbox().fates.clone();
        let mut suspects: Vec<_> =
            members.iter().enumerate().filter_map(|(new, old)| Some((new, *old, *fates.get(old)?))).collect();
        suspects.sort_by_key(|&(.., fate)| may_be_late(fate));
        for (new, old, fate) in suspects {
            sleep(PACE).await;
            if stays_away(&parent, old, fate).await {
                child_health.fail(report::loss(&child, new, fate, None));
                return;
            }
        }
        sleep(REST).await;
    }
}

/// A rank may have left the parent to join the child, and a host may be back after a break in the network.
async fn stays_away(parent: &Group, rank: usize, fate: Fate) -> bool {
    if parent.peers[rank].same_process {
        // It lives as long as we do, and may have no address to knock at.
        return false;
    }
    match timeout(LAST_CALL, parent.target(rank, Purpose::Link).knock()).await {
        Ok(Err(Miss::Refused(_))) => true,
        Ok(Err(Miss::Silent(_))) | Err(_) => !may_be_late(fate),
        Ok(_) => false,
    }
}

fn may_be_late(fate: Fate) -> bool {
    matches!(fate, Fate::Left(Departure::Aborted | Departure::Destroyed))
}
