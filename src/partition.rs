//! Groups the supported nodes into as few partitions as the refused ones allow.
//!
//! A node joins the earliest group that comes after every refused node it depends on. Edges then
//! only lead to the same or a later group, and a path through a refused node always to a later one,
//! so the groups are convex and acyclic, as ONNX Runtime requires.

use itertools::Itertools;

use crate::ir::Graph;

/// Node indices by group. Within a group they keep the graph's order.
pub fn partition(graph: &Graph, supported: &[bool]) -> Vec<Vec<usize>> {
    let producers = graph.producers();
    let parents = |node: usize| graph.nodes[node].reads().filter_map(|value| producers[value]);

    // For a refused node, the first group that may use its results.
    let mut group = vec![0; graph.nodes.len()];
    let mut from_constants = vec![false; graph.nodes.len()];
    for (index, node) in graph.nodes.iter().enumerate() {
        let after = |parent: usize| group[parent] + usize::from(supported[parent] && !supported[index]);
        group[index] = parents(index).map(after).max().unwrap_or(0);
        from_constants[index] = node.reads().all(|value| match producers[value] {
            Some(parent) => from_constants[parent],
            None => graph.values[value].constant.is_some(),
        });
    }

    // Work on weights alone moves next to its first use, so that weights do not cross the boundary.
    let mut latest = vec![usize::MAX; graph.nodes.len()];
    for index in (0..graph.nodes.len()).rev() {
        if supported[index] && from_constants[index] && latest[index] != usize::MAX {
            group[index] = latest[index];
        }
        for parent in parents(index) {
            let deadline = group[index] - usize::from(supported[parent] && !supported[index]);
            latest[parent] = latest[parent].min(deadline);
        }
    }

    let mut groups = vec![Vec::new(); group.iter().max().map_or(0, |last| last + 1)];
    (0..graph.nodes.len())
        .filter(|&index| supported[index])
        .for_each(|index| groups[group[index]].push(index));
    groups.retain(|members| !members.is_empty());
    groups
}

/// The nodes that make a sequence or an optional that their group cannot keep to itself. ONNX Runtime
/// takes only tensors back from a partition.
pub fn leaking_containers(graph: &Graph, groups: &[Vec<usize>]) -> Vec<usize> {
    let mut group_of = vec![None; graph.nodes.len()];
    for (group, members) in groups.iter().enumerate() {
        members.iter().for_each(|&node| group_of[node] = Some(group));
    }
    let producers = graph.producers();
    let by_nodes = graph
        .nodes
        .iter()
        .zip(&group_of)
        .flat_map(|(node, &group)| node.reads().map(move |value| (value, group)));
    let leak = |(value, reader): (usize, Option<usize>)| {
        let producer = producers[value]?;
        (graph.values[value].contains.is_some() && Some(group_of[producer]?) != reader).then_some(producer)
    };
    by_nodes.chain(graph.outputs.iter().map(|&value| (value, None))).filter_map(leak).unique().collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::ir::{DType, Node, Tensor, Value};

    /// Value 0 is an input, value 1 a constant, and node `i` writes value `i + 2`.
    fn graph(reads: &[Vec<usize>]) -> Graph {
        let value = |index| Value {
            constant: (index == 1).then(|| Arc::new(Tensor::scalar(DType::F32, 0).into())),
            ..Value::default()
        };
        let nodes = reads.iter().enumerate().map(|(index, reads)| Node {
            inputs: reads.iter().copied().map(Some).collect(),
            outputs: vec![Some(index + 2)],
            ..Node::default()
        });
        Graph {
            values: (0..reads.len() + 2).map(value).collect(),
            nodes: nodes.collect(),
            ..Graph::default()
        }
    }

    #[test]
    fn work_on_weights_stays_with_its_consumer() {
        let graph = graph(&[vec![1], vec![0], vec![3], vec![2, 4]]);
        assert_eq!(partition(&graph, &[true, true, false, true]), [vec![1], vec![0, 3]]);
    }

    #[test]
    fn random_graphs_fuse_without_cycles_into_the_fewest_groups() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let count = rng.usize(1..30);
            let reads: Vec<Vec<_>> = (0..count)
                .map(|node| (0..rng.usize(1..3)).map(|_| rng.usize(..node + 2)).collect())
                .collect();
            let supported: Vec<_> = (0..count).map(|_| rng.u8(..4) > 0).collect();
            let groups = partition(&graph(&reads), &supported);
            let mut claimed = groups.concat();
            claimed.sort();
            assert_eq!(claimed, (0..count).filter(|&node| supported[node]).collect::<Vec<_>>());

            // Fusing each group into its first node must leave a graph that can be run.
            let fused =
                |node| groups.iter().find(|group| group.contains(&node)).map_or(node, |group| group[0]);
            let parents = |node: usize| reads[node].iter().filter_map(|value| value.checked_sub(2));
            let mut edges: Vec<_> =
                (0..count).flat_map(|to| parents(to).map(move |from| (from, to))).collect();
            edges =
                edges.iter().map(|&(from, to)| (fused(from), fused(to))).filter(|(a, b)| a != b).collect();
            while !edges.is_empty() {
                let blocked: Vec<_> = edges.iter().map(|&(_, to)| to).collect();
                edges.retain(|(from, _)| blocked.contains(from));
                assert!(edges.len() < blocked.len(), "seed {seed}: the groups form a cycle");
            }

            // No partitioning has fewer groups than one path has separate supported stretches.
            let mut stretches = vec![0; count];
            for node in 0..count {
                let via =
                    |parent: usize| stretches[parent] + usize::from(supported[node] && !supported[parent]);
                stretches[node] = parents(node).map(via).max().unwrap_or(usize::from(supported[node]));
            }
            assert_eq!(Some(&groups.len()), stretches.iter().max(), "seed {seed}");
        }
    }
}
