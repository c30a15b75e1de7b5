//! Finds which of the caller's buffers share bytes, without comparing every pair.

use std::ops::Range;

use crate::mlx::Memory;

struct Entry {
    addresses: Range<usize>,
    /// The furthest that this buffer, or one that starts before it, reaches.
    reach: usize,
    index: usize,
}

/// Buffers in the order of their addresses.
#[derive(Default)]
pub struct Buffers(Vec<Entry>);

fn addresses(memory: Memory) -> Range<usize> {
    memory.as_ptr().addr()..memory.as_ptr().addr() + memory.len()
}

impl Buffers {
    pub fn new<'a>(buffers: impl IntoIterator<Item = Memory<'a>>) -> Self {
        let entry = |(index, memory)| Entry { addresses: addresses(memory), reach: 0, index };
        let mut entries: Vec<_> = buffers.into_iter().enumerate().map(entry).collect();
        entries.sort_unstable_by_key(|entry| entry.addresses.start);
        let mut reach = 0;
        for entry in &mut entries {
            reach = entry.addresses.end.max(reach);
            entry.reach = reach;
        }
        Self(entries)
    }

    /// The indices of those that share bytes with `memory`.
    pub fn overlapping(&self, memory: Memory) -> impl Iterator<Item = usize> {
        let Range { start, end } = addresses(memory);
        let earlier = &self.0[..self.0.partition_point(|entry| entry.addresses.start < end)];
        let near = earlier.iter().rev().take_while(move |entry| entry.reach > start);
        near.filter(move |entry| entry.addresses.end > start).map(|entry| entry.index)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use itertools::Itertools;

    use super::*;

    #[test]
    fn it_finds_what_comparing_every_pair_does() {
        let bytes = vec![Cell::new(0); 100];
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let mut range = || {
                let start = random.usize(0..80);
                start..start + random.usize(1..20)
            };
            let ranges = (0..6).map(|_| range()).collect_vec();
            let probe = range();
            let buffers = Buffers::new(ranges.iter().map(|range| &bytes[range.clone()]));
            let wanted = ranges.iter().positions(|range| range.start < probe.end && probe.start < range.end);
            assert_eq!(
                buffers.overlapping(&bytes[probe.clone()]).sorted().collect_vec(),
                wanted.collect_vec()
            );
        }
    }
}
