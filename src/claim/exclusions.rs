//! Finds the names in the `exclude` option that match no node, since those are probably misspelled.

use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::ir::{Attribute, Graph};

pub struct Exclusions(Mutex<Search>);

struct Search {
    unmatched: Vec<String>,
    has_seen_the_model: bool,
}

impl Exclusions {
    pub fn new(names: &[String]) -> Self {
        Self(Mutex::new(Search { unmatched: names.to_vec(), has_seen_the_model: false }))
    }

    fn search(&self) -> MutexGuard<'_, Search> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Hears of the model's main graph. That comes more than once if the host inlines functions.
    pub fn note(&self, graph: &Graph) {
        let mut search = self.search();
        search.unmatched.retain(|name| !has_node(graph, name));
        search.has_seen_the_model = true;
    }

    /// The names that have matched nothing, each once.
    pub fn take_unmatched(&self) -> Vec<String> {
        let mut search = self.search();
        if search.has_seen_the_model { mem::take(&mut search.unmatched) } else { Vec::new() }
    }
}

fn has_node(graph: &Graph, name: &str) -> bool {
    graph.nodes.iter().any(|node| {
        let in_a_body = node.attributes.iter().any(|(_, attribute)| match attribute {
            Attribute::Body(body) => has_node(&body.graph, name),
            _ => false,
        });
        node.op_type == name || node.name == name || in_a_body
    })
}
