//! Binding: an operator's function reads a node and returns a closure, or refuses it with a reason.
//!
//! Claiming binds and discards, and compiling binds and keeps, so no separate check of support exists.

mod attribute;
mod binder;
mod frame;
mod lowering;
pub mod types;

use anyhow::{Context, Result, ensure};
pub use binder::Binder;
pub use frame::{BodyOperand, Datum, Entry, Frame, Operand, RunBody};
pub use lowering::{Bound, BoundBody, Lowering, Need, Preparation, Source};

use crate::ir::{Graph, Node};
use crate::mlx::Device;

pub type Bind = fn(&mut Binder) -> Bound;

/// What binding needs to know of the session.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    /// The operator table.
    pub find: fn(&Node) -> Result<Bind>,
    pub device: Device,
    /// Operator types and node names to refuse.
    pub exclude: &'a [String],
}

impl Rules<'_> {
    /// `uses` counts how often each value is consumed.
    pub fn bind_node(&self, graph: &Graph, node: &Node, uses: &[usize]) -> Bound {
        let excluded = self.exclude.iter().any(|name| *name == node.op_type || *name == node.name);
        ensure!(!excluded, "the exclude option names it");
        let bind = (self.find)(node)?;
        let mut binder = Binder::new(self, graph, node, uses);
        let lowering = bind(&mut binder)?;
        binder.finish(lowering)
    }

    pub fn bind_each(&self, graph: &Graph) -> impl Iterator<Item = Bound> {
        let uses = graph.use_counts();
        graph.nodes.iter().map(move |node| self.bind_node(graph, node, &uses))
    }

    /// One lowering for each node, or the first refusal.
    pub fn bind(&self, graph: &Graph) -> Result<Vec<Lowering>> {
        self.bind_each(graph)
            .zip(&graph.nodes)
            .map(|(bound, node)| bound.with_context(|| node.to_string()))
            .collect()
    }
}
