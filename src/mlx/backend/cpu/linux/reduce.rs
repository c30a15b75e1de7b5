//! Reductions that keep the last axis, such as pools over channels-last images.

use anyhow::Result;
use itertools::Itertools;

use super::elementwise::maximum;
use super::threads::{for_each_part, vectorized};
use super::view::View;
use super::{floats, write};
use crate::ir::{DType, shape};
use crate::mlx::{Array, Reduction};

/// A shorter last axis fills too few vector lanes.
const LEAST_WIDTH: i64 = 16;

/// Sums are taken in order, which drifts past about this many terms.
const MOST_TERMS: usize = 4096;

pub fn reduce(x: &Array, reduction: Reduction, axes: &[usize], dims: &[i64]) -> Option<Result<Array>> {
    let &width = x.shape().last()?;
    let count = shape::element_count(dims).ok()?;
    let terms = x.size() / count;
    let suits = match reduction {
        Reduction::Max => true,
        Reduction::Sum | Reduction::Mean => terms <= MOST_TERMS,
        _ => false,
    };
    if !suits || x.dtype() != DType::F32 || width < LEAST_WIDTH || axes.contains(&(x.rank() - 1)) {
        return None;
    }
    let order = axes.iter().copied().chain((0..x.rank()).filter(|axis| !axes.contains(axis))).collect_vec();
    Some(floats(&[x], dims, move |inputs, results| {
        let x = View::<f32>::of(&inputs[0]).transposed(&order).merged();
        for_each_part(results, 256, 256 * terms, |first, results| {
            let start = first * 256;
            let len = results.len();
            let mut scratch = Vec::new();
            let mut totals = x.run(start, len, &mut scratch).to_vec();
            for term in 1..terms {
                let pairs = totals.iter_mut().zip(x.run(term * count + start, len, &mut scratch));
                vectorized!(match reduction {
                    Reduction::Max => pairs.for_each(|(total, &value)| *total = maximum(*total, value)),
                    _ => pairs.for_each(|(total, value)| *total += value),
                });
            }
            let divisor = if reduction == Reduction::Mean { terms as f32 } else { 1.0 };
            write(results, totals.iter().map(|total| total / divisor));
        });
    }))
}
