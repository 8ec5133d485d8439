//! The control plane: how ranks find each other, and how they learn that one of them is in trouble.
//!
//! A [`UniqueId`] leads to a *root*, where every rank checks in with its *card* and gets the table of
//! all cards. Each rank then runs a *node* in its process's *service* proxy, with a *link* to each of its
//! *neighbours*: the ranks of its host, and a few others. Links carry the parcels of start-up, and *news*
//! that every node passes on. The node's *judge* decides from that news, and from what the rank's
//! executor is waiting for, when the communicator has failed and whose fault it is.
//!
//! The rest of the crate sees a [`Member`] and its [`Health`]. Nothing here calls a driver or moves the
//! data of a collective.

mod address;
mod check_in;
mod dial;
mod group;
mod handshake;
mod health;
mod id;
mod inherit;
mod judge;
mod last_word;
mod launch;
mod link;
mod listen;
mod mailbox;
mod member;
mod message;
mod node;
mod policy;
mod report;
mod root;
mod roster;
mod secret_file;
mod service;
mod socket;
#[cfg(test)]
mod tests;

pub(crate) use address::{candidates as own_addresses, stated_speed};
#[cfg(feature = "programs")]
pub(crate) use address::{hostname, interfaces};
pub(crate) use group::Peer;
pub(crate) use health::Health;
pub use id::UniqueId;
pub(crate) use judge::Need;
pub(crate) use launch::Launch;
pub(crate) use mailbox::Parcel;
pub(crate) use member::Member;
pub(crate) use message::Departure;
pub(crate) use policy::Policy;

/// The version of everything that ranks put in an id or on a socket, the framing of data included.
const PROTOCOL: u8 = 3;

/// What ids and connections start with, in every version.
const MAGIC: [u8; 4] = *b"CNVK";
