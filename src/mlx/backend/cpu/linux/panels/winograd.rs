//! 3×3 convolutions by Winograd's F(2×2, 3×3), which takes 16 products for a 2×2 square in place of 36.
//!
//! Its factors are halves and ones, so it rounds about as the plain sum does. Larger squares do not. The
//! weights are transformed in each run, since they would otherwise take nearly twice the memory.

use std::array;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::patches::Axis;
use super::register_tile::{Factors, Floats, Lookahead, ROWS, Starts};
use super::tiling::Tiling;
use crate::mlx::backend::cpu::linux::formula::{Ending, Row, TILE_ROWS, TILE_WIDTH, TileRows, Writer};
use crate::mlx::backend::cpu::linux::threads::for_each_task;

/// With fewer channels or squares the transforms cost more than they save.
const LEAST_CHANNELS: usize = 24;
const LEAST_SQUARES: usize = 12;

/// Squares times channels in one block, whose transform then stays in the second-level cache.
const BLOCK_ELEMENTS: usize = 6144;
const BLOCK_SQUARES: Range<usize> = 48..96;

/// A row that starts a cache line.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct AlignedRow(Row);

/// Makes room for `count` rows.
fn rows_in(room: &mut Vec<AlignedRow>, count: usize) -> &mut [Row] {
    room.resize(count, AlignedRow::default());
    // SAFETY: an aligned row has the layout of a row.
    unsafe { room.align_to_mut().1 }
}

struct Convolution<'a> {
    x: &'a [f32],
    down: Axis,
    across: Axis,
    channels: usize,
    /// A pixel of the padding.
    zeros: Vec<f32>,
}

/// One thread's transforms, each by its place in the 4×4 square first.
#[derive(Default)]
struct Room {
    /// The first square of the block whose inputs these are.
    first: Option<usize>,
    inputs: Vec<AlignedRow>,
    starts: Vec<Starts>,
    /// For one line of four places at a time.
    weights: Vec<AlignedRow>,
    products: Vec<AlignedRow>,
}

/// The work for some squares and one panel. It gives whether all results are finite.
struct Task<'a, 'b> {
    convolution: &'a Convolution<'a>,
    squares: Range<usize>,
    panel: &'a [u8],
    columns: Range<usize>,
    room: &'a mut Room,
    writer: &'a mut Writer<'b>,
}

impl Convolution<'_> {
    /// A square's image, top and left.
    fn corner(&self, square: usize) -> [usize; 3] {
        let rows = self.down.count.div_ceil(2);
        let columns = self.across.count.div_ceil(2);
        [square / columns / rows, square / columns % rows * 2, square % columns * 2]
    }

    #[inline(always)]
    fn transform_inputs<I: Isa>(&self, isa: I, squares: Range<usize>, room: &mut Room) {
        let floats = isa.f32();
        let channels = self.channels;
        let count = squares.len();
        // The gap keeps the 16 places from competing for the same cache sets.
        let stride = (count * channels).div_ceil(TILE_WIDTH) | 1;
        let inputs = rows_in(&mut room.inputs, 16 * stride).as_flattened_mut();
        let stride = stride * TILE_WIDTH;
        macro_rules! transform {
            ($a:expr, $b:expr, $c:expr, $d:expr) => {
                [floats.sub($a, $c), floats.add($b, $c), floats.sub($c, $b), floats.sub($b, $d)]
            };
        }
        for (index, square) in squares.enumerate() {
            let [image, top, left] = self.corner(square);
            let mut pixels = [[self.zeros.as_ptr(); 4]; 4];
            for (y, pixels) in (0..).zip(&mut pixels) {
                for (x, pixel) in (0..).zip(pixels) {
                    if let Some((y, x)) = self.down.place(top, y).zip(self.across.place(left, x)) {
                        let at = (image * self.down.dim as usize + y) * self.across.dim as usize + x;
                        *pixel = self.x[at * channels..][..channels].as_ptr();
                    }
                }
            }
            let targets = inputs[index * channels..][..15 * stride + channels].as_mut_ptr();
            for channel in (0..channels).step_by(floats.len()) {
                let mut lines = [[floats.zero(); 4]; 4];
                for (line, pixels) in lines.iter_mut().zip(&pixels) {
                    for (vector, pixel) in line.iter_mut().zip(pixels) {
                        // SAFETY: a pixel's channels are whole vectors.
                        *vector = unsafe { floats.load_ptr(pixel.add(channel)) };
                    }
                    *line = transform!(line[0], line[1], line[2], line[3]);
                }
                let [a, b, c, d] = lines;
                for x in 0..4 {
                    let column = transform!(a[x], b[x], c[x], d[x]);
                    for (y, vector) in column.into_iter().enumerate() {
                        // SAFETY: the slice above reaches the last channel of the last place.
                        unsafe { floats.store_ptr(vector, targets.add((4 * y + x) * stride + channel)) };
                    }
                }
            }
        }
        room.starts.clear();
        for place in inputs.chunks(stride) {
            let start = |square: usize| place[square.min(count - 1) * channels..][..channels].as_ptr();
            room.starts
                .extend((0..count).step_by(ROWS).map(|first| array::from_fn(|row| start(first + row))));
        }
    }
}

/// Writes the four places of one `line` of the transform of a panel, which is `[3, 3, channels]` rows.
#[inline(always)]
fn transform_weights<I: Isa>(isa: I, panel: &[f32], line: usize, places: &mut [f32], stride: usize) {
    let floats = isa.f32();
    let half = floats.splat(0.5);
    let len = panel.len() / 9;
    assert!(places.len() >= 3 * stride + len);
    macro_rules! each {
        (|$tap:ident| $mix:expr) => {
            for at in (0..len).step_by(floats.len()) {
                let mut mixed = [floats.zero(); 3];
                for (x, mixed) in mixed.iter_mut().enumerate() {
                    macro_rules! $tap {
                        ($y:literal) => {
                            // SAFETY: the panel has nine runs of whole vectors.
                            unsafe { floats.load_ptr(panel.as_ptr().add((3 * $y + x) * len + at)) }
                        };
                    }
                    *mixed = $mix;
                }
                let [a, b, c] = mixed;
                let ends = floats.add(a, c);
                let results =
                    [a, floats.mul(floats.add(ends, b), half), floats.mul(floats.sub(ends, b), half), c];
                for (x, result) in results.into_iter().enumerate() {
                    // SAFETY: there are four such runs, as asserted.
                    unsafe { floats.store_ptr(result, places.as_mut_ptr().add(x * stride + at)) };
                }
            }
        };
    }
    match line {
        0 => each!(|tap| tap!(0)),
        1 => each!(|tap| floats.mul(floats.add(floats.add(tap!(0), tap!(2)), tap!(1)), half)),
        2 => each!(|tap| floats.mul(floats.sub(floats.add(tap!(0), tap!(2)), tap!(1)), half)),
        _ => each!(|tap| tap!(2)),
    }
}

impl Task<'_, '_> {
    #[inline(always)]
    fn multiply<I: Isa>(&mut self, isa: I) {
        let channels = self.convolution.channels;
        let count = self.squares.len();
        let tiles = count.div_ceil(ROWS);
        let stride = channels + 1;
        let weights = rows_in(&mut self.room.weights, 4 * stride);
        let products = rows_in(&mut self.room.products, 16 * (count | 1));
        for (place, (products, starts)) in
            products.chunks_mut(count | 1).zip(self.room.starts.chunks(tiles)).enumerate()
        {
            if place % 4 == 0 {
                // SAFETY: the panel holds floats.
                let panel = unsafe { self.panel.align_to().1 };
                transform_weights(isa, panel, place / 4, weights.as_flattened_mut(), stride * TILE_WIDTH);
            }
            let lookahead = Lookahead::after(self.panel, place * tiles * channels, 16 * tiles * channels);
            // SAFETY: any bytes make a `u8`, and each start has a word for each channel.
            let factors = unsafe {
                let panel = weights[place % 4 * stride..].align_to().1;
                Factors::new(starts, [1, channels], panel, self.columns.len(), lookahead)
            };
            factors.multiply::<I, Floats>(isa, &mut products[..count]);
        }
    }

    #[inline(always)]
    fn transform_products<I: Isa>(&mut self, isa: I) -> bool {
        let Convolution { down, across, .. } = self.convolution;
        let floats = isa.f32();
        let stride = self.squares.len() | 1;
        let mut total = floats.zero();
        let mut rows = [0; TILE_ROWS];
        let mut len = 0;
        macro_rules! transform {
            ($a:expr, $b:expr, $c:expr, $d:expr) => {
                [floats.add(floats.add($a, $b), $c), floats.sub(floats.sub($b, $c), $d)]
            };
        }
        for (index, square) in self.squares.clone().enumerate() {
            let [image, top, left] = self.convolution.corner(square);
            // The pixels past the result's edge go to the next row, which is then written again.
            let mut targets = [0; 4];
            for (pixel, target) in targets.iter_mut().enumerate() {
                let y = top + pixel / 2;
                let x = left + pixel % 2;
                *target = len;
                if y < down.count && x < across.count {
                    rows[len] = (image * down.count + y) * across.count + x;
                    len += 1;
                }
            }
            let products = &self.room.products[index..][..15 * stride + 1];
            let sums = self.writer.sums();
            for column in (0..self.columns.len()).step_by(floats.len()) {
                let mut lines = [[floats.zero(); 2]; 4];
                for (y, line) in lines.iter_mut().enumerate() {
                    let mut places = [floats.zero(); 4];
                    for (x, place) in places.iter_mut().enumerate() {
                        *place = floats.load(&products[(4 * y + x) * stride].0[column..]);
                    }
                    *line = transform!(places[0], places[1], places[2], places[3]);
                }
                let lefts = transform!(lines[0][0], lines[1][0], lines[2][0], lines[3][0]);
                let rights = transform!(lines[0][1], lines[1][1], lines[2][1], lines[3][1]);
                for (pixel, target) in [lefts[0], rights[0], lefts[1], rights[1]].into_iter().zip(targets) {
                    total = floats.add(total, pixel);
                    floats.store(pixel, &mut sums[target][column..]);
                }
            }
            if len + 4 > TILE_ROWS || square + 1 == self.squares.end {
                // SAFETY: one task has each square of each panel.
                unsafe { self.writer.finish(TileRows::Listed(&rows[..len]), self.columns.clone()) };
                len = 0;
            }
        }
        floats.sum(total).is_finite()
    }
}

impl SimdOp for Task<'_, '_> {
    type Output = bool;

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) -> bool {
        if self.room.first.replace(self.squares.start) != Some(self.squares.start) {
            self.convolution.transform_inputs(isa, self.squares.clone(), self.room);
        }
        self.multiply(isa);
        self.transform_products(isa)
    }
}

/// Returns false, with the result still to be written, where the plain sum is quicker or is needed:
/// the transforms would turn an infinity into NaN.
pub fn convolve(
    x: &[f32],
    axes: &[Axis],
    channels: usize,
    panels: &[u8],
    tiling: Tiling,
    ending: &Ending,
) -> bool {
    let &[down, across] = axes else { return false };
    let outputs = tiling.outputs;
    let images = tiling.rows / (down.count * across.count);
    let squares = images * down.count.div_ceil(2) * across.count.div_ceil(2);
    let is_plain = |axis: &Axis| (axis.window.size, axis.window.stride, axis.window.dilation) == (3, 1, 1);
    let is_wide = channels.min(outputs.in_group) >= LEAST_CHANNELS && channels.is_multiple_of(16);
    if !axes.iter().all(is_plain) || outputs.groups > 1 || !is_wide || squares < LEAST_SQUARES {
        return false;
    }
    let convolution = Convolution { x, down, across, channels, zeros: vec![0.0; channels] };
    let wanted = (BLOCK_ELEMENTS / channels).clamp(BLOCK_SQUARES.start, BLOCK_SQUARES.end);
    let block = squares.div_ceil((squares / wanted).max(1)).next_multiple_of(ROWS);
    let count = outputs.panels();
    let panel_bytes = panels.len() / count;
    let is_finite = AtomicBool::new(true);
    let state = || (ending.writer(), Room::default());
    for_each_task(
        squares.div_ceil(block) * count,
        4 * block * channels * TILE_WIDTH,
        state,
        |(writer, room), task| {
            let first = task / count * block;
            let task = Task {
                convolution: &convolution,
                squares: first..squares.min(first + block),
                panel: &panels[task % count * panel_bytes..][..panel_bytes],
                columns: outputs.in_panel(task % count),
                room,
                writer,
            };
            is_finite.fetch_and(task.dispatch(), Ordering::Relaxed);
        },
    );
    is_finite.into_inner()
}
