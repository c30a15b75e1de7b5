//! Decision trees as tables, which every sample walks through at once, a level at a time.

use std::collections::BTreeSet;

use crate::mlx::{DecisionTrees, Indices};
use crate::ops::prelude::*;

const MOST_TARGETS: i64 = 1 << 22;

pub struct Branch {
    pub feature: i64,
    pub threshold: f64,
    pub test: i64,
    /// The nodes for samples that pass the test, and for those that fail it.
    pub children: [usize; 2],
}

pub enum TreeNode {
    Branch(Branch),
    /// Targets, each with a weight.
    Leaf(Vec<(i64, f64)>),
}

/// Branches may share children.
pub struct Trees {
    pub nodes: Vec<TreeNode>,
    pub roots: Vec<usize>,
    pub targets: i64,
}

/// What a search from one root finds.
struct Outline {
    /// The most branches that a sample passes.
    depth: usize,
    leaves: Vec<usize>,
}

impl Trees {
    /// `marks` holds, for each node, the last tree that reached it, and its depth once that is known.
    fn outline(&self, tree: usize, marks: &mut [Option<(usize, Option<usize>)>]) -> Result<Outline> {
        let root = self.roots[tree];
        let mut leaves = Vec::new();
        let mut pending = vec![(root, false)];
        let depth_of = |mark: Option<(usize, Option<usize>)>| mark.and_then(|(_, depth)| depth).unwrap_or(0);
        while let Some((at, is_return)) = pending.pop() {
            let node =
                self.nodes.get(at).with_context(|| format!("tree {tree} leads to a node that is missing"))?;
            if !is_return && let Some((_, depth)) = marks[at].filter(|mark| mark.0 == tree) {
                ensure!(depth.is_some(), "tree {tree} has a cycle");
                continue;
            }
            let depth = match node {
                TreeNode::Leaf(_) => {
                    leaves.push(at);
                    Some(0)
                }
                TreeNode::Branch(branch) if is_return => {
                    Some(1 + depth_of(marks[branch.children[0]]).max(depth_of(marks[branch.children[1]])))
                }
                TreeNode::Branch(branch) => {
                    pending.push((at, true));
                    pending.extend(branch.children.map(|child| (child, false)));
                    None
                }
            };
            marks[at] = Some((tree, depth));
        }
        Ok(Outline { depth: depth_of(marks[root]), leaves })
    }

    fn votes(&self, at: usize) -> &[(i64, f64)] {
        match &self.nodes[at] {
            TreeNode::Leaf(votes) => votes,
            TreeNode::Branch(_) => &[],
        }
    }

    pub fn all_votes(&self) -> impl Iterator<Item = &(i64, f64)> {
        (0..self.nodes.len()).flat_map(|at| self.votes(at))
    }

    /// For each target, whether some tree votes for it in every leaf.
    fn certain_targets(&self, outlines: &[Outline]) -> Vec<bool> {
        let mut certain = vec![false; self.targets as usize];
        for Outline { leaves, .. } in outlines {
            let votes = leaves.iter().flat_map(|&leaf| self.votes(leaf).iter().map(|vote| vote.0).unique());
            for (target, count) in votes.counts() {
                certain[target as usize] |= count == leaves.len();
            }
        }
        certain
    }

    /// For each tree, the targets that its leaves have a column for. A boosted tree needs only one.
    fn columns(&self, outlines: &[Outline]) -> Vec<Vec<i64>> {
        let used = |outline: &Outline| {
            let votes = outline.leaves.iter().flat_map(|&leaf| self.votes(leaf));
            votes.map(|vote| vote.0).collect::<BTreeSet<_>>().into_iter().collect_vec()
        };
        let columns = outlines.iter().map(used).collect_vec();
        let shares_leaves = !outlines.iter().flat_map(|outline| &outline.leaves).all_unique();
        if shares_leaves || columns.iter().any(|targets| targets.len() as i64 == self.targets) {
            return vec![(0..self.targets).collect(); outlines.len()];
        }
        columns
    }
}

/// What the trees make of some samples. Both are `[samples, targets]`.
pub struct Tally {
    /// Zero where no leaf voted.
    pub scores: Array,
    /// Whether any leaf voted. It is absent if one always does.
    pub voted: Option<Array>,
}

pub struct Forest {
    /// These three are those of [`DecisionTrees`].
    links: Operand<Array>,
    thresholds: Operand<Array>,
    roots: Operand<Array>,
    /// `[nodes, columns]`.
    weights: Operand<Array>,
    /// Likewise, whether each weight is a vote. It is absent if every target always gets one.
    votes: Option<Operand<Array>>,
    /// For each target, the places of its columns among those of all trees, and then places past the
    /// last. It is absent if every tree has a column for every target.
    places: Option<Operand<Array>>,
    aggregate: Reduction,
    depth: usize,
    features: i64,
    /// For each target, whether every sample gets a vote for it.
    pub certain: Vec<bool>,
}

impl Forest {
    /// Thresholds and weights become `dtype`.
    pub fn bind(node: &mut Binder, trees: &Trees, aggregate: Reduction, dtype: DType) -> Result<Self> {
        ensure!(!trees.roots.is_empty(), "it has no trees");
        ensure!((1..=MOST_TARGETS).contains(&trees.targets), "{} targets are out of range", trees.targets);
        let mut links = Vec::new();
        let mut thresholds = Vec::new();
        let mut features = 0;
        for (at, one) in (0..).zip(&trees.nodes) {
            match one {
                TreeNode::Branch(Branch { feature, threshold, test, children }) => {
                    ensure!((0..i32::MAX.into()).contains(feature), "feature {feature} is out of range");
                    features = features.max(feature + 1);
                    links.extend([*feature, *test, children[0] as i64, children[1] as i64]);
                    thresholds.push(*threshold);
                }
                TreeNode::Leaf(votes) => {
                    for (target, _) in votes {
                        ensure!((0..trees.targets).contains(target), "target {target} is out of range");
                    }
                    links.extend([0, 0, at, at]);
                    thresholds.push(0.0);
                }
            }
        }
        let mut marks = vec![None; trees.nodes.len()];
        let outlines: Vec<_> =
            (0..trees.roots.len()).map(|tree| trees.outline(tree, &mut marks)).try_collect()?;
        let certain = trees.certain_targets(&outlines);
        let columns = trees.columns(&outlines);
        let width = columns.iter().map(Vec::len).fold(1, usize::max);

        let dims = [trees.nodes.len() as i64, width as i64];
        let size = shape::element_count(&dims)?;
        ensure!(size <= i32::MAX as usize, "its leaves need a table of {dims:?}, which is too large");
        let mut weights = vec![aggregate.identity(dtype).to_f64(); size];
        let mut votes = vec![false; size];
        let leaves = outlines
            .iter()
            .zip(&columns)
            .flat_map(|(tree, own)| tree.leaves.iter().map(move |&at| (at, own)));
        for (leaf, own) in leaves.unique_by(|&(leaf, _)| leaf) {
            for &(target, weight) in trees.votes(leaf) {
                let place = leaf * width + own.partition_point(|&other| other < target);
                weights[place] = match aggregate {
                    Reduction::Min => weights[place].min(weight),
                    Reduction::Max => weights[place].max(weight),
                    _ => weights[place] + weight,
                };
                votes[place] = true;
            }
        }

        let mut optional = |tensor: Option<Tensor>| tensor.map(|tensor| node.literal(tensor)).transpose();
        let votes =
            optional(certain.contains(&false).then(|| Tensor::new(DType::Bool, &dims, votes)).transpose()?)?;
        let places = optional(places(&columns, width, trees.targets)?)?;
        Ok(Self {
            links: node.literal(Tensor::new(DType::I32, &[dims[0], 4], links)?)?,
            thresholds: node.literal(Tensor::vector(dtype, thresholds))?,
            roots: node.literal(Tensor::vector(DType::I32, trees.roots.iter().map(|&root| root as i64)))?,
            weights: node.literal(Tensor::new(dtype, &dims, weights)?)?,
            votes,
            places,
            aggregate,
            depth: outlines.iter().map(|outline| outline.depth).fold(0, usize::max),
            features,
            certain,
        })
    }

    /// Combines, for each sample and target, the entries that its leaves have in `table`.
    fn combine(&self, frame: &Frame, leaves: &Indices, table: &Array, reduction: Reduction) -> Result<Array> {
        let entries = table.take_rows(leaves)?;
        let Some(places) = frame.get(self.places) else { return entries.reduce(reduction, &[1], false) };
        let entries = entries.flatten_from(1)?.pad(&[(0, 0), (0, 1)], reduction.identity(table.dtype()))?;
        let places = Indices::clamped(places, entries.dim(1)?)?;
        entries.matrix_transpose()?.take_rows(&places)?.reduce(reduction, &[1], false)?.matrix_transpose()
    }

    /// `x` is `[samples, features]`, or one sample.
    pub fn tally(&self, frame: &Frame, x: &Array) -> Result<Tally> {
        ensure!(matches!(x.rank(), 1 | 2), "{x} is neither one sample nor a matrix of samples");
        ensure!(x.dim(-1)? >= self.features, "the trees need {} features, but got {x}", self.features);
        let weights = &frame[self.weights];
        let x = x.with_rank(2)?.cast(weights.dtype())?;
        let samples = x.dim(0)?;
        if samples == 0 {
            let scores = Array::full(&[0, self.certain.len() as i64], x.dtype(), 0)?;
            return Ok(Tally { scores, voted: None });
        }
        let trees = frame[self.roots].dim(0)?;
        let reduction = if self.aggregate == Reduction::Mean { Reduction::Sum } else { self.aggregate };
        let tables = DecisionTrees {
            links: &frame[self.links],
            thresholds: &frame[self.thresholds],
            roots: &frame[self.roots],
            depth: self.depth,
        };
        let scratch_bytes = (trees * (2 * weights.dim(1)?).max(4)) as usize * x.dtype().size();
        // Any votes follow the scores, as further columns.
        let columns = Array::by_samples(samples, scratch_bytes, |span| {
            let leaves = tables.leaves(&x.slice_axis(0, span)?)?;
            let scores = self.combine(frame, &leaves, weights, reduction)?;
            let Some(votes) = frame.get(self.votes) else { return Ok(scores) };
            let voted = self.combine(frame, &leaves, votes, Reduction::Max)?;
            Array::concat(&[&scores, &voted.cast(scores.dtype())?], 1)
        })?;
        let targets = self.certain.len() as i64;
        let mut scores = columns.slice_axis(1, Span::new(0, targets))?;
        if self.aggregate == Reduction::Mean {
            scores = scores.div(trees)?;
        }
        if self.votes.is_none() {
            return Ok(Tally { scores, voted: None });
        }
        let voted = columns.slice_axis(1, Span::new(targets, targets))?.not_equal(0)?;
        Ok(Tally { scores: scores.keep_where(&voted, 0)?, voted: Some(voted) })
    }
}

/// The table that [`Forest::places`] describes, for trees with `width` columns each.
fn places(columns: &[Vec<i64>], width: usize, targets: i64) -> Result<Option<Tensor>> {
    if width as i64 == targets {
        return Ok(None);
    }
    let mut places = vec![Vec::new(); targets as usize];
    for (tree, own) in columns.iter().enumerate() {
        for (column, &target) in own.iter().enumerate() {
            places[target as usize].push((tree * width + column) as i64);
        }
    }
    let most = places.iter().map(Vec::len).fold(1, usize::max);
    for row in &mut places {
        row.resize(most, (columns.len() * width) as i64);
    }
    Tensor::new(DType::I32, &[targets, most as i64], places.concat()).map(Some)
}
