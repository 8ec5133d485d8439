//! The launch of `convoke_probe`, which tests a link.

use super::{Arguments, Gpu, Kernel};
use crate::error::Result;

impl Gpu {
    /// Queues, on our own stream, a copy of `words` words that adds `seed` to each, and then a write to
    /// the `flush` register. Without a source, word `i` is `i`.
    pub fn probe(
        &self,
        from: Option<u64>,
        to: u64,
        words: usize,
        seed: u64,
        flush: Option<u64>,
    ) -> Result<()> {
        let values = [from.unwrap_or(0), to, words as u64, seed, flush.unwrap_or(0)];
        let mut arguments = Arguments([0; _]);
        arguments.0[..values.len()].copy_from_slice(&values);
        self.launch(Kernel::Probe, 1, 1, &arguments, size_of_val(&values), self.own_stream())
    }
}
