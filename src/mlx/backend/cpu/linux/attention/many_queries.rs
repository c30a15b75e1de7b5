//! Attention where the queries fill the vectors, and meet the keys a block at a time.
//!
//! Keys and values are read where they are, and the softmax is kept up to date with each block, so
//! neither the scratch nor the cost of starting grows with the number of keys.

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp, SimdUnaryOp};
use rten_vecmath::Exp;
use smallvec::SmallVec;

use super::operands::{Attention, Masking};
use crate::mlx::backend::cpu::linux::formula::{Row, TILE_WIDTH};
use crate::mlx::backend::cpu::linux::threads::for_each_task;
use crate::mlx::backend::cpu::linux::view::{Grid, View};
use crate::mlx::backend::cpu::linux::write;
use crate::mlx::backend::cpu::primitive::Plain;

/// A block's scores stay in the first-level cache.
const BLOCK_KEYS: usize = 96;

/// Lower exponents give denormal weights, which are slow and add nothing.
const LOWEST_EXPONENT: f32 = -87.0;

/// One thread's room. Each row has a lane for each query.
struct Scratch {
    queries: Vec<Row>,
    scores: Vec<Row>,
    mixed: Vec<Row>,
}

/// Queries that share their keys.
struct Tile<'a> {
    attention: &'a Attention<'a>,
    /// The batch entry, the head and the query of each lane in use.
    lanes: SmallVec<[[usize; 3]; TILE_WIDTH]>,
    scratch: &'a mut Scratch,
}

pub fn run(attention: &Attention) {
    let &Attention { batch, heads, sharing, queries, length, size, value_size, .. } = attention;
    let tiles = (sharing * queries).div_ceil(TILE_WIDTH);
    let key_heads = heads / sharing;
    let scratch = || Scratch {
        queries: vec![[0.0; TILE_WIDTH]; size],
        scores: vec![[0.0; TILE_WIDTH]; BLOCK_KEYS],
        mixed: vec![[0.0; TILE_WIDTH]; value_size],
    };
    let cost = length * (size + value_size) * TILE_WIDTH / 4;
    for_each_task(batch * key_heads * tiles, cost, scratch, |scratch, task| {
        let entry = task / tiles / key_heads;
        let first_head = task / tiles % key_heads * sharing;
        let places = (task % tiles * TILE_WIDTH..sharing * queries).take(TILE_WIDTH);
        let lanes = places.map(|place| [entry, first_head + place % sharing, place / sharing]).collect();
        Tile { attention, lanes, scratch }.dispatch();
    });
}

impl SimdOp for Tile<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let Self { attention, lanes, scratch } = self;
        let [entry, last_head, last_query] = lanes[lanes.len() - 1];
        let keys = attention.k.at(&[entry, last_head / attention.sharing]).grid();
        let values = attention.v.at(&[entry, last_head / attention.sharing]).grid();
        let mut softmax = RunningSoftmax::new();
        for (lane, &[_, head, query]) in lanes.iter().enumerate() {
            let rows = attention.q.at(&[entry, head]).grid();
            for (row, element) in scratch.queries.iter_mut().zip(rows.row(query, 0..attention.size)) {
                row[lane] = element;
            }
            if let Some(sink) = attention.sink(head) {
                softmax.peaks[lane] = sink;
                softmax.totals[lane] = 1.0;
            }
        }
        let in_sight = match attention.masking {
            Masking::Causal(seen) => seen + last_query,
            _ => attention.length,
        };
        scratch.mixed.fill([0.0; TILE_WIDTH]);
        for first in (0..in_sight).step_by(BLOCK_KEYS) {
            let block = first..in_sight.min(first + BLOCK_KEYS);
            let scores = &mut scratch.scores[..block.len()];
            let scaled = Update::Scaled(attention.scale);
            multiply(isa, keys.rows(block.clone()), &scratch.queries, lanes.len(), scaled, scores);
            mask(&attention.masking, &lanes, block.clone(), scores);
            let added = Update::AddedTo(&softmax.weigh(isa, lanes.len(), scores));
            multiply(isa, values.rows(block).transposed(), scores, lanes.len(), added, &mut scratch.mixed);
        }
        for (lane, &index) in lanes.iter().enumerate() {
            let share = softmax.totals[lane].recip();
            // SAFETY: each query of each head is in one tile.
            write(unsafe { attention.result(index) }, scratch.mixed.iter().map(|row| row[lane] * share));
        }
    }
}

#[inline(always)]
fn mask(masking: &Masking, lanes: &[[usize; 3]], keys: Range<usize>, scores: &mut [Row]) {
    match masking {
        Masking::None => {}
        Masking::Causal(seen) => {
            for (lane, [_, _, query]) in lanes.iter().enumerate() {
                let visible = (seen + query).saturating_sub(keys.start);
                scores.iter_mut().skip(visible).for_each(|row| row[lane] = f32::NEG_INFINITY);
            }
        }
        Masking::Keep(mask) => combine(mask, lanes, keys, scores, Masking::kept),
        Masking::Add(mask) => combine(mask, lanes, keys, scores, |score, term| score + term),
    }
}

#[inline(always)]
fn combine<T: Plain>(
    mask: &View<T>,
    lanes: &[[usize; 3]],
    keys: Range<usize>,
    scores: &mut [Row],
    masked: impl Fn(f32, T) -> f32,
) {
    // A mask for padding is the same in every lane.
    if mask.repeats_along(1) && mask.repeats_along(2) {
        let rows = mask.at(&lanes[0][..2]).grid();
        for (row, element) in scores.iter_mut().zip(rows.row(0, keys)) {
            *row = row.map(|score| masked(score, element));
        }
        return;
    }
    for (lane, &[entry, head, query]) in lanes.iter().enumerate() {
        let rows = mask.at(&[entry, head]).grid();
        for (row, element) in scores.iter_mut().zip(rows.row(query, keys.clone())) {
            row[lane] = masked(row[lane], element);
        }
    }
}

/// For each lane, the highest score so far, and the sum of the weights relative to that.
struct RunningSoftmax {
    peaks: Row,
    totals: Row,
}

impl RunningSoftmax {
    fn new() -> Self {
        Self { peaks: [f32::NEG_INFINITY; TILE_WIDTH], totals: [0.0; TILE_WIDTH] }
    }

    /// Turns scores into weights in the first `width` lanes. Returns the factor for all earlier weights.
    #[inline(always)]
    fn weigh<I: Isa>(&mut self, isa: I, width: usize, scores: &mut [Row]) -> Row {
        let floats = isa.f32();
        let mut factors = [0.0; TILE_WIDTH];
        for lane in (0..width).step_by(floats.len()) {
            let earlier_peak = floats.load(&self.peaks[lane..]);
            // While every key is hidden, a finite peak gives them weights of zero and not NaN.
            let mut peak = floats.max(earlier_peak, floats.splat(f32::MIN));
            for row in &*scores {
                peak = floats.max(floats.load(&row[lane..]), peak);
            }
            let mut total = floats.zero();
            for row in &mut *scores {
                let weight = exponential(isa, floats.sub(floats.load(&row[lane..]), peak));
                total = floats.add(total, weight);
                floats.store(weight, &mut row[lane..]);
            }
            let factor = exponential(isa, floats.sub(earlier_peak, peak));
            total = floats.mul_add(floats.load(&self.totals[lane..]), factor, total);
            floats.store(total, &mut self.totals[lane..]);
            floats.store(peak, &mut self.peaks[lane..]);
            floats.store(factor, &mut factors[lane..]);
        }
        factors
    }
}

#[inline(always)]
fn exponential<I: Isa>(isa: I, x: I::F32) -> I::F32 {
    let floats = isa.f32();
    let is_negligible = floats.lt(x, floats.splat(LOWEST_EXPONENT));
    let power = Exp::default().eval(isa, floats.select(floats.zero(), x, is_negligible));
    floats.select(floats.zero(), power, is_negligible)
}

/// What becomes of a product.
#[derive(Clone, Copy)]
enum Update<'a> {
    Scaled(f32),
    /// It is added to what was there, times a factor for each lane.
    AddedTo(&'a Row),
}

/// Updates the first `width` lanes of `results` with `left` times `right`.
#[inline(always)]
fn multiply<I: Isa>(
    isa: I,
    left: Grid<f32>,
    right: &[Row],
    width: usize,
    update: Update,
    results: &mut [Row],
) {
    assert_eq!(left.dims(), [results.len(), right.len()]);
    let lanes = isa.f32().len();
    for lane in (0..width).step_by(2 * lanes) {
        for (first, results) in (0..).step_by(6).zip(results.chunks_mut(6)) {
            let left = left.rows(first..first + results.len());
            if width <= lane + lanes {
                register_tile::<I, 6, 1>(isa, left, right, lane, update, results);
            } else if results.len() <= 4 {
                register_tile::<I, 4, 2>(isa, left, right, lane, update, results);
            } else {
                register_tile::<I, 6, 2>(isa, left, right, lane, update, results);
            }
        }
    }
}

#[inline(always)]
fn register_tile<I: Isa, const HEIGHT: usize, const VECTORS: usize>(
    isa: I,
    left: Grid<f32>,
    right: &[Row],
    first_lane: usize,
    update: Update,
    results: &mut [Row],
) {
    let floats = isa.f32();
    assert!(first_lane + VECTORS * floats.len() <= TILE_WIDTH);
    let lane = |vector: usize| first_lane + vector * floats.len();
    let mut sums = [[floats.zero(); VECTORS]; HEIGHT];
    for (column, factors) in right.iter().enumerate() {
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: `left` has a row for each result, and a column for each row of `right`.
            let x = floats.splat(unsafe { left.get(row.min(results.len() - 1), column) });
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = floats.mul_add(x, floats.load(&factors[lane(vector)..]), *sum);
            }
        }
    }
    for (row, sums) in sums.into_iter().enumerate() {
        let Some(result) = results.get_mut(row) else { break };
        for (vector, sum) in sums.into_iter().enumerate() {
            let result = &mut result[lane(vector)..];
            let updated = match update {
                Update::Scaled(scale) => floats.mul(sum, floats.splat(scale)),
                Update::AddedTo(factors) => {
                    floats.mul_add(floats.load(result), floats.load(&factors[lane(vector)..]), sum)
                }
            };
            floats.store(updated, result);
        }
    }
}
