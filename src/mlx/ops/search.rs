//! Looking values up among sorted keys.

use anyhow::{Result, ensure};

use crate::ir::DType;
use crate::mlx::{Array, fused};
use crate::sys::mlx::*;

impl Array {
    /// For each element, the entry of `values` beside the equal one of `keys`, or else their one extra,
    /// last entry. The keys ascend, with NaN last, and NaN equals NaN.
    pub fn map_keys(&self, keys: &Self, values: &Self) -> Result<Self> {
        let [count] = keys.dims()?;
        ensure!(values.shape() == [count + 1], "the values {values} do not fit the keys {keys}");
        if self.size() == 0 || count == 0 {
            return values.pick(0, 1, |_| count)?.reshape(&[])?.broadcast_to(self.shape());
        }
        let nearest = kernel!(mlx_searchsorted(keys.raw(), self.raw(), c"left".as_ptr()))?;
        let nearest = nearest.bitcast(DType::I32)?.minimum(count - 1)?;
        let key = kernel!(mlx_take(keys.raw(), nearest.raw()))?;
        let found = fused([self, &key, &nearest], |x| {
            let both_nan = x[0].not_equal(&x[0])?.and(x[1].not_equal(&x[1])?)?;
            x[2].keep_where(&x[0].equal(&x[1])?.or(both_nan)?, -1)
        })?;
        kernel!(mlx_take(values.raw(), found.raw()))
    }
}
