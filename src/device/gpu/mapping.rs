//! Pins and imports. A driver allows each once in a process, so the ranks that want one share it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{c_int, c_uint};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use convoke_transports::Segment;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::context::Context;
use super::driver_proxy::{self, Turn};
use super::table::{Handle, IpcBytes, Outcome, call, fetch};
use super::{Runtime, Vendor};
use crate::error::{Error, Result};

/// For every device of the runtime, and addressable by kernels. The vendors number these alike.
const PIN_PORTABLE_AND_MAPPED: c_uint = 1 | 2;
/// `hipExtHostRegisterUncached`, from HIP 7.0 on.
const PIN_UNCACHED: c_uint = 1 << 31;

/// Locked only inside [`Context::relaxed`], which a forked child never gets into.
static MAPPINGS: Mutex<BTreeMap<Key, Shared>> = Mutex::new(BTreeMap::new());

/// Names an allocation to the other processes of its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct IpcHandle {
    bytes: IpcBytes,
    len: usize,
    /// The driver's bytes may come again for a later allocation, while we still map the earlier one.
    serial: u64,
}

impl IpcHandle {
    pub(super) fn new(bytes: IpcBytes, len: usize, serial: u64) -> Self {
        Self { bytes, len, serial }
    }

    pub fn size(&self) -> usize {
        self.len
    }
}

/// A number that no other allocation of this process has.
pub(super) fn serial() -> u64 {
    // Relaxed: only the count matters.
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Pin { vendor: Vendor, start: u64 },
    Import { vendor: Vendor, device: c_int, handle: IpcHandle },
}

struct Shared {
    users: usize,
    /// What the driver wants back in order to undo the mapping.
    address: Handle,
    /// Keeps pinned pages mapped for as long as a GPU can reach them, which at exit is for good.
    _pages: Option<Arc<Segment>>,
}

/// One user's share of a pin or an import.
pub(super) struct Mapping {
    context: Context,
    key: Key,
}

impl Mapping {
    /// The share, and the address at which the context's device finds `pages`.
    pub fn pin(context: &Context, pages: &Arc<Segment>) -> Result<(Self, Handle)> {
        let (start, len) = (Handle::of(pages.as_ptr()), pages.size());
        let key = Key::Pin { vendor: context.runtime.vendor, start: start.0 };
        let (mapping, _) = Self::share(context, key, Some(pages), |runtime| {
            let flags = pin_flags(runtime)?;
            // SAFETY: these are whole pages, and the table keeps them mapped until they are unpinned.
            unsafe { call!(runtime, pin(start, len, flags)) }.map(|()| start)
        })
        .map_err(|why| Error::new(why.kind(), format!("cannot pin {len} bytes of host memory: {why}")))?;
        // SAFETY: the pages are pinned, and the flags must be zero.
        let address =
            context.relaxed(|runtime| fetch(|at| unsafe { call!(runtime, pinned_address(at, start, 0)) }))?;
        Ok((mapping, address))
    }

    /// The share, and the address at which the context's device finds the allocation.
    pub fn import(context: &Context, handle: &IpcHandle) -> Result<(Self, Handle)> {
        let key = Key::Import { vendor: context.runtime.vendor, device: context.id, handle: *handle };
        Self::share(context, key, None, |runtime| call!(runtime, import(handle.bytes)))
    }

    fn share(
        context: &Context,
        key: Key,
        pages: Option<&Arc<Segment>>,
        map: impl FnOnce(&Runtime) -> Outcome<Handle>,
    ) -> Result<(Self, Handle)> {
        context.relaxed(|runtime| {
            let mut mappings = MAPPINGS.lock();
            let shared = match mappings.entry(key) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    entry.insert(Shared { users: 0, address: map(runtime)?, _pages: pages.cloned() })
                }
            };
            shared.users += 1;
            Ok((Self { context: context.clone(), key }, shared.address))
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let key = self.key;
        driver_proxy::defer(&self.context, Turn::Rest, move |runtime| release(runtime, key));
    }
}

/// RCCL runs on gfx950 only with uncached host memory. A pin serves all devices, so one such card decides.
fn pin_flags(runtime: &Runtime) -> Outcome<c_uint> {
    for &id in runtime.ids.iter().filter(|_| runtime.vendor == Vendor::Hip) {
        if call!(runtime, traits(id))?.architecture == "gfx950" {
            return Ok(PIN_PORTABLE_AND_MAPPED | PIN_UNCACHED);
        }
    }
    Ok(PIN_PORTABLE_AND_MAPPED)
}

fn release(runtime: &Runtime, key: Key) -> Outcome {
    let mut mappings = MAPPINGS.lock();
    let Entry::Occupied(mut entry) = mappings.entry(key) else { return Ok(()) };
    let shared = entry.get_mut();
    shared.users -= 1;
    if shared.users == 0 {
        // SAFETY: the last user is gone, and the driver proxy has waited for our kernels.
        unsafe {
            match key {
                Key::Pin { .. } => call!(runtime, unpin(shared.address))?,
                Key::Import { .. } => call!(runtime, ipc_close(shared.address))?,
            }
        }
        entry.remove();
    }
    Ok(())
}
