//! What travels over a link.

use std::any::Any;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::call::Descriptor;
use crate::error::Error;

/// A message, and what cannot be serialized with it.
pub(super) struct Envelope {
    pub message: Message,
    pub fd: Option<OwnedFd>,
    pub object: Option<Arc<dyn Any + Send + Sync>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    /// For the neighbour's mailbox.
    Parcel {
        topic: Topic,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
        has_fd: bool,
    },
    /// For the neighbour's judge.
    News(News),
}

/// Parcels of one topic arrive in order, apart from those of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Topic {
    Direct,
    AllGather,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum News {
    /// The communicator has failed, and this is the first cause.
    Failed(Error),
    /// These ranks are no longer there.
    Gone(Vec<(usize, Fate)>),
    /// This rank has waited long in this collective.
    Waiting(usize, Descriptor),
    /// This rank asks all others what they are doing.
    RollCall(usize),
    /// The answer of `rank`, on its way back to `caller`.
    Present { caller: usize, rank: usize, state: State },
}

/// How a rank left of its own accord.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Departure {
    Destroyed,
    Aborted,
    Exited,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Fate {
    Left(Departure),
    /// Its link ended without a goodbye.
    Died,
    /// Its host stopped answering.
    Unreachable,
}

/// What a rank is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct State {
    /// The ranks that it is waiting for.
    pub awaited: Vec<usize>,
    /// The call in which it waits, or else its latest. `None` during start-up.
    pub call: Option<Descriptor>,
}

impl From<News> for Envelope {
    fn from(news: News) -> Self {
        Self { message: Message::News(news), fd: None, object: None }
    }
}
