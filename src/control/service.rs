//! The service proxy: the one thread of a process that runs its roots, nodes and listeners.
//!
//! It never calls a driver and never blocks, so it notices a death whatever the other threads are stuck in.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use convoke_proxy::PerProcess;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::runtime::{Builder, Handle};
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout};

use super::address::{self, Address};
use super::handshake::{DoorName, Hello, Secret, random};
use super::listen::Listener;
use super::node::{Event, Events};
use super::root::Root;
use super::socket::{Socket, is_shortage};
use crate::config::Config;
use crate::error::{Error, Result};

/// How long a process that is ending spends on getting its last words out.
const FLUSH: Duration = Duration::from_millis(300);

pub(super) struct Service {
    /// Random: tells this process from all others, and names its Unix socket.
    process: u64,
    runtime: Handle,
    started: Instant,
    doors: Mutex<HashMap<DoorName, Door>>,
    door_opened: Notify,
    /// By the address that was asked for.
    listeners: Mutex<HashMap<Address, Weak<Serving>>>,
    /// That of the Unix socket, which stays open.
    unix: OnceLock<Arc<Serving>>,
    /// True once the proxy must stop. It then waits for the receivers to be dropped.
    stopping: watch::Sender<bool>,
}

/// Where other processes can reach this one. A TCP port closes when the last of these that has it is dropped.
#[derive(Clone, Default)]
pub(super) struct Listening {
    pub addresses: Vec<Address>,
    _ports: Vec<Arc<Serving>>,
}

/// A listener's task, which ends with this.
struct Serving {
    bound: Address,
    task: AbortHandle,
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Something in this process that can be dialled.
#[derive(Clone)]
pub(super) struct Door {
    pub secret: Secret,
    pub behind: Behind,
}

#[derive(Clone)]
pub(super) enum Behind {
    Root(Arc<Root>),
    Node(Events),
    /// Nothing: the door only shows that a root is here.
    Signpost,
}

/// Held by a task that has something to say before the process ends.
pub(super) struct Reprieve(watch::Receiver<bool>);

impl Service {
    /// This process's service proxy, which starts at the first call.
    pub fn get() -> Result<Arc<Self>> {
        static SERVICE: PerProcess<Service> = PerProcess::new();
        SERVICE.get_or_try_init(|| {
            Self::start().map_err(|cause| Error::system("start the service proxy", cause))
        })
    }

    fn start() -> io::Result<Self> {
        let process = u64::from_ne_bytes(random()?);
        let runtime = Builder::new_current_thread().enable_io().enable_time().build()?;
        let (handle, stopping) = (runtime.handle().clone(), watch::Sender::new(false));
        let (waker, tasks) = (stopping.clone(), stopping.clone());
        let wake = move || _ = waker.send_replace(true);
        convoke_proxy::spawn("convoke-service", wake, move |_| {
            runtime.block_on(async {
                Reprieve(tasks.subscribe()).stopping().await;
                let _ = timeout(FLUSH, tasks.closed()).await;
            });
        })?;
        Ok(Self {
            process,
            runtime: handle,
            started: Instant::now(),
            doors: Mutex::default(),
            door_opened: Notify::new(),
            listeners: Mutex::default(),
            unix: OnceLock::new(),
            stopping,
        })
    }

    pub fn process(&self) -> u64 {
        self.process
    }

    /// Whether the caller is one of its tasks, and so must not block.
    pub fn is_this_thread(&self) -> bool {
        Handle::try_current().is_ok_and(|current| current.id() == self.runtime.id())
    }

    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    pub fn reprieve(&self) -> Reprieve {
        Reprieve(self.stopping.subscribe())
    }

    /// The next multiple of `period`. All nodes tick together, so the thread wakes once for them all.
    pub fn next_tick(&self, period: Duration) -> Instant {
        let now = Instant::now();
        now + period - Duration::from_nanos(((now - self.started).as_nanos() % period.as_nanos()) as u64)
    }

    /// Opens the listeners that are not open yet.
    pub fn listen(self: &Arc<Self>, config: &Config) -> Result<Listening> {
        let unix = self.listen_at(Address::Unix(self.process));
        let unix = unix.map_err(|cause| Error::system("listen on a Unix socket", cause))?;
        let mut addresses = vec![self.unix.get_or_init(|| unix).bound];
        let (mut ports, mut failure) = (Vec::new(), None);
        for ip in address::candidates(config)? {
            let on = |ip: IpAddr| self.listen_at(Address::Tcp(SocketAddr::new(ip, 0)));
            let listener = match config.interfaces {
                Some(_) => on(ip),
                None => on_any_address(on),
            };
            match listener {
                Ok(serving) => {
                    let Address::Tcp(bound) = serving.bound else {
                        unreachable!("a listener keeps its family")
                    };
                    addresses.push(Address::Tcp(SocketAddr::new(ip, bound.port())));
                    ports.push(serving);
                }
                Err(cause) if is_shortage(&cause) => return Err(Error::system("listen for TCP", cause)),
                Err(cause) => failure = Some(Error::system(format_args!("listen at {ip}"), cause)),
            }
        }
        let failure = failure.filter(|_| ports.is_empty() && config.interfaces.is_some());
        failure.map_or(Ok(Listening { addresses, _ports: ports }), Err)
    }

    fn listen_at(self: &Arc<Self>, wanted: Address) -> io::Result<Arc<Serving>> {
        let mut listeners = self.listeners.lock();
        if let Some(serving) = listeners.get(&wanted).and_then(Weak::upgrade) {
            return Ok(serving);
        }
        let listener = Listener::bind(self, wanted)?;
        let bound = listener.address();
        tracing::info!("listening for ranks at {bound}");
        let task = self.runtime.spawn(listener.serve(self.clone())).abort_handle();
        let serving = Arc::new(Serving { bound, task });
        listeners.insert(wanted, Arc::downgrade(&serving));
        Ok(serving)
    }

    pub fn open_door(&self, name: DoorName, door: Door) {
        self.doors.lock().insert(name, door);
        self.door_opened.notify_waiters();
    }

    /// Closes a door, unless a newer one has taken its name.
    pub fn close_door(&self, name: DoorName, is_mine: impl FnOnce(&Behind) -> bool) {
        let mut doors = self.doors.lock();
        if doors.get(&name).is_some_and(|door| is_mine(&door.behind)) {
            doors.remove(&name);
        }
    }

    pub fn door(&self, name: DoorName) -> Option<Door> {
        self.doors.lock().get(&name).cloned()
    }

    pub async fn wait_for_door(&self, name: DoorName) -> Door {
        loop {
            let opened = self.door_opened.notified();
            match self.door(name) {
                Some(door) => return door,
                None => opened.await,
            }
        }
    }

    /// Somebody is calling and cannot be let in: fails whatever is expecting a call.
    pub fn starve(&self, error: &Error) {
        let doors: Vec<_> = self.doors.lock().values().cloned().collect();
        for door in doors {
            match door.behind {
                Behind::Root(root) => root.starve(error),
                Behind::Node(events) => _ = events.send(Event::Starved(error.clone())),
                Behind::Signpost => {}
            }
        }
    }
}

impl Door {
    /// Hands over a caller who has proved itself.
    pub fn enter(self, service: &Service, hello: &Hello, socket: Socket) {
        match self.behind {
            Behind::Root(root) => _ = tokio::spawn(root.attend(socket, service.reprieve())),
            Behind::Node(events) => _ = events.send(Event::Admitted(hello.from, hello.purpose, socket)),
            Behind::Signpost => {}
        }
    }
}

impl Reprieve {
    /// Waits until the process is ending.
    pub async fn stopping(&mut self) {
        let _ = self.0.wait_for(|&stopping| stopping).await;
    }
}

/// Calls `listen` with the address that stands for all, of both families where the kernel has both.
pub(super) fn on_any_address<T>(listen: impl Fn(IpAddr) -> io::Result<T>) -> io::Result<T> {
    listen(Ipv6Addr::UNSPECIFIED.into()).or_else(|cause| match cause.kind() {
        _ if is_shortage(&cause) => Err(cause),
        io::ErrorKind::AddrInUse => Err(cause),
        _ => listen(Ipv4Addr::UNSPECIFIED.into()),
    })
}

/// One `part` in so many of the descriptors that the process may have, counting 2,048 at most.
pub(super) fn descriptor_share(part: usize) -> usize {
    let limit = getrlimit(Resource::Nofile).current.map_or(2048, |limit| limit.min(2048));
    (limit as usize / part).max(2)
}
