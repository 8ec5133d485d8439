//! Finds a plugin as NCCL does, and calls its functions through the gate.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::io;
use std::ops::RangeInclusive;
use std::ptr::NonNull;
use std::sync::Arc;

use convoke_proxy::{ForkLocal, Gated, LoadError, Lookup, Symbols};
use parking_lot::Mutex;

use super::log;
use crate::foreign::{keeping_signal_handlers, text};

/// The versions of `ncclNet` that we can call. A plugin's newest one is taken.
const VERSIONS: RangeInclusive<u32> = 6..=12;

/// By file. A plugin stays loaded and started after a shutdown, so this outlasts one too.
static LOADED: ForkLocal<Mutex<HashMap<String, Library>>> = ForkLocal::new();

/// A function's place in the table, which is the same in every version that has it. The plugin's name is first.
#[derive(Clone, Copy, Debug)]
pub(super) enum Function {
    Init = 1,
    Devices,
    GetProperties,
    Listen,
    Connect,
    Accept,
    RegMr,
    RegMrDmaBuf,
    DeregMr,
    Isend,
    Irecv,
    Iflush,
    Test,
    CloseSend,
    CloseRecv,
    CloseListen,
    Finalize = 20,
}

/// A loaded plugin. It is never unloaded.
#[derive(Clone)]
pub struct Library(Arc<Loaded>);

struct Loaded {
    table: Gated<Table>,
    /// That of the table, which tells one plugin under two names from two plugins.
    address: usize,
    version: u32,
    /// Held during `init` and `finalize`, as NCCL does. Before version 11 a process calls `init` once, and this is
    /// what came of it.
    started: Mutex<Option<Result<(), String>>>,
}

/// A plugin may rewrite its table in `init`, so every call reads it anew.
struct Table(NonNull<*const c_void>);

// SAFETY: the table is a static of the plugin's, whose functions any thread may call.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

impl Library {
    /// The plugin of that `name`: a file, or else what stands between a prefix such as `libnccl-net` and `.so`.
    /// Without a name, the prefix alone. The error is of the kind `NotFound` if there is no such file.
    pub fn find(name: Option<&str>, prefixes: &[&str]) -> io::Result<Self> {
        let suffix = name.map_or(String::new(), |name| format!("-{name}"));
        let prefixed = prefixes.iter().map(|prefix| format!("{prefix}{suffix}.so"));
        let files: Vec<_> =
            name.map(String::from).into_iter().chain(prefixed.filter(|it| !it.contains('/'))).collect();
        for file in &files {
            match Self::load(file) {
                // A library that the plugin itself needs would be named in its place.
                Err(LoadError::Library(why)) if why.starts_with(&format!("{file}: cannot open shared")) => {}
                outcome => return outcome.map_err(|why| io::Error::other(format!("{file}: {why}"))),
            }
        }
        Err(io::Error::new(io::ErrorKind::NotFound, format!("there is no {}", files.join(" or "))))
    }

    /// What `NCCL_NET` calls it.
    pub fn name(&self) -> String {
        // SAFETY: the first word of every version is a C string.
        self.0
            .table
            .call("a network plugin's name", |table| unsafe { text(table.0.read().cast()) })
            .unwrap_or_default()
    }

    /// Of `ncclNet`.
    pub fn version(&self) -> u32 {
        self.0.version
    }

    /// Runs `call` on `function`, and turns its code into an error.
    ///
    /// # Safety
    /// This version has the function, and `F` is its signature there.
    pub(super) unsafe fn call<F: Copy>(
        &self,
        function: Function,
        call: impl FnOnce(F) -> c_int,
    ) -> io::Result<()> {
        // SAFETY: passed on from the caller; a plugin leaves out a function with a null pointer.
        let enter =
            |table: &Table| unsafe { table.0.add(function as usize).cast::<Option<F>>().read() }.map(call);
        match self.0.table.call("a network plugin", enter).map_err(io::Error::other)? {
            Some(0) => Ok(()),
            Some(code) => {
                let warning = log::take_warning().map_or(String::new(), |warning| format!(": {warning}"));
                Err(io::Error::other(format!("the plugin's {function:?} failed with code {code}{warning}")))
            }
            None => {
                Err(io::Error::new(io::ErrorKind::Unsupported, format!("the plugin has no {function:?}")))
            }
        }
    }

    /// Runs `calls` while no other thread starts or ends the plugin. They get the outcome of a process's one `init`.
    pub(super) fn alone<R>(&self, calls: impl FnOnce(&mut Option<Result<(), String>>) -> R) -> R {
        calls(&mut self.0.started.lock())
    }

    fn load(file: &str) -> Result<Self, LoadError> {
        let mut all = LOADED.get().lock();
        if let Some(library) = all.get(file) {
            return Ok(library.clone());
        }
        let (mut version, mut address) = (0, 0);
        let resolve = |symbols: &Symbols| {
            // SAFETY: the symbol is an address, whatever it is the address of.
            let of =
                |version| Some((version, unsafe { symbols.get(&format!("ncclNetPlugin_v{version}")) }.ok()?));
            let wanted =
                || LoadError::Symbol(format!("ncclNetPlugin_v{} to v{}", VERSIONS.start(), VERSIONS.end()));
            let table;
            (version, table) = VERSIONS.rev().find_map(of).ok_or_else(wanted)?;
            address = NonNull::addr(table).get();
            Ok(Table(table))
        };
        // SAFETY: a plugin is made to be loaded into any process that would load NCCL.
        let table = keeping_signal_handlers(|| unsafe { Gated::load(file, Lookup::Anywhere, resolve) })?;
        let library = match all.values().find(|known| known.0.address == address) {
            Some(known) => known.clone(),
            None => Self(Arc::new(Loaded { table, address, version, started: Mutex::default() })),
        };
        Ok(all.entry(file.into()).or_insert(library).clone())
    }
}
