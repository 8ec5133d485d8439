//! Which algorithms and wires calls have used, as rank 0 logs them.

use tracing::Level;

use crate::support::Events;

/// Such as `one-shot/flagged two-shot/slots`, for the calls that this thread makes in `body`.
pub fn used_by(body: impl FnOnce()) -> String {
    let events = Events::up_to(Level::INFO);
    tracing::subscriber::with_default(events.clone(), body);
    let choice = |text: &String| Some(format!("{} ", text.split_once(" is the choice for ")?.0));
    events.texts().iter().filter_map(choice).collect()
}
