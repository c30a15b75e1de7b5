"""Attention, embeddings, rotations, linear attention and experts."""

import numpy as np

from .case import (
    Operand,
    Tensor,
    Weight,
    contrib,
    graph,
    integers,
    node,
    normal,
    octets,
    positive,
    scalar,
    tokens,
    weights,
)
from .quantized import ZERO, scales, signed

GUARDED = """t = Transpose<perm = [0, 1, 3, 2]>(k) p = MatMul(q, t) s = Mul(p, scale) m = Add(s, mask)
    w = Softmax<axis = -1>(m) bad = IsNaN(w) kept = Where(bad, zero, w) y = MatMul(kept, v)"""


def i32(*values: int) -> Tensor:
    return np.array(values, np.int32)


def bounds(count: int, length: int) -> Tensor:
    return np.arange(count + 1, dtype=np.int32) * length


def guarded(scale: int) -> dict[str, Operand]:
    mask = np.triu(np.full((256 * scale, 2048), -np.inf, np.float32), 1024)
    keys = {name: normal(1, 4, 2048, 64) for name in "kv"}
    return {
        "q": normal(1, 4, 256 * scale, 64),
        **keys,
        "mask": mask,
        "scale": scalar(0.125),
        "zero": scalar(0),
    }


def grouped(batch: int, new: int, past: int) -> list[Operand]:
    fresh = [normal(batch, new, 64 * heads) for heads in (12, 4, 4)]
    cache = [normal(batch, 4, past, 64) if past else None for _ in range(2)]
    return [*fresh, *cache, i32(*[past + new - 1] * batch), np.array(past + new, np.int32)]


def paged(scale: int) -> list[Operand]:
    fresh = [normal(64 * scale, 64 * heads).astype(np.float16) for heads in (12, 4, 4)]
    cache = [normal(scale, 256, 4, 64).astype(np.float16) for _ in range(2)]
    return [*fresh, *cache, bounds(scale, 64), i32(*[100] * scale), i32(*range(scale))[:, None]]


def packed(scale: int) -> list[Operand]:
    offsets = np.arange(128 * scale, dtype=np.int32).reshape(scale, 128)
    return [*(normal(128 * scale, 768) for _ in range(3)), None, offsets, bounds(scale, 128)]


def ids(scale: int) -> list[Operand]:
    return [integers(8000, scale, 512, dtype=np.int32), integers(2, scale, 512, dtype=np.int32)]


def quantized_embedding(scale: int) -> list[Operand]:
    tables = [Weight(octets(*shape, 768)) for shape in [(8000,), (512,), (2,), (), ()]]
    return [*ids(scale), *tables, None, *[scalar(0.01)] * 5, *[ZERO] * 5]


def tables() -> list[Operand]:
    return [weights(512, 32, spread=0.5), weights(512, 32, spread=0.5)]


def linear(batch: int, length: int) -> list[Operand]:
    parts = [normal(batch, length, 8 * 128) / 12 for _ in range(3)]
    gates = [-positive(batch, length, 8) / 10, positive(batch, length, 8) / 6]
    return [*parts, normal(batch, 8, 128, 128), *gates]


def delta_net(scale: int) -> list[Operand]:
    length = 128 * scale
    parts = [normal(length, 8, 128) / 12 for _ in range(3)]
    return [
        *parts,
        bounds(1, length),
        -positive(length, 8) / 10,
        positive(length, 8) / 6,
        normal(1, 8, 128, 128),
    ]


def routed(scale: int) -> list[Operand]:
    return [normal(32 * scale, 256), normal(32 * scale, 8)]


def quantized_experts(scale: int) -> list[Operand]:
    first = [Weight(octets(8, 1024, 128)), scales(8, 1024), None]
    return [*routed(scale), *first, Weight(octets(8, 256, 256)), scales(8, 256)]


ATTENTION = [
    node("Attention", lambda n: [normal(n, 12, 256, 64) for _ in range(3)], opset=23),
    node("Attention", lambda n: [normal(n, 12, 256, 64) for _ in range(3)], "causal", opset=23, is_causal=1),
    graph("Softmax", GUARDED, guarded, "in attention with a NaN guard"),
    contrib("Attention", lambda n: [normal(n, 128, 384), weights(384, 1152), weights(1152)], num_heads=12),
    contrib(
        "QAttention",
        lambda n: [
            octets(n, 128, 384),
            signed(384, 1152),
            weights(1152),
            scalar(0.01),
            scalar(0.002),
            None,
            ZERO,
        ],
        num_heads=12,
    ),
    contrib("MultiHeadAttention", lambda n: [normal(n, 256, 768) for _ in range(3)], num_heads=12),
    contrib("GroupQueryAttention", lambda n: grouped(n, 256, 0), outputs=3, num_heads=12, kv_num_heads=4),
    contrib(
        "GroupQueryAttention",
        lambda n: grouped(1, 1, 512 * n),
        "one step",
        outputs=3,
        num_heads=12,
        kv_num_heads=4,
    ),
    contrib("PackedMultiHeadAttention", packed, num_heads=12),
    contrib("PagedAttention", paged, outputs=3, num_heads=12, kv_num_heads=4, tolerance=0.02),
]

EMBEDDINGS = [
    contrib(
        "EmbedLayerNormalization",
        lambda n: [
            *ids(n),
            weights(8000, 768),
            weights(512, 768),
            weights(2, 768),
            weights(768),
            weights(768),
        ],
        outputs=2,
    ),
    contrib("QEmbedLayerNormalization", quantized_embedding, outputs=2),
    node("RotaryEmbedding", lambda n: [normal(n, 12, 512, 64), *tables(), integers(512, n, 512)], opset=23),
    contrib("RotaryEmbedding", lambda n: [tokens(n), integers(512, n, 512), *tables()]),
    contrib(
        "MRotaryEmbedding",
        lambda n: [tokens(n), integers(512, 3, n, 512), *tables()],
        num_heads=12,
        mrope_section=[8, 12, 12],
    ),
]

LINEAR_ATTENTION = [
    node("LinearAttention", lambda n: linear(1, 16 * n), opset=27, outputs=2, q_num_heads=8, kv_num_heads=8),
    contrib("LinearAttention", lambda n: linear(1, 128 * n), outputs=2, q_num_heads=8, kv_num_heads=8),
    contrib(
        "LinearAttention", lambda n: linear(2 * n, 1), "one step", outputs=2, q_num_heads=8, kv_num_heads=8
    ),
    contrib("GatedDeltaNet", delta_net, outputs=2),
    contrib(
        "VarlenCausalConvWithState",
        lambda n: [
            normal(256 * n, 1536),
            weights(1536, 1, 4),
            bounds(n, 256),
            weights(1536),
            normal(n, 1536, 3),
        ],
        outputs=2,
        activation="silu",
    ),
    contrib(
        "LinearAttentionGate",
        lambda n: [normal(n, 2048, 32), weights(32), weights(32), normal(n, 2048, 32)],
        outputs=2,
    ),
    contrib("GatedRMSNorm", lambda n: [tokens(n), weights(128), tokens(n)]),
    contrib("GatedAdd", lambda n: [tokens(n), tokens(n), normal(n, 512, 1)]),
]

EXPERTS = [
    contrib(
        "MoE",
        lambda n: [*routed(n), weights(8, 1024, 256), None, weights(8, 256, 512)],
        k=2,
        activation_type="swiglu",
        swiglu_fusion=1,
        normalize_routing_weights=1,
    ),
    contrib(
        "QMoE",
        quantized_experts,
        k=2,
        activation_type="swiglu",
        swiglu_fusion=1,
        normalize_routing_weights=1,
        expert_weight_bits=4,
    ),
]

CASES = [*ATTENTION, *EMBEDDINGS, *LINEAR_ATTENTION, *EXPERTS]
