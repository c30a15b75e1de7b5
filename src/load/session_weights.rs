//! Weights that the host passes with each run, which are the only ones that `add_initializer` replaces.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::ir::{Constant, Graph};
use crate::ort::Context;

/// A partition whose weights come with its first run.
pub struct Unweighted(Graph);

/// The constants that are inputs of the partition, each with its index.
fn passed_in(graph: &Graph) -> HashMap<*const Constant, usize> {
    let constant =
        |(index, &value): (usize, &usize)| Some((Arc::as_ptr(graph.values[value].constant.as_ref()?), index));
    graph.inputs.iter().enumerate().filter_map(constant).collect()
}

impl Unweighted {
    /// Copies the constants that no run will bring, such as those of a loop's body.
    pub fn new(mut graph: Graph) -> Result<Self> {
        let passed = passed_in(&graph);
        graph.replace_constants(&mut |constant| {
            if passed.contains_key(&Arc::as_ptr(constant)) {
                Ok(Arc::clone(constant))
            } else {
                constant.copied().map(Arc::new)
            }
        })?;
        Ok(Self(graph))
    }

    /// Calls `load` with the graph, whose weights can be read only during that call.
    pub fn with_weights<R>(&self, context: &Context, load: impl FnOnce(Graph) -> Result<R>) -> Result<R> {
        let call = Arc::new(());
        let mut graph = self.0.clone();
        let mut replacements = HashMap::new();
        for (address, index) in passed_in(&graph) {
            replacements.insert(address, Arc::new(context.constant(index, Arc::downgrade(&call))?));
        }
        graph.replace_constants(&mut |constant| {
            let given = replacements.get(&Arc::as_ptr(constant)).unwrap_or(constant);
            ensure!(
                given.dtype == constant.dtype && given.shape == constant.shape,
                "a weight of {}{:?} was replaced with one of {}{:?}",
                constant.dtype,
                constant.shape,
                given.dtype,
                given.shape
            );
            Ok(Arc::clone(given))
        })?;
        load(graph)
    }
}
