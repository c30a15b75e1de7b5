//! Reading and writing rows by index. The indices are in range, and negative ones count from the end.

use std::mem::MaybeUninit;

use anyhow::Result;
use itertools::{Itertools, izip};

use super::copy::{by_size, dense_elements, row_major_strides, write_dense};
use super::folds::{Fold, Replace, with_fold};
use super::threads::{for_each_part, vectorized};
use super::tiles::copy_run;
use super::view::View;
use super::{reserve_copy, write};
use crate::ir::{DType, Shape, shape};
use crate::mlx::backend::cpu::primitive::{Buffer, Input, Plain};
use crate::mlx::{Array, Reduction};

/// Below this many elements MLX's own loop is as quick.
const LEAST_SIZE: usize = 256;

/// The places that are worked out at a time.
const BLOCK: usize = 1024;

/// An array of indices into one axis of the data.
struct Term {
    dtype: DType,
    dim: i64,
    stride: i64,
}

/// Where each position's row starts in the row-major data.
struct Places {
    /// The shape of the positions. The indices broadcast to it.
    dims: Shape,
    /// What a step along each of those axes adds, besides its indices. It may be empty.
    strides: Shape,
    terms: Vec<Term>,
    /// The elements in a row.
    width: usize,
    /// How many lines there are, if single elements are picked from each alike.
    lines: Option<usize>,
}

impl Term {
    fn new(indices: &Array, dim: i64, stride: i64) -> Option<Self> {
        let dtype = indices.dtype();
        matches!(dtype, DType::U8 | DType::I32 | DType::U32 | DType::I64).then_some(Self {
            dtype,
            dim,
            stride,
        })
    }

    fn add<T: Plain + Into<i64>>(&self, indices: &Input, dims: &[i64], first: usize, places: &mut [i64]) {
        let indices = View::<T>::of(indices).broadcast(dims).merged();
        let mut scratch = Vec::new();
        let indices = indices.run(first, places.len(), &mut scratch);
        let Self { dim, stride, .. } = *self;
        vectorized!(for (place, &index) in places.iter_mut().zip(indices) {
            let index: i64 = index.into();
            *place += (index + if index < 0 { dim } else { 0 }) * stride;
        });
    }
}

impl Places {
    /// For tuples of `indices` into the leading axes of `x`.
    fn of_tuples(x: &Array, indices: &[Array], dims: &[i64]) -> Option<Self> {
        let strides = row_major_strides(x.shape());
        let terms =
            izip!(indices, x.shape(), &strides).map(|(one, &dim, &stride)| Term::new(one, dim, stride));
        let width = strides[indices.len().checked_sub(1)?] as usize;
        Some(Self {
            dims: dims.into(),
            strides: Shape::new(),
            terms: terms.collect::<Option<_>>()?,
            width,
            lines: None,
        })
    }

    /// The length of the data's last axis and the places in it, if all of its many lines give the same ones.
    fn shared_picks(&self, indices: &[Input]) -> Option<(usize, Vec<i64>)> {
        let lines = self.lines.filter(|&lines| lines > 1)?;
        let mut picks = vec![0; self.dims.iter().product::<i64>() as usize / lines];
        self.locate(indices, 0, &mut picks);
        Some((self.terms[0].dim as usize, picks))
    }

    /// Fills `places` for the positions from `first` on.
    fn locate(&self, indices: &[Input], first: usize, places: &mut [i64]) {
        places.fill(0);
        if let Some((&step, outer)) = self.strides.split_last() {
            let len = self.dims[outer.len()] as usize;
            let mut column = first % len;
            let mut line = first / len;
            let mut rest = &mut *places;
            while let Some(run) =
                rest.split_off_mut(..rest.len().min(len - column)).filter(|run| !run.is_empty())
            {
                let mut start = column as i64 * step;
                let mut index = line as i64;
                for (dim, stride) in self.dims.iter().zip(outer).rev() {
                    start += index % dim * stride;
                    index /= dim;
                }
                (0..).zip(run).for_each(|(at, place)| *place = start + at * step);
                column = 0;
                line += 1;
            }
        }
        for (term, indices) in self.terms.iter().zip(indices) {
            match term.dtype {
                DType::U8 => term.add::<u8>(indices, &self.dims, first, places),
                DType::I64 => term.add::<i64>(indices, &self.dims, first, places),
                _ => term.add::<i32>(indices, &self.dims, first, places),
            }
        }
    }
}

fn read_rows<T: Plain>(inputs: &[Input], places: &Places, results: &mut [MaybeUninit<T>]) {
    let x = &*dense_elements::<T>(&inputs[0]);
    let width = places.width;
    if let Some((len, picks)) = places.shared_picks(&inputs[1..]) {
        return for_each_part(results, picks.len(), picks.len(), |first, results| {
            for (line, results) in x[first * len..].chunks(len).zip(results.chunks_mut(picks.len())) {
                write(results, picks.iter().map(|&at| line[at as usize]));
            }
        });
    }
    for_each_part(results, width, width + 2, |first, results| {
        let mut starts = vec![0; BLOCK.min(results.len() / width)];
        for (first, results) in (first..).step_by(BLOCK).zip(results.chunks_mut(BLOCK * width)) {
            let starts = &mut starts[..results.len() / width];
            places.locate(&inputs[1..], first, starts);
            if width == 1 {
                write(results, starts.iter().map(|&start| x[start as usize]));
                continue;
            }
            // A length that the compiler knows spares a call for each row.
            if width == 2 {
                for (pair, &start) in results.as_chunks_mut::<2>().0.iter_mut().zip(&*starts) {
                    *pair = [x[start as usize], x[start as usize + 1]].map(MaybeUninit::new);
                }
                continue;
            }
            for (row, &start) in results.chunks_exact_mut(width).zip(&*starts) {
                copy_run(row, &x[start as usize..][..width]);
            }
        }
    });
}

fn gathered(x: &Array, indices: &[Array], places: Places, dims: &[i64]) -> Option<Result<Array>> {
    let size = shape::element_count(dims).ok()?;
    // MLX reads any strides in place, which beats a copy of much more than is wanted.
    if size < LEAST_SIZE || x.size() == 0 || x.may_need_a_copy() && x.size() > 2 * size {
        return None;
    }
    let dtype = x.dtype();
    let operands = [x].into_iter().chain(indices).collect_vec();
    Some(reserve_copy(x).and_then(|()| {
        Array::on_cpu_strided(&operands, dims, dtype, Buffer::Fresh, move |inputs, output| {
            by_size!(dtype, read_rows(inputs, &places, output.elements()))
        })
    }))
}

/// Replaces the leading axes of `x` with `dims`, which an array of `indices` for each broadcasts to.
pub fn gather(x: &Array, indices: &[Array], dims: &[i64]) -> Option<Result<Array>> {
    let places = Places::of_tuples(x, indices, dims)?;
    gathered(x, indices, places, &[dims, &x.shape()[indices.len()..]].concat())
}

/// Replaces `axis` with the axes of `indices`.
pub fn take(x: &Array, indices: &Array, axis: usize) -> Option<Result<Array>> {
    let strides = row_major_strides(x.shape());
    let (outer, rest) = x.shape().split_at(axis);
    let places = Places {
        dims: [outer, indices.shape()].concat().into(),
        strides: if axis == 0 {
            Shape::new()
        } else {
            [&strides[..axis], &vec![0; indices.rank()]].concat().into()
        },
        terms: vec![Term::new(indices, rest[0], strides[axis])?],
        width: strides[axis] as usize,
        lines: (strides[axis] == 1).then(|| outer.iter().product::<i64>() as usize),
    };
    gathered(x, std::slice::from_ref(indices), places, &[outer, indices.shape(), &rest[1..]].concat())
}

/// NumPy's `take_along_axis`.
pub fn take_along(x: &Array, indices: &Array, axis: usize) -> Option<Result<Array>> {
    if indices.rank() != x.rank() {
        return None;
    }
    let dims = shape::broadcast(&x.shape_with(axis, 1), indices.shape()).ok()?;
    // The last axes, along which the indices do not vary, are read whole.
    let rank = indices.shape().iter().rposition(|&dim| dim > 1).unwrap_or(0).max(axis) + 1;
    let strides = row_major_strides(x.shape());
    let step = |at: usize| if at == axis || x.shape()[at] == 1 { 0 } else { strides[at] };
    let places = Places {
        dims: dims[..rank].into(),
        strides: (0..rank).map(step).collect(),
        terms: vec![Term::new(indices, x.shape()[axis], strides[axis])?],
        width: strides[rank - 1] as usize,
        lines: None,
    };
    match indices.reshape(&indices.shape()[..rank]) {
        Ok(indices) => gathered(x, &[indices], places, &dims),
        Err(error) => Some(Err(error)),
    }
}

/// The operands are the data, the updates and then the indices. The last update to a place wins.
fn write_rows<T: Plain>(
    fold: impl Fold<T>,
    inputs: &[Input],
    places: &Places,
    results: &mut [MaybeUninit<T>],
) {
    write_dense(&inputs[0], results);
    // SAFETY: the results now hold the data, or took over its buffer.
    let results = unsafe { &mut *(std::ptr::from_mut(results) as *mut [T]) };
    let updates = dense_elements::<T>(&inputs[1]);
    let width = places.width;
    let mut starts = vec![0; BLOCK];
    for (first, updates) in (0..).step_by(BLOCK).zip(updates.chunks(BLOCK * width)) {
        let starts = &mut starts[..updates.len() / width];
        places.locate(&inputs[2..], first, starts);
        if width == 1 {
            for (&start, &update) in starts.iter().zip(updates) {
                results[start as usize] = fold.pair(results[start as usize], update);
            }
            continue;
        }
        for (&start, row) in starts.iter().zip(updates.chunks_exact(width)) {
            fold.each(&mut results[start as usize..], row);
        }
    }
}

fn replace_rows<T: Plain>(inputs: &[Input], places: &Places, results: &mut [MaybeUninit<T>]) {
    write_rows(Replace, inputs, places, results);
}

/// The reverse of [`gather`], in place if nothing else holds the bytes of `x`.
pub fn scatter(
    x: &Array,
    indices: &[Array],
    dims: &[i64],
    updates: &Array,
    reduction: Option<Reduction>,
) -> Option<Result<Array>> {
    let dtype = x.dtype();
    let is_taken = reduction.is_none_or(|reduction| dtype == DType::F32 && reduction != Reduction::Mean);
    if !is_taken || updates.dtype() != dtype || updates.size() < LEAST_SIZE {
        return None;
    }
    let mut places = Places::of_tuples(x, indices, dims)?;
    // With more axes than `x`, no other operand can be the one whose buffer the result takes.
    let rank = x.rank().max(updates.rank()) + 1;
    places.dims.insert_many(0, (dims.len()..rank).map(|_| 1));
    let launch = || {
        reserve_copy(updates)?;
        let others: Vec<_> =
            [updates].into_iter().chain(indices).map(|one| one.with_rank(rank)).try_collect()?;
        let operands = [x].into_iter().chain(&others).collect_vec();
        Array::on_cpu_strided(&operands, x.shape(), dtype, Buffer::Reused, move |inputs, output| {
            match reduction {
                Some(reduction) => {
                    with_fold!(reduction, write_rows::<f32>(inputs, &places, output.elements()))
                }
                None => by_size!(dtype, replace_rows(inputs, &places, output.elements())),
            }
        })
    };
    Some(launch())
}
