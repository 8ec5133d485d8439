//! What can be known of a GPU without opening it, and which embedded code suits it.

use std::ffi::c_int;

use serde::{Deserialize, Serialize};

use super::runtime::{Runtime, Vendor};
use super::table::{Outcome, call, text};
use crate::error::{Result, error};

pub(super) mod code {
    include!(concat!(env!("OUT_DIR"), "/code.rs"));
}

/// The oldest NVIDIA architecture with the memory model that the kernels rely on.
const OLDEST_SM: u32 = 70;

/// A GPU, in terms that mean the same in every process of its host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Info {
    pub vendor: Vendor,
    pub name: String,
    /// Such as `gfx1030` or `sm_90`.
    pub architecture: String,
    pub identity: Identity,
    pub multiprocessors: u32,
    /// Per block.
    pub max_threads: u32,
    /// How many streams can each have a kernel running.
    pub queues: u32,
    /// Whether all of its memory is visible on the PCIe bus.
    pub large_bar: bool,
}

/// Names a GPU whatever list of devices a process sees. Neither half would do alone: the partitions of
/// a card share a bus id, and many Radeon cards have no UUID.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub bus_id: String,
    pub uuid: [u8; 16],
}

/// The part of [`Info`] that each vendor tells in its own way.
pub(super) struct Traits {
    pub architecture: String,
    pub multiprocessors: c_int,
    pub max_threads: c_int,
    pub queues: u32,
    pub large_bar: bool,
}

impl Info {
    pub(super) fn read(runtime: &Runtime, id: c_int) -> Outcome<Self> {
        let Traits { architecture, multiprocessors, max_threads, queues, large_bar } =
            call!(runtime, traits(id))?;
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the length given.
        unsafe { call!(runtime, device_name(name.as_mut_ptr().cast(), 255, id)) }?;
        Ok(Self {
            vendor: runtime.vendor,
            name: text(&name),
            architecture,
            identity: Identity::read(runtime, id)?,
            multiprocessors: multiprocessors.max(1) as u32,
            max_threads: max_threads.max(1) as u32,
            queues,
            large_bar,
        })
    }

    /// The embedded code for this GPU, or an error that says how to get some.
    pub fn code(&self) -> Result<&'static [u8]> {
        select(self.vendor, &self.architecture, code::PTX, code::AMD)
    }
}

impl Identity {
    pub(super) fn read(runtime: &Runtime, id: c_int) -> Outcome<Self> {
        let (mut bus_id, mut uuid) = ([0u8; 64], [0; 16]);
        // SAFETY: the buffer is longer than the length given, and a UUID has 16 bytes.
        unsafe {
            call!(runtime, device_bus_id(bus_id.as_mut_ptr().cast(), 63, id))?;
            call!(runtime, device_uuid(&raw mut uuid, id))?;
        }
        Ok(Self { bus_id: text(&bus_id).to_lowercase(), uuid })
    }
}

/// The number of hardware queues that `variable` asks of the runtime.
pub(super) fn queues_from(variable: &str, unset: u32) -> u32 {
    std::env::var(variable)
        .ok()
        .and_then(|value| value.trim().parse().ok())
        .filter(|&n| n > 0)
        .unwrap_or(unset)
}

fn select<'a>(
    vendor: Vendor,
    wanted: &str,
    ptx: Option<&'a [u8]>,
    amd: &[(&str, &'a [u8])],
) -> Result<&'a [u8]> {
    let (code, target, compiler) = match vendor {
        Vendor::Cuda if wanted.trim_start_matches("sm_").parse().is_ok_and(|sm: u32| sm < OLDEST_SM) => {
            return Err(error!(Device, "this GPU is an {wanted}; convoke needs sm_{OLDEST_SM} or later"));
        }
        Vendor::Cuda => (ptx, "cuda", "clang 19 or later, or the CUDA toolkit"),
        Vendor::Hip => {
            let code = amd.iter().find(|(name, _)| *name == wanted).map(|(_, code)| *code);
            (code, wanted, "clang and lld 19 or later, or ROCm")
        }
    };
    code.ok_or_else(|| {
        let built: Vec<_> = amd.iter().map(|(name, _)| *name).chain(ptx.map(|_| "cuda")).collect();
        let has = match built.as_slice() {
            [] => "no GPU code at all".into(),
            _ => format!("code for {}", built.join(", ")),
        };
        error!(
            Device,
            "convoke has no code for {wanted}: it was built with {has}. Install {compiler}, and build \
             it again with CONVOKE_GPU_ARCHS={target}"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const AMD: &[(&str, &[u8])] = &[("gfx1030", b"navi"), ("gfx90a", b"aldebaran")];

    #[test]
    fn each_architecture_gets_its_own_code() {
        assert_eq!(select(Vendor::Hip, "gfx90a", None, AMD).unwrap(), b"aldebaran");
        assert_eq!(select(Vendor::Cuda, "sm_120", Some(b"ptx"), AMD).unwrap(), b"ptx");
    }

    #[test]
    fn a_missing_architecture_is_named_with_the_setting() {
        let text = select(Vendor::Hip, "gfx103", None, AMD).unwrap_err().to_string();
        assert!(text.ends_with("CONVOKE_GPU_ARCHS=gfx103") && text.contains("gfx1030, gfx90a"), "{text}");
    }

    #[test]
    fn a_build_without_code_says_what_to_install() {
        let text = select(Vendor::Cuda, "sm_90", None, &[]).unwrap_err().to_string();
        assert!(text.contains("no GPU code at all") && text.contains("Install clang"), "{text}");
    }

    #[test]
    fn a_gpu_older_than_the_ptx_is_refused() {
        assert!(select(Vendor::Cuda, "sm_61", Some(b"ptx"), AMD).unwrap_err().to_string().contains("sm_70"));
    }
}
