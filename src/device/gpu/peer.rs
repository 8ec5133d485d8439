//! What the driver claims about the link between two GPUs of a host. A claim still has to be proven.

use std::ffi::c_int;

use serde::{Deserialize, Serialize};

use super::table::{Outcome, PEER_ACCESS_ALREADY_ENABLED, call, fetch};
use super::{Gpu, Identity, Info, Runtime, Vendor};
use crate::device::Device;
use crate::error::Result;

/// The AMD architectures on which writes that arrive over PCIe need no flush of the host data path.
const NO_HDP_FLUSH: &[&str] = &["gfx90a", "gfx942", "gfx950"];

/// How one GPU's kernels can address another's memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Reach {
    /// They are one GPU.
    Same,
    /// NVLink or xGMI.
    Fast,
    /// PCIe, or a link of unknown kind.
    Pcie,
    /// They cannot, for this reason.
    None(String),
}

impl Gpu {
    /// Asks about both directions, and enables access from this GPU to `peer`, which is on this host.
    pub fn reach(&self, peer: &Info) -> Result<Reach> {
        if peer.vendor != self.info.vendor {
            return Ok(Reach::None("the GPUs are of different vendors".into()));
        }
        if peer.identity == self.info.identity {
            return Ok(Reach::Same);
        }
        // A driver that fails to answer leaves the way through host memory.
        self.context.relaxed(|runtime| match self.connect(runtime, peer) {
            Err(failure) if failure.is_refusal() => Err(failure),
            reach => Ok(reach.unwrap_or_else(|failure| Reach::None(failure.on(self.device()).to_string()))),
        })
    }

    /// The 32-bit register to which this GPU's kernels must write 1, after their data for `peer` and a
    /// fence, and before their flag. `None` where the link needs no such flush.
    ///
    /// Writes from PCIe enter an AMD GPU through its host data path (HDP), which buffers them. Only
    /// order is at stake, so a word that carries its own flag needs no flush.
    ///
    /// The register is the peer's, but its address is this process's, and means nothing in another.
    pub fn hdp_flush_register(&self, peer: &Info) -> Result<Option<u64>> {
        if peer.identity == self.info.identity || NO_HDP_FLUSH.contains(&peer.architecture.as_str()) {
            return Ok(None);
        }
        self.context.run(|runtime| match find(runtime, peer)? {
            Some((_, id)) if !call!(runtime, is_fast_link(self.context.id, id))? => {
                call!(runtime, hdp_flush_register(id))
            }
            _ => Ok(None),
        })
    }

    fn connect(&self, runtime: &Runtime, peer: &Info) -> Outcome<Reach> {
        let (here, there) = (&self.info.identity.bus_id, &peer.identity.bus_id);
        let Some((device, theirs)) = find(runtime, peer)? else {
            return Ok(match runtime.vendor {
                // CUDA imports the memory of a GPU that it does not show, or says that it cannot.
                Vendor::Cuda => Reach::Pcie,
                // HIP would tell us neither the kind of link nor the flush register.
                Vendor::Hip => Reach::None(format!(
                    "the GPU at {there} is hidden from the process that uses {here}, by a *_VISIBLE_DEVICES \
                     variable or a container"
                )),
            });
        };
        let ours = self.context.id;
        // SAFETY: the answer is an `int`.
        let can_access = |from, to| fetch(|can| unsafe { call!(runtime, can_access_peer(can, from, to)) });
        let lacking = match (can_access(ours, theirs)?, can_access(theirs, ours)?) {
            (0, _) => Some((here, there)),
            (_, 0) => Some((there, here)),
            _ => None,
        };
        let is_fast = lacking.is_none() && call!(runtime, is_fast_link(ours, theirs))?;
        // A small BAR comes first, as it is also a reason for the driver to offer no access.
        if !is_fast && let Some(small) = [&self.info, peer].into_iter().find(|info| !info.large_bar) {
            return Ok(Reach::None(format!(
                "the GPU at {} has no large BAR; turn on Above 4G Decoding and Resizable BAR in the firmware",
                small.identity.bus_id
            )));
        }
        if let Some((source, target)) = lacking {
            return Ok(Reach::None(format!(
                "the driver offers no peer access from {source} to {target}; the likely cause is a card, a \
                 chipset or a kernel without PCIe peer-to-peer support"
            )));
        }
        match call!(runtime, admit(theirs, Self::is_open(device))) {
            Err(failure) if !failure.is(PEER_ACCESS_ALREADY_ENABLED) => Err(failure),
            _ => Ok(if is_fast { Reach::Fast } else { Reach::Pcie }),
        }
    }
}

/// What this process and its runtime call `peer`, if they can see it.
fn find(runtime: &Runtime, peer: &Info) -> Outcome<Option<(Device, c_int)>> {
    for (device, &id) in runtime.devices().zip(&runtime.ids) {
        if Identity::read(runtime, id)? == peer.identity {
            return Ok(Some((device, id)));
        }
    }
    Ok(None)
}
