//! The product of one row with quantized weights, which is most of a decoder's step.
//!
//! Each lane takes a word of codes. Masks pick the codes out where they are, without shifts, and the
//! row is rearranged and scaled to match. That takes half the instructions of `rten-gemm`'s
//! block-quantized kernel, which also lacks zero points and other widths than 4 bits.

use std::array;
use std::mem::MaybeUninit;

use rten_simd::ops::{BitOps, IntOps, NumOps, ToFloat};
use rten_simd::{Isa, SimdOp};

use super::threads::for_each_part;

/// Rows of weights that are worked on together, to keep the processor's pipelines full.
const ROWS: usize = 4;

#[derive(Clone, Copy)]
pub struct Layout {
    pub bits: usize,
    pub group: usize,
    pub columns: usize,
}

#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub layout: Layout,
    pub words: &'a [i32],
    pub scales: &'a [f32],
    pub biases: &'a [f32],
}

/// Where the code at `place` starts in its half of a word.
const fn shift(place: usize, bits: usize) -> usize {
    place * bits % 16
}

struct LaneCount;

impl SimdOp for LaneCount {
    type Output = usize;

    fn eval<I: Isa>(self, isa: I) -> usize {
        isa.f32().len()
    }
}

/// Writes, for each vector of words, a vector for each place in a word.
fn arrange<const CODES: usize>(x: &[f32], lanes: usize, arranged: &mut [f32]) {
    let factors: [f32; CODES] = array::from_fn(|place| 1.0 / (1 << shift(place, 32 / CODES)) as f32);
    for (target, x) in arranged.chunks_exact_mut(lanes * CODES).zip(x.chunks(lanes * CODES)) {
        for (place, target) in target.chunks_exact_mut(lanes).enumerate() {
            for (target, x) in target.iter_mut().zip(x.as_chunks::<CODES>().0) {
                *target = x[place] * factors[place];
            }
        }
    }
}

impl Weights<'_> {
    pub fn multiply_row(self, x: &[f32], results: &mut [MaybeUninit<f32>]) {
        let Layout { bits, group, columns } = self.layout;
        let lanes = LaneCount.dispatch();
        let len = columns.next_multiple_of(lanes * 32 / bits);
        let mut room = vec![0.0; len + lanes];
        let skipped = room.as_ptr().align_offset(4 * lanes).min(lanes);
        let arranged = &mut room[skipped..][..len];
        match bits {
            2 => arrange::<16>(x, lanes, arranged),
            4 => arrange::<8>(x, lanes, arranged),
            _ => arrange::<4>(x, lanes, arranged),
        }
        let mut sums: Vec<_> = x.chunks_exact(group).map(|group| group.iter().sum()).collect();
        sums.resize(sums.len().next_multiple_of(lanes), 0.0);
        for_each_part(results, ROWS, columns, |first, results| {
            Part { weights: self, arranged, sums: &sums, first: first * ROWS, results }.dispatch();
        });
    }
}

/// The products with the weights' rows from `first` on.
struct Part<'a> {
    weights: Weights<'a>,
    arranged: &'a [f32],
    /// Of each group of the row, with zeros up to a whole vector.
    sums: &'a [f32],
    first: usize,
    results: &'a mut [MaybeUninit<f32>],
}

impl SimdOp for Part<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        match (self.weights.layout.bits, self.weights.layout.group) {
            (2, 32) => self.run::<I, 16, 2>(isa),
            (2, 64) => self.run::<I, 16, 4>(isa),
            (2, _) => self.run::<I, 16, 8>(isa),
            (4, 32) => self.run::<I, 8, 4>(isa),
            (4, 64) => self.run::<I, 8, 8>(isa),
            (4, _) => self.run::<I, 8, 16>(isa),
            (_, 32) => self.run::<I, 4, 8>(isa),
            (_, 64) => self.run::<I, 4, 16>(isa),
            (_, _) => self.run::<I, 4, 32>(isa),
        }
    }
}

impl Part<'_> {
    /// A word has `CODES` codes, and a group `WORDS` words.
    #[inline(always)]
    fn run<I: Isa, const CODES: usize, const WORDS: usize>(self, isa: I) {
        let floats = isa.f32();
        let ints = isa.i32();
        let Weights { layout, words, scales, biases } = self.weights;
        let lanes = floats.len();
        let width = layout.columns / CODES;
        let groups = layout.columns / CODES / WORDS;
        let (whole, rest) = self.arranged.split_at(width / lanes * lanes * CODES);
        let (whole_sums, rest_sums) = self.sums.split_at(groups / lanes * lanes);
        let last_words = ints.first_n_mask(width % lanes);
        let last_groups = floats.first_n_mask(groups % lanes);
        let end = self.first + self.results.len();
        assert!(words.len() >= end * width && scales.len().min(biases.len()) >= end * groups);

        // Adds the product of a vector of each row's words with their part of `x`.
        macro_rules! accumulate {
            ($totals:ident, $x:expr, |$row:ident, $group:ident| $words:expr, $scale:expr) => {{
                let mut words = [ints.zero(); ROWS];
                let mut partial = [floats.zero(); ROWS];
                for $row in 0..ROWS {
                    words[$row] = $words;
                }
                for place in 0..CODES {
                    let mask = ints.splat(((1 << (32 / CODES)) - 1) << shift(place, 32 / CODES));
                    let x = floats.load(&$x[place * lanes..]);
                    for (words, partial) in words.iter_mut().zip(&mut partial) {
                        if place == CODES / 2 {
                            *words = ints.shift_right::<16>(*words);
                        }
                        *partial = floats.mul_add(ints.to_float(ints.and(*words, mask)), x, *partial);
                    }
                }
                for $row in 0..ROWS {
                    let mut scale = floats.zero();
                    for $group in 0..lanes.div_ceil(WORDS) {
                        scale =
                            floats.select(scale, floats.splat($scale), floats.first_n_mask($group * WORDS));
                    }
                    $totals[$row] = floats.mul_add(partial[$row], scale, $totals[$row]);
                }
            }};
        }

        for (first, results) in (self.first..).step_by(ROWS).zip(self.results.chunks_mut(ROWS)) {
            let rows: [_; ROWS] = array::from_fn(|index| (first + index).min(end - 1));
            let mut totals = [floats.zero(); ROWS];
            // SAFETY: the rows lie within the slices, as asserted. Whole vectors lie within a row, and
            // the masks leave out what is past its end.
            unsafe {
                let words = |row: usize, at: usize| words.as_ptr().add(rows[row] * width + at);
                let scale = |row: usize, group: usize| *scales.get_unchecked(rows[row] * groups + group);
                let biases = |row: usize, at: usize| biases.as_ptr().add(rows[row] * groups + at);
                for (index, x) in whole.chunks_exact(lanes * CODES).enumerate() {
                    let at = index * lanes;
                    // The processor's own prefetcher does not follow such short rows.
                    for line in (0..ROWS * lanes).step_by(16) {
                        ints.prefetch(words(0, 0).wrapping_add(2 * ROWS * width + ROWS * at + line));
                    }
                    accumulate!(
                        totals,
                        x,
                        |row, group| ints.load_ptr(words(row, at)),
                        scale(row, at / WORDS + group)
                    );
                }
                if !rest.is_empty() {
                    let at = whole.len() / CODES;
                    accumulate!(
                        totals,
                        rest,
                        |row, group| ints.load_ptr_mask(words(row, at), last_words),
                        scale(row, (at / WORDS + group).min(groups - 1))
                    );
                }
                for (index, sums) in whole_sums.chunks_exact(lanes).enumerate() {
                    for (row, total) in totals.iter_mut().enumerate() {
                        *total = floats.mul_add(
                            floats.load_ptr(biases(row, index * lanes)),
                            floats.load(sums),
                            *total,
                        );
                    }
                }
                if !rest_sums.is_empty() {
                    for (row, total) in totals.iter_mut().enumerate() {
                        let biases = floats.load_ptr_mask(biases(row, whole_sums.len()), last_groups);
                        *total = floats.mul_add(biases, floats.load(rest_sums), *total);
                    }
                }
            }
            for (result, total) in results.iter_mut().zip(totals) {
                result.write(floats.sum(total));
            }
        }
    }
}
