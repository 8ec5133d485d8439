//! Keeps a collective that is made of sends and receives in its place among the others.
//!
//! Its transfers start once all earlier collectives have ended, and later collectives wait for them. The user's
//! own sends and receives stand outside this order.

use std::collections::VecDeque;

use super::Ticket;

#[derive(Default)]
pub(super) struct Order {
    /// The collective that was submitted last.
    latest: Ticket,
    /// The collectives whose transfers have not ended, and how many parts of those are left.
    open: VecDeque<(Ticket, usize)>,
}

impl Order {
    #[inline]
    pub fn add_collective(&mut self, ticket: Ticket) {
        self.latest = ticket;
    }

    pub fn latest(&self) -> Ticket {
        self.latest
    }

    /// Adds the parts of a transfer to the latest collective, and returns that.
    pub fn add_transfer(&mut self, parts: usize) -> Ticket {
        match self.open.back_mut() {
            Some((collective, left)) if *collective == self.latest => *left += parts,
            _ => self.open.push_back((self.latest, parts)),
        }
        self.latest
    }

    /// The collective whose transfers are next. Lanes go no further than this one.
    #[inline]
    pub fn next(&self) -> Option<Ticket> {
        self.open.front().map(|&(collective, _)| collective)
    }

    /// A part of the [`next`](Self::next) collective's transfers has ended.
    pub fn finish_part(&mut self) {
        self.open[0].1 -= 1;
        if self.open[0].1 == 0 {
            self.open.pop_front();
        }
    }
}
