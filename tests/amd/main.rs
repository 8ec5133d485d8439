//! The AMD back end, checked against all that can be had without a card. docs/amd.md has the overview.
// With that feature the library is linked to one HIP, and can load neither the stand-in nor another.
#![cfg(not(feature = "hip-sys"))]
#![allow(clippy::disallowed_methods, reason = "these threads and libraries stand for a user's")]

#[path = "../support/mod.rs"]
mod support;

mod answers;
mod code_objects;
mod exit_race;
mod exits;
mod fake_driver;
mod peer_access;
mod queues;
mod real_hip;
mod traffic;
mod warnings;
mod workload;

use std::path::Path;

/// The folder of the code objects that the library embeds.
fn code_dir() -> &'static Path {
    Path::new(env!("CONVOKE_CODE_DIR"))
}

/// `None`, with the test reported as skipped, unless the library has code for `architecture`.
fn needs_code(architecture: &str) -> Option<()> {
    let is_built = code_dir().join(format!("{architecture}.hsaco")).exists();
    if !is_built {
        support::skip(format_args!("this build has no code for {architecture}"));
    }
    is_built.then_some(())
}

/// The variables that give a child the stand-in's gfx1030 cards, changed by `settings`.
fn stand_in(settings: &[(&'static str, &str)]) -> Option<Vec<(&'static str, String)>> {
    needs_code("gfx1030")?;
    let settings = settings.iter().map(|&(name, value)| (name, value.to_owned()));
    Some(support::tools::stand_in_env()?.into_iter().chain(settings).collect())
}
