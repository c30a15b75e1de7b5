//! The segments that a program has seen once, and those that it has compiled.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;

use super::history::History;
use super::segment::{Segment, SegmentKey};
use crate::run::slot::Slot;

/// How many keys, and how many compiled segments, are kept for each step that starts a segment.
const KEPT: usize = 8;

/// There is an entry for each step.
pub struct SegmentCache(Vec<RefCell<Entry>>);

/// The segments that start at one step, the most recently used first.
#[derive(Default)]
struct Entry {
    seen_once: VecDeque<SegmentKey>,
    compiled: VecDeque<Segment>,
    /// The step was part of a segment that failed, and joins no other.
    is_banned: bool,
    history: History,
}

impl SegmentCache {
    pub fn new(step_count: usize) -> Self {
        Self((0..step_count).map(|_| RefCell::default()).collect())
    }

    pub fn take_compiled(&self, start: usize, slots: &[Slot]) -> Option<Segment> {
        let compiled = &mut self.0[start].borrow_mut().compiled;
        let at = compiled.iter().position(|segment| segment.key.fits(slots))?;
        compiled.remove(at)
    }

    pub fn take_seen_once(&self, start: usize, slots: &[Slot]) -> Option<SegmentKey> {
        let seen_once = &mut self.0[start].borrow_mut().seen_once;
        let at = seen_once.iter().position(|key| key.fits(slots))?;
        seen_once.remove(at)
    }

    pub fn add_compiled(&self, segment: Segment) {
        let compiled = &mut self.0[segment.key.steps.start].borrow_mut().compiled;
        compiled.truncate(KEPT - 1);
        compiled.push_front(segment);
    }

    pub fn add_seen_once(&self, key: SegmentKey) {
        let seen_once = &mut self.0[key.steps.start].borrow_mut().seen_once;
        seen_once.truncate(KEPT - 1);
        seen_once.push_front(key);
    }

    /// Notes the hash of what a step is about to be built with. See [`History`].
    pub fn is_ever_changing(&self, step: usize, hash: u64) -> bool {
        self.0[step].borrow_mut().history.is_ever_changing(hash)
    }

    pub fn note_repeat(&self, steps: Range<usize>) {
        for entry in &self.0[steps] {
            entry.borrow_mut().history.note_repeat();
        }
    }

    pub fn ban(&self, steps: Range<usize>) {
        for entry in &self.0[steps] {
            entry.replace(Entry { is_banned: true, ..Entry::default() });
        }
    }

    pub fn is_banned(&self, step: usize) -> bool {
        self.0[step].borrow().is_banned
    }
}
