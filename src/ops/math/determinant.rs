//! Determinants, by elimination, because MLX factors matrices only on the CPU.

use crate::mlx::Extreme;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[op("Det", 11.., determinant)];

fn determinant(node: &mut Binder) -> Bound {
    let data = node.tensor(0, FLOAT)?;
    node.computes(move |frame| {
        let mut x = frame[data].widen()?;
        let (batch, side) = match frame[data].shape() {
            [batch @ .., rows, columns] if rows == columns => (batch, *rows),
            _ => bail!("expected square matrices, got {}", frame[data]),
        };
        let mut product = Array::full(&[batch, &[1, 1]].concat(), x.dtype(), 1)?;
        let steps = if frame[data].size() == 0 { 0 } else { side };
        // Each step takes the row with the largest first element out of the matrix, and clears that column.
        for left in (0..steps).rev() {
            let first = Span::new(0, 1);
            let rest = Span::new(1, left);
            let best = x.slice_axis(-1, first)?.abs()?.index_of(Extreme::Largest, -2, false)?;
            let row = x.take_along(&best, -2)?;
            let pivot = row.slice_axis(-1, first)?;
            product = product.mul(pivot.keep_where(&best.equal(0)?, pivot.neg()?)?)?;

            let is_best = Array::table(left, |at| at + 1)?.unsqueeze(1)?.equal(best.cast(DType::I32)?)?;
            let others = x.slice_axis(-2, first)?.keep_where(&is_best, x.slice_axis(-2, rest)?)?;
            let factors = others.slice_axis(-1, first)?.div(pivot.keep_where(&pivot.not_equal(0)?, 1)?)?;
            x = others.slice_axis(-1, rest)?.sub(factors.mul(row.slice_axis(-1, rest)?)?)?;
        }
        product.reshape(batch)
    })
}
