//! Products with weights that are quantized in blocks, for which the rows are rounded to 8 bits in the same blocks.

use std::array;

use anyhow::Result;
use rten_simd::ops::{BitOps, IntOps, NumOps, ToFloat};
use rten_simd::{Isa, Simd};

use super::dot::{Dot, DotOp};
use super::packing::{Outputs, Unpacked};
use super::register_tile::Lookahead;
use super::tiling::{Tile, Tiling};
use crate::ir::DType;
use crate::mlx::Array;
use crate::mlx::backend::cpu::linux::copy::dense_elements;
use crate::mlx::backend::cpu::linux::formula::{self, Ending, Row, TILE_WIDTH};
use crate::mlx::backend::cpu::linux::threads::{for_each_part, vectorized};
use crate::mlx::backend::cpu::linux::{reserve, reserve_copy};
use crate::mlx::backend::cpu::primitive::{Buffer, Input};
use crate::mlx::ops::parameters::BlockFormat;

/// With two vectors of integer sums and two of float ones for each, these fill half of AVX-512's registers.
const ROWS: usize = 4;

/// The codes that are rounded and rearranged together. Every block size is a multiple.
const CHUNK: usize = 16;

/// Adding it to a small float rounds that to a whole number, which is then in its lowest bits.
const ROUNDER: f32 = 12_582_912.0;

impl BlockFormat {
    fn words(self) -> usize {
        (self.size * self.bits / 32) as usize
    }

    /// In a panel, a block has a row of scales, any row of biases, and then the rows of its words.
    fn header_rows(self) -> usize {
        1 + usize::from(self.has_biases)
    }

    fn panel_rows(self) -> usize {
        self.header_rows() + self.words()
    }

    /// A rounded block of a row has its scale, its sum, and then its bytes.
    fn rounded_words(self) -> usize {
        2 + self.size as usize / 4
    }
}

/// Lays out uint32 words, float32 scales and any float32 biases, each with a row for each output.
pub fn pack_blocks(parts: &[&Array], format: BlockFormat) -> Option<Result<Array>> {
    let [outputs, blocks] = parts[1].dims().ok()?;
    let outputs = Outputs::new(outputs, 1);
    let dims = [outputs.panels(), blocks as usize * format.panel_rows(), TILE_WIDTH].map(|dim| dim as i64);
    Some(Array::on_cpu_strided(parts, &dims, DType::I32, Buffer::Fresh, move |inputs, panels| {
        let parts: Vec<_> = inputs.iter().map(Unpacked::<i32>::of).collect();
        let height = format.panel_rows();
        let shift = format.words().ilog2();
        outputs.fill_panels(panels.elements(), |outputs, panel| {
            parts[0].copy(outputs.clone(), panel, |word| {
                (word >> shift) * height + format.header_rows() + (word & ((1 << shift) - 1))
            });
            for (row, part) in parts[1..].iter().enumerate() {
                part.copy(outputs.clone(), panel, |block| block * height + row);
            }
        });
    }))
}

/// Rounds one block. The bytes follow the order in which masks take 4-bit codes out of a word.
#[inline(always)]
fn round_block(x: &[f32], is_interleaved: bool, rounded: &mut [f32]) {
    let (chunks, _) = x.as_chunks::<CHUNK>();
    // Compared as integers, NaN is the largest of all, and so reaches the scale.
    let largest = x.iter().fold(0, |largest, x| largest.max(x.abs().to_bits()));
    let scale = f32::from_bits(largest) / 127.0;
    let factor = if scale.is_normal() { scale.recip() } else { 0.0 };
    let mut total = 0;
    for (chunk, words) in chunks.iter().zip(rounded[2..].as_chunks_mut::<{ CHUNK / 4 }>().0) {
        let mut bytes: [u8; CHUNK] = array::from_fn(|at| (chunk[at] * factor + ROUNDER).to_bits() as u8);
        total += bytes.iter().map(|&byte| i32::from(byte as i8)).sum::<i32>();
        if is_interleaved {
            bytes = array::from_fn(|at| bytes[at / 8 * 8 + at % 4 * 2 + at % 8 / 4]);
        }
        *words = array::from_fn(|word| f32::from_le_bytes(bytes.as_chunks().0[word]));
    }
    rounded[0] = scale;
    rounded[1] = f32::from_bits(total as u32);
}

struct BlockTile<'a> {
    format: BlockFormat,
    /// The rounded rows, from the tile's first on.
    x: &'a [f32],
    panel: &'a [Row],
    tile: &'a Tile,
    sums: &'a mut [Row],
}

impl DotOp for BlockTile<'_> {
    #[inline(always)]
    fn eval<I: Isa, D: Dot>(self, isa: I) {
        let Self { format, x, panel, tile, sums } = self;
        let blocks = panel.len() / format.panel_rows();
        let row_words = blocks * format.rounded_words();
        // SAFETY: any bytes make a `u8`.
        let mut lookahead =
            Lookahead::for_tile(unsafe { panel.align_to().1 }, tile, ROWS, blocks * format.words());
        for (sums, x) in sums.chunks_mut(ROWS).zip(x.chunks(ROWS * row_words)) {
            let rows: [_; ROWS] =
                array::from_fn(|row| &x[row.min(sums.len() - 1) * row_words..][..row_words]);
            let before = lookahead;
            for column in (0..tile.columns.len()).step_by(2 * isa.f32().len()) {
                let part = Part { format, rows, panel, column, lookahead: before };
                lookahead = match (format.bits, sums.len()) {
                    (4, 1) => part.multiply::<I, D, 2, 1>(isa, sums),
                    (4, _) => part.multiply::<I, D, 2, ROWS>(isa, sums),
                    (_, 1) => part.multiply::<I, D, 1, 1>(isa, sums),
                    (_, _) => part.multiply::<I, D, 1, ROWS>(isa, sums),
                };
            }
        }
    }
}

/// Some rounded rows, and two vectors' worth of a panel's columns.
struct Part<'a> {
    format: BlockFormat,
    rows: [&'a [f32]; ROWS],
    panel: &'a [Row],
    column: usize,
    lookahead: Lookahead,
}

impl Part<'_> {
    /// A byte has `CODES` codes.
    #[inline(always)]
    fn multiply<I: Isa, D: Dot, const CODES: usize, const HEIGHT: usize>(
        self,
        isa: I,
        results: &mut [Row],
    ) -> Lookahead {
        let Self { format, rows, panel, column, mut lookahead } = self;
        let floats = isa.f32();
        let ints = isa.i32();
        let middle = if format.has_biases { 0 } else { 1 << (format.bits - 1) };
        let mut totals = [[floats.zero(); 2]; HEIGHT];
        assert!(column + 2 * floats.len() <= TILE_WIDTH);
        for (index, block) in panel.chunks_exact(format.panel_rows()).enumerate() {
            let (header, words) = block.split_at(format.header_rows());
            let x: [_; HEIGHT] =
                array::from_fn(|row| rows[row].as_ptr().wrapping_add(index * format.rounded_words()));
            // SAFETY: each row has a rounded block for each of the panel's, with `CODES` words for each of its.
            let word_of = |row: usize, at: usize| unsafe { x[row].add(at).read() };
            let mut sums = [[floats.zero(); 2]; HEIGHT];
            for (row, sums) in sums.iter_mut().enumerate() {
                *sums = [ints.splat(-middle * word_of(row, 1).to_bits() as i32).reinterpret_cast(); 2];
            }
            for (word, packed) in words.iter().enumerate() {
                lookahead.advance(isa);
                let mut packed: [I::F32; 2] = floats.load_many(&packed[column..]);
                for part in 0..CODES {
                    let mut codes = packed;
                    if CODES == 2 {
                        for (codes, packed) in codes.iter_mut().zip(&mut packed) {
                            let bits: I::I32 = packed.reinterpret_cast();
                            *codes = ints.and(bits, ints.splat(0x0f0f_0f0f)).reinterpret_cast();
                            *packed = ints.shift_right::<4>(bits).reinterpret_cast();
                        }
                    }
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let x = floats.splat(word_of(row, 2 + word * CODES + part));
                        for (sums, codes) in sums.iter_mut().zip(codes) {
                            *sums = match CODES {
                                1 => D::multiply_add(isa, codes, x, *sums),
                                _ => D::multiply_add_small(isa, codes, x, *sums),
                            };
                        }
                    }
                }
            }
            let scales: [I::F32; 2] = floats.load_many(&header[0][column..]);
            for (row, (totals, sums)) in totals.iter_mut().zip(sums).enumerate() {
                let scale = floats.splat(word_of(row, 0));
                for vector in 0..2 {
                    let sums = ints.to_float(sums[vector].reinterpret_cast());
                    totals[vector] = floats.mul_add(floats.mul(sums, scales[vector]), scale, totals[vector]);
                }
            }
            if let Some(biases) = header.get(1) {
                let biases: [I::F32; 2] = floats.load_many(&biases[column..]);
                for (row, totals) in totals.iter_mut().enumerate() {
                    let sum = floats.splat(word_of(row, 0) * word_of(row, 1).to_bits() as i32 as f32);
                    for (total, biases) in totals.iter_mut().zip(biases) {
                        *total = floats.mul_add(biases, sum, *total);
                    }
                }
            }
        }
        for (row, totals) in totals.into_iter().enumerate() {
            let Some(result) = results.get_mut(row) else { break };
            for (vector, total) in totals.into_iter().enumerate() {
                floats.store(total, &mut result[column + vector * floats.len()..]);
            }
        }
        lookahead
    }
}

fn run(inputs: &[Input], format: BlockFormat, tiling: Tiling, ending: &Ending) {
    let x = dense_elements::<f32>(&inputs[0]);
    let size = format.size as usize;
    let words = format.rounded_words();
    let mut rounded = vec![0.0; x.len() / size * words];
    for_each_part(&mut rounded, words, 4 * size, |first, rounded| {
        vectorized!(for (x, rounded) in x[first * size..].chunks(size).zip(rounded.chunks_mut(words)) {
            round_block(x, format.bits == 4, rounded);
        });
    });
    let row_words = rounded.len() / tiling.rows;
    let (panels, _) = inputs[1].elements::<f32>().as_chunks();
    let height = inputs[1].dims[1] as usize;
    tiling.run(
        ending,
        |(), _, _| {},
        |(), tile, sums| {
            let x = &rounded[tile.rows.start * row_words..];
            BlockTile { format, x, panel: &panels[tile.panel * height..][..height], tile, sums }.dispatch();
        },
    );
}

/// `x`, whose rows are whole blocks, times the transpose of what [`pack_blocks`] made `panels` of. It is float32.
pub fn block_matmul(x: &Array, panels: &Array, format: BlockFormat, outputs: i64) -> Option<Result<Array>> {
    let columns = x.shape()[x.rank() - 1];
    if columns != panels.shape()[1] / format.panel_rows() as i64 * format.size {
        return None;
    }
    let multiply = || {
        let depth = columns as usize / 4;
        let tiling = Tiling { rows: x.size() / columns as usize, depth, outputs: Outputs::new(outputs, 1) };
        reserve_copy(x)?;
        reserve(x.size() / format.size as usize * format.rounded_words())?;
        let dims = x.shape_with(x.rank() - 1, outputs);
        formula::product(&[&x.widen()?, panels], &dims, DType::F32, move |inputs, ending| {
            run(inputs, format, tiling, ending)
        })
    };
    Some(multiply())
}
