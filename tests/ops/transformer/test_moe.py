import ml_dtypes
import numpy as np
import pytest

from support.harness import (
    assert_close,
    check_rejects,
    cpu_session,
    mlx_session,
    open_session,
    placement,
    rand,
)
from support.transformer import MS, check_as, each_float, is_float, pack, random_codes, softmax, typed_model

EXPERTS = 4
WIDTH = 64
INNER = 96
SWIGLU = {"activation_type": "swiglu", "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}
FORMS = {
    "relu": {"activation_type": "relu", "k": 1},
    "gelu": {"activation_type": "gelu", "k": 2, "normalize_routing_weights": 1},
    "silu": {"activation_type": "silu", "k": 2},
    "identity": {"activation_type": "identity", "k": 4},
    "swiglu": {**SWIGLU, "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1},
}


def routed(*tokens):
    """Tokens, and logits that stay distinct in every type."""
    ranks = rand(int(np.prod(tokens)), EXPERTS).argsort(-1)
    return [rand(*tokens, WIDTH), (ranks / 2).astype(np.float32)]


def dense(outputs, inputs, seed=0):
    return [
        rand(EXPERTS, outputs, inputs, seed=seed) / np.float32(inputs**0.5),
        rand(EXPERTS, outputs, seed=seed) / 4,
    ]


@each_float
@pytest.mark.parametrize("tokens", [(1, 3), (40,)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_moe(device, dtype, form, tokens):
    inputs = [*routed(*tokens), *dense(INNER * (2 if form == "swiglu" else 1), WIDTH), *dense(WIDTH, INNER)]
    check_as(device, dtype, "MoE", inputs, weights=range(2, 6), domain=MS, **FORMS[form])


def swiglu(gate, value):
    gate = np.minimum(gate, 1.5)
    return gate / (1 + np.exp(-1.702 * gate)) * (np.clip(value, -1.5, 1.5) + 1)


def geglu(gate, value):
    return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * value


@each_float
@pytest.mark.parametrize(
    ("third", "attributes", "gated"),
    [
        (True, {"activation_type": "silu"}, lambda gate, value: gate / (1 + np.exp(-gate)) * value),
        (True, {"activation_type": "relu2"}, lambda gate, value: np.maximum(gate, 0) ** 2 * value),
        (True, SWIGLU, swiglu),
        (False, {**SWIGLU, "swiglu_fusion": 2}, swiglu),
        (False, {"activation_type": "geglu", "swiglu_fusion": 2}, geglu),
    ],
)
def test_gates_that_the_cpu_provider_lacks(device, dtype, third, attributes, gated):
    def reference(x, logits, *layers):
        def layer(index, x):
            return x @ layers[index].swapaxes(1, 2) + layers[index + 1][:, None]

        y = layer(2, gated(*((layer(0, x), layer(4, x)) if third else np.split(layer(0, x), 2, -1))))
        shares = softmax(logits) * (logits >= np.sort(logits)[:, -2:-1])
        return [np.einsum("te,etw->tw", shares, y)]

    inputs = [*routed(5), *dense(INNER * (1 if third else 2), WIDTH), *dense(WIDTH, INNER)]
    inputs += dense(INNER, WIDTH, seed=1) if third else []
    check_as(device, dtype, "MoE", inputs, reference=reference, domain=MS, k=2, **attributes)


def quantized(outputs, inputs, bits, block):
    """The codes, scales and bias, and the zero points."""
    shape = (EXPERTS, outputs, -(-inputs // block)) if block else (EXPERTS, outputs)
    scales = (np.abs(rand(*shape)) + 0.1) / np.float32(inputs**0.5 * (1 << bits - 1))
    codes = pack(random_codes(bits, EXPERTS, outputs, inputs), bits)
    return [codes, scales, rand(EXPERTS, outputs) / 4], pack(random_codes(bits, *shape), bits)


@each_float
@pytest.mark.parametrize(
    ("bits", "block", "zero_points", "tokens", "form"),
    [
        (4, 0, False, 3, "swiglu"),
        (8, 0, False, 40, "swiglu"),
        (4, 0, True, 3, "swiglu"),
        (4, 32, True, 40, "swiglu"),
        (4, 16, False, 3, "swiglu"),
        (2, 32, False, 3, "swiglu"),
        (4, 64, False, 3, "swiglu"),
        (4, 32, False, 3, "unnormalized"),
        (4, 32, False, 3, "shares"),
        (4, 32, False, 3, "unnormalized shares"),
    ],
)
def test_quantized_moe(device, dtype, bits, block, zero_points, tokens, form):
    (first, first_zeros), (second, second_zeros) = (
        quantized(*shape, bits, block) for shape in [(2 * INNER, WIDTH), (WIDTH, INNER)]
    )
    inputs = [*routed(tokens), *first, *second, None, None, None]
    inputs += [first_zeros, second_zeros, None] if zero_points else [None] * 3
    inputs += [np.abs(rand(tokens, EXPERTS))] if "shares" in form else []
    node = {**FORMS["swiglu"], "domain": MS, "expert_weight_bits": bits} | (
        {"block_size": block} if block else {}
    )
    node["normalize_routing_weights"] = int("unnormalized" not in form)
    check_as(device, dtype, "QMoE", inputs, weights=range(2, 13), **node)


def test_weights_of_too_few_experts_are_an_error(device):
    good = [*routed(3), *dense(INNER, WIDTH), *dense(WIDTH, INNER)]
    check_rejects(device, "MoE", good, [*good[:2], good[2][:3], *good[3:]], "4 experts", domain=MS, k=2)


def relabelled(inputs, *indices):
    """The same bytes under the shapes of older exports: `[experts, inputs, outputs]`."""
    inputs = list(inputs)
    for index, width in zip(indices, (WIDTH, INNER), strict=True):
        inputs[index] = inputs[index].reshape(EXPERTS, width, -1)
    return inputs


def integer_experts(block):
    return [*routed(3), *quantized(2 * INNER, WIDTH, 4, block)[0], *quantized(WIDTH, INNER, 4, block)[0]]


def test_the_older_layout(device):
    inputs = relabelled([*routed(3), *dense(INNER, WIDTH), *dense(WIDTH, INNER)], 2, 4)
    check_as(device, np.float32, "MoE", inputs, weights=range(2, 6), domain=MS, k=2)
    inputs = relabelled(integer_experts(32), 2, 5)
    node = {**FORMS["swiglu"], "domain": MS, "block_size": 32, "weights_prepacked": 0}
    check_as(device, np.float32, "QMoE", inputs, weights=range(2, 8), **node)


def test_scales_by_row_despite_a_block_size(device):
    node = {**FORMS["swiglu"], "domain": MS, "block_size": 32}
    check_as(device, np.float32, "QMoE", integer_experts(0), weights=range(2, 8), **node)


@pytest.mark.parametrize("block", [0, 32])
def test_cudas_packing_is_refused_at_load_or_else_named(device, block):
    good = integer_experts(block)
    node = {**FORMS["swiglu"], "domain": MS} | ({"block_size": block} if block else {})
    model, _ = typed_model("QMoE", relabelled(good, 2, 5), np.float32, constant=range(2, 8), **node)
    assert placement(open_session(model, device=device)) == (0, ["QMoE"])
    check_rejects(device, "QMoE", good, relabelled(good, 2, 5), "qmoe_weights_prepacked=0", **node)


def narrow_experts(form, outputs, inputs):
    """The codes and the blocks' scales, the experts' scales, and the weights that they stand for."""
    overall = np.float32([1, 2, 0.5, 1.5]) / 8
    if form == "fp8":
        codes = rand(EXPERTS, outputs, inputs).astype(ml_dtypes.float8_e4m3fn)
        return [codes, None], overall, codes.astype(np.float32) * overall[:, None, None]
    block = 16 if "nvfp4" in form else 32
    scales = 2.0 ** -random_codes(2, EXPERTS, outputs, inputs // block)
    codes = random_codes(3 if form == "int3" else 4, EXPERTS, outputs, inputs)
    if form == "int3":
        bits = (codes[..., None] >> np.arange(3) & 1).reshape(EXPERTS, outputs, -1)
        scales = np.float32(scales / 8)
        return [pack(bits, 1), scales], None, (codes - 4) * np.repeat(scales, block, -1)
    values = codes.astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    by_row = pack(codes, 4).reshape(EXPERTS, inputs, -1)
    stored = [
        by_row if "by row" in form else pack(codes.swapaxes(1, 2), 4),
        scales.astype(ml_dtypes.float8_e4m3fn if block == 16 else ml_dtypes.float8_e8m0fnu),
    ]
    return stored, overall, values * np.repeat(scales, block, -1) * overall[:, None, None]


NARROW = {
    "int3": {"expert_weight_bits": 3, "block_size": 32, "weights_prepacked": 0},
    "fp4": {"quant_type": "fp4"},
    "nvfp4": {"quant_type": "nvfp4"},
    "nvfp4 by row": {"quant_type": "nvfp4", "weights_prepacked": 1},
    "fp8": {"quant_type": "fp8", "expert_weight_bits": 8},
}


@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize("form", NARROW)
def test_weights_that_the_cpu_provider_lacks_act_as_their_values(device, form, tokens):
    first, first_overall, first_values = narrow_experts(form, 2 * INNER, WIDTH)
    second, second_overall, second_values = narrow_experts(form, WIDTH, INNER)
    node = {**FORMS["swiglu"], "domain": MS}
    plain = [*routed(tokens), np.float32(first_values), None, np.float32(second_values)]
    model, feed = typed_model("MoE", plain, np.float32, constant=[2, 4], **node)
    want = cpu_session(model).run(None, feed)
    inputs = [*routed(tokens), *first, None, *second, *[None] * 8, first_overall, second_overall]
    # 3 bits come only with half precision.
    dtype = np.float16 if form == "int3" else np.float32
    inputs = [x.astype(dtype) if is_float(x) else x for x in inputs]
    model, feed = typed_model("QMoE", inputs, dtype, constant=range(2, 17), **node, **NARROW[form])
    got = mlx_session(model, device).run(None, feed)
    assert_close(got, [want[0].astype(dtype)], 2e-2 if form == "int3" else 1e-4)
