//! Where settings come from: the environment, and beneath it the files that NCCL and RCCL read.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fs};

/// Every variable that is set. An earlier source hides a later one.
pub(crate) fn all() -> BTreeMap<String, OsString> {
    let mut all: BTreeMap<_, _> =
        env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value))).collect();
    for file in files().filter_map(|path| fs::read(path).ok()) {
        for (name, value) in String::from_utf8_lossy(&file).lines().filter_map(assignment) {
            all.entry(name.into()).or_insert_with(|| value.into());
        }
    }
    all
}

/// Warns, once in a process, of each line in the files that is neither a setting nor a comment.
pub(crate) fn warn_of_bad_lines() {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    // Relaxed: it guards no data.
    if HAS_WARNED.swap(true, Relaxed) {
        return;
    }
    for (path, file) in files().filter_map(|path| fs::read(&path).ok().map(|file| (path, file))) {
        for (number, line) in (1..).zip(String::from_utf8_lossy(&file).lines().map(str::trim)) {
            let is_setting =
                line.split_once('=').is_some_and(|(name, _)| !name.trim().contains(char::is_whitespace));
            if !(line.is_empty() || line.starts_with('#') || is_setting) {
                tracing::warn!(
                    "line {number} of {} is ignored, since it is not NAME=value: {line:?}",
                    path.display()
                );
            }
        }
    }
}

/// Whether `name` is of NCCL's or RCCL's kind, and so may stand in their files.
pub(crate) fn is_nccls(name: &str) -> bool {
    name.starts_with("NCCL_") || name.starts_with("RCCL_")
}

/// The user's, then the machine's.
fn files() -> impl Iterator<Item = PathBuf> {
    let users = match env::var_os("NCCL_CONF_FILE").filter(|file| !file.is_empty()) {
        Some(file) => vec![file.into()],
        None => env::home_dir()
            .iter()
            .flat_map(|home| [home.join(".nccl.conf"), home.join(".rccl.conf")])
            .collect(),
    };
    users.into_iter().chain(["/etc/nccl.conf", "/etc/rccl.conf"].map(PathBuf::from))
}

/// `None` for a comment, and for any other line that sets nothing.
fn assignment(line: &str) -> Option<(&str, &str)> {
    line.split_once('=').map(|(name, value)| (name.trim(), value)).filter(|(name, _)| is_nccls(name))
}
