"""Classical machine learning."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import numpy_helper

from .case import ML, Case, integers, ints, node, normal

FEATURES = 64
TREES = 100
# Each tree is full, with this many branches and one more leaf.
BRANCHES = 63


def on_samples(op: str, count: int, attributes: Callable[[], dict[str, Any]], **rest: Any) -> Case:
    return node(op, lambda n: [normal(count * n, FEATURES)], domain=ML, sized=lambda _: attributes(), **rest)


def numbers(count: int) -> Any:
    return normal(count).tolist()


def support_vectors(count: int) -> dict[str, Any]:
    kernel = {"kernel_type": "RBF", "kernel_params": [0.01, 0.0, 3.0]}
    return {
        **kernel,
        "support_vectors": numbers(count * FEATURES),
        "coefficients": numbers(count),
        "rho": [0.1],
    }


def old_forest(leaf: str, targets: int) -> dict[str, Any]:
    trees, nodes = np.divmod(np.arange(TREES * (2 * BRANCHES + 1)), 2 * BRANCHES + 1)
    is_leaf = nodes >= BRANCHES
    leaves = int(is_leaf.sum())
    return {
        "nodes_treeids": trees.tolist(),
        "nodes_nodeids": nodes.tolist(),
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ").tolist(),
        "nodes_featureids": integers(FEATURES, nodes.size).tolist(),
        "nodes_values": numbers(nodes.size),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * nodes + 1).tolist(),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * nodes + 2).tolist(),
        f"{leaf}_treeids": trees[is_leaf].tolist(),
        f"{leaf}_nodeids": nodes[is_leaf].tolist(),
        f"{leaf}_ids": (trees[is_leaf] % targets).tolist(),
        f"{leaf}_weights": numbers(leaves),
    }


def forest() -> dict[str, Any]:
    trees, nodes = np.divmod(np.arange(TREES * BRANCHES), BRANCHES)
    attributes = {
        "n_targets": 1,
        "tree_roots": list(range(0, nodes.size, BRANCHES)),
        "nodes_modes": numpy_helper.from_array(np.zeros(nodes.size, np.uint8)),
        "nodes_featureids": integers(FEATURES, nodes.size).tolist(),
        "nodes_splits": numpy_helper.from_array(normal(nodes.size)),
        "leaf_targetids": [0] * (nodes.size + TREES),
        "leaf_weights": numpy_helper.from_array(normal(nodes.size + TREES)),
    }
    for side, child in [("true", 2 * nodes + 1), ("false", 2 * nodes + 2)]:
        is_leaf = child >= BRANCHES
        places = np.where(is_leaf, trees * (BRANCHES + 1) + child - BRANCHES, trees * BRANCHES + child)
        attributes[f"nodes_{side}nodeids"] = places.tolist()
        attributes[f"nodes_{side}leafs"] = is_leaf.astype(int).tolist()
    return attributes


CASES = [
    on_samples(
        "LinearClassifier",
        5000,
        lambda: {"coefficients": numbers(10 * FEATURES), "intercepts": numbers(10)},
        outputs=2,
        classlabels_ints=list(range(10)),
        post_transform="SOFTMAX",
    ),
    on_samples("LinearRegressor", 5000, lambda: {"coefficients": numbers(FEATURES), "intercepts": [0.5]}),
    on_samples("SVMRegressor", 200, lambda: support_vectors(2000), n_supports=2000),
    on_samples(
        "SVMClassifier",
        200,
        lambda: support_vectors(2000),
        outputs=2,
        vectors_per_class=[1000, 1000],
        classlabels_ints=[0, 1],
    ),
    on_samples("TreeEnsemble", 1000, forest, ml_opset=5),
    on_samples("TreeEnsembleRegressor", 1000, lambda: old_forest("target", 1), n_targets=1),
    on_samples(
        "TreeEnsembleClassifier",
        1000,
        lambda: old_forest("class", 4),
        outputs=2,
        classlabels_int64s=[0, 1, 2, 3],
    ),
    on_samples("Binarizer", 5000, dict),
    on_samples("Normalizer", 5000, dict, norm="L2"),
    on_samples(
        "Imputer", 5000, lambda: {"imputed_value_floats": numbers(FEATURES)}, replaced_value_float=np.nan
    ),
    on_samples("Scaler", 5000, lambda: {"scale": numbers(FEATURES), "offset": numbers(FEATURES)}),
    node(
        "ArrayFeatureExtractor",
        lambda n: [normal(5000 * n, FEATURES), ints(*range(0, FEATURES, 3))],
        domain=ML,
    ),
    node(
        "FeatureVectorizer",
        lambda n: [normal(5000 * n, 32), normal(5000 * n, 32)],
        domain=ML,
        inputdimensions=[32, 32],
    ),
    node(
        "LabelEncoder",
        lambda n: [integers(1200, 50_000 * n)],
        domain=ML,
        keys_int64s=list(range(1000)),
        values_int64s=list(range(1000, 0, -1)),
    ),
    node("OneHotEncoder", lambda n: [integers(50, 5000 * n)], domain=ML, cats_int64s=list(range(50))),
    node(
        "TfIdfVectorizer",
        lambda n: [integers(1200, 100 * n, 200)],
        mode="TF",
        min_gram_length=1,
        max_gram_length=2,
        max_skip_count=0,
        ngram_counts=[0, 1000],
        ngram_indexes=list(range(1500)),
        pool_int64s=[*range(1000), *range(1000)],
    ),
]
