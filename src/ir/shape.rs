//! Arithmetic on shapes and axes, shared by host tensors and MLX arrays.

use anyhow::{Context, Result, bail, ensure};
use smallvec::SmallVec;

pub type Shape = SmallVec<[i64; 6]>;

/// The number of elements, or an error if a dimension is negative or the product overflows.
pub fn element_count(shape: &[i64]) -> Result<usize> {
    ensure!(shape.iter().all(|&dim| dim >= 0), "shape {shape:?} has a negative dimension");
    if shape.contains(&0) {
        return Ok(0);
    }
    let count = shape.iter().try_fold(1i64, |count, &dim| count.checked_mul(dim));
    Ok(count.with_context(|| format!("shape {shape:?} has too many elements"))? as usize)
}

/// An axis as ONNX writes it, where -1 is the last, as an index.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    ensure!((-rank..rank).contains(&axis), "axis {axis} is out of range for rank {rank}");
    Ok(axis.rem_euclid(rank) as usize)
}

/// Several distinct axes as indices, in the order given.
pub fn axes(axes: &[i64], rank: usize) -> Result<SmallVec<[usize; 6]>> {
    let mut indices = SmallVec::new();
    for &given in axes {
        let index = axis(given, rank)?;
        ensure!(!indices.contains(&index), "axes {axes:?} name an axis twice");
        indices.push(index);
    }
    Ok(indices)
}

/// NumPy's broadcast of two shapes.
pub fn broadcast(a: &[i64], b: &[i64]) -> Result<Shape> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Shape::from_slice(long);
    for (dim, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *dim == 1 {
            *dim = other;
        } else if other != 1 && other != *dim {
            bail!("shapes {a:?} and {b:?} do not broadcast");
        }
    }
    Ok(shape)
}

/// `target` with its one -1, if any, replaced so that it holds as many elements as `source`.
pub fn reshaped(source: &[i64], target: &[i64]) -> Result<Shape> {
    let count = element_count(source)?;
    let mut shape = Shape::from_slice(target);
    if let Some(open) = shape.iter().position(|&dim| dim == -1) {
        shape[open] = 1;
        shape[open] = count.checked_div(element_count(&shape)?).map_or(-1, |dim| dim as i64);
    }
    ensure!(element_count(&shape).ok() == Some(count), "cannot reshape {source:?} to {target:?}");
    Ok(shape)
}

/// The elements `start`, `start + step`, ... of one axis, `len` in all.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub start: i64,
    pub len: i64,
    pub step: i64,
}

impl Span {
    pub fn new(start: i64, len: i64) -> Self {
        Self { start, len, step: 1 }
    }

    pub fn whole(shape: &[i64]) -> SmallVec<[Self; 6]> {
        shape.iter().map(|&dim| Self::new(0, dim)).collect()
    }

    /// Whether every element lies within an axis of this size.
    pub fn fits(self, dim: i64) -> bool {
        let last = i128::from(self.start) + (i128::from(self.len) - 1) * i128::from(self.step);
        self.len == 0 || self.len > 0 && (0..dim).contains(&self.start) && (0..dim.into()).contains(&last)
    }
}
