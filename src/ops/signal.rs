//! Fourier transforms, and the windows and filter banks that go with them.

use std::f64::consts::TAU;

use crate::mlx::Window;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("DFT", 17.., dft).limits("No float64"),
    op("STFT", 17.., stft).limits("No float64"),
    op("HannWindow", 17.., |node| cosine_window(node, [0.5, 0.5, 0.0])),
    op("BlackmanWindow", 17.., |node| cosine_window(node, [0.42, 0.5, 0.08])),
    op("HammingWindow", 17.., |node| {
        if node.version() < 29 {
            return cosine_window(node, [25.0 / 46.0, 21.0 / 46.0, 0.0]);
        }
        let alpha: f32 = node.attr_or("alpha", 0.54)?;
        let beta: f32 = node.attr_or("beta", 0.46)?;
        cosine_window(node, [alpha.into(), beta.into(), 0.0])
    }),
    op("MelWeightMatrix", 17.., mel_weight_matrix).limits("At most 2^20 mel bins"),
];

/// MLX transforms in float32 alone.
const TRANSFORMED: Types = |dtype| dtype.is_float() && dtype != DType::F64;

fn only<T: Copy>(values: &[T], name: &str) -> Result<T> {
    ensure!(values.len() == 1, "{name} is not a single value");
    Ok(values[0])
}

/// Exporters write a phase as `atan(imaginary / real)`, which is NaN for a bin that cancels exactly.
/// Unless the length is a power of two, the CPU provider leaves rounding noise in such bins, and
/// vocoders rely on it. The least normal number stands in for that noise.
fn spectrum(signal: &Array, length: i64, one_sided: bool) -> Result<Array> {
    let exact = signal.fourier(length, false, one_sided)?;
    if length.count_ones() == 1 {
        return Ok(exact);
    }
    exact.add(Array::from_tensor(&Tensor::vector(DType::F32, [0.0, f32::MIN_POSITIVE]))?)
}

fn dft(node: &mut Binder) -> Bound {
    let x = node.tensor(0, TRANSFORMED)?;
    let length = node.optional_ints(1)?;
    let axis = node.optional_ints(2)?;
    let default_axis = if node.version() < 20 { node.attr_or("axis", 1)? } else { -2 };
    let inverse = node.attr_or("inverse", false)?;
    let one_sided = node.attr_or("onesided", false)?;
    node.computes(move |frame| {
        let x = &frame[x];
        let axis = x.axis(frame.get(axis).map_or(Ok(default_axis), |axis| only(axis, "axis"))?)?;
        ensure!(axis + 1 < x.rank(), "the last axis holds real and imaginary parts, not a signal");
        let samples = x.shape()[axis];
        let whole = if inverse && one_sided { 2 * (samples - 1) } else { samples };
        let length = frame.get(length).map_or(Ok(whole), |length| only(length, "dft_length"))?;
        let x = x.move_axis(axis as i64, -2)?;
        let y = if inverse { x.fourier(length, true, one_sided) } else { spectrum(&x, length, one_sided) };
        y?.move_axis(-2, axis as i64)
    })
}

fn stft(node: &mut Binder) -> Bound {
    let signal = node.tensor(0, TRANSFORMED)?;
    let step = node.ints(1)?;
    let taper = node.optional_tensor(2, TRANSFORMED)?;
    let length = node.optional_ints(3)?;
    let one_sided = node.attr_or("onesided", true)?;
    node.computes(move |frame| {
        // PyTorch exports a real signal without its last axis.
        let signal = &frame[signal];
        let signal = if signal.rank() == 2 { signal.unsqueeze(-1)? } else { signal.clone() };
        let [_, samples, _] = signal.dims()?;
        let taper = frame.get(taper);
        let implied = taper.map_or(Ok([samples]), Array::dims)?[0];
        let size = frame.get(length).map_or(Ok(implied), |length| only(length, "frame_length"))?;
        ensure!(taper.is_none() || size == implied, "the window does not have frame_length = {size} values");
        let stride = only(&frame[step], "frame_step")?.min(samples.max(1));
        let frames =
            signal.widen()?.windows(&[Window { size, stride, dilation: 1, before: 0, after: 0 }], 0)?;
        let taper = taper.map(|taper| taper.unsqueeze(-1)).transpose()?;
        spectrum(&frames.affine(taper.as_ref(), None)?, size, one_sided)
    })
}

/// The type to compute a table in, which `output_datatype` then only casts.
fn table_dtype(node: &mut Binder) -> Result<DType> {
    Ok(if node.attr_or("output_datatype", DType::F32)? == DType::F64 { DType::F64 } else { DType::F32 })
}

fn cosine_window(node: &mut Binder, [level, first, second]: [f64; 3]) -> Bound {
    let size = node.ints(0)?;
    let periodic = node.attr_or("periodic", true)?;
    let dtype = table_dtype(node)?;
    node.computes(move |frame| {
        let size = only(&frame[size], "size")?;
        ensure!(size >= 0, "size {size} is negative");
        let angles = Array::iota(size, dtype)?.mul(TAU / (size - i64::from(!periodic)) as f64)?;
        let window = angles.cos()?.mul(-first)?.add(level)?;
        if second == 0.0 { Ok(window) } else { window.add(angles.mul(2)?.cos()?.mul(second)?) }
    })
}

fn mel_weight_matrix(node: &mut Binder) -> Bound {
    let bands = node.ints(0)?;
    let length = node.ints(1)?;
    let rate = node.ints(2)?;
    let low = node.floats(3)?;
    let high = node.floats(4)?;
    let dtype = table_dtype(node)?;
    node.computes(move |frame| {
        let bands = only(&frame[bands], "num_mel_bins")?;
        let length = only(&frame[length], "dft_length")?;
        let low = only(&frame[low], "lower_edge_hertz")?;
        let high = only(&frame[high], "upper_edge_hertz")?;
        let rate = only(&frame[rate], "sample_rate")?;
        let bins = length / 2 + 1;
        ensure!((0..=1 << 20).contains(&bands), "num_mel_bins = {bands} is out of range");
        ensure!(length >= 0 && rate > 0, "dft_length = {length} or sample_rate = {rate} is out of range");
        let bin = |hertz: f64| ((length as f64 + 1.0) * hertz / rate as f64).floor();
        ensure!(
            low <= high && bin(low) >= 0.0 && bin(high) < bins as f64,
            "{low} to {high} Hz is not within the spectrum"
        );
        let mel = |hertz: f64| 2595.0 * (1.0 + hertz / 700.0).log10();
        let step = (mel(high) - mel(low)) / (bands + 2) as f64;
        let edge = |index| bin(700.0 * (10f64.powf((mel(low) + step * index as f64) / 2595.0) - 1.0));
        let edges = Array::from_tensor(&Tensor::vector(dtype, (0..bands + 2).map(edge)))?;
        let [left, peak, right] = [0, 1, 2].map(|first| edges.slice_axis(0, Span::new(first, bands)));
        let peak = peak?;
        let places = Array::iota(bins, dtype)?.unsqueeze(1)?;
        let slope = |width: Array, distance: Array| {
            let width = width.maximum(1)?;
            width.sub(distance)?.div(&width)
        };
        let rising = slope(peak.sub(left?)?, peak.sub(&places)?)?;
        rising.minimum(slope(right?.sub(&peak)?, places.sub(&peak)?)?)?.maximum(0)
    })
}
