//! Tells the steps whose operands never repeat, such as those that see a growing key-value cache.
//!
//! One of them would keep its whole segment from ever being replayed, so they stay outside.

use std::collections::VecDeque;

/// As many as the keys that are kept for a segment.
const REMEMBERED: usize = 8;

/// An application that takes turns among a few shapes has repeated one well before this.
const MOST_NOVELTIES: usize = 2 * REMEMBERED;

/// The hashes of what one step was last built with.
#[derive(Default)]
pub struct History {
    hashes: VecDeque<u64>,
    /// How many times in a row the hash was a new one.
    novelties: usize,
}

impl History {
    /// Notes another build, and returns whether the step seems never to repeat.
    pub fn is_ever_changing(&mut self, hash: u64) -> bool {
        if self.hashes.contains(&hash) {
            self.note_repeat();
            return false;
        }
        self.hashes.truncate(REMEMBERED - 1);
        self.hashes.push_front(hash);
        self.novelties = self.novelties.saturating_add(1);
        self.novelties > MOST_NOVELTIES
    }

    pub fn note_repeat(&mut self) {
        self.novelties = 0;
    }
}
