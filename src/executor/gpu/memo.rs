//! What a rank has worked out for the calls of a group. Programs make the same groups again and again.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Part;
use crate::call::Call;

/// The most calls, in all groups together, that a memo keeps.
const KEPT_CALLS: usize = 8192;

/// A call, and how many calls ago the rank made it with the same buffers.
type Key = (Call, usize);

/// For each group a `T`, or that it has none. That must follow from its calls alone, and not from their addresses.
pub(super) struct Memo<T> {
    known: FxHashMap<Vec<Key>, Option<Arc<T>>>,
    kept_calls: usize,
    /// Room for a look-up.
    keys: Vec<Key>,
}

impl<T> Memo<T> {
    pub fn new() -> Self {
        Self { known: FxHashMap::default(), kept_calls: 0, keys: Vec::new() }
    }

    pub fn get(&mut self, parts: &[Part]) -> Option<Option<Arc<T>>> {
        self.keys.clear();
        self.keys.extend(parts.iter().map(key));
        self.known.get(&self.keys).cloned()
    }

    /// Returns what [`get`](Self::get) will find. A full memo starts afresh.
    pub fn insert(&mut self, parts: &[Part], value: Option<T>) -> Option<Arc<T>> {
        if self.kept_calls > KEPT_CALLS {
            *self = Self::new();
        }
        self.kept_calls += parts.len();
        let value = value.map(Arc::new);
        self.known.insert(parts.iter().map(key).collect(), value.clone());
        value
    }
}

fn key(part: &Part) -> Key {
    (part.request.call, part.repeats)
}
