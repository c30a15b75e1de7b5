//! Quantized products, for which MLX's kernel is scalar and decodes each weight once for each row.

use std::mem::MaybeUninit;

use anyhow::Result;
use rten_gemm::{BlockQuantizedGemm, BlockQuantizedMatrix};
use rten_tensor::{Contiguous, NdTensorView};

use super::matmul::{by_weight_rows, dense_matrix};
use super::threads::{for_each_part, vectorized};
use super::view::View;
use super::{floats, widened};
use crate::mlx::{Array, Quantized, tally};

/// With more rows than this, expanding the weights for the matrix product is the faster way.
const MOST_DIRECT_ROWS: usize = 4;

/// The words' bytes, the scales and the biases.
type Parts<'a> = (&'a [u8], &'a [f32], &'a [f32]);

const LANES: usize = 32;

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

#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; LANES];
    for (a, b) in a.as_chunks::<LANES>().0.iter().zip(b.as_chunks::<LANES>().0) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum()
}

impl Layout {
    /// The product for one row of `x`.
    fn apply_to_row(self, parts: Parts, x: &[f32], results: &mut [MaybeUninit<f32>]) {
        if self.bits == 4 {
            return self.apply_nibbles(parts, x, results);
        }
        for_each_part(results, 1, self.columns, |first, results| {
            let mut weights = vec![0.0; self.columns];
            vectorized!(for (row, result) in (first..).zip(results) {
                self.expand(parts, row, &mut weights);
                result.write(dot(x, &weights));
            });
        });
    }

    fn apply_nibbles(self, (bytes, scales, biases): Parts, x: &[f32], results: &mut [MaybeUninit<f32>]) {
        let (outputs, groups) = (results.len(), self.columns / self.group);
        let codes = Contiguous::new(NdTensorView::from_data([outputs, groups, self.group / 2], bytes));
        let by_group = Contiguous::new(NdTensorView::from_data([outputs, groups], scales));
        let matrix =
            BlockQuantizedMatrix::new(codes.expect("it is dense"), by_group.expect("it is dense"), 4);
        let row = NdTensorView::from_data([1, 1, self.columns], x);
        let results = BlockQuantizedGemm::new()
            .batched_gemm_uninit(results, row, matrix.expect("the group is a power of two"))
            .expect("the sizes agree");
        let sums: Vec<f32> = x.chunks(self.group).map(|group| group.iter().sum()).collect();
        vectorized!(for (row, result) in results.iter_mut().enumerate() {
            let terms = scales[row * groups..].iter().zip(&biases[row * groups..]).zip(&sums);
            *result += terms.map(|((scale, bias), sum)| (bias + 8.0 * scale) * sum).sum::<f32>();
        });
    }
}

pub fn quantized_matmul(x: &Array, weights: &Quantized, group: i64) -> Option<Result<Array>> {
    let &Quantized { words, scales, biases, bits } = weights;
    let (&outputs, (&columns, outer)) = (words.shape().first()?, x.shape().split_last()?);
    let layout = Layout { bits: bits as usize, group: group as usize, columns: columns as usize };
    let (rows, dims) = (x.size() / layout.columns, [outer, &[outputs]].concat());
    if rows > MOST_DIRECT_ROWS {
        tally::allocates(x.size() * 4);
    }
    Some(widened([x, scales, biases], |[x, scales, biases]| {
        floats(&[x, words, scales, biases], &dims, move |inputs, results| {
            let [x, scales, biases] = [0, 2, 3].map(|index| View::<f32>::of(&inputs[index]).into_dense());
            let words = View::<i32>::of(&inputs[1]).into_dense();
            // SAFETY: any bytes make a `u8`.
            let parts = (unsafe { words.align_to().1 }, &*scales, &*biases);
            if rows <= MOST_DIRECT_ROWS {
                let rows = x.chunks(layout.columns).zip(results.chunks_mut(outputs as usize));
                return rows.for_each(|(x, results)| layout.apply_to_row(parts, x, results));
            }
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
