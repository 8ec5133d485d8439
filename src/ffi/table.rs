//! Handles: numbers that C holds in place of pointers, so that a stale or foreign one is an error.
//!
//! A handle names a slot, and carries a serial number that neither this process nor a child of it uses
//! again. A look-up locks that slot alone, for as long as it takes to count one more user of the object.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use convoke_proxy::{ForkLocal, Refused};
use parking_lot::Mutex;

use crate::error::{Error, Result, error};

const PAGE: usize = 64;
const SLOTS: usize = 1 << 16;

/// The top byte of every handle, which no address has.
const TAG: u64 = 0x43 << 56;

/// All serial numbers are relaxed: they only need to differ and to grow.
static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
static FIRST_SERIAL: ForkLocal<FirstSerial> = ForkLocal::new();

/// The first serial number of this process. Lower ones are an ancestor's.
struct FirstSerial(u64);

/// From the top: [`TAG`], the serial number, the slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Handle(u64);

/// The objects of one kind. A forked child starts with none.
pub(super) struct Table<T> {
    noun: &'static str,
    slots: ForkLocal<Slots<T>>,
}

struct Slots<T> {
    pages: Box<[Page<T>]>,
    vacancies: Mutex<Vacancies>,
    /// Serial numbers below this were swept away by a shutdown.
    swept: AtomicU64,
}

/// Made when its first slot is needed, and never freed.
type Page<T> = OnceLock<Box<[Slot<T>]>>;

/// Aligned so that the threads of two ranks share no cache line, nor a prefetched pair of them.
#[repr(align(128))]
struct Slot<T>(Mutex<Option<(Handle, Arc<T>)>>);

#[derive(Default)]
struct Vacancies {
    freed: Vec<usize>,
    /// No slot from here on has been used.
    fresh: usize,
}

impl Handle {
    pub const NULL: Self = Self(0);

    /// A handle like no other, for an object that is kept elsewhere.
    pub fn unique() -> Self {
        Self::new(0)
    }

    fn new(slot: usize) -> Self {
        // It is taken at first use, which must come before this process counts.
        FIRST_SERIAL.get();
        Self(TAG + NEXT_SERIAL.fetch_add(1, Relaxed) * SLOTS as u64 + slot as u64)
    }

    fn slot(self) -> usize {
        self.0 as usize % SLOTS
    }

    /// `None` if convoke never gave it out.
    fn serial(self) -> Option<u64> {
        Some(self.0.checked_sub(TAG)? / SLOTS as u64)
            .filter(|serial| (1..NEXT_SERIAL.load(Relaxed)).contains(serial))
    }
}

impl<T> Table<T> {
    pub const fn new(noun: &'static str) -> Self {
        Self { noun, slots: ForkLocal::new() }
    }

    pub fn insert(&self, object: Arc<T>) -> Result<Handle> {
        let slots = self.slots.get();
        let index = slots.vacancies.lock().take();
        let index = index.ok_or_else(|| error!(InvalidUsage, "a process can hold {SLOTS} {}s", self.noun))?;
        let page =
            slots.pages[index / PAGE].get_or_init(|| (0..PAGE).map(|_| Slot(Mutex::new(None))).collect());
        let handle = Handle::new(index);
        *page[index % PAGE].0.lock() = Some((handle, object));
        Ok(handle)
    }

    #[inline]
    pub fn get(&self, handle: Handle) -> Result<Arc<T>> {
        let found = self.slots.get().slot(handle).and_then(|slot| match &*slot.0.lock() {
            Some((current, object)) if *current == handle => Some(object.clone()),
            _ => None,
        });
        found.ok_or_else(|| self.refuse(handle))
    }

    /// Makes the handle stale. The object lives until the calls that are using it have returned.
    pub fn remove(&self, handle: Handle) -> Option<Arc<T>> {
        let slots = self.slots.get();
        let (_, object) = slots.slot(handle)?.0.lock().take_if(|(current, _)| *current == handle)?;
        slots.vacancies.lock().freed.push(handle.slot());
        Some(object)
    }

    /// Removes every object.
    pub fn sweep(&self) -> Vec<Arc<T>> {
        let slots = self.slots.get();
        slots.swept.store(NEXT_SERIAL.load(Relaxed), Relaxed);
        let all = slots.pages.iter().filter_map(OnceLock::get).flatten();
        let handles: Vec<_> =
            all.filter_map(|slot| slot.0.lock().as_ref().map(|(handle, _)| *handle)).collect();
        handles.into_iter().filter_map(|handle| self.remove(handle)).collect()
    }

    /// Whether a fork or a shutdown has come between the handle and its object.
    pub fn bereaved(&self, handle: Handle) -> Option<Refused> {
        let (slots, serial) = (self.slots.get(), handle.serial()?);
        let inherited = (serial < FIRST_SERIAL.get().0).then_some(Refused::Forked);
        inherited.or((serial < slots.swept.load(Relaxed)).then_some(Refused::ShutDown))
    }

    #[cold]
    fn refuse(&self, handle: Handle) -> Error {
        let (noun, value) = (self.noun, handle.0);
        match self.bereaved(handle) {
            Some(refused) => error!(InvalidUsage, "cannot use the {noun} {value:#x}: {refused}"),
            None if handle == Handle::NULL => error!(InvalidArgument, "the {noun} is null"),
            None if handle.serial().is_some() => {
                error!(InvalidArgument, "the {noun} {value:#x} no longer exists")
            }
            None => error!(InvalidArgument, "{value:#x} is not a {noun} made by convoke"),
        }
    }
}

impl<T> Slots<T> {
    #[inline]
    fn slot(&self, handle: Handle) -> Option<&Slot<T>> {
        Some(&self.pages[handle.slot() / PAGE].get()?[handle.slot() % PAGE])
    }
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self {
            pages: (0..SLOTS / PAGE).map(|_| OnceLock::new()).collect(),
            vacancies: Mutex::default(),
            swept: AtomicU64::new(0),
        }
    }
}

impl Default for FirstSerial {
    fn default() -> Self {
        Self(NEXT_SERIAL.load(Relaxed))
    }
}

impl Vacancies {
    fn take(&mut self) -> Option<usize> {
        if self.freed.is_empty() && self.fresh < SLOTS {
            self.freed.push(self.fresh);
            self.fresh += 1;
        }
        self.freed.pop()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_stays_stale_when_its_slot_is_used_again() {
        let table = Table::new("thing");
        let first = table.insert(Arc::new(1)).unwrap();
        assert_eq!(table.remove(first).as_deref(), Some(&1));
        let second = table.insert(Arc::new(2)).unwrap();
        assert_eq!(first.slot(), second.slot());
        assert!(table.get(first).unwrap_err().to_string().contains("no longer exists"));
        assert_eq!(table.remove(first), None);
        assert_eq!(*table.get(second).unwrap(), 2);
    }

    #[test]
    fn a_full_table_refuses_until_a_sweep() {
        let (table, object) = (Table::new("thing"), Arc::new(()));
        let handles: Vec<_> = std::iter::from_fn(|| table.insert(object.clone()).ok()).collect();
        assert_eq!(handles.len(), SLOTS);
        assert_eq!(table.sweep().len(), SLOTS);
        assert_eq!(table.bereaved(handles[7]), Some(Refused::ShutDown));
        assert_eq!(table.bereaved(table.insert(object).unwrap()), None);
    }
}
