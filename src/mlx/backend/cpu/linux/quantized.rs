//! Quantized products, for which MLX's kernel is scalar and decodes each weight once for each row.

use std::mem::MaybeUninit;

use anyhow::Result;

use super::matmul::{by_weight_rows, dense_matrix};
use super::quantized_row::{Layout, Weights};
use super::threads::vectorized;
use super::view::View;
use super::{floats, reserve};
use crate::ir::{DType, shape};
use crate::mlx::{Array, QuantizedMatrix};

/// With more rows than this, expanding the weights for the matrix product is the faster way.
const MOST_DIRECT_ROWS: usize = 4;

/// The words' bytes, the scales and the biases.
type Parts<'a> = (&'a [u8], &'a [f32], &'a [f32]);

const LANES: usize = 32;

impl Layout {
    /// Decodes one row of the weights: the words, scales and biases.
    #[inline(always)]
    fn expand(self, (bytes, scales, biases): Parts, row: usize, weights: &mut [f32]) {
        let groups = self.columns / self.group;
        let width = self.columns * self.bits / 8;
        let parts = (&bytes[row * width..][..width], &scales[row * groups..], &biases[row * groups..]);
        match self.bits {
            2 => self.expand_codes::<4>(parts, weights),
            4 => self.expand_codes::<2>(parts, weights),
            _ => self.expand_codes::<1>(parts, weights),
        }
    }

    #[inline(always)]
    fn expand_codes<const PER_BYTE: usize>(self, (bytes, scales, biases): Parts, weights: &mut [f32]) {
        let bits = 8 / PER_BYTE;
        let shift = (self.group / LANES).ilog2();
        let chunks = weights.as_chunks_mut::<LANES>().0.iter_mut().zip(bytes.chunks_exact(LANES / PER_BYTE));
        for (index, (weights, bytes)) in chunks.enumerate() {
            let scale = scales[index >> shift];
            let bias = biases[index >> shift];
            for (weights, word) in weights.chunks_exact_mut(4 * PER_BYTE).zip(bytes.as_chunks().0) {
                let word = u32::from_le_bytes(*word);
                for (place, weight) in weights.iter_mut().enumerate() {
                    *weight = (word >> (place * bits) & ((1 << bits) - 1)) as i32 as f32 * scale + bias;
                }
            }
        }
    }
}

impl Weights<'_> {
    /// The rows of `x` times the transpose of the weights.
    fn multiply(self, x: &[f32], results: &mut [MaybeUninit<f32>]) {
        let layout = self.layout;
        let rows = x.len() / layout.columns;
        if rows <= MOST_DIRECT_ROWS {
            let outputs = results.len() / rows;
            for (x, results) in x.chunks(layout.columns).zip(results.chunks_mut(outputs)) {
                self.multiply_row(x, results);
            }
            return;
        }
        // SAFETY: any bytes make a `u8`.
        let parts = (unsafe { self.words.align_to().1 }, self.scales, self.biases);
        by_weight_rows(results, dense_matrix(x, layout.columns), 1.0, |rows, scratch, multiply| {
            scratch.resize(rows.len() * layout.columns, 0.0);
            vectorized!(for (row, weights) in rows.zip(scratch.chunks_mut(layout.columns)) {
                layout.expand(parts, row, weights);
            });
            multiply(dense_matrix(scratch, layout.columns));
        });
    }

    /// One of `count` matrices that lie one after another.
    fn matrix(self, index: usize, count: usize) -> Self {
        let words = self.words.len() / count;
        let groups = self.scales.len() / count;
        Self {
            layout: self.layout,
            words: &self.words[index * words..][..words],
            scales: &self.scales[index * groups..][..groups],
            biases: &self.biases[index * groups..][..groups],
        }
    }
}

pub fn quantized_matmul(x: &Array, weights: &QuantizedMatrix, group: i64) -> Option<Result<Array>> {
    let &QuantizedMatrix { words, scales, biases, bits } = weights;
    let &outputs = words.shape().first()?;
    let (&columns, outer) = x.shape().split_last()?;
    let layout = Layout { bits: bits as usize, group: group as usize, columns: columns as usize };
    let dims = [outer, &[outputs]].concat();
    Some(Array::in_float32([x, scales, biases], |[x, scales, biases]| {
        reserve(x.size())?;
        floats(&[x, words, scales, biases], &dims, move |inputs, results| {
            let [x, scales, biases] = [0, 2, 3].map(|index| View::<f32>::of(&inputs[index]).into_dense());
            let words = View::<i32>::of(&inputs[1]).into_dense();
            Weights { layout, words: &words, scales: &scales, biases: &biases }.multiply(&x, results);
        })
    }))
}

/// Each matrix of `x` times the transpose of the one that `picks` names. Their leading axes broadcast.
pub fn gathered_matmul(
    x: &Array,
    weights: &QuantizedMatrix,
    group: i64,
    picks: &Array,
) -> Option<Result<Array>> {
    let &QuantizedMatrix { words, scales, biases, bits } = weights;
    let [count, outputs, _] = words.dims().ok()?;
    let (outer, &[rows, columns]) = x.shape().split_last_chunk()?;
    if ![2, 4, 8].contains(&bits) || !matches!(picks.dtype(), DType::I32 | DType::U32) {
        return None;
    }
    let outer = shape::broadcast(outer, picks.shape()).ok()?;
    let layout = Layout { bits: bits as usize, group: group as usize, columns: columns as usize };
    let x_dims = [&*outer, &[rows, columns]].concat();
    let dims = [&*outer, &[rows, outputs]].concat();
    Some(Array::in_float32([x, scales, biases], |[x, scales, biases]| {
        reserve(shape::element_count(&x_dims)?)?;
        floats(&[x, words, scales, biases, picks], &dims, move |inputs, results| {
            let x = View::<f32>::of(&inputs[0]).broadcast(&x_dims).into_dense();
            let words = View::<i32>::of(&inputs[1]).into_dense();
            let [scales, biases] = [2, 3].map(|index| View::<f32>::of(&inputs[index]).into_dense());
            let picks = View::<i32>::of(&inputs[4]).broadcast(&outer).into_dense();
            let all = Weights { layout, words: &words, scales: &scales, biases: &biases };
            let mut first = 0;
            // Sorted picks have each matrix read once.
            for same in picks.chunk_by(|a, b| a == b) {
                let len = same.len() * rows as usize;
                let x = &x[first * layout.columns..][..len * layout.columns];
                let results = &mut results[first * outputs as usize..][..len * outputs as usize];
                all.matrix(same[0] as usize, count as usize).multiply(x, results);
                first += len;
            }
        })
    }))
}
