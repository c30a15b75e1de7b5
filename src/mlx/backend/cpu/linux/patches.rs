//! Reads the windows of an image and multiplies them by a convolution's weights.

use std::mem::MaybeUninit;

use rayon::prelude::*;
use rten_gemm::GemmInputB;
use rten_tensor::Matrix;
use rten_tensor::prelude::*;

use super::matmul::{TILE_ROWS, by_weight_rows, dense_matrix, multiply_into, pack};
use super::threads::{for_each_part, vectorized};
use super::write;
use crate::mlx::Window;

/// A spatial axis, with its size in the input and in the result.
#[derive(Clone, Copy)]
pub struct Axis {
    pub window: Window,
    pub dim: i64,
    pub count: usize,
}

impl Axis {
    /// Where a window's element lies, unless it is in the padding.
    pub fn place(&self, position: usize, tap: i64) -> Option<usize> {
        let place = position as i64 * self.window.stride + tap * self.window.dilation - self.window.before;
        (0..self.dim).contains(&place).then_some(place as usize)
    }
}

pub struct Patches<'a> {
    pub x: &'a [f32],
    pub axes: [Axis; 2],
    pub channels: usize,
}

impl Patches<'_> {
    pub fn len(&self) -> usize {
        (self.axes[0].window.size * self.axes[1].window.size) as usize * self.channels
    }

    /// Fills `patches` with those of the result's positions from `first` on.
    pub fn read(&self, first: usize, patches: &mut [f32]) {
        let [down, across] = self.axes;
        let channels = self.channels;
        let size = across.window.size;
        let line = across.dim as usize * channels;
        for (position, patch) in (first..).zip(patches.chunks_exact_mut(self.len())) {
            let row = position / across.count;
            let column = position % across.count;
            let image = row / down.count;
            let row = row % down.count;
            let adjacent = across.window.dilation == 1 && across.place(column, size - 1).is_some();
            for (tap, taps) in (0..).zip(patch.chunks_exact_mut(size as usize * channels)) {
                let Some(y) = down.place(row, tap) else {
                    taps.fill(0.0);
                    continue;
                };
                let line = &self.x[(image * down.dim as usize + y) * line..];
                let copy = |tap, target: &mut [f32]| match across.place(column, tap) {
                    Some(x) => target.copy_from_slice(&line[x * channels..][..target.len()]),
                    None => target.fill(0.0),
                };
                if adjacent && across.place(column, 0).is_some() {
                    copy(0, taps);
                } else {
                    (0..).zip(taps.chunks_exact_mut(channels)).for_each(|(tap, target)| copy(tap, target));
                }
            }
        }
    }

    /// The patches as overlapping rows of the input, if they are runs of one line, clear of the padding.
    pub fn in_place(&self, first: usize, count: usize) -> Option<Matrix<'_>> {
        let [down, across] = self.axes;
        let channels = self.channels;
        let row = first / across.count;
        let column = first % across.count;
        if down.window.size != 1 || across.window.dilation != 1 || column + count > across.count {
            return None;
        }
        across.place(column + count - 1, across.window.size - 1)?;
        let line = row / down.count * down.dim as usize + down.place(row % down.count, 0)?;
        let x = &self.x[(line * across.dim as usize + across.place(column, 0)?) * channels..];
        Matrix::from_slice_with_strides([count, self.len()], x, [across.window.stride as usize * channels, 1])
            .ok()
    }

    pub fn convolve(&self, weights: Matrix, results: &mut [MaybeUninit<f32>]) {
        let outputs = weights.size(0);
        let len = self.len();
        let positions = results.len() / outputs;
        // Whichever operand is the smaller gets packed.
        if positions < outputs {
            let mut patches = vec![0.0; positions * len];
            for_each_part(&mut patches, len, len, |first, part| self.read(first, part));
            let patches = dense_matrix(&patches, len);
            return by_weight_rows(results, patches, 1.0, |rows, _, multiply| multiply(weights.slice(rows)));
        }
        let weights = pack(weights.transposed());
        let tiles = results.par_chunks_mut(TILE_ROWS * outputs).enumerate();
        tiles.for_each_init(Vec::new, |patches, (tile, results)| {
            let first = tile * TILE_ROWS;
            let count = results.len() / outputs;
            let patches = self.in_place(first, count).unwrap_or_else(|| {
                patches.resize(count * len, 0.0);
                self.read(first, patches);
                dense_matrix(patches, len)
            });
            multiply_into(results, patches, GemmInputB::Packed(&weights), 1.0);
        });
    }

    /// With a window for each channel: `weights` is `[window..., channels]`.
    pub fn convolve_each_channel(&self, weights: &[f32], results: &mut [MaybeUninit<f32>]) {
        let channels = self.channels;
        for_each_part(results, channels, self.len(), |first, results| {
            let mut patch = vec![0.0; self.len()];
            let mut sums = vec![0.0; channels];
            vectorized!(for (position, results) in (first..).zip(results.chunks_mut(channels)) {
                self.read(position, &mut patch);
                sums.fill(0.0);
                for (values, weights) in patch.chunks(channels).zip(weights.chunks(channels)) {
                    sums.iter_mut()
                        .zip(values)
                        .zip(weights)
                        .for_each(|((sum, x), weight)| *sum += x * weight);
                }
                write(results, sums.iter().copied());
            });
        });
    }
}
