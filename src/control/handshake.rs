//! Secrets, and the messages with which both ends of a connection prove that they know one.
//!
//! ```text
//! caller: Hello       which communicator, from whom, to whom, what for, and a nonce
//! callee: Challenge   a nonce, and its proof over the hello and both nonces
//! caller: Proof       sent on one connection only, of the several that it may have tried
//! callee: Welcome     from here on, the end of the connection means something
//! ```

use std::io;

use hmac::{Hmac, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::{MAGIC, PROTOCOL};

/// The longest message that is read from someone who has proved nothing.
pub(super) const MAX_GREETING: usize = 128;

pub(super) type Nonce = [u8; 16];
pub(super) type Proof = [u8; 32];

/// What the ranks of one communicator know and nobody else does. It has no `Debug`, to stay out of logs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Secret([u8; 16]);

/// The callee's side of a connection: a communicator's public tag, and one of its ranks or its root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct DoorName {
    pub tag: u64,
    /// `None` is the root.
    pub rank: Option<usize>,
}

/// The first message. Its layout is the same in every version, so that a root can name the difference.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub magic: [u8; 4],
    pub protocol: u8,
    pub door: DoorName,
    pub from: usize,
    pub purpose: Purpose,
    pub nonce: Nonce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Purpose {
    CheckIn,
    Link,
    /// A connection for a transport, on this channel.
    Data(u32),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    /// The callee speaks this other version. First in every version.
    Protocol(u8),
    /// The callee has no such door, or not yet.
    Unknown,
    Challenge(Nonce, Proof),
    Welcome,
}

/// Who makes a proof, so that neither side can echo the other's.
#[derive(Clone, Copy, Serialize)]
pub(super) enum Side {
    Caller,
    Callee,
}

impl Secret {
    /// The start for values that are derived from nothing secret.
    pub const PUBLIC: Self = Self([0; 16]);

    pub fn random() -> io::Result<Self> {
        random().map(Self)
    }

    /// Another secret, from which this one cannot be worked out.
    pub fn derive(&self, label: &str, context: &impl Serialize) -> Self {
        let digest = self.mac(label, context).finalize().into_bytes();
        Self(std::array::from_fn(|i| digest[i]))
    }

    /// A public name for this secret.
    pub fn tag(&self) -> u64 {
        u128::from_le_bytes(self.derive("tag", &()).0) as u64
    }

    pub fn door(&self, rank: Option<usize>) -> DoorName {
        DoorName { tag: self.tag(), rank }
    }

    pub fn prove(&self, side: Side, hello: &Hello, nonce: &Nonce) -> Proof {
        self.mac("proof", &(side, hello, nonce)).finalize().into_bytes().into()
    }

    /// Checks a proof, in constant time.
    pub fn verify(&self, side: Side, hello: &Hello, nonce: &Nonce, proof: &Proof) -> bool {
        self.mac("proof", &(side, hello, nonce)).verify_slice(proof).is_ok()
    }

    fn mac(&self, label: &str, context: &impl Serialize) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        mac.chain_update(postcard::to_stdvec(&(label, context)).expect("contexts are plain data"))
    }
}

impl Hello {
    pub fn new(door: DoorName, from: usize, purpose: Purpose) -> io::Result<Self> {
        Ok(Self { magic: MAGIC, protocol: PROTOCOL, door, from, purpose, nonce: random()? })
    }
}

/// Bytes from the kernel's generator, which a forked child does not repeat.
pub(super) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // A request of up to 256 bytes is never cut short.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(bytes)
}
