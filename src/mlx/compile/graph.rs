//! Graphs that are built once on placeholders and then replayed, with elementwise work fused on a GPU.

use std::cell::Cell;

use anyhow::{Context, Result};

use super::closure::Closure;
use crate::ir::Shape;
use crate::mlx::Array;
use crate::mlx::array::size;
use crate::mlx::runtime::state::{self, Scope};
use crate::mlx::runtime::{counters, eval};

/// A graph for inputs of fixed shapes and types. Like an array, it stays on MLX's thread.
pub struct CompiledGraph {
    closure: Closure,
    /// For each result, whether it is a slice with gaps or a broadcast, which MLX does not say before it runs.
    are_strided: Vec<bool>,
}

impl CompiledGraph {
    /// Runs `body` on placeholders for `inputs`, whose elements it cannot see. Weights that it uses are
    /// shared with the graph, not copied.
    pub fn new(inputs: &[Array], body: impl FnOnce(Vec<Array>) -> Result<Vec<Array>>) -> Result<Self> {
        counters::RETRACES.add(1);
        let closure = Closure::compile(false)?;
        let body = Cell::new(Some(body));
        let are_strided = Cell::new(Vec::new());
        let build = |placeholders| {
            let body = body.take().context("MLX asked for the graph twice")?;
            let results = state::replacing(|state| &mut state.is_compiling, true, || body(placeholders)).0?;
            are_strided.set(results.iter().map(|result| result.lineage().is_strided).collect());
            Ok(results)
        };
        // The graph outlives the run, so a scope of its own keeps the run's arrays out of it.
        let trace = || closure.apply(inputs, Scope::unique(), &build);
        counters::unallocated(|| eval::without_evaluating(trace))?;
        Ok(Self { closure, are_strided: are_strided.take() })
    }

    /// The results for these inputs of a body that launches `kernels` and allocates `bytes`.
    /// Fails where MLX keeps no compiled graphs, such as under `MLX_DISABLE_COMPILE`.
    pub fn replay(&self, inputs: &[Array], kernels: u64, bytes: u64) -> Result<Vec<Array>> {
        size::fits_in_memory(bytes as usize)?;
        let outputs =
            self.closure.apply(inputs, Scope::ANYWHERE, &|_| anyhow::bail!("MLX did not keep the graph"))?;
        counters::launches(kernels);
        state::with(|state| state.allocated_bytes = state.allocated_bytes.saturating_add(bytes));
        let marked = |(output, &is_strided): (Array, &bool)| {
            output.with_lineage(|lineage| lineage.is_strided = is_strided)
        };
        Ok(outputs.into_iter().zip(&self.are_strided).map(marked).collect())
    }
}

/// What a graph's placeholders and results lack, and its user has to carry across.
impl Array {
    /// The array in the order of its memory, and the order of that one's axes that gives this one.
    pub fn untransposed(&self) -> (&Self, Option<&Shape>) {
        match &self.lineage().transpose_of {
            Some((source, order)) => (source, Some(order)),
            None => (self, None),
        }
    }

    pub fn is_kv_cache(&self) -> bool {
        self.lineage().kv_cache.is_some()
    }

    /// Whether guards can check the elements on the host.
    pub fn is_visible_to_host(&self) -> bool {
        self.size() > 0 && (self.is_on_host() || self.lineage().drawn_from.is_some())
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;
    use crate::mlx::{Device, on_owner};

    #[test]
    fn a_body_that_fails_gives_its_own_error() {
        let compile = || CompiledGraph::new(&[], |_| bail!("the body's own words")).map(drop);
        assert_eq!(on_owner(Device::Cpu, compile).unwrap_err().to_string(), "the body's own words");
    }
}
