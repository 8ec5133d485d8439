//! Which algorithms and wires calls have used, as rank 0 logs them.

use std::fmt::{self, Write};
use std::sync::{Arc, Mutex};

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// Such as `one-shot/flagged two-shot/slots`, for the calls that this thread makes in `body`.
pub fn used_by(body: impl FnOnce()) -> String {
    let choices = Arc::new(Choices::default());
    tracing::subscriber::with_default(choices.clone(), body);
    choices.0.lock().unwrap().clone()
}

#[derive(Default)]
struct Choices(Mutex<String>);

impl Subscriber for Choices {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, text: &dyn fmt::Debug| {
            if let Some((choice, _)) = format!("{text:?}").split_once(" is the choice for ") {
                write!(self.0.lock().unwrap(), "{choice} ").unwrap();
            }
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
