//! Copies of any strides: what makes an array row-major, joins arrays and pads them.

use std::borrow::Cow;
use std::mem::MaybeUninit;

use anyhow::Result;
use itertools::{Itertools, izip};
use smallvec::SmallVec;

use super::tiles::{self, Axis};
use crate::ir::{DType, Shape};
use crate::mlx::Array;
use crate::mlx::backend::cpu::primitive::{Buffer, Input, Plain};
use crate::mlx::runtime::counters;

/// Below this many elements MLX's own copy is as quick.
const LEAST_SIZE: usize = 512;

/// Calls a generic function for a type that is as large as the elements, which it only moves.
macro_rules! by_size {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype.size() {
            1 => $function::<u8>($($argument),*),
            2 => $function::<half::f16>($($argument),*),
            4 => $function::<i32>($($argument),*),
            _ => $function::<i64>($($argument),*),
        }
    };
}

pub(super) use by_size;

pub fn row_major_strides(dims: &[i64]) -> Shape {
    (1..=dims.len()).map(|axis| dims[axis..].iter().product()).collect()
}

fn is_row_major(input: &Input) -> bool {
    let mut axes = izip!(input.dims, input.strides, row_major_strides(input.dims));
    axes.all(|(&dim, &stride, dense)| dim == 1 || stride == dense)
}

/// Writes `dims` of `source`, read with `strides`, at `corner` of a result that has `whole` for its shape.
fn place<T: Plain>(
    source: &Input,
    [dims, strides]: [&[i64]; 2],
    results: &mut [MaybeUninit<T>],
    [corner, whole]: [&[i64]; 2],
) {
    if dims.contains(&0) {
        return;
    }
    let steps = row_major_strides(whole);
    let start: i64 = corner.iter().zip(&steps).map(|(at, step)| at * step).sum();
    let axis = |(&len, &from, &to)| Axis { len: len as usize, from: from as isize, to: to as usize };
    let axes: SmallVec<[Axis; 6]> = izip!(dims, strides, &steps).map(axis).collect();
    tiles::copy(source.elements(), source.origin, &mut results[start as usize..], &axes);
}

/// Writes an operand's elements in row-major order, unless the result has taken over its buffer.
pub fn write_dense<T: Plain>(input: &Input, results: &mut [MaybeUninit<T>]) {
    if !input.elements::<T>().is_empty() {
        place(input, [input.dims, input.strides], results, [&[], input.dims]);
    }
}

/// An operand's elements in row-major order.
pub fn dense_elements<'a, T: Plain>(input: &Input<'a>) -> Cow<'a, [T]> {
    if is_row_major(input) {
        return Cow::Borrowed(input.elements());
    }
    let len = input.dims.iter().product::<i64>() as usize;
    let mut elements = Vec::with_capacity(len);
    write_dense(input, &mut elements.spare_capacity_mut()[..len]);
    // SAFETY: every element was just written.
    unsafe { elements.set_len(len) };
    Cow::Owned(elements)
}

/// The elements of `x` in row-major order, as `dims`. Like MLX's own, this copy is the caller's to count.
fn copied(x: &Array, dims: &[i64]) -> Result<Array> {
    let dtype = x.dtype();
    let copy = || {
        Array::on_cpu_strided(&[x], dims, dtype, Buffer::Reused, move |inputs, output| {
            by_size!(dtype, write_dense(&inputs[0], output.elements()))
        })
    };
    counters::uncounted(|| counters::unallocated(copy))
}

pub fn row_major(x: &Array) -> Option<Result<Array>> {
    (x.size() >= LEAST_SIZE && x.may_need_a_copy()).then(|| copied(x, x.shape()))
}

/// A reshape that merges axes which a transpose has taken apart, and so cannot be a view.
pub fn reshape(x: &Array, dims: &[i64]) -> Option<Result<Array>> {
    let (stored, order) = x.untransposed();
    let order = order.filter(|_| x.size() >= LEAST_SIZE)?;
    let stored_strides = row_major_strides(stored.shape());
    let new_strides = row_major_strides(dims);
    let old_strides = row_major_strides(x.shape());
    let stored_stride = |axis: usize| stored_strides[order[axis] as usize];
    let is_torn = |(outer, inner): (usize, usize)| {
        let is_merged = !new_strides.contains(&old_strides[outer]);
        is_merged && stored_stride(outer) != stored_stride(inner) * x.shape()[inner]
    };
    let long_axes = x.shape().iter().positions(|&dim| dim > 1);
    long_axes.tuple_windows().any(is_torn).then(|| copied(x, dims))
}

fn write_joined<T: Plain>(parts: &[Input], axis: usize, dims: &[i64], results: &mut [MaybeUninit<T>]) {
    let mut corner = Shape::from_elem(0, dims.len());
    for part in parts {
        place(part, [part.dims, part.strides], results, [&corner, dims]);
        corner[axis] += part.dims[axis];
    }
}

pub fn join(parts: &[&Array], axis: usize) -> Option<Result<Array>> {
    let dtype: DType = parts.iter().map(|part| part.dtype()).all_equal_value().ok()?;
    if parts.iter().map(|part| part.size()).sum::<usize>() < LEAST_SIZE {
        return None;
    }
    let dims = parts[0].shape_with(axis, parts.iter().map(|part| part.shape()[axis]).sum());
    Some(Array::on_cpu_strided(parts, &dims.clone(), dtype, Buffer::Fresh, move |inputs, output| {
        by_size!(dtype, write_joined(inputs, axis, &dims, output.elements()))
    }))
}

fn write_padded<T: Plain>(inputs: &[Input], before: &[i64], whole: &[i64], results: &mut [MaybeUninit<T>]) {
    let [x, value] = inputs else { unreachable!("a pad has two operands") };
    let no_strides = Shape::from_elem(0, whole.len());
    // Each axis's two borders lie within what the earlier axes keep for `x`.
    let mut corner = no_strides.clone();
    let mut dims = Shape::from_slice(whole);
    for axis in 0..whole.len() {
        let end = before[axis] + x.dims[axis];
        for (start, len) in [(0, before[axis]), (end, whole[axis] - end)] {
            corner[axis] = start;
            dims[axis] = len;
            place(value, [&dims, &no_strides], results, [&corner, whole]);
        }
        corner[axis] = before[axis];
        dims[axis] = x.dims[axis];
    }
    place(x, [x.dims, x.strides], results, [before, whole]);
}

/// `x` with `before` elements of a scalar `value` in front of each axis, and as many after as make `dims`.
pub fn pad(x: &Array, value: &Array, before: &[i64], dims: &[i64]) -> Option<Result<Array>> {
    let dtype = x.dtype();
    if x.size() < LEAST_SIZE || value.dtype() != dtype {
        return None;
    }
    let before = Shape::from_slice(before);
    let whole = Shape::from_slice(dims);
    Some(Array::on_cpu_strided(&[x, value], dims, dtype, Buffer::Fresh, move |inputs, output| {
        by_size!(dtype, write_padded(inputs, &before, &whole, output.elements()))
    }))
}
