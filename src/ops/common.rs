//! What the operators of several families share.

use crate::ops::prelude::*;

pub const MICROSOFT: &str = "com.microsoft";

/// float32, float16 and bfloat16: MLX's fused calls have no float64.
pub const UP_TO_FLOAT32: Types = |dtype| dtype.is_float() && dtype != DType::F64;

/// An attribute that counts something.
pub fn positive(node: &mut Binder, name: &str) -> Result<i64> {
    let count = node.attr(name)?;
    ensure!((1..=i32::MAX.into()).contains(&count), "{name} = {count} is out of range");
    Ok(count)
}

/// `[batch, length, heads * size]` as `[batch, heads, length, size]`.
pub fn split_heads(x: &Array, heads: i64) -> Result<Array> {
    let [batch, length, width] = x.dims()?;
    ensure!(heads > 0 && width % heads == 0, "{x} does not split into {heads} heads");
    if length == 1 {
        return x.reshape(&[batch, heads, 1, width / heads]);
    }
    x.reshape(&[batch, length, heads, width / heads])?.transpose(&[0, 2, 1, 3])
}

/// The reverse of [`split_heads`].
pub fn merge_heads(x: &Array) -> Result<Array> {
    let [batch, heads, length, size] = x.dims()?;
    let by_token = if length == 1 { x.clone() } else { x.transpose(&[0, 2, 1, 3])? };
    by_token.reshape(&[batch, length, heads * size])
}

/// Each run of equal items, with the index of its first and its length.
pub fn runs<T: PartialEq>(items: &[T]) -> impl Iterator<Item = (&T, i64, i64)> {
    items.chunk_by(T::eq).scan(0, |next, run| {
        *next += run.len() as i64;
        Some((&run[0], *next - run.len() as i64, run.len() as i64))
    })
}
