//! Quantized products, for which MLX's kernel is scalar and decodes each weight once for each row.

use std::array;
use std::mem::MaybeUninit;

use anyhow::Result;
use rayon::prelude::*;
use rten_simd::ops::{BitOps, IntOps, NumOps, ToFloat};
use rten_simd::{Elem, Isa, SimdOp};
use rten_vecmath::Sum;

use super::matmul::{by_weight_rows, dense_matrix};
use super::threads::vectorized;
use super::view::View;
use super::{floats, reserve, widened};
use crate::mlx::{Array, Quantized};

/// With more rows than this, expanding the weights for the matrix product is the faster way.
const MOST_DIRECT_ROWS: usize = 4;

/// The words' bytes, the scales and the biases.
type Parts<'a> = (&'a [u8], &'a [f32], &'a [f32]);

const LANES: usize = 32;

/// Rows of weights that [`RowProduct`] works on together, to keep the processor's pipelines full.
const ROWS: usize = 4;

#[derive(Clone, Copy)]
struct Layout {
    bits: usize,
    group: usize,
    columns: usize,
}

impl Layout {
    /// Decodes one row of the weights: the words, scales and biases.
    #[inline(always)]
    fn expand(self, (bytes, scales, biases): Parts, row: usize, weights: &mut [f32]) {
        let (groups, width) = (self.columns / self.group, self.columns * self.bits / 8);
        let parts = (&bytes[row * width..][..width], &scales[row * groups..], &biases[row * groups..]);
        match self.bits {
            2 => self.expand_codes::<4>(parts, weights),
            4 => self.expand_codes::<2>(parts, weights),
            _ => self.expand_codes::<1>(parts, weights),
        }
    }

    #[inline(always)]
    fn expand_codes<const PER_BYTE: usize>(self, (bytes, scales, biases): Parts, weights: &mut [f32]) {
        let (bits, shift) = (8 / PER_BYTE, (self.group / LANES).ilog2());
        let chunks = weights.as_chunks_mut::<LANES>().0.iter_mut().zip(bytes.chunks_exact(LANES / PER_BYTE));
        for (index, (weights, bytes)) in chunks.enumerate() {
            let (scale, bias) = (scales[index >> shift], biases[index >> shift]);
            for (weights, word) in weights.chunks_exact_mut(4 * PER_BYTE).zip(bytes.as_chunks().0) {
                let word = u32::from_le_bytes(*word);
                for (place, weight) in weights.iter_mut().enumerate() {
                    *weight = (word >> (place * bits) & ((1 << bits) - 1)) as i32 as f32 * scale + bias;
                }
            }
        }
    }
}

/// The products of one row of `x` with the weights' rows from `first` on.
///
/// Each lane takes a word of codes. Masks pick the codes out where they are, without shifts, and
/// `x` is rearranged and scaled to match. That takes half the instructions of `rten-gemm`'s
/// block-quantized kernel, which also lacks zero points and other widths than 4 bits.
struct RowProduct<'a> {
    layout: Layout,
    words: &'a [i32],
    scales: &'a [f32],
    biases: &'a [f32],
    x: &'a [f32],
    first: usize,
    results: &'a mut [MaybeUninit<f32>],
}

impl SimdOp for RowProduct<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        match (self.layout.bits, self.layout.group) {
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

impl RowProduct<'_> {
    /// A word has `CODES` codes, and a group `WORDS` words.
    #[inline(always)]
    fn run<I: Isa, const CODES: usize, const WORDS: usize>(self, isa: I) {
        let (floats, ints) = (isa.f32(), isa.i32());
        let (lanes, width, groups) = (floats.len(), self.x.len() / CODES, self.x.len() / CODES / WORDS);
        // Where a code starts in its half of the word.
        let shift = |place: usize| place * (32 / CODES) % 16;
        let len = width.next_multiple_of(lanes) * CODES;
        let mut room = vec![0.0; len + lanes];
        let skipped = room.as_ptr().align_offset(4 * lanes).min(lanes);
        let arranged = &mut room[skipped..][..len];
        for (target, x) in arranged.chunks_exact_mut(lanes * CODES).zip(self.x.chunks(lanes * CODES)) {
            for (lane, x) in x.as_chunks::<CODES>().0.iter().enumerate() {
                for place in 0..CODES {
                    target[place * lanes + lane] = x[place] / (1 << shift(place)) as f32;
                }
            }
        }
        let mut sums = vec![0.0; groups.next_multiple_of(lanes)];
        for (sum, group) in sums.iter_mut().zip(self.x.chunks_exact(CODES * WORDS)) {
            *sum = Sum::new(group).eval(isa);
        }

        for (first, results) in (self.first..).step_by(ROWS).zip(self.results.chunks_mut(ROWS)) {
            let rows: [_; ROWS] = array::from_fn(|index| first + index.min(results.len() - 1));
            let words = rows.map(|row| &self.words[row * width..][..width]);
            let scales = rows.map(|row| &self.scales[row * groups..][..groups]);
            let mut totals = [floats.zero(); ROWS];
            for (at, sums) in (0..).step_by(lanes).zip(sums.chunks_exact(lanes)) {
                for (total, row) in totals.iter_mut().zip(rows) {
                    let biases = load(floats, &self.biases[row * groups..][at..groups]);
                    *total = floats.mul_add(biases, floats.load(sums), *total);
                }
            }
            for (at, x) in (0..).step_by(lanes).zip(arranged.chunks_exact(lanes * CODES)) {
                for row in 0..ROWS {
                    // The processor's own prefetcher does not follow such short rows.
                    ints.prefetch(words[row].as_ptr().wrapping_add(2 * ROWS * width + at));
                    let low = load(ints, &words[row][at..]);
                    let halves = [low, ints.shift_right::<16>(low)];
                    let mut partial = [floats.zero(); 2];
                    for place in 0..CODES {
                        let (half, mask) = (2 * place / CODES, ((1 << (32 / CODES)) - 1) << shift(place));
                        let codes = ints.to_float(ints.and(halves[half], ints.splat(mask)));
                        partial[half] =
                            floats.mul_add(codes, floats.load(&x[place * lanes..]), partial[half]);
                    }
                    let mut scale = floats.splat(scales[row][at / WORDS]);
                    for next in 1..lanes / WORDS {
                        let later = floats.splat(scales[row][(at / WORDS + next).min(groups - 1)]);
                        scale = floats.select(scale, later, floats.first_n_mask(next * WORDS));
                    }
                    totals[row] = floats.mul_add(floats.add(partial[0], partial[1]), scale, totals[row]);
                }
            }
            for (result, total) in results.iter_mut().zip(totals) {
                result.write(floats.sum(total));
            }
        }
    }
}

/// The first elements, and zeros if there are too few.
#[inline(always)]
fn load<T: Elem, O: BitOps<T>>(ops: O, elements: &[T]) -> O::Simd {
    if elements.len() >= ops.len() { ops.load(elements) } else { ops.load_pad(elements).0 }
}

pub fn quantized_matmul(x: &Array, weights: &Quantized, group: i64) -> Option<Result<Array>> {
    let &Quantized { words, scales, biases, bits } = weights;
    let (&outputs, (&columns, outer)) = (words.shape().first()?, x.shape().split_last()?);
    let layout = Layout { bits: bits as usize, group: group as usize, columns: columns as usize };
    let (rows, dims) = (x.size() / layout.columns, [outer, &[outputs]].concat());
    Some(widened([x, scales, biases], |[x, scales, biases]| {
        reserve(x.size())?;
        floats(&[x, words, scales, biases], &dims, move |inputs, results| {
            let [x, scales, biases] = [0, 2, 3].map(|index| View::<f32>::of(&inputs[index]).into_dense());
            let words = View::<i32>::of(&inputs[1]).into_dense();
            if rows <= MOST_DIRECT_ROWS {
                // Each part rearranges `x`, so there are few.
                let part = (outputs as usize).div_ceil(2 * rayon::current_num_threads()).max(64);
                for (x, results) in x.chunks(layout.columns).zip(results.chunks_mut(outputs as usize)) {
                    results.par_chunks_mut(part).enumerate().for_each(|(index, results)| {
                        let (words, scales, biases) = (&*words, &*scales, &*biases);
                        RowProduct { layout, words, scales, biases, x, first: index * part, results }
                            .dispatch();
                    });
                }
                return;
            }
            // SAFETY: any bytes make a `u8`.
            let parts = (unsafe { words.align_to().1 }, &*scales, &*biases);
            by_weight_rows(results, dense_matrix(&x, layout.columns), 1.0, |rows, scratch, multiply| {
                scratch.resize(rows.len() * layout.columns, 0.0);
                vectorized!(for (row, weights) in rows.zip(scratch.chunks_mut(layout.columns)) {
                    layout.expand(parts, row, weights);
                });
                multiply(dense_matrix(scratch, layout.columns));
            });
        })
    }))
}
