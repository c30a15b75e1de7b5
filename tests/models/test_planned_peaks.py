"""Under the suggested limit, a real model takes at most a fifth more than its plan."""

import numpy as np
import pytest

from support import zoo
from support.harness import i64, measured, rand, tokens

pytestmark = pytest.mark.models


def prompt(length, has_positions):
    """SmolLM2's first step."""
    feed = {"input_ids": i64([range(length)]), "attention_mask": np.ones((1, length), np.int64)}
    if has_positions:
        feed["position_ids"] = i64([range(length)])
    for layer in range(30):
        feed[f"past_key_values.{layer}.key"] = rand(1, 3, 0, 64)
        feed[f"past_key_values.{layer}.value"] = rand(1, 3, 0, 64)
    return feed


def images(batch):
    return {"image": rand(batch, 3, 224, 224)}


CASES = {
    "minilm-fused": lambda: (zoo.minilm_fused(), tokens(8, 256)),
    "minilm-float16": lambda: (zoo.minilm_float16(), tokens(8, 256)),
    "minilm-4bit": lambda: (zoo.minilm_4bit(), tokens(8, 256)),
    "minilm-int8": lambda: (zoo.minilm_int8(), tokens(8, 256)),
    "minilm-fused-int8": lambda: (zoo.minilm_fused_int8(), tokens(8, 256)),
    "resnet": lambda: (zoo.resnet18(), images(4)),
    "resnet-qdq": lambda: (zoo.resnet18_int8("QDQ"), images(4)),
    "resnet-qoperator": lambda: (zoo.resnet18_int8("QOperator"), images(4)),
    "mobilenet": lambda: (zoo.mobilenet_v2(), images(2)),
    "detector": lambda: (zoo.text_detector(), {"x": rand(1, 3, 480, 640)}),
    "whisper": lambda: (zoo.whisper() / "encoder_model.onnx", {"input_features": rand(1, 80, 3000)}),
    "smollm2-optimum": lambda: (zoo.smollm2_optimum(), prompt(48, has_positions=True)),
    "smollm2-genai": lambda: (zoo.smollm2_genai("int4") / "model.onnx", prompt(48, has_positions=False)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_plan_holds(device, name, tmp_path):
    # An export could outlast the new process's time limit.
    CASES[name]()
    planned, peak, _ = measured(f"""
        import runpy
        from support.plans import planned_and_measured
        model, feed = runpy.run_path({__file__!r})["CASES"][{name!r}]()
        print(json.dumps(planned_and_measured(model, feed, {device!r}, {str(tmp_path / "trace.json")!r})))
    """)
    print(f"{name} on {device}: {peak / planned:.2f} of the plan")
    assert peak <= 1.2 * planned
