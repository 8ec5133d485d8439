//! Collects the library's warnings, in a child process.

use std::fmt::Debug;
use std::sync::Mutex;

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn collect() {
    tracing::subscriber::set_global_default(Collector).unwrap();
}

/// Fails unless there has been one warning, which has `cause` in it; or none, if there is no cause.
#[track_caller]
pub fn expect(cause: Option<&str>) {
    let warnings = WARNINGS.lock().unwrap().clone();
    let is_as_expected = match (warnings.as_slice(), cause) {
        ([warning], Some(cause)) => warning.contains(cause),
        (warnings, cause) => warnings.is_empty() && cause.is_none(),
    };
    assert!(is_as_expected, "expected a warning of {cause:?}, and got {warnings:?}");
}

struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |_: &tracing::field::Field, value: &dyn Debug| text += &format!("{value:?}"));
        WARNINGS.lock().unwrap().push(text);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
