//! A tile of a convolution in which each channel has a window of its own.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::register_tile::{ROWS, Starts};
use super::tiling::Tile;
use crate::mlx::backend::cpu::linux::formula::Row;

pub struct DepthwiseTile<'a> {
    starts: &'a [Starts],
    tile: &'a Tile,
    /// A row for each tap.
    weights: &'a [Row],
    sums: &'a mut [Row],
}

impl<'a> DepthwiseTile<'a> {
    /// # Safety
    ///
    /// Each start must lead to a pixel that has a channel for each of the tile's columns.
    pub unsafe fn new(starts: &'a [Starts], tile: &'a Tile, weights: &'a [Row], sums: &'a mut [Row]) -> Self {
        Self { starts, tile, weights, sums }
    }
}

impl SimdOp for DepthwiseTile<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let Self { starts, tile, weights, sums: results } = self;
        let floats = isa.f32();
        let lanes = floats.len();
        let channels = tile.columns.clone();
        for (index, (results, starts)) in
            results.chunks_mut(ROWS).zip(starts.chunks(weights.len())).enumerate()
        {
            tile.destination.prefetch(isa, index * ROWS..(index + 1) * ROWS);
            macro_rules! register_tile {
                ($column:ident, $vectors:literal, |$pixel:ident| $load:expr) => {{
                    let mut sums = [[floats.zero(); $vectors]; ROWS];
                    for (starts, weights) in starts.iter().zip(weights) {
                        let weights: [_; $vectors] = floats.load_many(&weights[$column..]);
                        for row in 0..ROWS {
                            for vector in 0..$vectors {
                                let $pixel =
                                    starts[row].wrapping_add(channels.start + $column + vector * lanes);
                                // SAFETY: the load keeps to the channels, which the maker vouched for.
                                let x = unsafe { $load };
                                sums[row][vector] = floats.mul_add(x, weights[vector], sums[row][vector]);
                            }
                        }
                    }
                    for (row, sums) in sums.into_iter().enumerate() {
                        let Some(result) = results.get_mut(row) else { break };
                        for (vector, sums) in sums.into_iter().enumerate() {
                            floats.store(sums, &mut result[$column + vector * lanes..]);
                        }
                    }
                }};
            }
            let whole = channels.len() / (2 * lanes) * 2 * lanes;
            for column in (0..whole).step_by(2 * lanes) {
                register_tile!(column, 2, |pixel| floats.load_ptr(pixel));
            }
            for column in (whole..channels.len()).step_by(lanes) {
                let mask = floats.first_n_mask(lanes.min(channels.len() - column));
                register_tile!(column, 1, |pixel| floats.load_ptr_mask(pixel, mask));
            }
        }
    }
}
