//! Tree ensembles: their attributes, and what each operator makes of the trees' votes.

use std::collections::HashMap;

use super::forest::{Branch, Forest, Tally, TreeNode, Trees};
use super::linear::{Transform, best_label};
use super::preprocess::ML;
use crate::mlx::DecisionTrees;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("TreeEnsemble", 5.., tree_ensemble)
        .domain(ML)
        .limits("As on the CPU provider, `post_transform` 1 is the logistic and 2 is softmax, which the standard has the other way round"),
    op("TreeEnsembleRegressor", 1.., regressor).domain(ML),
    op("TreeEnsembleClassifier", 1.., classifier).domain(ML).limits(
        "Not string labels. With weights for both of two classes, the label is 0 or 1, as on the CPU provider",
    ),
];

/// The comparisons, in the order in which TreeEnsemble numbers them.
const TESTS: [(&str, i64); 6] = [
    ("BRANCH_LEQ", DecisionTrees::LESS | DecisionTrees::EQUAL),
    ("BRANCH_LT", DecisionTrees::LESS),
    ("BRANCH_GTE", DecisionTrees::GREATER | DecisionTrees::EQUAL),
    ("BRANCH_GT", DecisionTrees::GREATER),
    ("BRANCH_EQ", DecisionTrees::EQUAL),
    ("BRANCH_NEQ", DecisionTrees::LESS | DecisionTrees::GREATER | DecisionTrees::MISSING),
];
const MEMBER_MODE: i64 = 6;

/// A list of integers with one entry for each of `count` things.
fn ints(node: &mut Binder, name: &str, count: usize) -> Result<Vec<i64>> {
    let values: Vec<i64> = node.attr_or(name, Vec::new())?;
    ensure!(values.len() == count, "{name} has {} entries, not {count}", values.len());
    Ok(values)
}

/// Numbers that the older operators take as a list, or in more precision as a tensor.
fn numbers(node: &mut Binder, name: &str) -> Result<Vec<f64>> {
    let list: Vec<f32> = node.attr_or(name, Vec::new())?;
    match node.optional_attr::<Tensor>(&format!("{name}_as_tensor"))? {
        Some(tensor) if list.is_empty() => Ok(tensor.floats()),
        _ => Ok(list.into_iter().map(f64::from).collect()),
    }
}

/// For each of `count` nodes, what its test gains if a missing value passes it.
fn missing_outcomes(node: &mut Binder, count: usize) -> Result<Vec<i64>> {
    let mut flags: Vec<i64> = node.attr_or("nodes_missing_value_tracks_true", Vec::new())?;
    flags.resize(count, 0);
    Ok(flags.into_iter().map(|flag| if flag == 1 { DecisionTrees::MISSING } else { 0 }).collect())
}

/// The type in which features are compared and weights are added.
fn working_type(node: &Binder) -> Result<DType> {
    Ok(if node.dtype(0)? == DType::F64 { DType::F64 } else { DType::F32 })
}

/// The trees of the older operators, whose leaves' attributes start with `prefix`.
fn listed_trees(node: &mut Binder, prefix: &str, targets: i64) -> Result<Trees> {
    let modes: Vec<String> = node.attr("nodes_modes")?;
    let count = modes.len();
    let tree_ids = ints(node, "nodes_treeids", count)?;
    let node_ids = ints(node, "nodes_nodeids", count)?;
    let features = ints(node, "nodes_featureids", count)?;
    let passed = ints(node, "nodes_truenodeids", count)?;
    let failed = ints(node, "nodes_falsenodeids", count)?;
    let missing = missing_outcomes(node, count)?;
    let thresholds = numbers(node, "nodes_values")?;
    ensure!(thresholds.len() == count, "nodes_values has {} entries, not {count}", thresholds.len());
    node.ignore_attr("nodes_hitrates");
    node.ignore_attr("nodes_hitrates_as_tensor");

    let indices: HashMap<_, _> = (0..count).map(|at| ((tree_ids[at], node_ids[at]), at)).collect();
    ensure!(indices.len() == count, "two nodes of a tree have the same id");
    let find = |tree: i64, id: i64| {
        indices.get(&(tree, id)).copied().with_context(|| format!("tree {tree} has no node {id}"))
    };
    let mut nodes = Vec::new();
    for (at, mode) in modes.iter().enumerate() {
        if mode == "LEAF" {
            nodes.push(TreeNode::Leaf(Vec::new()));
            continue;
        }
        let (_, test) =
            TESTS.iter().find(|(name, _)| name == mode).with_context(|| format!("{mode:?} is not a mode"))?;
        nodes.push(TreeNode::Branch(Branch {
            feature: features[at],
            threshold: thresholds[at],
            test: test | missing[at],
            children: [find(tree_ids[at], passed[at])?, find(tree_ids[at], failed[at])?],
        }));
    }

    let weights = numbers(node, &format!("{prefix}_weights"))?;
    let leaf_trees = ints(node, &format!("{prefix}_treeids"), weights.len())?;
    let leaf_ids = ints(node, &format!("{prefix}_nodeids"), weights.len())?;
    let leaf_targets = ints(node, &format!("{prefix}_ids"), weights.len())?;
    for (at, weight) in weights.into_iter().enumerate() {
        // Some old converters gave weights to branches, which mean nothing.
        if let TreeNode::Leaf(votes) = &mut nodes[find(leaf_trees[at], leaf_ids[at])?] {
            votes.push((leaf_targets[at], weight));
        }
    }
    let roots = (0..count).unique_by(|&at| tree_ids[at]).collect();
    Ok(Trees { nodes, roots, targets })
}

/// A branch that tests for any of `members`, which ascend, by a binary search. The search's later
/// branches are added to `nodes`. `equality` is the test for one member, apart from its threshold.
fn search(members: &[f64], equality: &Branch, nodes: &mut Vec<TreeNode>) -> Branch {
    match *members {
        [] => Branch { test: equality.test & DecisionTrees::MISSING, ..*equality },
        [threshold] => Branch { threshold, ..*equality },
        _ => {
            let (lower, upper) = members.split_at(members.len() / 2);
            let children = [lower, upper].map(|half| {
                let branch = search(half, equality, nodes);
                nodes.push(TreeNode::Branch(branch));
                nodes.len() - 1
            });
            Branch { feature: equality.feature, threshold: upper[0], test: DecisionTrees::LESS, children }
        }
    }
}

/// TreeEnsemble's trees, whose branches and leaves are numbered separately.
fn indexed_trees(node: &mut Binder) -> Result<Trees> {
    let modes = node.attr::<Tensor>("nodes_modes")?.ints();
    let count = modes.len();
    let features = ints(node, "nodes_featureids", count)?;
    let passed = ints(node, "nodes_truenodeids", count)?;
    let failed = ints(node, "nodes_falsenodeids", count)?;
    let passed_is_leaf = ints(node, "nodes_trueleafs", count)?;
    let failed_is_leaf = ints(node, "nodes_falseleafs", count)?;
    let missing = missing_outcomes(node, count)?;
    let thresholds = node.attr::<Tensor>("nodes_splits")?.floats();
    ensure!(thresholds.len() == count, "nodes_splits has {} entries, not {count}", thresholds.len());
    let members = node.optional_attr::<Tensor>("membership_values")?.map_or(Vec::new(), |all| all.floats());
    let mut sets = members.split(|member| member.is_nan());
    node.ignore_attr("nodes_hitrates");

    let weights = node.attr::<Tensor>("leaf_weights")?.floats();
    let leaves = weights.len();
    let leaf_targets = ints(node, "leaf_targetids", leaves)?;
    let mut nodes = (0..count).map(|_| TreeNode::Leaf(Vec::new())).collect_vec();
    nodes.extend(
        leaf_targets.iter().zip(weights).map(|(&target, weight)| TreeNode::Leaf(vec![(target, weight)])),
    );
    let find = |id: i64, is_leaf: bool| {
        let (kind, first, len) = if is_leaf { ("leaf", count, leaves) } else { ("node", 0, count) };
        ensure!((0..len as i64).contains(&id), "there is no {kind} {id}");
        Ok(first + id as usize)
    };
    for (at, &mode) in modes.iter().enumerate() {
        let children =
            [find(passed[at], passed_is_leaf[at] != 0)?, find(failed[at], failed_is_leaf[at] != 0)?];
        let branch = |test: i64| Branch {
            feature: features[at],
            threshold: thresholds[at],
            test: test | missing[at],
            children,
        };
        nodes[at] = TreeNode::Branch(if mode == MEMBER_MODE {
            let set = sets.next().context("membership_values has too few sets")?;
            search(
                &set.iter().copied().sorted_by(f64::total_cmp).collect_vec(),
                &branch(DecisionTrees::EQUAL),
                &mut nodes,
            )
        } else {
            branch(TESTS.get(mode as usize).with_context(|| format!("{mode} is not a mode"))?.1)
        });
    }
    let roots = node.attr::<Vec<i64>>("tree_roots")?.into_iter().map(|id| find(id, false)).try_collect()?;
    Ok(Trees { nodes, roots, targets: node.attr("n_targets")? })
}

/// An integer attribute as the choice with that number.
fn numbered<T: Copy>(node: &mut Binder, name: &str, default: i64, choices: &[T]) -> Result<T> {
    let number = node.attr_or(name, default)?;
    choices.get(number as usize).copied().with_context(|| format!("{name} = {number} is not supported"))
}

fn tree_ensemble(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let aggregates = [Reduction::Mean, Reduction::Sum, Reduction::Min, Reduction::Max];
    let aggregate = numbered(node, "aggregate_function", 1, &aggregates)?;
    let transforms =
        [Transform::None, Transform::Logistic, Transform::Softmax, Transform::SoftmaxZero, Transform::Probit];
    let transform = numbered(node, "post_transform", 0, &transforms)?;
    let trees = indexed_trees(node)?;
    let forest = Forest::bind(node, &trees, aggregate, working_type(node)?)?;
    node.computes(move |frame| transform.apply(&forest.tally(frame, &frame[x])?.scores))
}

fn regressor(node: &mut Binder) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let aggregates = [
        ("SUM", Reduction::Sum),
        ("AVERAGE", Reduction::Mean),
        ("MIN", Reduction::Min),
        ("MAX", Reduction::Max),
    ];
    let aggregate = node.choice("aggregate_function", &aggregates)?;
    let transform = Transform::new(node)?;
    let targets = node.attr("n_targets")?;
    let trees = listed_trees(node, "target", targets)?;
    let dtype = working_type(node)?;
    let forest = Forest::bind(node, &trees, aggregate, dtype)?;
    let base = numbers(node, "base_values")?;
    ensure!(
        base.is_empty() || base.len() as i64 == targets,
        "base_values does not have one value per target"
    );
    let base = if base.is_empty() { None } else { Some(node.literal(Tensor::vector(dtype, base))?) };
    node.computes(move |frame| {
        let Tally { scores, voted } = forest.tally(frame, &frame[x])?;
        let mut scores = scores.affine(None, frame.get(base))?;
        // As on the CPU provider, one of several targets gets its base value only with a vote.
        if let Some(voted) = voted.filter(|_| targets > 1 && base.is_some()) {
            scores = scores.keep_where(&voted, 0)?;
        }
        transform.apply(&scores.cast(DType::F32)?)
    })
}

fn classifier(node: &mut Binder) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let labels: Vec<i64> = node.attr("classlabels_int64s").context("only integer labels are supported")?;
    let classes = labels.len();
    ensure!(classes >= 2, "it has fewer than two labels");
    let transform = Transform::new(node)?;
    let trees = listed_trees(node, "class", classes as i64)?;
    let dtype = working_type(node)?;
    let forest = Forest::bind(node, &trees, Reduction::Sum, dtype)?;
    let mut base = numbers(node, "base_values")?;
    ensure!(base.len() <= classes, "base_values has more values than there are classes");
    node.output_count();
    if classes == 2 {
        let decide = two_classes(node, &trees, &forest, [labels[0], labels[1]], base, transform)?;
        return node.computes(move |frame| decide(&forest.tally(frame, &frame[x])?));
    }

    let has_base = node.literal(Tensor::vector(DType::Bool, (0..classes).map(|class| class < base.len())))?;
    base.resize(classes, 0.0);
    let base = node.literal(Tensor::vector(dtype, base))?;
    let labels = node.literal(Tensor::vector(DType::I64, labels))?;
    node.computes(move |frame| {
        let Tally { scores, voted } = forest.tally(frame, &frame[x])?;
        let scores = scores.add(&frame[base])?;
        // A class with neither a vote nor a base value cannot win.
        let contest = match voted {
            Some(voted) => scores.keep_where(&voted.or(&frame[has_base])?, f32::NEG_INFINITY)?,
            None => scores.clone(),
        };
        Ok(vec![best_label(&frame[labels], &contest)?, transform.apply(&scores.cast(DType::F32)?)?])
    })
}

/// Binds the labels and scores of two classes. The standard says little of them, so this follows the CPU
/// provider. Most converters give every weight to class 0, and mean it as the score of class 1.
fn two_classes(
    node: &mut Binder,
    trees: &Trees,
    forest: &Forest,
    labels: [i64; 2],
    base: Vec<f64>,
    transform: Transform,
) -> Result<impl Fn(&Tally) -> Result<Vec<Array>> + use<>> {
    let has_one_score = node.attr::<Vec<i64>>("class_ids")?.iter().all_equal();
    let is_probability = has_one_score && trees.all_votes().all(|vote| vote.1 >= 0.0);
    let labels = if has_one_score { labels } else { [0, 1] };
    let second_always_votes = forest.certain[1];
    let second_may_vote = trees.all_votes().any(|vote| vote.0 == 1);
    let widen = if second_always_votes || base.len() == 2 {
        None
    } else {
        Some(transform.second_class(is_probability)?)
    };

    Ok(move |Tally { scores, voted }: &Tally| {
        let column = |matrix: &Array, index| matrix.slice_axis(1, Span::new(index, 1));
        let if_first_voted = |score: Array| match voted {
            Some(voted) => score.keep_where(&column(voted, 0)?, 0),
            None => Ok(score),
        };
        let both = |first: &Array, second: &Array| {
            transform.apply(&Array::concat(&[first, second], 1)?.cast(DType::F32)?)
        };
        let first = if_first_voted(column(scores, 0)?.add(base.first().copied().unwrap_or(0.0))?)?;

        // Each gives the score that decides the label, and the two that are reported.
        let without_second = || match &widen {
            Some(widen) => anyhow::Ok([first.clone(), widen(&first.cast(DType::F32)?)?]),
            None => Ok([first.clone(), both(&first, &Array::full(first.shape(), first.dtype(), 0)?)?]),
        };
        let with_second = || {
            let &[_, second_base] = base.as_slice() else {
                let second = column(scores, 1)?;
                return anyhow::Ok([second.clone(), both(&first, &second)?]);
            };
            let second = column(scores, 0)?.add(second_base)?;
            Ok([second.clone(), both(&if_first_voted(second.neg()?)?, &second)?])
        };
        let [deciding, reported] = match voted {
            _ if !second_may_vote => without_second()?,
            Some(voted) if !second_always_votes => {
                let has_second = column(voted, 1)?;
                let [deciding, reported] = with_second()?;
                let [other_deciding, other_reported] = without_second()?;
                [
                    deciding.keep_where(&has_second, other_deciding)?,
                    reported.keep_where(&has_second, other_reported)?,
                ]
            }
            _ => with_second()?,
        };
        let is_positive = deciding.greater(if is_probability { 0.5 } else { 0.0 })?.reshape(&[-1])?;
        Ok(vec![Array::scalar(DType::I64, labels[1])?.keep_where(&is_positive, labels[0])?, reported])
    })
}
