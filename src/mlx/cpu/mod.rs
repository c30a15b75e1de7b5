//! Our own CPU kernels, for where MLX's are inexact or, on Linux, slow.

mod primitive;
mod quantized;
#[cfg(target_os = "linux")]
mod sgemm;
#[cfg(target_os = "linux")]
mod vectorized;

use anyhow::Result;
#[cfg(target_os = "linux")]
pub(super) use vectorized::gelu;

use super::Array;

#[cfg(not(target_os = "linux"))]
pub(super) fn gelu(_: &Array) -> Result<Option<Array>> {
    Ok(None)
}

impl Array {
    /// Applies `f` to each float64 element.
    pub(super) fn map_f64(&self, f: fn(f64) -> f64) -> Result<Self> {
        Self::on_cpu(&[self], self.shape(), self.dtype(), move |inputs, output| {
            for (result, &value) in output.elements::<f64>().iter_mut().zip(inputs[0].elements()) {
                result.write(f(value));
            }
        })
    }
}
