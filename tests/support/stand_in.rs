//! The stand-in HIP runtime of `tests/stand_in`, whose `settings.h` says how to steer it.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

/// A folder, for `LD_LIBRARY_PATH`, that holds the stand-in under HIP's names.
///
/// The first call after a change to its sources or the kernels' builds it, while other tests wait.
pub fn library_dir() -> PathBuf {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    let build = || {
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/stand-in"));
        let built = script.stderr(Stdio::inherit()).output().expect("cannot run scripts/stand-in");
        assert!(built.status.success(), "cannot build the stand-in runtime");
        String::from_utf8(built.stdout).unwrap().trim_end().into()
    };
    FOLDER.get_or_init(build).clone()
}
