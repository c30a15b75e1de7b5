"""A tiny random decoder of each family that onnxruntime-genai's builder knows, through genai."""

import numpy as np
import onnxruntime_genai as og
import pytest

from support import zoo
from support.genai import genai_model
from support.harness import counting, mlx_session

pytestmark = pytest.mark.models
FAMILIES = (
    *("ernie4.5", "gemma", "gemma2", "gemma3", "gemma4", "gemma4-moe", "gpt-oss", "granite", "granite4"),
    *("hunyuan", "lfm2", "lfm2-moe", "lfm2-vl", "llama", "mistral", "mistral3", "nemotron", "olmo", "phi2"),
    *("phi3", "phi3-long", "qwen2", "qwen2.5-vl", "qwen3", "qwen3-vl", "qwen3.5", "qwen3.5-moe", "smollm3"),
)
# It is longer than the local layers' window of 16.
PROMPT = np.random.default_rng(0).integers(3, 256, 40)
STEPS = 60


def folder(family):
    return zoo.tiny_decoders(*FAMILIES) / family


def generate(family, device=None):
    """The logits after the prompt and after each step, and the counters' moves in those steps."""
    model = genai_model(folder(family), device)
    parameters = og.GeneratorParams(model)
    length = len(PROMPT) + STEPS + 1
    parameters.set_search_options(min_length=length, max_length=length, do_sample=False)
    generator = og.Generator(model, parameters)
    generator.append_tokens(PROMPT)
    logits = [generator.get_logits().copy()]
    with counting() as moved:
        for _ in range(STEPS):
            generator.generate_next_token()
            logits.append(generator.get_logits().copy())
    return np.array(logits), moved


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_whole_and_gives_the_cpu_providers_logits(device, family):
    mlx_session(folder(family) / "model.onnx", device)
    got, moved = generate(family, device)
    # The CPU provider has no kernel for this family's experts, so the devices can only agree.
    want, _ = generate(family, "cpu" if family == "gemma4-moe" else None)
    assert want.std() > 0.1
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)
    assert moved["kernels"] > 40 * STEPS
    assert moved["read_backs"] == 0
