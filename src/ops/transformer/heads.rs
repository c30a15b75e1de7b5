//! Moving between tokens and heads.

use crate::ops::prelude::*;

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
