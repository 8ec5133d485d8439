//! The gate: the only way to load a driver and the only way to call it.

use std::cell::Cell;
use std::error::Error;
use std::ffi::{OsStr, c_void};
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crossbeam_utils::CachePadded;
use libloading::os::unix::Library;

use crate::thread_locals::ThreadLocals;
use crate::word::{State, Word};
use crate::{Refused, caller, proxy, warm_up};

pub(crate) static GATE: CachePadded<Word> = CachePadded::new(Word(AtomicU64::new(0)));

/// Drivers that are loaded or being loaded. Relaxed: a forked child reads its own copy.
static DRIVERS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// This thread's share of the calls in flight. With no destructor, it is still there at exit.
    static OWN_CALLS: Cell<u64> = const { Cell::new(0) };
}

/// A driver's function table, which can be reached only for the length of a counted call.
pub struct Gated<T> {
    table: T,
    thread_locals: ThreadLocals,
}

/// Where [`Gated::load`] looks for a library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// Only among the libraries that the process has already loaded.
    Resident,
    /// There, and then wherever the dynamic linker searches.
    Anywhere,
}

impl<T> Gated<T> {
    /// Opens the library `name`, for good, and has `resolve` build its table.
    ///
    /// # Safety
    ///
    /// The library's constructors must be sound to run.
    pub unsafe fn load(
        name: impl AsRef<OsStr>,
        lookup: Lookup,
        resolve: impl FnOnce(&Symbols) -> Result<T, LoadError>,
    ) -> Result<Self, LoadError> {
        warm_up(|| {
            let _call = Call::enter("dlopen")?;
            // Counted first, since another thread may fork while the constructors run.
            DRIVERS.fetch_add(1, Relaxed);
            // SAFETY: the caller vouches for the constructors.
            let symbols = unsafe { Symbols::open(name.as_ref(), lookup) }.inspect_err(|_| {
                DRIVERS.fetch_sub(1, Relaxed);
            })?;
            tracing::debug!("loaded {}", name.as_ref().display());
            Ok(Self { table: resolve(&symbols)?, thread_locals: symbols.thread_locals })
        })
    }

    /// Runs `f`, which makes the driver call `name`, unless the gate is closed.
    ///
    /// Exit waits for `f`, so it should do nothing else. The cost is two atomic read-modify-writes.
    #[inline]
    pub fn call<R>(&self, name: &'static str, f: impl FnOnce(&T) -> R) -> Result<R, Refused> {
        let _call = Call::enter(name)?;
        Ok(f(&self.table))
    }

    /// Makes the library's thread-locals, on the calling thread, those of a thread that has just started.
    /// What they own is leaked. No code of the library runs, so the gate need not be open.
    ///
    /// # Safety
    ///
    /// This thread must not return into the library, nor run a destructor that the library has registered
    /// for it. Both hold in an exit handler.
    pub unsafe fn reset_thread_locals(&self) {
        // SAFETY: the caller's contract.
        unsafe { self.thread_locals.reset() }
    }
}

/// The symbols of a library, lent to the function that builds its table.
pub struct Symbols {
    library: ManuallyDrop<Library>,
    thread_locals: ThreadLocals,
}

impl Symbols {
    /// The function `name`. It stays valid for the life of the process.
    ///
    /// # Safety
    ///
    /// `F` must be a function pointer with that function's signature.
    pub unsafe fn get<F: Copy>(&self, name: &str) -> Result<F, LoadError> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        // SAFETY: the caller vouches for the type, and `Option` admits a symbol whose value is null.
        let symbol = unsafe { self.library.get::<Option<F>>(name.as_bytes()) };
        symbol.ok().and_then(|symbol| *symbol).ok_or_else(|| LoadError::Symbol(name.to_owned()))
    }

    /// # Safety
    ///
    /// The library's constructors must be sound to run.
    #[expect(clippy::disallowed_methods, reason = "this is the one route to dlopen")]
    pub(crate) unsafe fn open(name: &OsStr, lookup: Lookup) -> Result<Self, LoadError> {
        let resident = if lookup == Lookup::Resident { libc::RTLD_NOLOAD } else { 0 };
        let flags = libc::RTLD_LAZY | libc::RTLD_LOCAL | libc::RTLD_NODELETE | resident;
        // SAFETY: the caller vouches for the constructors, and the library is never unloaded.
        match unsafe { Library::open(Some(name), flags) } {
            Ok(library) => {
                let handle = library.into_raw();
                // SAFETY: the handle has just come from `dlopen`, and is never closed.
                let (library, thread_locals) =
                    unsafe { (Library::from_raw(handle), ThreadLocals::of(handle)) };
                Ok(Self { library: ManuallyDrop::new(library), thread_locals })
            }
            Err(libloading::Error::DlOpenUnknown) => {
                Err(LoadError::Library(format!("{} is not loaded", name.display())))
            }
            Err(error) => Err(LoadError::Library(error.to_string())),
        }
    }
}

/// Why a driver could not be loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LoadError {
    /// The gate is closed.
    Refused(Refused),
    /// The library could not be opened; holds the dynamic linker's words.
    Library(String),
    /// The library lacks the function of this name.
    Symbol(String),
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(refused) => refused.fmt(f),
            Self::Library(why) => f.write_str(why),
            Self::Symbol(name) => write!(f, "the library has no function {name}"),
        }
    }
}

impl Error for LoadError {}

impl From<Refused> for LoadError {
    fn from(refused: Refused) -> Self {
        Self::Refused(refused)
    }
}

/// A call in flight. It ends when dropped, so a panic cannot leave it counted.
struct Call {
    outer: Option<&'static str>,
}

impl Call {
    #[inline]
    fn enter(name: &'static str) -> Result<Self, Refused> {
        caller::note_call();
        GATE.enter().map_err(|state| match state {
            State::Forked => Refused::Forked,
            _ => Refused::Exiting,
        })?;
        OWN_CALLS.set(OWN_CALLS.get() + 1);
        Ok(Self { outer: proxy::replace_call(Some(name)) })
    }
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        proxy::replace_call(self.outer);
        OWN_CALLS.set(OWN_CALLS.get() - 1);
        GATE.leave();
    }
}

/// Runs `f`, for which a driver has called us, unless the gate is closed. Exit waits for it as for a call.
pub fn callback(name: &'static str, f: impl FnOnce()) {
    if let Ok(_call) = Call::enter(name) {
        crate::barrier::contain(f);
    }
}

/// Whether no other thread is in a call. This thread's own calls cannot end while it waits.
pub(crate) fn is_quiet() -> bool {
    GATE.calls() <= OWN_CALLS.get()
}

/// Sets the gate of a newly forked child.
pub(crate) fn restart_in_child() {
    let state = match GATE.state() {
        State::Draining | State::Closed => State::Closed,
        _ if DRIVERS.load(Relaxed) > 0 => State::Forked,
        _ => State::Running,
    };
    GATE.restart(state, OWN_CALLS.get());
}
