//! Checks on element values that MLX would otherwise crash on.

use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use crate::ir::{DType, Number};
use crate::mlx::runtime::work::Check;
use crate::mlx::runtime::{eval, state};
use crate::mlx::{Array, Reduction};

/// The host looks through this many flags faster than a kernel that reduces them is launched.
const MOST_FLAGS: usize = 4096;

/// The least and the greatest integer. Indices can be as many as the data, so this avoids [`Number`].
fn extremes<const N: usize, T: Copy + Ord + Into<i128>>(
    bytes: &[u8],
    decode: impl Fn([u8; N]) -> T,
) -> Option<(i128, i128)> {
    let mut values = bytes.as_chunks().0.iter().map(|&element| decode(element));
    let first = values.next()?;
    let (least, most) =
        values.fold((first, first), |(least, most), value| (least.min(value), most.max(value)));
    Some((least.into(), most.into()))
}

impl Check {
    /// Call it once `failed` has been evaluated.
    pub fn verdict(&self) -> Result<()> {
        if self.failed.to_tensor()?.bytes().iter().all(|&flag| flag == 0) {
            return Ok(());
        }
        // The flag means nothing if the device failed, which it may not have said yet.
        eval::synchronize()?;
        bail!("{}", self.message)
    }
}

impl Array {
    /// Fails the run with `message` if any element is true, without waiting for the device.
    pub fn fail_if_any(&self, message: impl Into<String>) -> Result<()> {
        let flags =
            if self.size() > MOST_FLAGS { &self.reduce_all(Reduction::Max)? } else { self.untransposed().0 };
        let check = Check { failed: flags.contiguous()?, message: message.into() };
        state::with(|state| state.work.checks.push(check));
        Ok(())
    }

    /// Whether the host can tell, without evaluating, that every integer element passes `test`.
    pub(in crate::mlx) fn is_known_to(&self, test: impl Fn(i128) -> bool) -> bool {
        let source = self.lineage().drawn_from.as_ref().unwrap_or(self);
        source.host_numbers().is_some_and(|mut numbers| numbers.all(|number| test(number.to_int())))
    }

    /// Bounds on the integer elements, if the host can tell without evaluating.
    pub(in crate::mlx) fn known_extremes(&self) -> Option<(i128, i128)> {
        let source = self.lineage().drawn_from.as_ref().unwrap_or(self);
        *source.lineage().extremes.get_or_init(|| match source.dtype() {
            DType::I32 => extremes(source.host_bytes()?, i32::from_le_bytes),
            DType::I64 => extremes(source.host_bytes()?, i64::from_le_bytes),
            _ => source.host_numbers()?.map(Number::to_int).minmax().into_option(),
        })
    }

    /// Integers that are safe to use as `what`: any outside `range` fails the run.
    pub fn within(&self, range: RangeInclusive<i64>, what: &str) -> Result<Self> {
        let low = i128::from(*range.start());
        let high = i128::from(*range.end());
        let allowed = |value| (low..=high).contains(&value);
        if self.size() == 0
            || self.known_extremes().is_some_and(|(least, most)| allowed(least) && allowed(most))
        {
            return Ok(self.clone());
        }
        let mut known = self.host_numbers().into_iter().flatten().map(|number| number.to_int());
        if let Some(value) = known.find(|&value| !allowed(value)) {
            bail!("{what} {value} is outside [{low}, {high}]");
        }
        let message = format!("an {what} is outside [{low}, {high}]");
        let (least, most) = self.dtype().extremes();
        let low = low.max(least.to_int());
        let high = high.min(most.to_int());
        ensure!(low <= high, message);
        let clamped = self.maximum(low as i64)?.minimum(high as i64)?;
        clamped.not_equal(self)?.fail_if_any(message)?;
        Ok(clamped)
    }
}
