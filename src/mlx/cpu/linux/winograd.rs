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

use super::conv::Patches;
use super::matmul::{dense_matrix, multiply_into, pack};
use super::threads::{Scattered, vectorized};
use super::write;

/// Channels that are transformed together.
const LANES: usize = 8;

/// Tiles in one task: a multiple of every machine's register tile, whose 16 products stay in the cache.
const TILES: usize = 24;

/// With fewer channels the transforms cost more than they save.
const LEAST_CHANNELS: usize = 32;

#[derive(Clone, Copy, Default)]
struct Lanes([f32; LANES]);

impl Lanes {
    #[inline(always)]
    fn at(elements: &[f32], start: usize) -> Self {
        Self(*elements[start..].first_chunk().expect("channels come in whole vectors"))
    }

    #[inline(always)]
    fn store(self, elements: &mut [f32], start: usize) {
        elements[start..][..LANES].copy_from_slice(&self.0);
    }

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

/// Applies `transform` along both axes of the square that `read` gives by row-major place.
#[inline(always)]
fn both_ways<const N: usize, const M: usize>(
    transform: impl Fn([Lanes; N]) -> [Lanes; M],
    read: impl Fn(usize) -> Lanes,
    mut write: impl FnMut(usize, Lanes),
) {
    let (mut line, mut rows) = ([Lanes::default(); N], [[Lanes::default(); M]; N]);
    for (y, row) in rows.iter_mut().enumerate() {
        line.iter_mut().enumerate().for_each(|(x, lanes)| *lanes = read(y * N + x));
        *row = transform(line);
    }
    for x in 0..M {
        line.iter_mut().zip(&rows).for_each(|(lanes, row)| *lanes = row[x]);
        transform(line).iter().enumerate().for_each(|(y, &lanes)| write(y * M + x, lanes));
    }
}

/// The 16 matrices for some outputs, from their `[outputs, 3, 3, channels]` weights.
fn transformed(weights: &[f32], channels: usize) -> [PackedBMatrix<f32>; 16] {
    // The gap keeps a matrix's rows from competing for the same cache sets.
    let (outputs, stride) = (weights.len() / (9 * channels), 16 * channels + 16);
    let mut all = vec![0.0; outputs * stride];
    vectorized!(for (weights, all) in weights.chunks(9 * channels).zip(all.chunks_mut(stride)) {
        for at in (0..channels).step_by(LANES) {
            let read = |place| Lanes::at(weights, place * channels + at);
            both_ways(of_weights, read, |place, lanes| lanes.store(all, place * channels + at));
        }
    });
    array::from_fn(|place| {
        let matrix =
            Matrix::from_slice_with_strides([channels, outputs], &all[place * channels..], [1, stride]);
        pack(matrix.expect("the slice spans the matrix"))
    })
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
    let (results, zeros, is_finite) = (Scattered::new(results), vec![0.0; channels], AtomicBool::new(true));
    let corner = |tile: usize| (tile / columns / rows, tile / columns % rows * 2, tile % columns * 2);
    // With few tiles the weights are most of the work, so the threads share those instead.
    let width = if tiles < 2 * outputs { 64 } else { outputs };
    weights.par_chunks(width * 9 * channels).enumerate().for_each(|(index, weights)| {
        let (first_output, width) = (index * width, weights.len() / (9 * channels));
        let weights = transformed(weights, channels);
        let tasks = tiles / TILES;
        (0..tasks).into_par_iter().for_each_init(<[Vec<f32>; 2]>::default, |[inputs, products], task| {
            let ours = task * TILES..if task + 1 == tasks { tiles } else { (task + 1) * TILES };
            let [input_len, product_len] = [channels, width].map(|len| ours.len() * len + 16);
            inputs.resize(16 * input_len, 0.0);
            vectorized!(for (row, (image, top, left)) in ours.clone().map(corner).enumerate() {
                let pixels: [&[f32]; 16] = array::from_fn(|place| {
                    let place = down.place(top, place as i64 / 4).zip(across.place(left, place as i64 % 4));
                    let start =
                        |(y, x)| ((image * down.dim as usize + y) * across.dim as usize + x) * channels;
                    &place.map_or(&*zeros, |place| &x[start(place)..])[..channels]
                });
                for at in (0..channels).step_by(LANES) {
                    let store =
                        |place, lanes: Lanes| lanes.store(inputs, place * input_len + row * channels + at);
                    both_ways(of_input, |place| Lanes::at(pixels[place], at), store);
                }
            });
            products.reserve(16 * product_len);
            let mut room = products.spare_capacity_mut().chunks_mut(product_len);
            let products: [&[f32]; 16] = array::from_fn(|place| {
                let inputs = dense_matrix(&inputs[place * input_len..][..ours.len() * channels], channels);
                let room = &mut room.next().expect("it was reserved")[..ours.len() * width];
                &*multiply_into(room, inputs, GemmInputB::Packed(&weights[place]), 1.0)
            });
            let mut total = Lanes::default();
            vectorized!(for (row, (image, top, left)) in ours.clone().map(corner).enumerate() {
                let mut pixels: [_; 4] = array::from_fn(|place| {
                    let (y, x) = (top + place / 2, left + place % 2);
                    let start = ((image * down.count + y) * across.count + x) * outputs + first_output;
                    // SAFETY: one task has each tile of each range of outputs.
                    (y < down.count && x < across.count).then(|| unsafe { results.run(start, width) })
                });
                for at in (0..width).step_by(LANES) {
                    both_ways(
                        of_products,
                        |place| Lanes::at(products[place], row * width + at),
                        |place, lanes| {
                            total = total + lanes;
                            if let Some(pixel) = &mut pixels[place] {
                                write(&mut pixel[at..][..LANES], lanes.0);
                            }
                        },
                    );
                }
            });
            is_finite.fetch_and(total.0.iter().all(|sum| sum.is_finite()), Ordering::Relaxed);
        });
    });
    is_finite.into_inner()
}
