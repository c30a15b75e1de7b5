//! Walks through decision trees, for every sample at once.

use anyhow::Result;

use super::parameters::DecisionTrees;
use crate::ir::DType;
use crate::ir::shape::Span;
use crate::mlx::backend::cpu;
use crate::mlx::{Array, Indices, fused};

impl DecisionTrees<'_> {
    /// The leaf that each row of `x` reaches in each tree.
    pub fn leaves(&self, x: &Array) -> Result<Indices> {
        let nodes = self.links.dim(0)?;
        if let Some(fast) = cpu::leaves(self, x)? {
            return Ok(Indices::trusted(fast, nodes));
        }
        let dims = [x.dim(0)?, self.roots.dim(0)?];
        let mut at = Indices::clamped(&self.roots.broadcast_to(&dims)?, nodes)?;
        for _ in 0..self.depth {
            let rows = self.links.take_rows(&at)?;
            let field = |index| rows.slice_axis(-1, Span::new(index, 1))?.reshape(&dims);
            let values = x.take_along_last(&Indices::clamped(&field(0)?, x.dim(1)?)?)?;
            let thresholds = self.thresholds.take_rows(&at)?;
            let next = fused([&values, &thresholds, &field(1)?, &field(2)?, &field(3)?], |x| {
                let outcome = |code| Array::scalar(DType::I32, code);
                let not_less = outcome(Self::EQUAL)?.keep_where(&x[0].equal(&x[1])?, Self::GREATER)?;
                let ordered = outcome(Self::LESS)?.keep_where(&x[0].less(&x[1])?, not_less)?;
                let found = ordered.keep_where(&x[0].equal(&x[0])?, Self::MISSING)?;
                x[3].keep_where(&found.bit_and(&x[2])?.not_equal(0)?, &x[4])
            })?;
            at = Indices::clamped(&next, nodes)?;
        }
        Ok(at)
    }
}
