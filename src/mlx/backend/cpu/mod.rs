//! Our own CPU kernels, for where MLX's are inexact or, on Linux, slow.

#[cfg(target_os = "linux")]
mod linux;
mod primitive;

use anyhow::Result;

use crate::mlx::ops::parameters::{Binary, BlockFormat, Int8Panels, Unary};
use crate::mlx::{Array, Mask, QuantizedMatrix, Reduction, Window};

/// Functions that give `None` where the stock kernel stays. Their callers have checked the operands.
macro_rules! replacements {
    ($($($module:ident).+::$name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
        pub(in crate::mlx) fn $name($($argument: $type),*) -> Result<Option<Array>> {
            #[cfg(target_os = "linux")]
            if super::quirks::SCALAR_KERNELS.is_present()
                && let Some(result) = linux::$($module)::+::$name($($argument),*)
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
    formula::unary(function: Unary, x: &Array);
    formula::binary(function: Binary, a: &Array, b: &Array);
    formula::cast(x: &Array, dtype: crate::ir::DType);
    formula::select(condition: &Array, a: &Array, b: &Array);
    formula::gelu(x: &Array);
    formula::leaky_relu(x: &Array, slope: &Array);
    formula::saturate(x: &Array, zero: &Array, to: crate::ir::DType);
    panels.blocks::pack_blocks(parts: &[&Array], format: BlockFormat);
    panels.blocks::block_matmul(x: &Array, panels: &Array, format: BlockFormat, outputs: i64);
    panels.floats::conv(x: &Array, weights: &Array, windows: &[Window], dims: &[i64]);
    panels.floats::pack(weights: &Array, groups: i64);
    panels.floats::packed(panels: &Array, dims: &[i64], groups: i64);
    panels.int8::pack_int8(weights: &Array, groups: i64);
    panels.int8::int8_conv(x: &Array, zeros: &Array, weights: &Int8Panels, windows: &[Window], dims: &[i64]);
    matmul::matmul(a: &Array, b: &Array, alpha: f32, addend: Option<(&Array, f32)>);
    quantized::quantized_matmul(x: &Array, weights: &QuantizedMatrix, group: i64);
    quantized::gathered_matmul(x: &Array, weights: &QuantizedMatrix, group: i64, picks: &Array);
    algebra::determinant(x: &Array);
    algebra::squared_distances(x: &Array, vectors: &Array);
    algebra::wide_product(a: &Array, b: &Array);
    copy::row_major(x: &Array);
    copy::reshape(x: &Array, dims: &[i64]);
    copy::join(parts: &[&Array], axis: usize);
    copy::pad(x: &Array, value: &Array, before: &[i64], dims: &[i64]);
    gather::gather(x: &Array, indices: &[Array], dims: &[i64]);
    gather::scatter(x: &Array, indices: &[Array], dims: &[i64], updates: &Array, reduction: Option<Reduction>);
    gather::take(x: &Array, indices: &Array, axis: usize);
    gather::take_along(x: &Array, indices: &Array, axis: usize);
    linear_attention::attend_linearly(operands: [&Array; 4], gates: [Option<&Array>; 2], scale: f32);
    lookup::find_keys(x: &Array, keys: &Array);
    lookup::leaves(trees: &crate::mlx::DecisionTrees, x: &Array);
    pool::places_of_maxima(x: &Array, maxima: &Array, windows: &[Window]);
    pool::pool(x: &Array, windows: &[Window], counts: &[i64], reduction: Reduction, fill: &Array);
    recurrent::recur(layer: &crate::mlx::RecurrentLayer, extras: crate::mlx::CellExtras);
    resample::resample(x: &Array, axis: usize, len: i64, sources: &[u32], weights: &[f32]);
    resample::sample(rows: &Array, index: &Array, weights: Option<&Array>, reduction: Reduction);
    sort::index_of(x: &Array, extreme: crate::mlx::Extreme, axis: usize);
    sort::top(x: &Array, extreme: crate::mlx::Extreme, count: i64, axis: usize);
    reduce::reduce(x: &Array, reduction: Reduction, axes: &[usize], dims: &[i64]);
    rows::log_softmax(x: &Array);
    rows::rotate(x: &Array, tables: [&Array; 2], pairs: i64, interleaved: bool);
    rows::softmax(x: &Array);
    rows::layer_norm(x: &Array, gain: Option<&Array>, bias: Option<&Array>, epsilon: f32);
    rows::rms_norm(x: &Array, gain: Option<&Array>, epsilon: f32);
    rows::rope(x: &Array, periods: &Array, interleaved: bool, first: &Array);
}

/// Whether [`conv`] takes these operands.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub(in crate::mlx) fn convolves(x: &Array, weights: &Array) -> bool {
    #[cfg(target_os = "linux")]
    if super::quirks::SCALAR_KERNELS.is_present() {
        return linux::panels::floats::takes(x, weights);
    }
    false
}

/// Whether [`attend`] takes ordinary operands.
pub(in crate::mlx) fn attends() -> bool {
    cfg!(target_os = "linux") && super::quirks::SCALAR_KERNELS.is_present()
}

/// Whether [`matmul`] reads this right operand from panels, in its own type.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub(in crate::mlx) fn is_packed(matrix: &Array) -> bool {
    #[cfg(target_os = "linux")]
    return linux::matmul::panels_of(matrix).is_some();
    #[cfg(not(target_os = "linux"))]
    false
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
