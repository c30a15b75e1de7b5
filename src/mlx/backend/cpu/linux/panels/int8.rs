//! Exact products and convolutions of 8-bit integers.
//!
//! The instructions multiply unsigned bytes by signed ones, and know no zero points. So the weights are
//! stored signed, and each sum is corrected with the sum of its column and, if need be, that of its row.

use std::{array, slice};

use anyhow::Result;
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, Simd};
use smallvec::SmallVec;

use super::dot::{Dot, DotOp, Saturating};
use super::packing::{Outputs, Unpacked};
use super::patches::{Axis, Patches, Rows};
use super::register_tile::{Factors, ROWS};
use super::tiling::Tiling;
use crate::ir::{DType, shape};
use crate::mlx::backend::cpu::linux::copy::dense_elements;
use crate::mlx::backend::cpu::linux::formula::{self, Row, TILE_ROWS, TILE_WIDTH};
use crate::mlx::backend::cpu::linux::threads::vectorized;
use crate::mlx::backend::cpu::linux::view::View;
use crate::mlx::backend::cpu::linux::{reserve, reserve_copy};
use crate::mlx::backend::cpu::primitive::{Buffer, Input};
use crate::mlx::ops::parameters::Int8Panels;
use crate::mlx::{Array, Window};

/// With fewer rows, looking through the weights costs more than the quicker instructions save.
const LEAST_ROWS_FOR_SHORTCUT: usize = 8;

/// Once one vector of weights in this many needs a correction, exact instructions are quicker.
const VECTORS_FOR_A_CORRECTION: usize = 4;

/// `[outputs, window..., channels / groups]` as `[panels, 1 + words, TILE_WIDTH]`: each column's sum, and then
/// its weights, four to a word. Unsigned ones move down by 128.
pub fn pack_int8(weights: &Array, groups: i64) -> Option<Result<Array>> {
    let flip = if weights.dtype() == DType::U8 { 128 } else { 0 };
    let outputs = Outputs::new(weights.shape()[0], groups);
    let words = (weights.size() / weights.shape()[0] as usize).div_ceil(4);
    let dims = [outputs.panels(), 1 + words, TILE_WIDTH].map(|dim| dim as i64);
    Some(Array::on_cpu_strided(&[weights], &dims, DType::I32, Buffer::Fresh, move |inputs, panels| {
        let weights = Unpacked::<u8>::of(&inputs[0]);
        outputs.fill_panels(panels.elements::<u8>(), |outputs, panel| {
            let (sums, words) = panel.as_chunks_mut::<4>().0.split_at_mut(TILE_WIDTH);
            weights.read(outputs, flip, |first, column, strip| {
                let signed = (u64::from_ne_bytes(strip) ^ u64::from_ne_bytes([flip; 8])).to_ne_bytes();
                for (row, word) in (first / 4..).zip(signed.as_chunks().0) {
                    if let Some(place) = words.get_mut(row * TILE_WIDTH + column) {
                        *place = *word;
                    }
                }
            });
            let mut totals = [0i32; TILE_WIDTH];
            vectorized!(for words in words.as_chunks::<TILE_WIDTH>().0 {
                for (total, &word) in totals.iter_mut().zip(words) {
                    let word = i32::from_ne_bytes(word);
                    *total = total.wrapping_add(
                        (word >> 24) + (word << 8 >> 24) + (word << 16 >> 24) + (word << 24 >> 24),
                    );
                }
            });
            sums.copy_from_slice(&totals.map(i32::to_ne_bytes));
        });
    }))
}

struct Int8Tile<'a> {
    factors: Factors<'a>,
    /// The bits of the words in `factors`' panel.
    weights: &'a [Row],
    column_sums: &'a [i32; TILE_WIDTH],
    /// One for all rows, or one for each.
    zeros: &'a [u8],
    /// The weights' zero points, and the sum of each row's distances from its own.
    weight_zeros: Option<([i32; TILE_WIDTH], &'a [i32])>,
    sums: &'a mut [Row],
}

impl Int8Tile<'_> {
    /// Where each vector of weights starts whose products could saturate, if the shortcut pays.
    #[inline(always)]
    fn corrections<I: Isa, D: Dot>(&self, isa: I) -> Option<SmallVec<[usize; 128]>> {
        if !D::HAS_SHORTCUT || self.sums.len() < LEAST_ROWS_FOR_SHORTCUT {
            return None;
        }
        let lanes = isa.f32().len();
        let vectors = self.weights.as_flattened().chunks_exact(lanes);
        let most = vectors.len() / VECTORS_FOR_A_CORRECTION;
        let mut places = SmallVec::new();
        for (index, vector) in vectors.enumerate() {
            if D::can_saturate(isa, isa.f32().load(vector)) {
                if places.len() == most {
                    return None;
                }
                places.push(index * lanes);
            }
        }
        Some(places)
    }

    /// Trained weights are seldom large two in a row. So this takes the instructions that saturate, and
    /// then adds what they lost.
    #[inline(always)]
    fn multiply_and_correct<I: Isa, D: Dot>(&mut self, isa: I, corrections: &[usize]) {
        let floats = isa.f32();
        self.factors.multiply::<I, Saturating<D>>(isa, self.sums);
        for &place in corrections {
            let weights = floats.load(&self.weights.as_flattened()[place..]);
            let column = place % TILE_WIDTH;
            self.factors.for_each_word(
                place / TILE_WIDTH,
                self.sums,
                #[inline(always)]
                |word, sums| {
                    let x = floats.splat(word);
                    let both = D::multiply_add(isa, x, weights, floats.load(&sums[column..]));
                    let saturated = D::multiply_add_small(isa, x, weights, floats.zero());
                    let exact = isa.i32().sub(both.reinterpret_cast(), saturated.reinterpret_cast());
                    floats.store(exact.reinterpret_cast(), &mut sums[column..]);
                },
            );
        }
    }
}

impl DotOp for Int8Tile<'_> {
    #[inline(always)]
    fn eval<I: Isa, D: Dot>(mut self, isa: I) {
        match self.corrections::<I, D>(isa) {
            Some(corrections) => self.multiply_and_correct::<I, D>(isa, &corrections),
            None => self.factors.multiply::<I, D>(isa, self.sums),
        }
        for (row, sums) in self.sums.iter_mut().enumerate() {
            let mut subtract = |factor: i32, terms: &[i32; TILE_WIDTH]| {
                for (sum, &term) in sums.iter_mut().zip(terms) {
                    *sum = f32::from_bits(sum.to_bits().wrapping_sub(factor.wrapping_mul(term) as u32));
                }
            };
            subtract(self.zeros[row.min(self.zeros.len() - 1)].into(), self.column_sums);
            if let Some((weight_zeros, row_sums)) = &self.weight_zeros {
                subtract(row_sums[row], weight_zeros);
            }
        }
    }
}

/// A block's patches, and their sums if the weights have zero points.
#[derive(Default)]
struct Block {
    rows: Rows<u8>,
    sums: Vec<i32>,
}

fn run(inputs: &[Input], axes: &[Axis], tiling: Tiling, depth: usize, ending: &formula::Ending) {
    let x = dense_elements::<u8>(&inputs[0]);
    let zeros = View::<u8>::of(&inputs[1]).into_dense();
    let (panels, _) = inputs[2].elements::<i32>().as_chunks::<TILE_WIDTH>();
    let weight_zeros = inputs.get(3).map(|zeros| View::<i32>::of(zeros).into_dense());
    let channels = inputs[0].dims[inputs[0].dims.len() - 1] as usize;
    let patches = Patches::new(&x, axes, [channels, channels / tiling.outputs.groups], zeros[0]);
    let [taps, words] = patches.extent();
    let zeros_from = |row: usize| &zeros[row.min(zeros.len() - 1)..];
    tiling.run(
        ending,
        |block: &mut Block, rows, group| {
            patches.read(rows.clone(), group, &mut block.rows);
            if weight_zeros.is_none() {
                return;
            }
            let starts = patches.starts(&block.rows, 0);
            let sum = |(index, row): (usize, usize)| {
                let runs = starts[index / ROWS * taps..][..taps].iter().map(|starts| {
                    // SAFETY: each start leads to this many words.
                    unsafe { slice::from_raw_parts(starts[index % ROWS].cast::<u8>(), 4 * words) }
                });
                let total: u64 = runs.map(|run| run.iter().map(|&byte| u64::from(byte)).sum::<u64>()).sum();
                total.wrapping_sub(depth as u64 * u64::from(zeros_from(row)[0])) as i32
            };
            block.sums = rows.enumerate().map(sum).collect();
        },
        |block, tile, sums| {
            let panel = &panels[tile.panel * (1 + tiling.depth)..][..1 + tiling.depth];
            // SAFETY: any bytes make a `u8` or an `f32`.
            let (bytes, weights) = unsafe { (panel[1..].align_to().1, panel[1..].align_to().1) };
            let factors = patches.factors(&block.rows, tile, bytes);
            let weight_zeros = weight_zeros.as_ref().map(|all| {
                let ours = array::from_fn(|column| all[(tile.columns.start + column).min(all.len() - 1)]);
                (ours, &block.sums[tile.place_in_block()..])
            });
            let zeros = zeros_from(tile.rows.start);
            Int8Tile { factors, weights, column_sums: &panel[0], zeros, weight_zeros, sums }.dispatch();
        },
    );
}

/// The int32 sums of uint8 `x` less `zeros`, of which there is one, or one for each row if there are no windows.
pub fn int8_conv(
    x: &Array,
    zeros: &Array,
    weights: &Int8Panels,
    windows: &[Window],
    dims: &[i64],
) -> Option<Result<Array>> {
    let convolve = || {
        let axes = Axis::all(x, windows, dims);
        let depth = shape::element_count(&weights.dims[1..])?;
        let rows = shape::element_count(&dims[..dims.len() - 1])?;
        let outputs = Outputs::new(weights.dims[0], weights.groups);
        let tiling = Tiling { rows, depth: depth.div_ceil(4), outputs };
        reserve_copy(x)?;
        reserve(rows.min(TILE_ROWS) * tiling.depth)?;
        let operands: Vec<_> = [x, zeros, weights.panels].into_iter().chain(weights.zeros).collect();
        formula::product(&operands, dims, DType::I32, move |inputs, ending| {
            run(inputs, &axes, tiling, depth, ending)
        })
    };
    Some(convolve())
}
