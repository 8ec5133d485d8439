//! The `tracing` subscriber behind `NCCL_DEBUG` and `NCCL_DEBUG_FILE`, for C callers and the programs.
//!
//! It has no thread-locals and keeps no descriptor, so it works in exit handlers and forked children.
//! An event above the level costs its caller one load.

use std::ffi::OsString;
use std::fmt::{self, Write as _};
use std::fs::OpenOptions;
use std::io::Write as _;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, RwLock};
use std::{env, process};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

static SETTINGS: RwLock<Settings> = RwLock::new(Settings { level: LevelFilter::OFF, file: None });

#[derive(Clone)]
struct Settings {
    level: LevelFilter,
    /// With `%h` and `%p` still in it, since a forked child has a file of its own.
    file: Option<OsString>,
}

/// Becomes the process's subscriber, unless there is one. Only the first call does anything.
pub(crate) fn install() {
    // Relaxed: it publishes nothing. A `Once` could be inherited by a child while it is running.
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if INSTALLED.swap(true, Relaxed) {
        return;
    }
    let asked = read_settings();
    if tracing::subscriber::set_global_default(Lines).is_err() {
        return;
    }
    match asked.as_str() {
        "" | "NONE" => {}
        "VERSION" | "WARN" | "INFO" | "ABORT" | "TRACE" => {
            emit("INFO", format_args!("version {}", env!("CARGO_PKG_VERSION")));
        }
        _ => tracing::warn!("NCCL_DEBUG is {asked:?}; it must be NONE, VERSION, WARN, INFO or TRACE"),
    }
}

/// Reads the variables again.
pub(crate) fn reload() {
    install();
    read_settings();
    tracing::callsite::rebuild_interest_cache();
}

/// Returns `NCCL_DEBUG`, in capitals.
fn read_settings() -> String {
    let mut variables = crate::variables::all();
    let asked = variables.remove("NCCL_DEBUG").unwrap_or_default().to_string_lossy().trim().to_uppercase();
    let level = match asked.as_str() {
        "NONE" => LevelFilter::OFF,
        "INFO" | "ABORT" => LevelFilter::INFO,
        "TRACE" => LevelFilter::TRACE,
        _ => LevelFilter::WARN,
    };
    let file = variables.remove("NCCL_DEBUG_FILE").filter(|file| !file.is_empty());
    *SETTINGS.write().unwrap_or_else(PoisonError::into_inner) = Settings { level, file };
    asked
}

fn settings() -> Settings {
    SETTINGS.read().unwrap_or_else(PoisonError::into_inner).clone()
}

/// Prints convoke's events, a line each. It has no use for spans.
struct Lines;

impl Subscriber for Lines {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
            && metadata.target().starts_with("convoke")
            && *metadata.level() <= settings().level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(settings().level)
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        emit(event.metadata().level().as_str(), format_args!("{text}"));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// One write, so that the lines of ranks do not mix. A file that cannot be written gives way to standard error.
fn emit(level: &str, text: fmt::Arguments<'_>) {
    let (host, pid) = (rustix::system::uname().nodename().to_string_lossy().into_owned(), process::id());
    let line = format!("{host}:{pid} convoke {level} {text}\n");
    let append = |pattern: OsString| {
        OpenOptions::new()
            .create(true)
            .append(true)
            .open(expand(&pattern, &host, pid))?
            .write_all(line.as_bytes())
    };
    if settings().file.is_none_or(|pattern| append(pattern).is_err()) {
        // Not through `std::io::stderr`, whose lock a vanished thread may hold.
        let _ = rustix::io::write(std::io::stderr(), line.as_bytes());
    }
}

fn expand(pattern: &OsString, host: &str, pid: u32) -> OsString {
    let (mut rest, mut path) = (pattern.as_bytes(), Vec::new());
    while let Some(&byte) = rest.first() {
        let (text, used) = match rest {
            [b'%', b'h', ..] => (host.into(), 2),
            [b'%', b'p', ..] => (pid.to_string().into_bytes(), 2),
            [b'%', b'%', ..] => (vec![b'%'], 2),
            _ => (vec![byte], 1),
        };
        path.extend(text);
        rest = &rest[used..];
    }
    OsString::from_vec(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_name_takes_the_host_and_the_process_id() {
        assert_eq!(expand(&"%h/%p.%%p.%x%".into(), "node", 7), "node/7.%p.%x%");
    }
}
