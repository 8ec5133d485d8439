//! The real HIP 6 on the fake kernel driver of this folder, under which it sees two gfx1030 cards.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::needs_code;
use crate::support::{Process, skip, tools};

pub struct FakeDriver {
    /// HIP's library.
    pub hip: PathBuf,
    /// Made at the first use, so never in a child. The text has a line for each variable.
    built: OnceCell<(TempDir, String)>,
}

impl FakeDriver {
    /// `None`, with the test reported as skipped, if something is missing.
    pub fn new() -> Option<Self> {
        needs_code("gfx1030")?;
        tools::program("cc")?;
        if !Path::new("/usr/include/libdrm").exists() {
            skip("libdrm's headers are not installed");
            return None;
        }
        Some(Self { hip: tools::hip6()?.join("lib/libamdhip64.so.6"), built: OnceCell::new() })
    }

    /// Makes `command` run as under `on_fake_driver`, with that HIP as the one to be found.
    pub fn prepare<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let (_, variables) = self.built.get_or_init(|| {
            let folder = tempfile::tempdir().unwrap();
            let mut wrapper = Command::new(tools::project_dir().join("tests/amd/fake_driver/on_fake_driver"));
            wrapper.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).arg(folder.path()).arg("env");
            (folder, Process::run(&mut wrapper).success())
        });
        command.envs(variables.lines().filter_map(|line| line.split_once('=')));
        command.env_remove("ROCM_PATH").env_remove("HIP_PATH");
        command.env("LD_LIBRARY_PATH", self.hip.parent().unwrap()).env("CONVOKE_DEVICE", "hip")
    }
}
