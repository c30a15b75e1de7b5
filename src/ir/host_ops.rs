//! The few operations on host tensors that shape arithmetic needs.

use anyhow::{Result, ensure};

use super::shape::{self, Shape, Span};
use super::{DType, Number, Tensor};

impl Tensor {
    /// A tensor of `shape` whose element at each index is ours at `source(index)`.
    fn select(&self, shape: &[i64], source: impl Fn(&[i64]) -> Shape) -> Result<Self> {
        let count = shape::element_count(shape)?;
        ensure!(count <= Self::SMALL, "too large for the host");
        let mut bytes = Vec::new();
        let mut index = Shape::from_slice(shape);
        for mut rest in 0..count as i64 {
            for (position, dim) in index.iter_mut().zip(shape).rev() {
                *position = rest % dim;
                rest /= dim;
            }
            let flat = source(&index).iter().zip(self.shape()).fold(0, |flat, (at, dim)| flat * dim + at);
            bytes.extend_from_slice(
                &self.bytes()[flat as usize * self.dtype().size()..][..self.dtype().size()],
            );
        }
        Self::from_bytes(self.dtype(), shape, bytes)
    }

    pub fn broadcast_to(&self, target: &[i64]) -> Result<Self> {
        if *self.shape() == *target {
            return Ok(self.clone());
        }
        ensure!(*shape::broadcast(self.shape(), target)? == *target, "cannot broadcast to {target:?}");
        self.select(target, |index| {
            let ours = &index[target.len() - self.shape().len()..];
            ours.iter().zip(self.shape()).map(|(at, dim)| at % dim).collect()
        })
    }

    pub fn transpose(&self, order: &[i64]) -> Result<Self> {
        let order = shape::axes(order, self.shape().len())?;
        ensure!(order.len() == self.shape().len(), "the permutation misses an axis");
        if order.is_sorted() {
            return Ok(self.clone());
        }
        self.select(&order.iter().map(|&axis| self.shape()[axis]).collect::<Shape>(), |index| {
            let mut source = Shape::from_slice(self.shape());
            order.iter().zip(index).for_each(|(&axis, &at)| source[axis] = at);
            source
        })
    }

    /// One entry of the first axis, which must have it.
    pub fn row(&self, index: usize) -> Result<Self> {
        let length = self.bytes().len() / self.shape()[0] as usize;
        Self::from_bytes(self.dtype(), &self.shape()[1..], self.bytes()[index * length..][..length].to_vec())
    }

    pub fn slice(&self, spans: &[Span]) -> Result<Self> {
        self.select(&spans.iter().map(|span| span.len).collect::<Shape>(), |index| {
            spans.iter().zip(index).map(|(span, at)| span.start + at * span.step).collect()
        })
    }

    pub fn take(&self, indices: &Self, axis: i64) -> Result<Self> {
        let axis = shape::axis(axis, self.shape().len())?;
        let picks = indices.ints();
        let dim = self.shape()[axis];
        ensure!(picks.iter().all(|pick| (-dim..dim).contains(pick)), "an index is out of range");
        let before = &self.shape()[..axis];
        let after = &self.shape()[axis + 1..];
        let flat = self.select(&[before, &[picks.len() as i64], after].concat(), |index| {
            let mut source = Shape::from_slice(index);
            source[axis] = picks[index[axis] as usize].rem_euclid(dim);
            source
        })?;
        flat.reshape(&[before, indices.shape(), after].concat())
    }

    pub fn concat(parts: &[&Self], axis: i64) -> Result<Self> {
        let mut shape = Shape::from_slice(parts[0].shape());
        let axis = shape::axis(axis, shape.len())?;
        let agrees = |part: &&Self| {
            let mut dims = part.shape().iter().zip(&shape).enumerate();
            part.shape().len() == shape.len() && dims.all(|(index, (a, b))| index == axis || a == b)
        };
        ensure!(parts.iter().all(agrees), "the shapes differ");
        shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
        let rows = shape::element_count(&shape[..axis])?;
        ensure!(rows <= Self::SMALL, "too large for the host");
        let pieces = (0..rows).flat_map(|row| {
            parts.iter().flat_map(move |part| {
                &part.bytes()[row * part.bytes().len() / rows..][..part.bytes().len() / rows]
            })
        });
        Self::from_bytes(parts[0].dtype(), &shape, pieces.copied().collect())
    }

    /// Applies `f` across broadcast operands. `None` if it is for any element, or if shapes disagree.
    pub fn zip<const N: usize>(
        operands: [&Self; N],
        dtype: DType,
        f: impl Fn([Number; N]) -> Option<Number>,
    ) -> Option<Self> {
        let shape =
            operands.iter().try_fold(Shape::new(), |all, one| shape::broadcast(&all, one.shape())).ok()?;
        let count = shape::element_count(&shape).ok()?;
        // Only an operand that is neither whole nor a single element needs laying out.
        let spread = |one: &Self| (![1, count].contains(&one.size())).then(|| one.broadcast_to(&shape));
        let spread = operands.map(spread);
        let mut full = operands;
        for (operand, spread) in full.iter_mut().zip(&spread) {
            if let Some(spread) = spread {
                *operand = spread.as_ref().ok()?;
            }
        }
        let mut bytes = Vec::with_capacity(count * dtype.size());
        for at in 0..count {
            let element = |one: &Self| {
                let size = one.dtype().size();
                one.dtype().decode(&one.bytes()[at % one.size() * size..][..size])
            };
            dtype.encode(f(full.map(element))?, &mut bytes);
        }
        Self::from_bytes(dtype, &shape, bytes).ok()
    }
}
