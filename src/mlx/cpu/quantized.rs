//! Quantized products on the CPU, where MLX's kernel is scalar and decodes each weight once for each row.

use anyhow::Result;

use crate::ir::DType;
use crate::mlx::{Array, Quantized};

/// With more rows than this, expanding the weights for the matrix product is the faster way.
const MOST_DIRECT_ROWS: usize = 8;

/// Weights that are expanded at once.
const EXPANDED_WEIGHTS: i64 = 1 << 21;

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
    fn expand(self, (bytes, scales, biases): (&[u8], &[f32], &[f32]), row: usize, weights: &mut [f32]) {
        let (groups, width) = (self.columns / self.group, self.columns * self.bits / 8);
        let parts = (&bytes[row * width..][..width], &scales[row * groups..], &biases[row * groups..]);
        match self.bits {
            2 => self.expand_codes::<4>(parts, weights),
            4 => self.expand_codes::<2>(parts, weights),
            _ => self.expand_codes::<1>(parts, weights),
        }
    }

    #[inline(always)]
    fn expand_codes<const PER_BYTE: usize>(
        self,
        (bytes, scales, biases): (&[u8], &[f32], &[f32]),
        weights: &mut [f32],
    ) {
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

/// Calls `work` with the index of each row of `results`, the row, and scratch space.
#[cfg(target_os = "linux")]
fn for_each_row<T: Send>(
    results: &mut [T],
    width: usize,
    scratch: usize,
    work: impl Fn(usize, &mut [T], &mut [f32]) + Sync,
) {
    use rayon::prelude::*;
    use rten_simd::{Isa, SimdOp};

    /// Rows worth handing to another thread.
    const BATCH: usize = 64;

    /// Has the compiler vectorize a closure for this machine.
    struct Vectorized<F>(F);
    impl<F: FnOnce()> SimdOp for Vectorized<F> {
        type Output = ();

        #[inline(always)]
        fn eval<I: Isa>(self, _: I) {
            self.0();
        }
    }

    results.par_chunks_mut(BATCH * width).enumerate().for_each(|(batch, rows)| {
        let mut scratch = vec![0.0; scratch];
        Vectorized(
            #[inline(always)]
            || {
                for (index, row) in rows.chunks_mut(width).enumerate() {
                    work(batch * BATCH + index, row, &mut scratch);
                }
            },
        )
        .dispatch();
    });
}

#[cfg(not(target_os = "linux"))]
fn for_each_row<T>(
    results: &mut [T],
    width: usize,
    scratch: usize,
    work: impl Fn(usize, &mut [T], &mut [f32]),
) {
    let mut scratch = vec![0.0; scratch];
    results.chunks_mut(width).enumerate().for_each(|(index, row)| work(index, row, &mut scratch));
}

impl Quantized<'_> {
    /// [`Self::apply`] in float32.
    pub(in crate::mlx) fn apply_on_cpu(&self, x: &Array, group: i64) -> Result<Array> {
        let (outputs, columns) = (self.words.dim(0)?, self.columns()?);
        let layout = Layout { bits: self.bits as usize, group: group as usize, columns: columns as usize };
        let rows = x.size() / layout.columns;
        if rows > MOST_DIRECT_ROWS {
            let step = (EXPANDED_WEIGHTS / columns).max(1);
            let product = |first| {
                x.matmul(&self.expanded(layout, first, step.min(outputs - first))?.matrix_transpose()?)
            };
            let products = (0..outputs).step_by(step as usize).map(product).collect::<Result<Vec<_>>>()?;
            return Array::concat(&products.iter().collect::<Vec<_>>(), -1);
        }
        let operands = [self.words, self.scales, self.biases, x];
        let transposed =
            Array::on_cpu(&operands, &[outputs, rows as i64], DType::F32, move |inputs, output| {
                let (parts, x) = (
                    (inputs[0].elements(), inputs[1].elements(), inputs[2].elements()),
                    inputs[3].elements(),
                );
                for_each_row(
                    output.elements::<f32>(),
                    rows,
                    layout.columns,
                    #[inline(always)]
                    |row, results, weights| {
                        layout.expand(parts, row, weights);
                        for (result, x) in results.iter_mut().zip(x.chunks_exact(layout.columns)) {
                            result.write(dot(x, weights));
                        }
                    },
                );
            });
        transposed?.matrix_transpose()?.reshape(&[&x.shape()[..x.rank() - 1], &[outputs]].concat())
    }

    fn expanded(&self, layout: Layout, first: i64, count: i64) -> Result<Array> {
        let operands = [self.words, self.scales, self.biases];
        Array::on_cpu(&operands, &[count, layout.columns as i64], DType::F32, move |inputs, output| {
            let parts = (inputs[0].elements(), inputs[1].elements(), inputs[2].elements());
            for_each_row(
                output.elements::<f32>(),
                layout.columns,
                layout.columns,
                #[inline(always)]
                |row, results, weights| {
                    layout.expand(parts, first as usize + row, weights);
                    results.iter_mut().zip(weights).for_each(|(result, weight)| _ = result.write(*weight));
                },
            );
        })
    }
}
