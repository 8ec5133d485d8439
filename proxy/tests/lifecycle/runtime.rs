//! The stand-in runtime of runtime.c, behind the gate.

use std::env;
use std::path::PathBuf;
use std::process::{self, Command};
use std::sync::mpsc;
use std::time::Duration;

use convoke_proxy::{Gated, LoadError, Lookup, Proxy, Refused, spawn, warm_up};

/// Holds the path of the built library.
pub const VARIABLE: &str = "STAND_IN_RUNTIME";
/// Long enough for an exit to begin meanwhile.
pub const SLOW: Duration = Duration::from_millis(150);
/// Longer than any test.
pub const STUCK: Duration = Duration::from_secs(60);

pub fn build() -> PathBuf {
    let library = PathBuf::from(format!("{}/runtime-{}.so", env!("CARGO_TARGET_TMPDIR"), process::id()));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lifecycle/runtime.c");
    assert!(
        Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&library).status().unwrap().success()
    );
    library
}

pub struct Table {
    pub init: extern "C" fn(),
    pub call: extern "C" fn(u32),
    pub count: extern "C" fn() -> u32,
}

#[derive(Clone, Copy)]
pub struct Runtime(pub &'static Gated<Table>);

impl Runtime {
    pub fn load(lookup: Lookup) -> Result<Self, LoadError> {
        // SAFETY: the library has no constructors, and the signatures are those of runtime.c.
        let table = unsafe {
            Gated::load(env::var(VARIABLE).unwrap(), lookup, |symbols| {
                Ok(Table {
                    init: symbols.get("runtime_init")?,
                    call: symbols.get("runtime_call")?,
                    count: symbols.get("runtime_count")?,
                })
            })
        }?;
        Ok(Self(Box::leak(Box::new(table))))
    }

    /// Loaded and initialised.
    pub fn warm() -> Self {
        let runtime = Self::load(Lookup::Anywhere).unwrap();
        warm_up(|| runtime.0.call("init", |table| (table.init)())).unwrap();
        runtime
    }

    pub fn free(self, length: Duration) -> Result<(), Refused> {
        self.0.call("free", |table| (table.call)(length.as_micros() as u32))
    }

    /// Returns once a new proxy is inside a call that takes `length`.
    pub fn free_on_a_proxy(self, length: Duration) -> Proxy {
        let (entered, has_entered) = mpsc::channel();
        let free = move |table: &Table| {
            entered.send(()).unwrap();
            (table.call)(length.as_micros() as u32);
        };
        let proxy = spawn("driver", || (), move |_| self.0.call("free", free).unwrap()).unwrap();
        has_entered.recv().unwrap();
        proxy
    }

    /// Returns once a new proxy is inside a first init that takes `length`.
    pub fn init_on_a_proxy(length: Duration) {
        let (entered, has_entered) = mpsc::channel();
        let init = move |table: &Table| {
            (table.init)();
            entered.send(()).unwrap();
            (table.call)(length.as_micros() as u32);
        };
        let runtime = Self::load(Lookup::Anywhere).unwrap();
        spawn("setup", || (), move |_| warm_up(|| runtime.0.call("init", init)).unwrap()).unwrap();
        has_entered.recv().unwrap();
    }
}
