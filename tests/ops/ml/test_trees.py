"""Tree ensembles, on seeded random forests."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array

from support.harness import (
    assert_close,
    check_op,
    check_rejects,
    counting,
    cpu_session,
    f32,
    mlx_session,
    node_model,
)

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
FEATURES = 4
ML = {"domain": "ai.onnx.ml", "domain_opset": 3}


def samples(count=40, dtype=np.float32):
    """Small whole numbers, which often equal a threshold, and some that are missing."""
    rng = np.random.default_rng(count)
    x = rng.integers(-3, 4, (count, FEATURES)).astype(dtype)
    if x.dtype.kind == "f":
        x[rng.random(x.shape) < 0.1] = np.nan
    return x


def forest(seed, prefix, targets_of, trees=5, least_weight=-1.0):
    """The attributes of ragged trees. `targets_of(tree, rng)` gives the targets that a leaf votes for."""
    rng = np.random.default_rng(seed)
    nodes = []
    votes = []
    for tree in range(trees):
        depths = [0]
        for at, depth in enumerate(depths):
            if depth == 4 or rng.random() < 0.1 + depth / 8:
                nodes.append((tree, at, 0, 0.0, "LEAF", 0, 0, 0))
                votes += [
                    (tree, at, int(one), rng.uniform(least_weight, 1) / 2) for one in targets_of(tree, rng)
                ]
                continue
            feature, threshold, mode, missing = map(int, rng.integers([0, -2, 0, 0], [FEATURES, 3, 6, 2]))
            nodes.append(
                (tree, at, feature, float(threshold), MODES[mode], len(depths), len(depths) + 1, missing)
            )
            depths += [depth + 1] * 2
    fields = "treeids nodeids featureids values modes truenodeids falsenodeids missing_value_tracks_true"
    names = [f"nodes_{field}" for field in fields.split()]
    names += [f"{prefix}_{field}" for field in ["treeids", "nodeids", "ids", "weights"]]
    return dict(zip(names, map(list, [*zip(*nodes, strict=True), *zip(*votes, strict=True)]), strict=True))


VOTERS = {
    "all": lambda tree, rng: range(3),
    "one a tree": lambda tree, rng: [tree % 3],
    "one a leaf": lambda tree, rng: [rng.integers(3)],
    "two a tree": lambda tree, rng: [tree % 2 + rng.integers(2)],
}


@pytest.mark.parametrize("voters", VOTERS)
@pytest.mark.parametrize(("seed", "aggregate"), list(enumerate(["SUM", "AVERAGE", "MIN", "MAX"])))
@pytest.mark.parametrize("base", [{}, {"base_values": [0.1, -0.2, 0.3]}])
def test_regressor(device, voters, seed, aggregate, base):
    node = forest(seed, "target", VOTERS[voters]) | {
        "aggregate_function": aggregate,
        "post_transform": TRANSFORMS[seed],
    }
    check_op(device, "TreeEnsembleRegressor", [samples()], n_targets=3, **node, **base, **ML)


@pytest.mark.parametrize("transform", [*TRANSFORMS, "PROBIT"])
@pytest.mark.parametrize(
    "x", [samples(), samples()[:1], samples(dtype=np.float64)], ids=["many", "one", "float64"]
)
def test_regressor_with_one_target(device, transform, x):
    node = forest(7, "target", lambda *_: [0], least_weight=0) | {"aggregate_function": "AVERAGE"}
    node |= {"n_targets": 1, "base_values": [0.2], "post_transform": transform}
    check_op(device, "TreeEnsembleRegressor", [x], **node, **ML)


def test_float64_thresholds_keep_their_precision():
    node = forest(3, "target", VOTERS["all"])
    node["nodes_values_as_tensor"] = from_array(np.float64(node.pop("nodes_values")) + 1e-12)
    node["target_weights_as_tensor"] = from_array(np.float64(node.pop("target_weights")))
    check_op("cpu", "TreeEnsembleRegressor", [samples(dtype=np.float64)], n_targets=3, **node, **ML)


@pytest.mark.parametrize("voters", VOTERS)
@pytest.mark.parametrize(("seed", "dtype"), list(enumerate([np.float32, np.int32, np.int64, np.float32])))
@pytest.mark.parametrize("base", [{}, {"base_values": [0.1, -0.2, 0.3]}])
def test_classifier(device, voters, seed, dtype, base):
    node = forest(seed, "class", VOTERS[voters], trees=3) | {"post_transform": TRANSFORMS[seed], **base}
    node |= {"classlabels_int64s": [7, -1, 2**40], "outputs": 2}
    check_op(device, "TreeEnsembleClassifier", [samples(dtype=dtype)], **node, **ML)


@pytest.mark.parametrize("classes", [[0], [1], [0, 1]])
@pytest.mark.parametrize("least_weight", [0, -1])
@pytest.mark.parametrize("base", [{}, {"base_values": [0.05]}, {"base_values": [0.05, -0.11]}])
@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_classifier_of_two_classes(device, classes, least_weight, base, transform):
    node = forest(1, "class", lambda *_: classes, trees=2, least_weight=least_weight)
    node |= {"classlabels_int64s": [5, 9], "post_transform": transform, "outputs": 2, **base}
    check_op(device, "TreeEnsembleClassifier", [samples()], **node, **ML)


def test_leaves_that_vote_for_either_of_two_classes(device):
    node = forest(2, "class", lambda tree, rng: [rng.integers(2)], trees=2)
    check_op(
        device, "TreeEnsembleClassifier", [samples()], classlabels_int64s=[0, 1], outputs=2, **node, **ML
    )


def indexed_forest(seed, dtype, targets):
    """TreeEnsemble's attributes for three full trees of seven branches, some of which test sets."""
    rng = np.random.default_rng(seed)
    tree, at = np.divmod(np.arange(21), 7)
    is_last = at >= 3
    first_child = np.where(is_last, 8 * tree + 2 * (at - 3), 7 * tree + 2 * at + 1)
    modes = rng.integers(0, 9, 21).clip(0, 6).astype(np.uint8)
    sets = [[*rng.permutation(7)[: rng.integers(1, 6)] - 3, np.nan] for mode in modes if mode == 6]
    lists = {
        "tree_roots": [0, 7, 14],
        "nodes_featureids": rng.integers(0, FEATURES, 21),
        "nodes_truenodeids": first_child,
        "nodes_falsenodeids": first_child + 1,
        "nodes_trueleafs": is_last,
        "nodes_falseleafs": is_last,
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 21),
        "leaf_targetids": rng.integers(0, targets, 24),
    }
    return {name: list(map(int, values)) for name, values in lists.items()} | {
        "nodes_modes": from_array(modes),
        "nodes_splits": from_array(rng.integers(-2, 3, 21).astype(dtype)),
        "membership_values": from_array(np.concatenate(sets).astype(dtype)),
        "leaf_weights": from_array(rng.standard_normal(24).astype(dtype)),
        "n_targets": targets,
        "domain": "ai.onnx.ml",
        "domain_opset": 5,
    }


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("targets", [1, 3])
def test_tree_ensemble(device, seed, targets):
    dtype = np.float64 if seed == 7 else np.float32
    node = indexed_forest(seed, dtype, targets) | {
        "aggregate_function": seed % 4,
        "post_transform": seed // 2,
    }
    check_op(device, "TreeEnsemble", [samples(dtype=dtype)], tolerance=2e-5, **node)


def test_no_samples_and_more_than_one_batch_of_them(device):
    node = forest(0, "target", VOTERS["one a leaf"], trees=300) | {"n_targets": 3, **ML}
    check_op(device, "TreeEnsembleRegressor", [samples(0)], want=[np.zeros((0, 3), np.float32)], **node)
    # Work that goes in pieces is never replayed, which `check_op` would ask for.
    model, feed = node_model("TreeEnsembleRegressor", [samples(9500)], **node)
    assert_close(mlx_session(model, device).run(None, feed), cpu_session(model).run(None, feed))


def test_kernels_grow_with_the_depth_and_not_with_the_trees():
    node = forest(0, "target", lambda *_: [0], trees=200)
    model, feed = node_model("TreeEnsembleRegressor", [samples()], n_targets=1, **node, **ML)
    session = mlx_session(model, "cpu_as_gpu")
    with counting() as work:
        session.run(None, feed)
    assert work["kernels"] <= 4 * 6 + 3


def test_too_few_features_are_an_error(device):
    node = forest(0, "target", VOTERS["all"]) | {"n_targets": 3, **ML}
    check_rejects(device, "TreeEnsembleRegressor", [samples()], [f32([[1, 2]])], "need 4 features", **node)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("nodes_truenodeids", 0, "has a cycle"),
        ("nodes_falsenodeids", 99, "has no node 99"),
        ("nodes_featureids", -1, "feature -1 is out of range"),
        ("target_ids", 3, "target 3 is out of range"),
    ],
)
def test_a_broken_tree_is_refused(capfd, name, value, reason):
    node = forest(0, "target", VOTERS["all"]) | {"n_targets": 3, **ML}
    node[name][0] = value
    model, _ = node_model("TreeEnsembleRegressor", [samples()], **node)
    config = {"session.disable_cpu_ep_fallback": "1"}
    with pytest.raises(Exception, match=r"fallback|TreeEnsemble|tree"):
        mlx_session(model, "cpu", config, claim_debug=1)
    assert reason in capfd.readouterr().err
