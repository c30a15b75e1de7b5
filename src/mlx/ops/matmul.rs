//! Matrix products, for floats and for integers.

use anyhow::{Result, ensure};

use crate::ir::shape::{self, Span};
use crate::mlx::backend::cpu;
use crate::mlx::backend::quirks;
use crate::mlx::runtime::counters;
use crate::mlx::{Array, Cost, Pieces, Reduction};
use crate::sys::mlx::*;

/// A product with fewer rows spends much of its time on reading the other matrix.
pub(super) const FEWEST_ROWS: i64 = 64;

/// Multiplies in float32 where half precision would be slower.
fn in_fast_type<const N: usize>(
    operands: [&Array; N],
    multiply: impl FnOnce([&Array; N]) -> Result<Array>,
) -> Result<Array> {
    if quirks::SLOW_HALF_MATMUL.is_present() && operands[0].dtype().is_half() && !cpu::is_packed(operands[1])
    {
        return Array::in_float32(operands, multiply);
    }
    multiply(operands)
}

impl Array {
    /// NumPy's `matmul`.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        let mismatch = || format!("cannot multiply {self} by {other}");
        ensure!(self.rank() > 0 && other.rank() > 0, mismatch());
        if other.rank() == 1 {
            return self.matmul(&other.unsqueeze(1)?)?.reshape(&self.shape()[..self.rank() - 1]);
        }
        if self.rank() == 1 {
            let dims = [&other.shape()[..other.rank() - 2], &[other.dim(-1)?]].concat();
            return self.unsqueeze(0)?.matmul(other)?.reshape(&dims);
        }
        ensure!(self.dim(-1)? == other.dim(-2)?, mismatch());
        if let Some(fast) = cpu::wide_product(self, other)? {
            return Ok(fast);
        }
        if self.dtype().is_float() && self.size() > 0 && other.size() > 0 {
            let terms = self.dim(-1)? as usize;
            let is_dot_product = self.size() == terms && other.size() == terms;
            if is_dot_product && quirks::ALIGNED_LOADS.is_present() {
                let a = self.with_aligned_loads()?;
                let b = other.with_aligned_loads()?;
                return kernel!(mlx_matmul(a.raw(), b.raw()));
            }
            return in_fast_type([self, other], |[a, b]| {
                a.by_rows(b.dim(-1)?, |a, _| {
                    cpu::matmul(a, b, 1.0, None)?.map_or_else(|| kernel!(mlx_matmul(a.raw(), b.raw())), Ok)
                })
            });
        }

        // MLX multiplies only floats, so integers are summed a block of terms at a time.
        let mut dims =
            shape::broadcast(&self.shape()[..self.rank() - 2], &other.shape()[..other.rank() - 2])?;
        dims.extend([self.dim(-2)?, other.dim(-1)?]);
        let mut sum = Self::full(&dims, self.dtype(), 0)?;
        let terms = self.dim(-1)?;
        let rows = self.unsqueeze(-1)?;
        let columns = other.unsqueeze(-3)?;
        let mut pieces = Pieces::begin();
        for span in Pieces::spans(terms, Cost::scratch(sum.nbytes())) {
            if span.start > 0 {
                pieces.settle(&[], &[&sum])?;
            }
            let products = rows.slice_axis(-2, span)?.mul(columns.slice_axis(-2, span)?)?;
            sum = sum.add(products.reduce(Reduction::Sum, &[-2], false)?)?;
        }
        Ok(sum)
    }

    /// `alpha * self @ other + beta * addend`, in one kernel where the shapes allow.
    pub fn matmul_add(&self, other: &Self, addend: &Self, alpha: f32, beta: f32) -> Result<Self> {
        let plain = self.rank() >= 2 && other.rank() == 2 && self.size() > 0 && other.size() > 0;
        if plain && self.dtype().is_float() && self.dim(-1)? == other.dim(0)? {
            let dims = [&self.shape()[..self.rank() - 1], &[other.dim(1)?]].concat();
            // With more than two axes MLX folds the rows, which only a plain vector survives.
            let is_row = addend.size() == 1 || addend.shape().last() == Some(&(addend.size() as i64));
            let fits = *shape::broadcast(&dims, addend.shape())? == *dims && (is_row || self.rank() == 2);
            if fits && !quirks::ADDMM_COLUMN_STRIDE.needs_detour(!is_row && other.dim(1)? == 1) {
                let addend = if is_row { addend.reshape(&[-1])? } else { addend.clone() };
                return self.addmm(other, &addend, alpha, beta);
            }
        }
        self.matmul(other)?.scale(alpha)?.add(addend.scale(beta)?)
    }

    /// `alpha * self @ other`, scaled before a half-precision product could overflow.
    pub fn matmul_scaled(&self, other: &Self, alpha: f32) -> Result<Self> {
        let plain = self.rank() >= 2 && other.rank() >= 2 && self.size() > 0 && other.size() > 0;
        if alpha == 1.0 {
            self.matmul(other)
        } else if plain && self.dtype().is_float() && self.dim(-1)? == other.dim(-2)? {
            self.addmm(other, &Self::full(&[1], self.dtype(), 0)?, alpha, 0.0)
        } else {
            Self::in_float32([self, other], |[a, b]| a.matmul(b)?.scale(alpha))
        }
    }

    fn addmm(&self, other: &Self, addend: &Self, alpha: f32, beta: f32) -> Result<Self> {
        in_fast_type([self, other, addend], |[a, b, c]| {
            a.by_rows(b.dim(-1)?, |a, rows| {
                let c = if c.rank() == 2 && c.dim(0)? > 1 { &c.slice_axis(0, rows)? } else { c };
                if let Some(fast) = cpu::matmul(a, b, alpha, Some((c, beta)))? {
                    return Ok(fast);
                }
                kernel!(mlx_addmm(c.raw(), a.raw(), b.raw(), alpha, beta))
            })
        })
    }

    /// Joins what `multiply` gives for some of our rows at a time, in a product with this many `columns`.
    pub(in crate::mlx) fn by_rows(
        &self,
        columns: i64,
        multiply: impl Fn(&Self, Span) -> Result<Self>,
    ) -> Result<Self> {
        let rows = self.dim(-2)?;
        let for_each_row = (2 * self.size() / rows.max(1) as usize).saturating_mul(columns as usize);
        let batch = self.size() as i64 / (rows * self.dim(-1)?).max(1);
        let cost =
            Cost { scratch_bytes: 0, operations: for_each_row as u64, fewest: FEWEST_ROWS / batch.max(1) };
        Self::in_pieces(rows, cost, -2, |span| {
            counters::performs(for_each_row, span.len as usize);
            let part = self.slice_axis(-2, span)?;
            if batch > 1 && part.may_need_a_copy() {
                // MLX merges the batch with the rows.
                counters::allocates(part.nbytes());
            }
            multiply(&part, span)
        })
    }

    /// Multiplies by a factor that is often one. Integers truncate.
    pub fn scale(&self, factor: f32) -> Result<Self> {
        if factor == 1.0 {
            Ok(self.clone())
        } else if self.dtype().is_float() || factor.fract() == 0.0 {
            self.mul(factor)
        } else {
            self.cast(Self::widest_float())?.mul(factor)?.cast(self.dtype())
        }
    }
}
