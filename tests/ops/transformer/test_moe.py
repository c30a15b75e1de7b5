import numpy as np
import pytest

from support.harness import check_rejects, rand
from support.transformer import MS, check_as, each_float, pack, random_codes, softmax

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
    shape = (EXPERTS, outputs, inputs // block) if block else (EXPERTS, outputs)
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
    check_as(device, dtype, "QMoE", inputs, weights=range(2, 13), constant=[] if block else [2, 5], **node)


def test_weights_of_too_few_experts_are_an_error(device):
    good = [*routed(3), *dense(INNER, WIDTH), *dense(WIDTH, INNER)]
    check_rejects(device, "MoE", good, [*good[:2], good[2][:3], *good[3:]], "4 experts", domain=MS, k=2)
