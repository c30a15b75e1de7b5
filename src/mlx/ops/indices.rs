//! Indices that are known to be in range. MLX checks none, so its gathers take only these unguarded.

use anyhow::{Result, ensure};

use crate::ir::DType;
use crate::ir::shape::Span;
use crate::mlx::{Array, fused};
use crate::sys::mlx::*;

/// Integers from zero up to, but not including, a bound. Every way to make them keeps to that.
#[derive(Clone)]
pub struct Indices {
    array: Array,
    bound: i64,
}

impl Indices {
    /// Any element that is out of range fails the run, with a message about `what`.
    pub fn checked(array: &Array, bound: i64, what: &str) -> Result<Self> {
        Ok(Self { array: array.within(0..=bound - 1, what)?, bound })
    }

    /// Any element that is out of range moves to the nearest one that is not.
    pub fn clamped(array: &Array, bound: i64) -> Result<Self> {
        ensure!(bound > 0 && array.dtype().is_int(), "{array} cannot index an axis of {bound}");
        let last = array.dtype().extremes().1.to_int().min((bound - 1).into());
        Ok(Self { array: array.clip(0, last as i64)?, bound })
    }

    /// Negative elements count from the bound, and those out of range become zero. Also returns which
    /// elements were in range, unless the host can tell that all were.
    pub fn wrapped_or_zero(array: &Array, bound: i64) -> Result<(Self, Option<Array>)> {
        let is_signed_index = matches!(array.dtype(), DType::I32 | DType::I64);
        ensure!(bound > 0 && is_signed_index, "{array} cannot index an axis of {bound}");
        if array.is_known_to(|index| (0..bound.into()).contains(&index)) {
            return Ok((Self { array: array.clone(), bound }, None));
        }
        let count = Array::scalar(array.dtype(), bound)?;
        let is_valid = fused([array, &count], |x| x[0].less(&x[1])?.and(x[0].greater_equal(x[1].neg()?)?))?;
        let array = fused([array, &count, &is_valid], |x| {
            x[0].add(&x[1])?.keep_where(&x[0].less(0)?, &x[0])?.keep_where(&x[2], 0)
        })?;
        Ok((Self { array, bound }, Some(is_valid)))
    }

    /// The order that sorts `axis` of `keys`, in the unsigned type that the gathered products take.
    pub fn sorting(keys: &Array, axis: i64) -> Result<Self> {
        Ok(Self { array: keys.argsort(axis)?.bitcast(DType::U32)?, bound: keys.dim(axis)? })
    }

    /// For the result of a kernel that keeps to the bound.
    pub(super) fn trusted(array: Array, bound: i64) -> Self {
        Self { array, bound }
    }

    pub fn array(&self) -> &Array {
        &self.array
    }

    /// The raw indices, if they fit an axis of size `dim`.
    pub(in crate::mlx) fn raw_for(&self, dim: i64) -> Result<mlx_array> {
        Ok(self.for_axis_of(dim)?.raw())
    }

    pub(super) fn for_axis_of(&self, dim: i64) -> Result<&Array> {
        ensure!(self.bound <= dim, "indices below {} do not fit an axis of {dim}", self.bound);
        Ok(&self.array)
    }

    pub fn reshape(&self, dims: &[i64]) -> Result<Self> {
        Ok(Self { array: self.array.reshape(dims)?, bound: self.bound })
    }

    pub fn slice_axis(&self, axis: i64, span: Span) -> Result<Self> {
        Ok(Self { array: self.array.slice_axis(axis, span)?, bound: self.bound })
    }

    /// Ours at `picks` of the first axis.
    pub fn take(&self, picks: &Self) -> Result<Self> {
        Ok(Self { array: self.array.take_rows(picks)?, bound: self.bound })
    }

    /// For each index, that of its block of `size`.
    pub fn blocks(&self, size: i64) -> Result<Self> {
        ensure!((1..=i32::MAX.into()).contains(&size), "{size} is not the size of a block");
        Ok(Self { array: self.array.div(size)?, bound: (self.bound + size - 1) / size })
    }
}

impl Array {
    /// Like [`Self::take`] on the first axis, with no guard to pay for.
    pub fn take_rows(&self, indices: &Indices) -> Result<Self> {
        self.take_unguarded(indices.for_axis_of(self.dim(0)?)?, 0)
    }

    /// Like [`Self::take_along`] on the last axis, with no guard to pay for.
    pub fn take_along_last(&self, indices: &Indices) -> Result<Self> {
        self.take_along_unguarded(indices.for_axis_of(self.dim(-1)?)?, self.rank() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::Tensor;
    use crate::mlx::{Device, on_owner};

    #[test]
    fn every_way_to_make_indices_keeps_them_below_their_bound() {
        let check = || {
            let mut random = fastrand::Rng::with_seed(7);
            for _ in 0..50 {
                let bound = random.i64(1..9);
                let numbers = Tensor::vector(DType::I64, (0..12).map(|_| random.i64(-20..20)));
                let array = Array::from_tensor(&numbers)?;
                let sorting = Indices::sorting(&array, 0)?;
                let clamped = Indices::clamped(&array, bound)?;
                let all = [
                    Indices::wrapped_or_zero(&array, bound)?.0,
                    sorting.blocks(bound)?,
                    clamped.take(&sorting)?,
                    sorting,
                    clamped,
                ];
                for indices in all {
                    let values = indices.array.read_back()?.ints();
                    assert!(values.iter().all(|value| (0..indices.bound).contains(value)), "{values:?}");
                    assert!(Array::table(indices.bound - 1, |at| at)?.take_rows(&indices).is_err());
                }
            }
            Ok(())
        };
        on_owner(Device::Cpu, check).unwrap();
    }
}
