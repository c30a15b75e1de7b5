"""Drives a decoder with onnxruntime-genai's inputs, and generates a small one."""

import numpy as np

from support.harness import i64, parse, rand
from support.transformer import pack, random_codes, tables

PAGE = 16 << 10
VOCABULARY = 96
WIDTH = 128
HEADS = 4
KEY_HEADS = 2
HEAD_SIZE = 64
INNER = 160


def zeros_at(shape, offset):
    """A float32 array that starts `offset` bytes into one of Metal's pages."""
    size = 4 * int(np.prod(shape))
    memory = np.zeros(size + PAGE + offset, np.uint8)
    return memory[-memory.ctypes.data % PAGE + offset :][:size].view(np.float32).reshape(shape)


class Decoding:
    """One batch of sequences. With a capacity, each past and its present share a buffer."""

    def __init__(self, session, capacity=0, batch=1, offset=64):
        self.session = session
        self.is_shared = capacity > 0
        self.mask = np.zeros((batch, 0), np.int64)
        pasts = [value for value in session.get_inputs() if value.name.startswith("past_key_values")]
        self.caches = {
            past.name: zeros_at((batch, past.shape[1], capacity, HEAD_SIZE), offset) for past in pasts
        }
        self.presents = [name.replace("past_key_values", "present") for name in self.caches]
        self.binding = session.io_binding()
        for (name, cache), present in zip(self.caches.items(), self.presents, strict=True):
            if self.is_shared:
                self.binding.bind_input(name, "cpu", 0, cache.dtype, cache.shape, cache.ctypes.data)
                self.binding.bind_output(present, "cpu", 0, cache.dtype, cache.shape, cache.ctypes.data)

    def step(self, ids, mask=None):
        """The logits after the tokens `ids`, of which `mask` marks those that are not padding."""
        ids = i64(ids)
        self.mask = np.concatenate([self.mask, np.ones_like(ids) if mask is None else i64(mask)], 1)
        feed = {"input_ids": ids, "attention_mask": self.mask}
        if not self.is_shared:
            logits, *caches = self.session.run(["logits", *self.presents], feed | self.caches)
            self.caches = dict(zip(self.caches, caches, strict=True))
            return logits
        for name, value in feed.items():
            self.binding.bind_cpu_input(name, value)
        self.binding.bind_output("logits")
        self.session.run_with_iobinding(self.binding)
        return self.binding.get_outputs()[-1].numpy()

    def rewind(self, length):
        self.mask = self.mask[:, :length]
        if not self.is_shared:
            self.caches = {name: cache[:, :, :length].copy() for name, cache in self.caches.items()}

    def reorder(self, order):
        self.mask = self.mask[order]
        for cache in self.caches.values():
            cache[:] = cache[order]


def small_decoder(layers=2, form="packed"):
    """A 4-bit Llama as the genai builder lays it out, with `packed` or `separate` projections.

    The `standard` form has TensorScatter and the standard's Attention in place of GroupQueryAttention.
    """
    cosines, sines = tables(1024, HEAD_SIZE // 2)
    weights = {"cosines": cosines, "sines": sines, "one": i64([1]), "second": i64(1)}
    weights |= {"embedding": rand(VOCABULARY, WIDTH), "gain": 1 + rand(WIDTH) / 8}
    weights |= {
        "by_head": i64([0, 0, KEY_HEADS, HEAD_SIZE]),
        "merged": i64([0, 0, -1]),
        "all": i64([0, 0, HEADS, -1]),
    }

    def linear(x, outputs, inputs):
        name = f"w{len(weights)}"
        weights[name] = pack(random_codes(4, outputs, inputs // 32, 32), 4)
        weights[f"{name}s"] = rand(outputs, inputs // 32, seed=len(weights)) / np.float32(5 * inputs**0.5)
        attributes = f"K = {inputs}, N = {outputs}, bits = 4, block_size = 32"
        return f"com.microsoft.MatMulNBits <{attributes}> ({x}, {name}, {name}s)"

    def attention(n):
        pasts = [f'"past_key_values.{n}.{part}"' for part in ("key", "value")]
        presents = [f'"present.{n}.{part}"' for part in ("key", "value")]
        widths = {"q": HEADS, "k": KEY_HEADS, "v": KEY_HEADS}
        widths = {"q": sum(widths.values())} if form == "packed" else widths
        lines = [f"{part}{n} = {linear(f'x{n}', heads * HEAD_SIZE, WIDTH)}" for part, heads in widths.items()]
        if form != "standard":
            parts = f'q{n}, "", ""' if form == "packed" else f"q{n}, k{n}, v{n}"
            call = f"""attended{n}, {", ".join(presents)} = com.microsoft.GroupQueryAttention
                <num_heads = {HEADS}, kv_num_heads = {KEY_HEADS}, do_rotary = 1>
                ({parts}, {", ".join(pasts)}, last, total, cosines, sines)"""
            return "\n".join([*lines, call])
        for part, split in [("q", "all"), ("k", "by_head"), ("v", "by_head")]:
            lines += [f"{part}s{n} = Reshape({part}{n}, {split})"]
            lines += [f"{part}t{n} = Transpose <perm = [0, 2, 1, 3]> ({part}s{n})"]
        return f"""{" ".join(lines)}
            {presents[0]} = TensorScatter({pasts[0]}, kt{n}, first)
            {presents[1]} = TensorScatter({pasts[1]}, vt{n}, first)
            heads{n} = Attention <is_causal = 1> (qt{n}, {", ".join(presents)}, "", "", "", lengths)
            tokens{n} = Transpose <perm = [0, 2, 1, 3]> (heads{n})
            attended{n} = Reshape(tokens{n}, merged)"""

    norm = "com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-5>"
    body = "".join(
        f"""{attention(n)}
        mixed{n} = {linear(f"attended{n}", WIDTH, HEADS * HEAD_SIZE)}
        h{n}, "", "", middle{n} = {norm} (sum{n}, mixed{n}, gain)
        gate{n} = {linear(f"h{n}", INNER, WIDTH)}
        up{n} = {linear(f"h{n}", INNER, WIDTH)}
        sigmoid{n} = Sigmoid(gate{n})
        silu{n} = Mul(gate{n}, sigmoid{n})
        gated{n} = Mul(silu{n}, up{n})
        down{n} = {linear(f"gated{n}", WIDTH, INNER)}
        x{n + 1}, "", "", sum{n + 1} = {norm} (middle{n}, down{n}, gain)
        """
        for n in range(layers)
    )

    def caches(prefix):
        dims = f"float[batch, {KEY_HEADS}, {prefix}_rows, {HEAD_SIZE}]"
        return ", ".join(f'{dims} "{prefix}.{n}.{part}"' for n in range(layers) for part in ("key", "value"))

    graph = f"""decoder
        (int64[batch, new] input_ids, int64[batch, all] attention_mask, {caches("past_key_values")})
        => (float[batch, new, {VOCABULARY}] logits, {caches("present")}) {{
        lengths = ReduceSum <keepdims = 0> (attention_mask, one)
        wide_last = Sub(lengths, one)
        last = Cast <to = 6> (wide_last)
        dims = Shape(attention_mask)
        wide_total = Gather(dims, second)
        total = Cast <to = 6> (wide_total)
        new = Shape <start = 1> (input_ids)
        first = Sub(lengths, new)
        sum0 = Gather(embedding, input_ids)
        x0 = RMSNormalization(sum0, gain)
        {body}
        logits = {linear(f"x{layers}", VOCABULARY, WIDTH)}
    }}"""
    return parse(graph, 24, **weights)
