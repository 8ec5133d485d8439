//! What travels beside the data: headers and tags.

use super::offer::TAG_BITS;
use crate::Label;

pub(super) const HEADER_BYTES: usize = 64;

/// The tag of every note.
pub(super) const NOTE_TAG: u64 = 0;

/// Stands for the number of the message in a header that only grants.
const NO_MESSAGE: u64 = u64::MAX;

/// It follows a message's data in the same slot, or goes by itself as a *note*.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    /// The communicator's, since an address may outlive its endpoint and pass to another.
    pub key: u64,
    pub sender: usize,
    pub channel: usize,
    /// How many receives the sender has posted on this channel, ever.
    pub grant: u64,
    pub message: Option<Message>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Message {
    pub number: u64,
    pub label: Label,
    pub len: u64,
}

impl Header {
    /// # Safety
    /// [`HEADER_BYTES`] at `to` are writable.
    pub unsafe fn write(&self, to: *mut u8) {
        let Message { number, label, len } =
            self.message.unwrap_or(Message { number: NO_MESSAGE, label: [0; 2], len: 0 });
        let words =
            [self.key, self.sender as u64, self.channel as u64, self.grant, number, label[0], label[1], len];
        // SAFETY: passed on from the caller.
        unsafe { to.cast::<[u64; HEADER_BYTES / 8]>().write_unaligned(words.map(u64::to_le)) };
    }

    /// Every field is a peer's word.
    ///
    /// # Safety
    /// [`HEADER_BYTES`] at `from` are readable.
    pub unsafe fn read(from: *const u8) -> Self {
        // SAFETY: passed on from the caller.
        let words = unsafe { from.cast::<[u64; HEADER_BYTES / 8]>().read_unaligned() };
        let [key, sender, channel, grant, number, first, second, len] = words.map(u64::from_le);
        let message = (number != NO_MESSAGE).then_some(Message { number, label: [first, second], len });
        Self { key, sender: sender as usize, channel: channel as usize, grant, message }
    }
}

/// The tag of a message. No two that are under way to one endpoint have the same.
pub(super) fn tag(sender: usize, channel: usize, number: u64) -> u64 {
    let tag = (sender as u64 + 1) << 16 | (channel as u64) << 8 | number & 0xff;
    debug_assert!(channel <= 0xff && tag >> TAG_BITS == 0);
    tag
}
