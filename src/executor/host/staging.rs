//! Copies of the inputs that an all-to-all in place would overwrite.
//!
//! A copy has its address from the moment of the call, and gets its contents when the call's turn comes.

use std::collections::VecDeque;
use std::io;

use super::Ticket;
use crate::error::{Error, Result};

#[derive(Default)]
pub(super) struct Staging {
    /// In the order of their calls.
    copies: VecDeque<Staged>,
    /// How many of them have their contents.
    made: usize,
    /// Kept so that a warm call allocates nothing.
    spare: Vec<Vec<u8>>,
}

struct Staged {
    /// The call that reads it, and the collective that this call is or belongs to.
    reader: Ticket,
    collective: Ticket,
    input: *const u8,
    bytes: usize,
    room: Vec<u8>,
}

impl Staging {
    /// Returns where the copy will be. Calls before `ended` have ended.
    pub fn add(
        &mut self,
        input: *const u8,
        bytes: usize,
        reader: Ticket,
        collective: Ticket,
        ended: Ticket,
    ) -> Result<*const u8> {
        let unused = self.copies.partition_point(|copy| copy.reader < ended);
        self.spare.extend(self.copies.drain(..unused).map(|copy| copy.room));
        self.made -= unused;
        let mut room = self.spare.pop().unwrap_or_default();
        room.try_reserve_exact(bytes).map_err(|cause| {
            Error::system(
                format_args!("allocate {bytes} bytes for an all-to-all in place"),
                io::Error::from(cause),
            )
        })?;
        let address = room.as_ptr();
        self.copies.push_back(Staged { reader, collective, input, bytes, room });
        Ok(address)
    }

    /// The first collective that must not start, since it lacks a copy.
    #[inline]
    pub fn next(&self) -> Option<Ticket> {
        self.copies.get(self.made).map(|copy| copy.collective)
    }

    /// Makes a copy for the [`next`](Self::next) collective.
    pub fn make_next(&mut self) {
        let Staged { input, bytes, room, .. } = &mut self.copies[self.made];
        // SAFETY: the input of a submitted request is valid until it ends, and `add` reserved that many bytes.
        unsafe { input.copy_to_nonoverlapping(room.as_mut_ptr(), *bytes) };
        self.made += 1;
    }
}
