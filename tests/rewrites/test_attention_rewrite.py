"""Attention becomes one call in each spelling that exports use, and keeps its answer on any shape."""

import numpy as np
import pytest

from support.harness import AtMost, f32, i64, parse, rand

LOWEST = np.finfo(np.float32).min


def attention(opset=13, axis=-1, extra=""):
    graph = f"""g (float[] q, float[] k, float[] v, float[] mask) => (float[] y{extra}) {{
        scores = MatMul(q, k)
        scaled = Div(scores, root)
        masked = Add(mask, scaled)
        weights = Softmax<axis = {axis}>(masked)
        y = MatMul(weights, v)
    }}"""
    return parse(graph, opset=opset, root=f32(3))


def heads(q=(2, 3, 5, 4), k=(2, 3, 4, 6), v=(2, 3, 6, 7), mask=(2, 1, 1, 6)):
    return {"q": rand(*q), "k": rand(*k), "v": rand(*v), "mask": rand(*mask)}


def test_attention_becomes_one_call_and_handles_every_shape(rewrites):
    hidden_rows = {**heads(), "mask": np.full((2, 1, 1, 6), np.finfo(np.float32).min)}
    odd = [
        heads((3, 5, 4), (3, 4, 6), (3, 6, 7), (5, 6)),
        heads(k=(4, 6), v=(1, 3, 6, 7)),
        heads((1, 3, 5, 4), (1, 3, 4, 6), (1, 3, 6, 7)),
        heads((2, 2, 3, 5, 4), (2, 2, 3, 4, 6), (2, 2, 3, 6, 7), ()),
        heads(q=(2, 3, 0, 4)),
    ]
    # The rest is the mask's formula, which all layers share.
    assert rewrites(attention(), heads(), hidden_rows, *odd) == ("attention x1", AtMost(2))


@pytest.mark.parametrize("form", [{"axis": 2}, {"opset": 11, "axis": 2}, {"opset": 11, "axis": 3}])
def test_attention_keeps_the_softmax_axes(rewrites, form):
    assert rewrites(attention(**form), heads())[0] == "attention x1"


def test_attention_whose_weights_are_wanted_is_left(rewrites):
    assert rewrites(attention(extra=", float[] weights"), heads())[0] == ""


def spelled(lines, feed, **constants):
    """A model whose inputs have the feed's types and unknown ranks. Floats among the constants follow `q`."""
    kinds = {"float32": "float", "float16": "float16", "bool": "bool", "int64": "int64"}
    inputs = ", ".join(f"{kinds[value.dtype.name]}[] {name}" for name, value in feed.items())
    numbers = {"zero": [0], "hidden": [-np.inf], "c": 0.6, "one": [1]}
    constants = {name: np.array(value, feed["q"].dtype) for name, value in numbers.items()} | constants
    return parse(f"g ({inputs}) => ({kinds[feed['q'].dtype.name]}[] y) {{ {lines} }}", **constants)


def padded(dtype=np.float32, size=4, **shapes):
    """With `keep`, which hides every key from one query, and a `mask` to match."""
    feed = heads(**{"q": (2, 3, 5, size), "k": (2, 3, size, 6), "v": (2, 3, 6, size), **shapes})
    keep = rand(2, 1, 5, 6, dtype=bool)
    keep[..., 0] = True
    keep[1, 0, 2] = False
    feed["mask"] = np.where(keep, 0, -np.inf)
    return {**{name: value.astype(dtype) for name, value in feed.items()}, "keep": keep}


WEIGHTED = "\n weights = Softmax(logits)\n y = MatMul(weights, v)"
GUARDED = """
    weights = Softmax(logits)
    bad = IsNaN(weights)
    good = Where(bad, zero, weights)
    y = MatMul(good, v)"""
SPLIT_SCALE = "\n qs = Mul(q, factor)\n ks = Mul(k, factor)\n logits = MatMul(qs, ks)" + WEIGHTED


@pytest.mark.parametrize(
    "factor",
    [
        "factor = Sqrt(c)",
        """dims = Shape(q)
           size = Slice(dims, last, end)
           real = Cast<to = 1>(size)
           root = Sqrt(real)
           scale = Div(one, root)
           factor = Sqrt(scale)""",
    ],
)
def test_a_scale_may_be_split_and_computed_from_shapes(rewrites, factor):
    model = spelled(factor + SPLIT_SCALE, padded(), last=i64([-1]), end=i64([9]))
    assert rewrites(model, padded(), padded(size=7), padded(k=(4, 6))) == ("attention x1", 1)


def test_a_scale_that_is_data_or_a_vector_stays_outside_the_call(rewrites):
    feed = {**padded(), "factor": f32(0.5)}
    assert rewrites(spelled(SPLIT_SCALE, feed), feed) == ("attention x1", AtMost(3))
    lines = "dims = Shape(q)\n factor = Cast<to = 1>(dims)\n qs = Div(q, factor)\n logits = MatMul(qs, k)"
    assert rewrites(spelled(lines + WEIGHTED, padded()), padded()) == ("attention x1", AtMost(4))


@pytest.mark.parametrize("choice", ["keep, scores, fill", "keep, fill, scores"])
@pytest.mark.parametrize(("fill", "fires"), [(LOWEST, True), (-np.inf, True), (-5, False)])
def test_a_boolean_mask_may_fill_the_scores(rewrites, choice, fill, fires):
    feed = padded()
    if fill == -np.inf:
        feed["keep"][..., :2] = True, False
    model = spelled(f"scores = MatMul(q, k)\n logits = Where({choice})" + WEIGHTED, feed, fill=f32(fill))
    names, kernels = rewrites(model, feed, {**feed, "keep": np.stack([feed["keep"]] * 2)})
    assert (names, kernels) == (("attention x1", AtMost(5)) if fires else ("", AtMost(4)))


@pytest.mark.parametrize("bad", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize(("queries", "size"), [(5, 4), (1, 64), (11, 64)])
@pytest.mark.parametrize(
    ("lines", "fill"),
    [
        ("logits = Where(keep, scores, fill)" + WEIGHTED, LOWEST),
        ("drop = Not(keep)  logits = Where(drop, fill, scores)" + WEIGHTED, -np.inf),
        ("logits = Where(keep, scores, fill)" + GUARDED, -np.inf),
        ("drop = Not(keep)  logits = Where(drop, fill, scores)" + GUARDED, -np.inf),
        ("chosen = Where(keep, scores, fill)  logits = Add(chosen, mask)" + WEIGHTED, LOWEST),
    ],
    ids=["lowest", "infinite", "guarded", "guarded and turned", "with a sum"],
)
def test_a_hidden_key_that_is_not_finite_stays_hidden(rewrites, lines, fill, queries, size, bad):
    feed = heads((2, 3, queries, size), (2, 3, size, 6), (2, 3, 6, size))
    feed["q"] /= 4
    # The second entry of the batch sees no key at all.
    feed["keep"] = (np.arange(6) < [[4], [0]]).reshape(2, 1, 1, 6)
    feed["k"][..., 4:] = bad
    assert (
        rewrites(spelled("scores = MatMul(q, k)  " + lines, feed, fill=f32(fill)), feed)[0] == "attention x1"
    )


def test_a_row_that_is_all_fill_averages_the_values_of_its_repeated_head(rewrites):
    lines = """
        k5 = Unsqueeze(k, third)  k6 = Expand(k5, wide)  keys = Reshape(k6, merged)
        v5 = Unsqueeze(v, third)  v6 = Expand(v5, wide)  values = Reshape(v6, merged)
        turned = Transpose<perm = [0, 1, 3, 2]>(keys)  scores = MatMul(q, turned)
        logits = Where(keep, scores, fill)  weights = Softmax(logits)  y = MatMul(weights, values)"""
    feed = {"q": rand(1, 6, 3, 4), "k": rand(1, 2, 5, 4), "v": rand(1, 2, 5, 4, seed=1)}
    feed["keep"] = np.tri(3, 5, -1, dtype=bool)
    shapes = {"third": i64([2]), "wide": i64([1, 2, 3, 5, 4]), "merged": i64([1, 6, 5, 4])}
    assert rewrites(spelled(lines, feed, fill=f32(LOWEST), **shapes), feed)[0] == "attention x1"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("size", [4, 64])
@pytest.mark.parametrize("mask", ["Where(keep, zero, hidden)", "Identity(mask)"])
def test_a_guard_zeroes_rows_that_see_nothing(rewrites, dtype, size, mask):
    feed = padded(dtype, size)
    odd = padded(dtype, size, k=(size, 6))
    lines = (
        f"added = {mask}\n product = MatMul(q, k)\n scores = Mul(product, c)\n logits = Add(scores, added)"
    )
    names, kernels = rewrites(spelled(lines + GUARDED, feed, c=np.array(0.125, dtype)), feed, odd)
    assert names == "attention x1"
    if "Where" in mask and (dtype == np.float32 or size == 64):
        assert kernels == 1


def test_a_guard_keeps_the_mean_of_a_row_that_the_lowest_float_masks(rewrites):
    feed = padded()
    feed["mask"] = np.maximum(feed["mask"], LOWEST)
    model = spelled("scores = MatMul(q, k)\n logits = Add(scores, mask)" + GUARDED, feed)
    assert rewrites(model, feed)[0] == "attention x1"


def test_a_guard_that_gives_another_value_is_left(rewrites):
    lines = "scores = MatMul(q, k)\n logits = Add(scores, mask)" + GUARDED.replace("zero", "one")
    assert rewrites(spelled(lines, padded()), padded())[0] == ""


@pytest.mark.parametrize(("dtype", "inner", "outer", "fires"), [("e", 1, 10, True), ("f", 10, 1, False)])
def test_softmax_may_be_cast_up_but_not_down(rewrites, dtype, inner, outer, fires):
    # Equal scores keep half precision's rounding out of the comparison.
    feed = padded(dtype, 64, k=(2, 3, 64, 4), v=(2, 3, 4, 64))
    feed["k"] *= 0
    lines = f"""scores = MatMul(q, k)
        logits = Cast<to = {inner}>(scores)
        weights = Softmax(logits)
        back = Cast<to = {outer}>(weights)
        y = MatMul(back, v)"""
    assert rewrites(spelled(lines, feed), feed)[0] == ("attention x1" if fires else "")


def repeated_heads(axis=2, wide=(2, 2, 3, 6, 4), merged=(2, 6, 6, 4)):
    lines = "".join(
        f"{x}5 = Unsqueeze({x}, axis)\n {x}e = Expand({x}5, wide)\n {x}r = Reshape({x}e, merged)\n"
        for x in "kv"
    )
    lines += "kt = Transpose<perm = [0, 1, 3, 2]>(kr)\n logits = MatMul(q, kt)" + WEIGHTED.replace(
        "v)", "vr)"
    )
    feed = {"q": rand(2, merged[1], 5, 4), "k": rand(2, 2, 6, 4), "v": rand(2, 2, 6, 4, seed=1)}
    return spelled(lines, feed, axis=i64([axis]), wide=i64(wide), merged=i64(merged)), feed


def test_repeated_heads_are_shared(rewrites):
    model, feed = repeated_heads()
    assert rewrites(model, feed, {**feed, "k": rand(1, 2, 6, 4)}, {**feed, "q": rand(5, 4)})[1] == 1


def test_a_query_may_be_a_vector(rewrites):
    model, feed = repeated_heads(wide=(2, 2, 1, 6, 4), merged=(2, 2, 6, 4))
    assert rewrites(model, {**feed, "q": rand(4)})[0] == "attention x1"


@pytest.mark.parametrize("form", [{"axis": 1, "wide": (2, 3, 2, 6, 4)}, {"merged": (2, 3, 12, 4)}])
def test_heads_that_are_repeated_another_way_keep_their_answer(rewrites, form):
    assert rewrites(*repeated_heads(**form))[0] == "attention x1"


def test_one_head_of_keys_serves_all_queries(rewrites):
    feed = padded(k=(2, 1, 4, 6), v=(2, 1, 6, 4))
    assert rewrites(spelled("logits = MatMul(q, k)" + WEIGHTED, feed), feed) == ("attention x1", 1)


@pytest.mark.parametrize(("grouped", "is_one_call"), [([2, 3, 5, 6], True), ([2, 5, -1, 6], False)])
def test_heads_may_be_folded_into_the_batch_except_around_the_mask(rewrites, grouped, is_one_call):
    feed = heads((6, 5, 4), (6, 4, 6), (6, 6, 7))
    lines = """scores = MatMul(q, k)
        apart = Reshape(scores, grouped)
        masked = Add(apart, mask)
        logits = Reshape(masked, folded)"""
    names, kernels = rewrites(
        spelled(lines + WEIGHTED, feed, grouped=i64(grouped), folded=i64([6, 5, 6])), feed
    )
    assert (names, kernels) == ("attention x1", AtMost(2 if is_one_call else 5))
