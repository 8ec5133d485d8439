//! What the library logs, and from that, which algorithms and wires calls have used.

use tracing::Level;

use crate::support::Events;

/// Such as `one-shot/flagged two-shot/slots`, for the calls that rank 0 makes in `body`.
pub fn used_by(body: impl FnOnce()) -> String {
    let choice = |line: &str| Some(format!("{} ", line.split_once(" is the choice for ")?.0));
    logged_by(body).lines().filter_map(choice).collect()
}

/// The lines that this thread logs in `body`.
pub fn logged_by(body: impl FnOnce()) -> String {
    let events = Events::up_to(Level::INFO);
    tracing::subscriber::with_default(events.clone(), body);
    events.texts().join("\n")
}
