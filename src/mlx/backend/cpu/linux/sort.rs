//! The indices of the largest or smallest elements along an axis.

use std::hint::select_unpredictable;
use std::mem::MaybeUninit;

use anyhow::Result;
use itertools::izip;

use super::copy::dense_elements;
use super::folds::{Fold, keep_lanes_together};
use super::threads::{for_each_part, vectorized};
use super::view::View;
use super::{fit_float32, reserve, reserve_copy, write};
use crate::ir::DType;
use crate::mlx::Array;
use crate::mlx::backend::cpu::primitive::{Buffer, Input, Plain};
use crate::mlx::ops::parameters::Extreme;

/// Below this many elements MLX's own loop is as quick.
const LEAST_SIZE: usize = 256;

const LANES: usize = 32;

/// A float's rank among all floats, where the zeros are equal and NaN is last.
#[inline(always)]
fn rank_of_float(x: f32) -> u32 {
    let bits = (x + 0.0).to_bits();
    let rank = bits ^ ((bits.cast_signed() >> 31).cast_unsigned() | 1 << 31);
    select_unpredictable(x.is_nan(), u32::MAX, rank)
}

/// Keeps the `count` least of `entries`, with the greatest of those last.
fn keep_least(entries: &mut Vec<u64>, count: usize) {
    entries.select_nth_unstable(count - 1);
    entries.truncate(count);
}

fn write_least<T: Plain>(
    x: &Input,
    count: usize,
    rank: impl Fn(T) -> u32 + Sync,
    results: &mut [MaybeUninit<i32>],
) {
    let len = x.dims[x.dims.len() - 1] as usize;
    let x = View::<T>::of(x).merged();
    for_each_part(results, count, 4 * len, |first, results| {
        let mut scratch = Vec::new();
        // Each has a rank above an index, so that ties go to the lower index.
        let mut entries = Vec::new();
        for (row, results) in (first..).zip(results.chunks_mut(count)) {
            entries.clear();
            let mut bar = u32::MAX;
            let row = x.run(row * len, len, &mut scratch);
            vectorized!(for (start, part) in (0..).step_by(LANES).zip(row.chunks(LANES)) {
                if part.iter().fold(u32::MAX, |least, &x| least.min(rank(x))) > bar {
                    continue;
                }
                let ranks = (start..).zip(part).map(|(at, &x)| (at, rank(x)));
                entries.extend(
                    ranks.filter(|entry| entry.1 <= bar).map(|(at, rank)| u64::from(rank) << 32 | at),
                );
                if entries.len() >= 2 * count + 2 * LANES {
                    keep_least(&mut entries, count);
                    bar = (entries[count - 1] >> 32) as u32;
                }
            });
            keep_least(&mut entries, count);
            entries.sort_unstable();
            write(results, entries.iter().map(|&entry| entry as i32));
        }
    });
}

/// The indices of the `count` most extreme elements in order. Ties go to the lower index, and NaN is largest.
pub fn top(x: &Array, extreme: Extreme, count: i64, axis: usize) -> Option<Result<Array>> {
    if x.size() < LEAST_SIZE
        || count == 0
        || !fit_float32([x]) && !matches!(x.dtype(), DType::I32 | DType::U32)
    {
        return None;
    }
    let flip = if extreme == Extreme::Largest { u32::MAX } else { 0 };
    let launch = || {
        let rows = x.widen()?.move_axis(axis as i64, -1)?;
        let dtype = rows.dtype();
        let dims = rows.shape_with(x.rank() - 1, count);
        reserve(4 * count as usize + rows.dim(-1)? as usize)?;
        let found =
            Array::on_cpu_strided(&[&rows], &dims, DType::I32, Buffer::Fresh, move |inputs, output| {
                let count = count as usize;
                if dtype == DType::F32 {
                    return write_least(&inputs[0], count, |x| rank_of_float(x) ^ flip, output.elements());
                }
                let flip = if dtype == DType::I32 { flip ^ 1 << 31 } else { flip };
                write_least(&inputs[0], count, |x: i32| x.cast_unsigned() ^ flip, output.elements());
            });
        found?.move_axis(-1, axis as i64)
    };
    Some(launch())
}

/// Keeps the greater of two floats, each times a sign. As in MLX, a NaN neither wins nor loses its lead.
#[derive(Clone, Copy)]
struct Lead(f32);

impl Fold<f32> for Lead {
    #[inline(always)]
    fn pair(self, best: f32, x: f32) -> f32 {
        select_unpredictable(x * self.0 > best, x * self.0, best)
    }
}

#[inline(always)]
fn position_of_best(row: &[f32], sign: f32) -> usize {
    let mut lanes = [row[0] * sign; LANES];
    let (vectors, rest) = row.as_chunks::<LANES>();
    for vector in vectors {
        keep_lanes_together();
        Lead(sign).each(&mut lanes, vector);
    }
    let best = lanes.iter().fold(lanes[0], |best, &lane| Lead(1.0).pair(best, lane));
    let best = sign * rest.iter().fold(best, |best, &x| Lead(sign).pair(best, x));
    let holds_best = |vector: &[f32; LANES]| vector.iter().fold(false, |found, &x| found | (x == best));
    let start = LANES * vectors.iter().position(holds_best).unwrap_or(vectors.len());
    row[start..].iter().position(|&x| x == best).map_or(0, |at| start + at)
}

/// The first index of the extreme along `axis`, which stays, with size one.
pub fn index_of(x: &Array, extreme: Extreme, axis: usize) -> Option<Result<Array>> {
    if x.size() < LEAST_SIZE || !fit_float32([x]) {
        return None;
    }
    let sign = if extreme == Extreme::Largest { 1.0 } else { -1.0 };
    let search = |x: &Array, axis: usize| {
        reserve_copy(x)?;
        let len = x.shape()[axis] as usize;
        let inner = x.shape()[axis + 1..].iter().product::<i64>() as usize;
        let dims = x.shape_with(axis, 1);
        Array::on_cpu_strided(&[&x.widen()?], &dims, DType::U32, Buffer::Fresh, move |inputs, output| {
            let x = dense_elements::<f32>(&inputs[0]);
            for_each_part(output.elements::<i32>(), inner, len * inner, |first, results| {
                let planes = x[first * len * inner..].chunks_exact(len * inner);
                let mut bests = Vec::new();
                let mut places = vec![0; inner];
                vectorized!(for (results, plane) in results.chunks_exact_mut(inner).zip(planes) {
                    if inner == 1 {
                        results[0].write(position_of_best(plane, sign) as i32);
                        continue;
                    }
                    bests.clear();
                    bests.extend(plane[..inner].iter().map(|x| x * sign));
                    places.fill(0);
                    for (at, row) in (0..).zip(plane.chunks_exact(inner)) {
                        for (best, place, &x) in izip!(&mut bests, &mut places, row) {
                            *place = select_unpredictable(x * sign > *best, at, *place);
                            *best = Lead(sign).pair(*best, x);
                        }
                    }
                    write(results, places.iter().copied());
                });
            });
        })
    };
    Some(x.along_stored_axis(axis, search))
}
