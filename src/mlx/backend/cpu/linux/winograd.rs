//! 3×3 convolutions by Winograd's F(2×2, 3×3), which takes 16 products for a 2×2 tile in place of 36.
//!
//! Its factors are halves and ones, so it rounds about as the plain sum does. Larger tiles do not.

use std::array;
use std::mem::MaybeUninit;
use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;
use rten_gemm::{GemmInputB, PackedBMatrix};
use rten_tensor::Matrix;

use super::matmul::{multiply_into, pack};
use super::patches::Patches;
use super::threads::{Scattered, vectorized};

/// Channels that are transformed together.
const LANES: usize = 8;

/// Tiles in one task: a multiple of every machine's register tile, whose 16 products stay in the cache.
const TILES: usize = 24;

/// With fewer channels the transforms cost more than they save.
const LEAST_CHANNELS: usize = 32;

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
struct Lanes([f32; LANES]);

impl Lanes {
    #[inline(always)]
    fn with(mut self, other: Self, f: impl Fn(f32, f32) -> f32) -> Self {
        self.0.iter_mut().zip(other.0).for_each(|(a, b)| *a = f(*a, b));
        self
    }
}

impl Add for Lanes {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.with(other, f32::add)
    }
}

impl Sub for Lanes {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        self.with(other, f32::sub)
    }
}

#[inline(always)]
fn of_weights([a, b, c]: [Lanes; 3]) -> [Lanes; 4] {
    [a, (a + c).with(b, |ends, b| (ends + b) * 0.5), (a + c).with(b, |ends, b| (ends - b) * 0.5), c]
}

#[inline(always)]
fn of_input([a, b, c, d]: [Lanes; 4]) -> [Lanes; 4] {
    [a - c, b + c, c - b, b - d]
}

#[inline(always)]
fn of_products([a, b, c, d]: [Lanes; 4]) -> [Lanes; 2] {
    [a + b + c, b - c - d]
}

/// Applies `transform` along both axes of a square of equally long runs, given in row-major order.
/// Returns the sum of the results.
#[inline(always)]
fn both_ways<const N: usize, const M: usize>(
    transform: impl Fn([Lanes; N]) -> [Lanes; M],
    sources: &[&[f32]],
    targets: &mut [&mut [MaybeUninit<f32>]],
) -> Lanes {
    let len = sources[0].len();
    let mut total = Lanes::default();
    assert!(sources.len() == N * N && sources.iter().all(|run| run.len() == len));
    assert!(targets.len() == M * M && targets.iter().all(|run| run.len() == len));
    for at in 0..len / LANES {
        let mut line = [Lanes::default(); N];
        let mut rows = [[Lanes::default(); M]; N];
        for y in 0..N {
            for x in 0..N {
                // SAFETY: the run has this many vectors, as asserted.
                line[x] = unsafe { sources[y * N + x].as_ptr().cast::<Lanes>().add(at).read() };
            }
            rows[y] = transform(line);
        }
        for x in 0..M {
            for y in 0..N {
                line[y] = rows[y][x];
            }
            for (y, lanes) in transform(line).into_iter().enumerate() {
                total = total + lanes;
                // SAFETY: as above.
                unsafe { targets[y * M + x].as_mut_ptr().cast::<Lanes>().add(at).write(lanes) };
            }
        }
    }
    total
}

/// Lays out `count` rows of 16 runs of `len` in `room`, and returns them as 16 matrices. `fill` must
/// write all runs of the row whose index it is given.
#[inline(always)]
fn matrices(
    room: &mut Vec<f32>,
    [count, len]: [usize; 2],
    mut fill: impl FnMut(usize, &mut [&mut [MaybeUninit<f32>]]),
) -> [Matrix<'_>; 16] {
    // The gap keeps a matrix's rows from competing for the same cache sets.
    let stride = 16 * len + 16;
    room.clear();
    room.reserve(count * stride);
    for (index, row) in room.spare_capacity_mut().chunks_exact_mut(stride).take(count).enumerate() {
        let (runs, gap) = row.split_at_mut(16 * len);
        let mut runs = runs.chunks_exact_mut(len);
        fill(index, &mut array::from_fn::<_, 16, _>(|_| runs.next().expect("there are 16")));
        gap.fill(MaybeUninit::new(0.0));
    }
    // SAFETY: every row was just written.
    unsafe { room.set_len(count * stride) };
    array::from_fn(|place| {
        Matrix::from_slice_with_strides([count, len], &room[place * len..], [stride, 1])
            .expect("the slice spans the matrix")
    })
}

/// The right operands for some outputs, from their `[outputs, 3, 3, channels]` weights.
fn transformed(weights: &[f32], channels: usize) -> [PackedBMatrix<f32>; 16] {
    let mut room = Vec::new();
    let by_output = matrices(&mut room, [weights.len() / (9 * channels), channels], |output, runs| {
        let taps: [_; 9] = array::from_fn(|tap| &weights[(9 * output + tap) * channels..][..channels]);
        vectorized!(_ = both_ways(of_weights, &taps, runs));
    });
    by_output.map(|matrix| pack(matrix.transposed()))
}

/// Returns false, with `results` still to be written, where the plain sum is quicker or is needed:
/// the transforms would turn an infinity into NaN.
pub fn convolve(patches: &Patches, weights: &[f32], results: &mut [MaybeUninit<f32>]) -> bool {
    let &Patches { x, axes: [down, across], channels } = patches;
    let outputs = weights.len() / patches.len();
    let [rows, columns] = [down, across].map(|axis| axis.count.div_ceil(2));
    let tiles = results.len() / (down.count * across.count * outputs) * rows * columns;
    let suits = [down, across]
        .iter()
        .all(|axis| (axis.window.size, axis.window.stride, axis.window.dilation) == (3, 1, 1))
        && [channels, outputs].iter().all(|&count| count >= LEAST_CHANNELS && count.is_multiple_of(LANES))
        && tiles >= 2 * TILES;
    if !suits {
        return false;
    }
    let results = Scattered::new(results);
    let zeros = vec![0.0; channels];
    let is_finite = AtomicBool::new(true);
    let corner = |tile: usize| (tile / columns / rows, tile / columns % rows * 2, tile % columns * 2);
    // With few tiles the weights are most of the work, so the threads share those instead.
    let width = if tiles < 2 * outputs { 64 } else { outputs };
    weights.par_chunks(width * 9 * channels).enumerate().for_each(|(index, weights)| {
        let first_output = index * width;
        let width = weights.len() / (9 * channels);
        let weights = transformed(weights, channels);
        let tasks = tiles / TILES;
        (0..tasks).into_par_iter().for_each_init(<[Vec<f32>; 2]>::default, |[inputs, room], task| {
            let ours = task * TILES..if task + 1 == tasks { tiles } else { (task + 1) * TILES };
            let inputs = matrices(inputs, [ours.len(), channels], |row, runs| {
                let (image, top, left) = corner(ours.start + row);
                let [ys, xs] = [(down, top), (across, left)]
                    .map(|(axis, at)| [0, 1, 2, 3].map(|tap| axis.place(at, tap)));
                let pixels: [_; 16] = array::from_fn(|place| match ys[place / 4].zip(xs[place % 4]) {
                    Some((row, column)) => {
                        &x[((image * down.dim as usize + row) * across.dim as usize + column) * channels..]
                            [..channels]
                    }
                    None => &*zeros,
                });
                vectorized!(_ = both_ways(of_input, &pixels, runs));
            });
            let len = ours.len() * width;
            room.reserve(17 * (len + 16));
            let (unused, room) = room.spare_capacity_mut().split_at_mut(4 * width);
            let mut room = room.chunks_mut(len + 16);
            let products: [&[f32]; 16] = array::from_fn(|place| {
                let room = &mut room.next().expect("it was reserved")[..len];
                &*multiply_into(room, inputs[place], GemmInputB::Packed(&weights[place]), 1.0)
            });
            let mut total = Lanes::default();
            for (row, (image, top, left)) in ours.map(corner).enumerate() {
                let mut unused = unused.chunks_mut(width);
                let mut pixels =
                    [(top, left), (top, left + 1), (top + 1, left), (top + 1, left + 1)].map(|(y, x)| {
                        if y >= down.count || x >= across.count {
                            return unused.next().expect("it was reserved");
                        }
                        // SAFETY: one task has each tile of each range of outputs.
                        unsafe {
                            results.run(
                                ((image * down.count + y) * across.count + x) * outputs + first_output,
                                width,
                            )
                        }
                    });
                let products = products.map(|product| &product[row * width..][..width]);
                vectorized!(total = total + both_ways(of_products, &products, &mut pixels));
            }
            is_finite.fetch_and(total.0.iter().all(|sum| sum.is_finite()), Ordering::Relaxed);
        });
    });
    is_finite.into_inner()
}
