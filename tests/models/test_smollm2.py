"""SmolLM2-135M from onnxruntime-genai's builder, directly and through genai."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime_genai as og
import pytest

from support import genai, zoo
from support.decoding import Decoding
from support.harness import counting, cpu_session, mlx_session

folder = zoo.smollm2_genai_exact
pytestmark = pytest.mark.models
STORY = "Once upon a time, in a small village by the sea, there lived an old fisherman who knew the tides. "


@functools.cache
def genai_model(precision, device=None):
    return genai.genai_model(folder(precision), device)


@pytest.mark.parametrize("precision", ["int4", "fp32"])
def test_greedy_decoding_matches_the_cpu_provider(device, precision):
    path = folder(precision) / "model.onnx"
    ours = Decoding(mlx_session(path, device), 256)
    theirs = Decoding(cpu_session(path))
    ids = og.Tokenizer(genai_model(precision)).encode(STORY * 8)[None, :128]
    assert ids.shape == (1, 128)
    for _ in range(1 + 32):
        with counting() as moved:
            got = ours.step(ids)
        want = theirs.step(ids)
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)
        ids = want[:, -1:].argmax(-1)
        assert got[0, -1].argmax() == ids[0, 0]
    assert moved["read_backs"] == 0
    assert moved["kernels"] <= 17 * 30 or device == "cpu"


def generate(generator, count):
    for _ in range(count):
        if not generator.is_done():
            generator.generate_next_token()


def unequal_prompts(tokenizer, start):
    generator = start(batch_size=3)
    generator.append_tokens(tokenizer.encode_batch(["The capital of France is", STORY, "One, two,"]))
    generate(generator, 8)
    return [generator.get_sequence(index) for index in range(3)]


def second_turn(tokenizer, start):
    generator = start()
    for text in ("The capital of France is", " And the capital of Italy is"):
        generator.append_tokens(tokenizer.encode(text))
        generate(generator, 6)
        # Otherwise genai never runs the last token that it picked, on any provider.
        generator.get_logits()
    return [generator.get_sequence(0)]


def rewind(tokenizer, start):
    generator = start()
    generator.append_tokens(tokenizer.encode("The capital of France is"))
    generate(generator, 6)
    generator.rewind_to(3)
    generator.append_tokens(tokenizer.encode(" Japan is"))
    generate(generator, 6)
    return [generator.get_sequence(0)]


def beam_search(tokenizer, start):
    generator = start(num_beams=3, num_return_sequences=2, max_length=14)
    generator.append_tokens(tokenizer.encode("The capital of France is"))
    generate(generator, 14)
    return [generator.get_sequence(index) for index in range(2)]


@pytest.mark.parametrize("shared", [True, False], ids=["shared", "growing"])
@pytest.mark.parametrize("scenario", [unequal_prompts, second_turn, rewind, beam_search])
@pytest.mark.parametrize("precision", ["int4", "fp32"])
def test_genai_writes_the_cpu_providers_text(device, precision, scenario, shared):
    def texts(model):
        def start(**options):
            parameters = og.GeneratorParams(model)
            parameters.set_search_options(
                **{"max_length": 75, "past_present_share_buffer": shared, **options}
            )
            return og.Generator(model, parameters)

        tokenizer = og.Tokenizer(model)
        return [tokenizer.decode(sequence) for sequence in scenario(tokenizer, start)]

    with counting() as moved:
        got = texts(genai_model(precision, device))
    assert got == texts(genai_model(precision))
    assert moved["kernels"] > 6 * 30 * 14 and moved["read_backs"] == 0


def test_the_chat_example_remembers_an_earlier_turn():
    script = Path(__file__).parents[2] / "examples/chat.py"
    command = [sys.executable, script, zoo.smollm2_genai("int4"), "--max-tokens", "24"]
    said = "What is the capital of France?\nWhich river flows through it?\n"
    printed = subprocess.run(command, input=said, capture_output=True, text=True, check=True).stdout
    first, second, rest = re.split(r"\[\d+ tokens in at .* tokens/s\]\n", printed)
    assert "Paris" in first and "Seine" in second and not rest
