//! How a GPU rank's inbox reaches a peer that is to write to it: as an object within a process, else through IPC.

use std::sync::Arc;

use super::agreement::Refusal;
use super::neighbours::unreadable;
use crate::control::{Member, Parcel};
use crate::device::gpu::{Gpu, IpcHandle, Memory, Vendor};
use crate::error::Result;

/// No handle is needed within a process.
pub(super) type Handle = Result<Option<IpcHandle>, Refusal>;

/// What `peer` needs to [`borrow`] the inbox.
pub(super) fn lend(member: &Member, peer: usize, inbox: &Arc<Memory>) -> Result<(Handle, Parcel)> {
    if member.peers()[peer].same_process {
        return Ok((Ok(None), Parcel { object: Some(inbox.clone()), ..Parcel::default() }));
    }
    let handle = inbox.export().map(Some).map_err(|error| match inbox.gpu().info().vendor {
        Vendor::Hip => format!("{error}; without AMD's DKMS driver, set HSA_ENABLE_IPC_MODE_LEGACY=0"),
        Vendor::Cuda => error.to_string(),
    });
    Ok((handle, Parcel { fd: Some(inbox.expect_receipt()?), ..Parcel::default() }))
}

/// The inbox that `peer` has lent, unless a driver refuses.
pub(super) fn borrow(
    gpu: &Arc<Gpu>,
    peer: usize,
    handle: Handle,
    parcel: Parcel,
) -> Result<Result<Arc<Memory>, Refusal>> {
    let receipt = parcel.fd.map(|file| gpu.receipt(&file)).transpose()?;
    Ok(match handle {
        Ok(Some(handle)) => gpu.import(&handle, receipt).map(Arc::new).map_err(|error| error.to_string()),
        Ok(None) => {
            Ok(parcel.object.and_then(|object| object.downcast().ok()).ok_or_else(|| unreadable(peer))?)
        }
        Err(why) => Err(why),
    })
}
