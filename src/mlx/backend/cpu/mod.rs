//! Our own CPU kernels, for where MLX's are inexact or, on Linux, slow.

#[cfg(target_os = "linux")]
mod linux;
mod primitive;

use anyhow::Result;

use crate::mlx::ops::parameters::{Binary, Unary};
use crate::mlx::{Array, Mask, QuantizedMatrix, Reduction, Window};

/// Functions that give `None` where the stock kernel stays. Their callers have checked the operands.
macro_rules! replacements {
    ($($module:ident::$name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
        pub(in crate::mlx) fn $name($($argument: $type),*) -> Result<Option<Array>> {
            #[cfg(target_os = "linux")]
            if super::quirks::SCALAR_KERNELS.is_present()
                && let Some(result) = linux::$module::$name($($argument),*)
            {
                super::quirks::SCALAR_KERNELS.note_detour();
                return result.map(Some);
            }
            Ok(None)
        }
    )*};
}

replacements! {
    attention::attend(operands: [&Array; 3], scale: f32, mask: Mask, sinks: Option<&Array>);
    conv::conv(x: &Array, weights: &Array, windows: &[Window], dims: &[i64]);
    elementwise::unary(function: Unary, x: &Array);
    elementwise::binary(function: Binary, a: &Array, b: &Array);
    elementwise::cast(x: &Array, dtype: crate::ir::DType);
    elementwise::select(condition: &Array, a: &Array, b: &Array);
    elementwise::gelu(x: &Array);
    elementwise::gated_silu(gate: &Array, value: &Array);
    elementwise::leaky_relu(x: &Array, alpha: f32);
    matmul::matmul(a: &Array, b: &Array, alpha: f32, addend: Option<(&Array, f32)>);
    quantized::quantized_matmul(x: &Array, weights: &QuantizedMatrix, group: i64);
    reduce::reduce(x: &Array, reduction: Reduction, axes: &[usize], dims: &[i64]);
    rows::softmax(x: &Array);
    rows::layer_norm(x: &Array, gain: Option<&Array>, bias: Option<&Array>, epsilon: f32);
    rows::rms_norm(x: &Array, gain: Option<&Array>, epsilon: f32);
    rows::rope(x: &Array, periods: &Array, interleaved: bool, first: &Array);
}

impl Array {
    /// Applies `f` to each float64 element.
    pub(in crate::mlx) fn map_f64(&self, f: fn(f64) -> f64) -> Result<Self> {
        Self::on_cpu(&[self], self.shape(), self.dtype(), move |inputs, output| {
            for (result, &value) in output.elements::<f64>().iter_mut().zip(inputs[0].elements()) {
                result.write(f(value));
            }
        })
    }
}
