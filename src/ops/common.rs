//! What the operators of several families share.

use crate::ops::prelude::*;

pub const MICROSOFT: &str = "com.microsoft";
/// The domain of the nodes that the rewrites make.
pub const REWRITTEN: &str = "ort_mlx";

/// float32, float16 and bfloat16: MLX's fused calls have no float64.
pub const UP_TO_FLOAT32: Types = |dtype| dtype.is_float() && dtype != DType::F64;

pub fn unary(node: &mut Binder, types: Types, f: impl Fn(&Array) -> Result<Array> + 'static) -> Bound {
    let x = node.tensor(0, types)?;
    node.computes(move |frame| f(&frame[x]))
}

/// [`unary`] for operators that shape arithmetic uses.
pub fn unary_or_on_host(
    node: &mut Binder,
    types: Types,
    f: fn(&Array) -> Result<Array>,
    host: fn(Number) -> Number,
) -> Bound {
    let x = node.tensor(0, types)?;
    let dtype = node.output_dtype(0)?;
    let lowering = node.computes(move |frame| f(&frame[x]))?;
    Ok(lowering.or_on_host(move |frame| Tensor::zip([frame.host(x)], dtype, |[x]| Some(host(x)))))
}

/// A broadcasting operator that the host can evaluate too, unless `host` gives `None`.
pub fn binary(
    node: &mut Binder,
    types: Types,
    f: impl Fn(&Array, &Array) -> Result<Array> + 'static,
    host: impl Fn(Number, Number) -> Option<Number> + 'static,
) -> Bound {
    let a = node.tensor(0, types)?;
    let b = node.tensor(1, types)?;
    let dtype = node.output_dtype(0)?;
    let lowering = node.computes(move |frame| f(&frame[a], &frame[b]))?;
    Ok(lowering
        .or_on_host(move |frame| Tensor::zip([frame.host(a), frame.host(b)], dtype, |[a, b]| host(a, b))))
}

/// Two neighbouring inputs that come together or not at all.
pub fn optional_pair(node: &mut Binder, index: usize) -> Result<Option<[Operand<Array>; 2]>> {
    let pair =
        |node: &mut Binder| Ok([node.tensor(index, UP_TO_FLOAT32)?, node.tensor(index + 1, UP_TO_FLOAT32)?]);
    (node.has(index) || node.has(index + 1)).then(|| pair(node)).transpose()
}

/// An attribute that counts something.
pub fn positive(node: &mut Binder, name: &str) -> Result<i64> {
    let count = node.attr(name)?;
    ensure!((1..=i32::MAX.into()).contains(&count), "{name} = {count} is out of range");
    Ok(count)
}

/// Each run of equal items, with the index of its first and its length.
pub fn runs<T: PartialEq>(items: &[T]) -> impl Iterator<Item = (&T, i64, i64)> {
    items.chunk_by(T::eq).scan(0, |next, run| {
        *next += run.len() as i64;
        Some((&run[0], *next - run.len() as i64, run.len() as i64))
    })
}
