//! Determinants and distances.

use anyhow::{Result, bail, ensure};

use super::parameters::Extreme;
use crate::ir::DType;
use crate::ir::shape::Span;
use crate::mlx::backend::cpu;
use crate::mlx::{Array, Cost, Pieces, Reduction};

impl Array {
    /// By elimination, in at least float32, because MLX factors matrices only on the CPU.
    pub fn determinant(&self) -> Result<Self> {
        let mut x = self.widen()?;
        let (batch, side) = match self.shape() {
            [batch @ .., rows, columns] if rows == columns => (batch, *rows),
            _ => bail!("expected square matrices, got {self}"),
        };
        if let Some(fast) = cpu::determinant(&x)? {
            return Ok(fast);
        }
        let mut product = Self::full(&[batch, &[1, 1]].concat(), x.dtype(), 1)?;
        let steps = if self.size() == 0 { 0 } else { side };
        let mut pieces = Pieces::begin();
        // Each step takes the row with the largest first element out of the matrix, and clears that column.
        for left in (0..steps).rev() {
            if pieces.is_due() {
                pieces.settle(&[], &[&x, &product])?;
            }
            let first = Span::new(0, 1);
            let rest = Span::new(1, left);
            let best = x.slice_axis(-1, first)?.abs()?.index_of(Extreme::Largest, -2, false)?;
            let row = x.take_along(&best, -2)?;
            let pivot = row.slice_axis(-1, first)?;
            product = product.mul(pivot.keep_where(&best.equal(0)?, pivot.neg()?)?)?;

            let is_best = Self::table(left, |at| at + 1)?.unsqueeze(1)?.equal(best.cast(DType::I32)?)?;
            let others = x.slice_axis(-2, first)?.keep_where(&is_best, x.slice_axis(-2, rest)?)?;
            let factors = others.slice_axis(-1, first)?.div(pivot.keep_where(&pivot.not_equal(0)?, 1)?)?;
            x = others.slice_axis(-1, rest)?.sub(factors.mul(row.slice_axis(-1, rest)?)?)?;
        }
        product.reshape(batch)
    }

    /// From each of our rows to each of `vectors`. It subtracts, since a matrix product would lose short
    /// distances between distant points.
    pub fn squared_distances(&self, vectors: &Self) -> Result<Self> {
        ensure!(
            self.dims::<2>()?[1] == vectors.dims::<2>()?[1],
            "the rows of {self} and {vectors} differ in size"
        );
        if let Some(fast) = cpu::squared_distances(self, vectors)? {
            return Ok(fast);
        }
        Self::in_pieces(vectors.dim(0)?, Cost::scratch(2 * self.nbytes()), 1, |span| {
            self.unsqueeze(1)?.sub(vectors.slice_axis(0, span)?)?.square()?.reduce(
                Reduction::Sum,
                &[2],
                false,
            )
        })
    }

    /// The elements whose indices along axes `a` and `b` are equal, as a last axis in place of those two.
    pub fn diagonal(&self, a: usize, b: usize) -> Result<Self> {
        ensure!(a != b && self.shape()[a] == self.shape()[b], "axes {a} and {b} of {self} are not a square");
        let (stored, order) = self.untransposed();
        let in_memory = |axis: usize| order.map_or(axis, |order| order[axis] as usize);
        let stride = |axis| {
            stored.shape()[in_memory(axis) + 1..].iter().fold(1i64, |all, &dim| all.saturating_mul(dim))
        };
        let others = (0..self.rank()).filter(|axis| ![a, b].contains(axis));
        let axes = others.map(|axis| (self.shape()[axis], stride(axis)));
        let (dims, strides): (Vec<_>, Vec<_>) =
            axes.chain([(self.shape()[a], stride(a).saturating_add(stride(b)))]).unzip();
        Ok(stored.strided(&dims, &strides)?.with_lineage(|lineage| lineage.is_strided = true))
    }
}
