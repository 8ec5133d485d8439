//! The 128 bytes that lead a rank to its root and let it in.

use std::fmt;
use std::net::{IpAddr, ToSocketAddrs};

use serde::{Deserialize, Serialize};

use super::address::{Address, is_of};
use super::handshake::Secret;
use super::launch::Job;
use super::root::Root;
use super::service::{Behind, Listening, Service};
use super::{MAGIC, PROTOCOL, launch, secret_file};
use crate::config::Config;
use crate::error::{Error, Result, error};

/// What the ranks of a communicator need to find each other. One process makes it, and passes it to the
/// others by any means.
///
/// An id serves one communicator, and the process that made it must live until all ranks have joined.
/// It holds the communicator's secret: whoever has the bytes can join.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId([u8; 128]);

/// What an id says.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Ticket {
    pub secret: Secret,
    /// At a fixed address: what the job's ranks know even if their secrets differ. It lets nobody in.
    pub signpost: Option<Secret>,
    pub venue: Venue,
    pub addresses: Vec<Address>,
}

/// Where the root is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Venue {
    /// In the process that made the id, which has all the ranks as well.
    Private,
    /// In the process that made the id.
    Maker,
    /// With rank 0, for as long as ranks are checking in, at addresses that all know beforehand.
    Fixed {
        /// Rank 0 takes the first that is free of so many ports, starting at that of the addresses.
        ports: u8,
        /// The addresses came from a host's name, which may mean something else on that host.
        named: bool,
    },
}

impl UniqueId {
    /// Makes an id, and starts to listen for the ranks that will come with it.
    ///
    /// If `NCCL_COMM_ID=host:port` is set, the id leads there instead and rank 0 will listen. Every process
    /// then makes the same id, so it need not be passed around, and it can serve one communicator after
    /// another.
    pub fn new() -> Result<Self> {
        Self::with(&Config::from_env()?)
    }

    /// The id as bytes, for other processes.
    pub fn to_bytes(self) -> [u8; 128] {
        self.0
    }

    /// Reads the result of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; 128]) -> Result<Self> {
        Self(bytes).ticket().map(|_| Self(bytes))
    }

    /// Closes the root of an id that no rank will come with, if this process made it.
    pub(crate) fn discard(self) {
        let (Ok(ticket), Ok(service)) = (self.ticket(), Service::get()) else { return };
        if let Some(Behind::Root(root)) = service.door(ticket.secret.door(None)).map(|door| door.behind) {
            root.fail(error!(
                InvalidUsage,
                "this id was not the first of those that its communicator was given"
            ));
        }
    }

    /// An id for ranks of this process alone. It needs no socket.
    pub(crate) fn private() -> Result<Self> {
        Self::open_root(Venue::Private, Listening::default())
    }

    pub(super) fn with(config: &Config) -> Result<Self> {
        match &config.comm_id {
            Some(address) => Self::at(address, 1, &launch::job(), config),
            None => Self::open_root(Venue::Maker, Service::get()?.listen(config)?),
        }
    }

    /// The id of a `job` whose rank 0 listens at `address`, or on one of the next few `ports`.
    pub(super) fn at(address: &str, ports: u8, job: &Job, config: &Config) -> Result<Self> {
        let refuse = |why: &dyn fmt::Display| {
            error!(
                InvalidArgument,
                "ranks cannot meet at {address:?} (NCCL_COMM_ID or MASTER_ADDR, as host:port): {why}"
            )
        };
        let found = address.to_socket_addrs().map_err(|cause| refuse(&cause))?;
        let found: Vec<_> =
            found.filter(|found| found.port() != 0 && is_of(config.family, found.ip())).collect();
        if found.is_empty() {
            return Err(refuse(&"it needs a port above 0, and an address that NCCL_SOCKET_FAMILY allows"));
        }
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let named = host != "localhost" && host.parse::<IpAddr>().is_err();
        // Anyone can reach a port, and guess it and the job's name.
        let key = config.secret.clone().or_else(|| job.key.clone()).map_or_else(secret_file::read, Ok)?;
        let (job, venue) = ((found[0].port(), &job.name), Venue::Fixed { ports, named });
        let mut ticket = Ticket::fixed(&job, host, venue, Some(&key));
        ticket.addresses.extend(found.into_iter().map(Address::Tcp));
        Ok(ticket.seal())
    }

    /// The id of a `job` on one host. Only the same user can reach its root, so it needs no secret.
    pub(super) fn local(job: &str, config: &Config) -> Self {
        Ticket::fixed(&job, "", Venue::Fixed { ports: 0, named: false }, config.secret.as_deref()).seal()
    }

    pub(super) fn ticket(&self) -> Result<Ticket> {
        let foreign = || error!(InvalidArgument, "these 128 bytes are not a unique id made by convoke");
        match self.0.strip_prefix(&MAGIC) {
            Some([PROTOCOL, rest @ ..]) => postcard::from_bytes(rest).map_err(|_| foreign()),
            Some([theirs, ..]) => Err(error!(
                InvalidUsage,
                "the unique id is for version {theirs} of convoke's protocol and this process speaks version \
                 {PROTOCOL}; all ranks need the same release"
            )),
            _ => Err(foreign()),
        }
    }

    fn open_root(venue: Venue, listening: Listening) -> Result<Self> {
        let secret = Secret::random().map_err(|cause| Error::system("draw a secret", cause))?;
        let ticket = Ticket { secret, signpost: None, venue, addresses: listening.addresses.clone() };
        Root::open(&Service::get()?, &ticket, Vec::new(), listening)?;
        Ok(ticket.seal())
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UniqueId({:016x})", self.ticket().map_or(0, |ticket| ticket.secret.tag()))
    }
}

impl Ticket {
    /// Ranks may know `host` by different names, so it only keeps the Unix sockets of different jobs apart.
    fn fixed(job: &impl Serialize, host: &str, venue: Venue, key: Option<&str>) -> Self {
        let signpost = Secret::PUBLIC.derive("job", job);
        let name = signpost.derive("socket", &(host, rustix::process::geteuid().as_raw())).tag();
        let secret = signpost.derive("key", &key);
        Self { secret, signpost: Some(signpost), venue, addresses: vec![Address::Unix(name)] }
    }

    /// The id, with as many of the addresses as fit.
    fn seal(mut self) -> UniqueId {
        loop {
            let mut bytes = [0; 128];
            if postcard::to_slice(&(MAGIC, PROTOCOL, &self), &mut bytes).is_ok() {
                return UniqueId(bytes);
            }
            self.addresses.pop();
        }
    }

    /// Every address at which the root may be.
    pub fn places(&self) -> Vec<Address> {
        let ports = if let Venue::Fixed { ports, .. } = self.venue { ports.max(1) } else { 1 };
        let shift = |offset: u8, address: Address| match address {
            Address::Unix(_) => (offset == 0).then_some(address),
            Address::Tcp(tcp) => {
                Some(Address::Tcp((tcp.ip(), tcp.port().checked_add(offset.into())?).into()))
            }
        };
        (0..ports).flat_map(|offset| self.addresses.iter().filter_map(move |&at| shift(offset, at))).collect()
    }
}
