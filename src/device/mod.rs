//! Where a rank's buffers live: in host memory, or on a GPU of either vendor.
//!
//! `host` is arithmetic alone. `gpu` is the only part of convoke that calls a GPU driver.

pub(crate) mod gpu;
pub(crate) mod host;

use std::{env, fmt, fs, io};

use serde::{Deserialize, Serialize};

use self::gpu::{Gpu, Runtime, Vendor};
use crate::error::{Error, Result, error};

/// Host memory, or a GPU by its vendor and its number among those that the process can see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Device {
    /// The process's ordinary memory.
    Host,
    /// An NVIDIA GPU.
    Cuda(usize),
    /// An AMD GPU.
    Hip(usize),
}

/// How much memory a [`Device`] has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// The bytes that could be allocated now.
    pub free: u64,
    /// The bytes in all.
    pub total: u64,
}

impl Device {
    /// The device that the calling thread works on.
    ///
    /// `CONVOKE_DEVICE` may name the kind: `host`, `cuda` or `hip`. Otherwise it is that of the GPU
    /// runtime that the process has loaded, else of any GPU present, else the host. Among GPUs, it is
    /// the thread's current one.
    ///
    /// # Errors
    ///
    /// A GPU that is present but unusable is an error, not a reason to pick the host.
    pub fn detect() -> Result<Self> {
        chosen_runtime()?.map_or(Ok(Self::Host), |runtime| runtime.current_device())
    }

    /// Every GPU of the kind that [`detect`](Self::detect) picks; none if it picks the host.
    pub fn gpus() -> Result<Vec<Self>> {
        Ok(chosen_runtime()?.map_or(Vec::new(), |runtime| runtime.devices().collect()))
    }

    /// The free and total memory. For the host, a container's limit counts.
    pub fn memory(self) -> Result<MemoryInfo> {
        match self {
            Self::Host => host_memory().map_err(|cause| Error::system("read /proc/meminfo", cause)),
            gpu => Gpu::open(gpu)?.memory(),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::Cuda(number) => write!(f, "cuda:{number}"),
            Self::Hip(number) => write!(f, "hip:{number}"),
        }
    }
}

fn chosen_runtime() -> Result<Option<std::sync::Arc<Runtime>>> {
    let setting = env::var_os("CONVOKE_DEVICE").unwrap_or_default();
    match setting.to_string_lossy().trim().to_lowercase().as_str() {
        "" => Runtime::any(),
        "host" => Ok(None),
        "cuda" => Runtime::of(Vendor::Cuda).map(Some),
        "hip" => Runtime::of(Vendor::Hip).map(Some),
        _ => Err(error!(InvalidArgument, "CONVOKE_DEVICE is {setting:?}; it must be host, cuda or hip")),
    }
}

fn host_memory() -> io::Result<MemoryInfo> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limit = limits.iter().find_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok());
    let field = |name| {
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"));
        let kibibytes: u64 = value.and_then(|v| v.trim().parse().ok()).ok_or(io::ErrorKind::InvalidData)?;
        io::Result::Ok((kibibytes * 1024).min(limit.unwrap_or(u64::MAX)))
    };
    Ok(MemoryInfo { free: field("MemAvailable:")?, total: field("MemTotal:")? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_reports_its_memory_in_bytes() {
        let MemoryInfo { free, total } = Device::Host.memory().unwrap();
        assert!(0 < free && free <= total && total > 256 << 20, "{free} of {total}");
    }
}
