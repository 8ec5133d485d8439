//! Collects the library's warnings, in a child process.

use std::sync::LazyLock;

use tracing::Level;

use crate::support::Events;

static WARNINGS: LazyLock<Events> = LazyLock::new(|| Events::up_to(Level::WARN));

pub fn collect() {
    tracing::subscriber::set_global_default(WARNINGS.clone()).unwrap();
}

/// Fails unless there has been one warning, which has `cause` in it; or none, if there is no cause.
#[track_caller]
pub fn expect(cause: Option<&str>) {
    let warnings = WARNINGS.texts();
    let is_as_expected = match (warnings.as_slice(), cause) {
        ([warning], Some(cause)) => warning.contains(cause),
        (warnings, cause) => warnings.is_empty() && cause.is_none(),
    };
    assert!(is_as_expected, "expected a warning of {cause:?}, and got {warnings:?}");
}
