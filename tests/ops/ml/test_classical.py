"""The numeric ai.onnx.ml operators, and TfIdfVectorizer."""

import numpy as np
import pytest
from onnx import numpy_helper

from support.harness import check_op, check_rejects, f32, i64, node_model, open_session, placement, rand

ML = {"domain": "ai.onnx.ml"}
TYPES = [np.float32, np.float64, np.int32, np.int64]
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def floats(count, seed=0):
    return rand(count, seed=seed).tolist()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(3,), (4, 3), (0, 3), (2, 3, 2)])
@pytest.mark.parametrize("count", [1, 3])
def test_scaler(device, dtype, shape, count):
    check_op(
        device, "Scaler", [rand(*shape, dtype=dtype)], offset=floats(count), scale=floats(count, 1), **ML
    )


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer(device, dtype, norm):
    x = np.array([[1, -4, 2], [0, 0, 0], [-3, -1, -2], [-1, 0, -5]], dtype)
    for rows in (x, x[0], x[:0]):
        check_op(device, "Normalizer", [rows], norm=norm, **ML)


@pytest.mark.parametrize("dtype", TYPES)
def test_binarizer(device, dtype):
    x = np.array([[-1, -0.5, 0, 3]], dtype)
    check_op(device, "Binarizer", [x], threshold=-0.5, want=[(x > -0.5).astype(dtype)], **ML)


@pytest.mark.parametrize("fills", [[7], [7, 8, 9]])
def test_imputer(device, fills):
    x = f32([[np.nan, 1, 2], [2, 0, np.nan]])
    for missing in (np.nan, 2.0):
        check_op(device, "Imputer", [x], imputed_value_floats=f32(fills), replaced_value_float=missing, **ML)
    x = i64([[2**40, 0, 2**40 + 1], [1, 2**40, 2**40]])
    check_op(device, "Imputer", [x], imputed_value_int64s=fills, replaced_value_int64=2**40, **ML)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(5,), (2, 5), (2, 3, 5), (0, 5)])
def test_array_feature_extractor(device, dtype, shape):
    for indices in (i64(2), i64([[4, 0], [0, 1]])):
        check_op(device, "ArrayFeatureExtractor", [rand(*shape, dtype=dtype), indices], **ML)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shapes", [[(2, 3), (2, 1), (2, 2, 2)], [(3,), (1,), (1, 4)]])
def test_feature_vectorizer_cuts_and_pads(device, dtype, shapes):
    inputs = [rand(*shape, dtype=dtype) for shape in shapes]
    check_op(device, "FeatureVectorizer", inputs, inputdimensions=[2, 3, 4], **ML)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("x", [[[4, 9.5], [-1, 2**40], [0, 3]], 4, []])
def test_one_hot_encoder(device, dtype, x):
    check_op(device, "OneHotEncoder", [np.array(x).astype(dtype)], cats_int64s=[9, 2**40, 4, -1, 4], **ML)


@pytest.mark.parametrize("version", [2, 4])
@pytest.mark.parametrize(
    "values", [{"values_int64s": [1, 2**50, 3, 4]}, {"values_floats": floats(4), "default_float": 7.0}]
)
def test_label_encoder(device, version, values):
    node = {**ML, "domain_opset": version, **values}
    x = i64([[5, 2**60, 2**60 + 1], [-3, -9, 2**62]])
    for given in (x, x[0, 0], x[:0]):
        check_op(device, "LabelEncoder", [given], keys_int64s=[5, 2**60 + 1, -3, 5], **node)
    x = f32([np.nan, -0.0, 1.5, np.inf, -np.inf, 2])
    check_op(device, "LabelEncoder", [x], keys_floats=[1.5, np.nan, 0.0, -np.inf], **node)


@pytest.mark.parametrize(("source", "target"), [(np.int64, np.float64), (np.float64, np.int64)])
def test_label_encoder_with_tensors(device, source, target):
    tensors = {
        "keys": np.array([3, 1], source),
        "values": np.array([5, 6], target),
        "default": np.array([9], target),
    }
    attributes = {f"{name}_tensor": numpy_helper.from_array(value) for name, value in tensors.items()}
    check_op(device, "LabelEncoder", [np.array([1, 2, 3], source)], domain_opset=4, **attributes, **ML)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("shortest", "longest", "skips"), [(1, 1, 3), (1, 3, 0), (2, 3, 2), (3, 3, 100)])
def test_tf_idf_vectorizer(device, dtype, mode, shortest, longest, skips):
    attributes = {
        "pool_int64s": [2, 0, 1, 2, 2, 2, 3, 0, 1, 2, 0, 3, 3, 1],
        "ngram_counts": [0, 2, 8],
        "ngram_indexes": [6, 0, 2, 1, 5, 3, 4],
        "weights": floats(7),
        "min_gram_length": shortest,
        "max_gram_length": longest,
        "max_skip_count": skips,
    }
    x = rand(3, 60, dtype=dtype) % 5
    for tokens in (x, x[0], x[0, 0], x[:, :2], x[:, :0]):
        check_op(device, "TfIdfVectorizer", [tokens], mode=mode, **attributes)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 3])
def test_linear_regressor(device, transform, targets):
    node = {**ML, "coefficients": floats(4 * targets), "targets": targets, "post_transform": transform}
    check_op(device, "LinearRegressor", [rand(4)], **node)
    for x in (rand(5, 4), rand(0, 4)):
        check_op(device, "LinearRegressor", [x], intercepts=floats(targets), **node)


@pytest.mark.parametrize("transform", ["PROBIT", "SOFTMAX_ZERO"])
def test_transforms_of_zeros_and_probabilities(device, transform):
    node = {**ML, "coefficients": np.eye(3).ravel(), "targets": 3, "post_transform": transform}
    x = f32([[0, 0.2, 0.9], [0.5, 0.01, 0.7], [0, 0, 0]])
    check_op(device, "LinearRegressor", [x], tolerance=1e-4, **node)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("columns", "labels"), [(1, [7, -2]), (2, [7, -2]), (3, [7, 2**40, 0])])
def test_linear_classifier(device, transform, columns, labels):
    node = {**ML, "coefficients": floats(4 * columns), "intercepts": floats(columns), "outputs": 2}
    for x in (rand(20, 4), rand(4, dtype=np.int64), rand(0, 4), rand(2, 4, dtype=np.float64)):
        check_op(device, "LinearClassifier", [x], classlabels_ints=labels, post_transform=transform, **node)


def machine(kernel, vectors):
    parameters = [0.3, 0.5, 3.0]
    return {**ML, "kernel_type": kernel, "kernel_params": parameters, "support_vectors": floats(4 * vectors)}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("one_class", [0, 1])
@pytest.mark.parametrize("vectors", [0, 6])
def test_svm_regressor(device, kernel, one_class, vectors):
    node = {"coefficients": floats(vectors or 4), "rho": [0.2], "n_supports": vectors, "one_class": one_class}
    for x in (rand(9, 4), rand(4)):
        check_op(device, "SVMRegressor", [x], **machine(kernel, 6), **node)


def test_radial_kernel_far_from_the_origin(device):
    node = {**machine("RBF", 6), "support_vectors": rand(24) + 5000, "coefficients": floats(6)}
    check_op(device, "SVMRegressor", [rand(9, 4) + 5000], rho=[0.0], n_supports=6, **node)


def classifier(kernel, sizes, calibrated=False):
    classes = len(sizes)
    pairs = classes * (classes - 1) // 2
    return {
        **machine(kernel, sum(sizes)),
        **({"prob_a": floats(pairs, 1), "prob_b": floats(pairs, 2)} if calibrated else {}),
        "vectors_per_class": sizes,
        "classlabels_ints": list(range(10, 10 + classes)),
        "coefficients": floats((classes - 1) * sum(sizes)),
        "rho": [rho / 4 for rho in floats(pairs)],
        "outputs": 2,
    }


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("sizes", [[3, 2], [2, 1, 3], [2, 0, 3, 1, 2]])
@pytest.mark.parametrize("calibrated", [False, True])
def test_svm_classifier(device, kernel, sizes, calibrated):
    for x in (rand(30, 4), rand(0, 4)):
        check_op(device, "SVMClassifier", [x], **classifier(kernel, sizes, calibrated))


@pytest.mark.parametrize("transform", TRANSFORMS[1:])
@pytest.mark.parametrize("sizes", [[3, 2], [2, 1, 3]])
@pytest.mark.parametrize("calibrated", [False, True])
def test_svm_classifier_transforms(device, transform, sizes, calibrated):
    node = classifier("RBF", sizes, calibrated)
    check_op(device, "SVMClassifier", [rand(9, 4, dtype=np.int32) // 4], post_transform=transform, **node)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("signs", [np.abs, np.positive])
def test_svm_classifier_without_vectors(device, classes, signs):
    node = {"coefficients": signs(rand(4 * classes)), "classlabels_ints": [5, 3, 8][:classes], "rho": [0.1]}
    check_op(device, "SVMClassifier", [rand(40, 4)], kernel_params=[0.0] * 3, outputs=2, **node, **ML)


@pytest.mark.parametrize(
    ("op", "good", "bad", "message", "attributes"),
    [
        ("Scaler", [rand(2, 3)], [rand(2, 4)], "do not fit", {"offset": floats(3), "scale": floats(3)}),
        ("Normalizer", [rand(2, 3)], [rand(2, 3, 1)], "neither", {"norm": "L1"}),
        ("Binarizer", [rand(2)], [f32([np.nan])], "NaN", {}),
        ("ArrayFeatureExtractor", [rand(3), i64([2])], [rand(3), i64([3])], "outside", {}),
        (
            "FeatureVectorizer",
            [rand(2, 1)] * 2,
            [rand(2, 1), rand(3, 1)],
            "cannot join",
            {"inputdimensions": [1, 1]},
        ),
        ("OneHotEncoder", [i64([1])], [i64([2])], "unknown", {"cats_int64s": [1], "zeros": 0}),
        ("LinearRegressor", [rand(2, 3)], [rand(2, 4)], "cannot multiply", {"coefficients": floats(3)}),
        ("SVMClassifier", [rand(2, 4)], [rand(2, 1)], "4 features", classifier("RBF", [2, 2])),
    ],
)
def test_bad_input_is_an_error(device, op, good, bad, message, attributes):
    check_rejects(device, op, good, bad, message, **{**ML, **attributes})


def test_string_labels_stay_on_the_cpu_provider(device):
    node = {"coefficients": floats(4), "intercepts": floats(2), "classlabels_strings": ["no", "yes"]}
    model, _ = node_model("LinearClassifier", [rand(3, 2)], outputs=2, **node, **ML)
    assert placement(open_session(model, device=device)) == (0, ["LinearClassifier"])
