//! The innermost loop of a product: six rows by two vectors of sums, which stay in registers.

use rten_simd::ops::{BitOps, Extend, NumOps};
use rten_simd::{Isa, SimdOp};

use super::tiling::Tile;
use crate::mlx::backend::cpu::linux::formula::{Destination, Row, TILE_WIDTH};

pub const ROWS: usize = 6;

const CACHE_LINE: usize = 64;

/// Where each row of a register tile has the words for one tap.
pub type Starts = [*const f32; ROWS];

/// What a 32-bit word of the left operand and a weight mean. Vectors of integers pass as their bits.
pub trait Arithmetic {
    const WEIGHT_BYTES: usize = 4;

    /// # Safety
    ///
    /// There must be two vectors' worth of weights.
    #[inline(always)]
    unsafe fn load<I: Isa>(isa: I, weights: *const u8) -> [I::F32; 2] {
        let floats = isa.f32();
        // SAFETY: the caller vouches for them.
        unsafe { [floats.load_ptr(weights.cast()), floats.load_ptr(weights.cast::<f32>().add(floats.len()))] }
    }

    #[inline(always)]
    fn multiply_add<I: Isa>(isa: I, x: I::F32, weights: I::F32, sums: I::F32) -> I::F32 {
        isa.f32().mul_add(x, weights, sums)
    }
}

pub struct Floats;

impl Arithmetic for Floats {}

pub struct Halves;

impl Arithmetic for Halves {
    const WEIGHT_BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<I: Isa>(isa: I, weights: *const u8) -> [I::F32; 2] {
        // SAFETY: the caller vouches for them.
        let halves = unsafe { isa.f16().load_ptr(weights.cast()) };
        [isa.f16().extend_low(halves), isa.f16().extend_high(halves)]
    }
}

/// Memory to fetch into the cache, a little at each step, while the arithmetic goes on.
#[derive(Clone, Copy)]
pub struct Lookahead {
    next: *const u8,
    step: usize,
}

impl Lookahead {
    /// Fetches the bytes after `panel` once in `total` steps, of which `done` have been taken.
    pub fn after(panel: &[u8], done: usize, total: usize) -> Self {
        let step = panel.len().div_ceil(total).min(CACHE_LINE);
        Self { next: panel.as_ptr_range().end.wrapping_add(done * step), step }
    }

    /// For a tile whose register tiles have `rows`, and take `steps` each.
    pub fn for_tile(panel: &[u8], tile: &Tile, rows: usize, steps: usize) -> Self {
        let done = tile.place_in_block() / rows;
        Self::after(panel, done * steps, tile.block.len().div_ceil(rows) * steps)
    }

    #[inline(always)]
    pub fn advance<I: Isa>(&mut self, isa: I) {
        isa.f32().prefetch(self.next.cast());
        self.next = self.next.wrapping_add(self.step);
    }
}

/// The operands of a tile.
#[derive(Clone, Copy)]
pub struct Factors<'a> {
    starts: &'a [Starts],
    taps: usize,
    words: usize,
    panel: &'a [u8],
    width: usize,
    lookahead: Lookahead,
    destination: Option<Destination>,
}

impl<'a> Factors<'a> {
    /// `starts` has `taps` entries for each register tile. Only `width` columns are needed.
    ///
    /// # Safety
    ///
    /// Each start must lead to `words` words.
    pub unsafe fn new(
        starts: &'a [Starts],
        [taps, words]: [usize; 2],
        panel: &'a [u8],
        width: usize,
        lookahead: Lookahead,
    ) -> Self {
        Self { starts, taps, words, panel, width, lookahead, destination: None }
    }

    pub fn bound_for(self, destination: Destination) -> Self {
        Self { destination: Some(destination), ..self }
    }

    /// Calls `work` with each of the `sums`, and with its row's word for row `step` of the panel.
    #[inline(always)]
    pub fn for_each_word(&self, step: usize, sums: &mut [Row], mut work: impl FnMut(f32, &mut Row)) {
        let tap = step / self.words;
        let word = step % self.words;
        for (sums, starts) in sums.chunks_mut(ROWS).zip(self.starts.chunks(self.taps)) {
            for (sums, start) in sums.iter_mut().zip(starts[tap]) {
                // SAFETY: the maker of these factors vouched for each start.
                work(unsafe { start.add(word).read_unaligned() }, sums);
            }
        }
    }

    #[inline(always)]
    pub fn multiply<I: Isa, A: Arithmetic>(mut self, isa: I, sums: &mut [Row]) {
        assert!(self.panel.len() >= self.taps * self.words * TILE_WIDTH * A::WEIGHT_BYTES);
        assert!(self.width <= TILE_WIDTH && self.starts.len() >= sums.len().div_ceil(ROWS) * self.taps);
        let lanes = isa.f32().len();
        for (index, (sums, starts)) in sums.chunks_mut(ROWS).zip(self.starts.chunks(self.taps)).enumerate() {
            if let Some(destination) = self.destination {
                destination.prefetch(isa, index * ROWS..(index + 1) * ROWS);
            }
            let lookahead = self.lookahead;
            for column in (0..self.width).step_by(2 * lanes) {
                self.lookahead = lookahead;
                match sums.len() {
                    1 => self.register_tile::<I, A, 1, 2>(isa, starts, column, sums),
                    2 => self.register_tile::<I, A, 2, 2>(isa, starts, column, sums),
                    _ if self.width <= column + lanes => {
                        self.register_tile::<I, A, ROWS, 1>(isa, starts, column, sums)
                    }
                    3 | 4 => self.register_tile::<I, A, 4, 2>(isa, starts, column, sums),
                    _ => self.register_tile::<I, A, ROWS, 2>(isa, starts, column, sums),
                }
            }
        }
    }

    #[inline(always)]
    fn register_tile<I: Isa, A: Arithmetic, const HEIGHT: usize, const VECTORS: usize>(
        &mut self,
        isa: I,
        starts: &[Starts],
        column: usize,
        results: &mut [Row],
    ) {
        let floats = isa.f32();
        let mut sums = [[floats.zero(); VECTORS]; HEIGHT];
        let mut lookahead = self.lookahead;
        let mut next = self.panel[column * A::WEIGHT_BYTES..].as_ptr();
        for &starts in starts {
            for word in 0..self.words {
                // SAFETY: the panel has a row for each word of each tap, as asserted.
                let weights = unsafe { A::load(isa, next) };
                next = next.wrapping_add(TILE_WIDTH * A::WEIGHT_BYTES);
                lookahead.advance(isa);
                for row in 0..HEIGHT {
                    // SAFETY: the maker of these factors vouched for each start.
                    let x = floats.splat(unsafe { starts[row].add(word).read_unaligned() });
                    for vector in 0..VECTORS {
                        sums[row][vector] = A::multiply_add(isa, x, weights[vector], sums[row][vector]);
                    }
                }
            }
        }
        self.lookahead = lookahead;
        for (row, sums) in sums.into_iter().enumerate() {
            let Some(result) = results.get_mut(row) else { break };
            for (vector, sums) in sums.into_iter().enumerate() {
                floats.store(sums, &mut result[column + vector * floats.len()..]);
            }
        }
    }
}

/// A tile of a product of floats.
pub struct FloatTile<'a> {
    pub factors: Factors<'a>,
    pub has_half_weights: bool,
    pub sums: &'a mut [Row],
}

impl SimdOp for FloatTile<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        if self.has_half_weights {
            self.factors.multiply::<I, Halves>(isa, self.sums);
        } else {
            self.factors.multiply::<I, Floats>(isa, self.sums);
        }
    }
}
