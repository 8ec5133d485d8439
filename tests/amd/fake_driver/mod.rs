//! The real HIP 6 on the fake kernel driver of this folder, under which it sees two gfx1030 cards.

use std::cell::OnceCell;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::needs_code;
use crate::support::{Process, skip, tools};

pub struct FakeDriver {
    /// HIP's library.
    pub hip: PathBuf,
    runs_kernels: bool,
    /// Made at the first use, so never in a child. The text has a line for each variable.
    built: OnceCell<(TempDir, String)>,
}

impl FakeDriver {
    /// One on which launches do nothing. `None`, with the test reported as skipped, if something is missing.
    pub fn new() -> Option<Self> {
        needs_code("gfx1030")?;
        tools::program("cc")?;
        if !Path::new("/usr/include/libdrm").exists() {
            skip("libdrm's headers are not installed");
            return None;
        }
        let hip = tools::hip6()?.join("lib/libamdhip64.so.6");
        Some(Self { hip, runs_kernels: false, built: OnceCell::new() })
    }

    /// One that runs the kernels' source on the CPU.
    pub fn with_kernels() -> Option<Self> {
        tools::program("c++")?;
        Some(Self { runs_kernels: true, ..Self::new()? })
    }

    /// Makes `command` run as under `on_fake_driver`, with that HIP as the one to be found.
    pub fn prepare<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let (_, variables) = self.built.get_or_init(|| {
            let folder = tempfile::tempdir().unwrap();
            let mut wrapper = Command::new(tools::project_dir().join("tests/amd/fake_driver/on_fake_driver"));
            let kept = env::vars_os().filter(|(name, _)| name == "PATH" || name == "CONVOKE_KERNEL_CACHE");
            wrapper.env_clear().envs(kept).args((!self.runs_kernels).then_some("--no-kernels"));
            wrapper.arg(folder.path()).arg("env");
            (folder, Process::run(&mut wrapper).success())
        });
        command.envs(variables.lines().filter_map(|line| line.split_once('=')));
        command.env_remove("ROCM_PATH").env_remove("HIP_PATH");
        command.env("LD_LIBRARY_PATH", self.hip.parent().unwrap()).env("CONVOKE_DEVICE", "hip")
    }

    /// Makes `command`, which has been prepared, start with HIP loaded.
    pub fn preload_hip<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let (_, driver) = command.get_envs().find(|(name, _)| *name == "LD_PRELOAD").unwrap();
        let libraries = env::join_paths([driver.unwrap(), self.hip.as_os_str()]).unwrap();
        command.env("LD_PRELOAD", libraries)
    }
}
