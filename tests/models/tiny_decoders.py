"""Saves tiny random checkpoints of decoder families, and runs onnxruntime-genai's builder on them.

Run it in the `genai` tools' environment: tiny_decoders.py TOKENIZER_FOLDER OUTPUT_FOLDER FAMILY...
"""

import copy
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

WINDOW = 16
TEXT = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
LOCAL = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
SHORT_CONV = {"layer_types": ["conv", "conv", "full_attention", "conv"]}
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
SECTIONS = {"rope_parameters": {**ROPE, "mrope_section": [4, 2, 2]}}
LONG_ROPE = {
    "original_max_position_embeddings": 64,
    "rope_parameters": {
        **ROPE,
        "rope_type": "longrope",
        "type": "longrope",
        "short_factor": [1.0] * 8,
        "long_factor": [2.0] * 8,
    },
}
DELTA = {
    "head_dim": 64,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        **SECTIONS["rope_parameters"],
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
    },
}
GEMMA4 = {**LOCAL, "global_head_dim": 32, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 256}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
VISION = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}

# Each family's class in transformers, what its text model changes in TEXT, and any vision model.
FAMILIES = {
    "ernie4.5": ("Ernie4_5ForCausalLM", {}, None),
    "gemma": ("GemmaForCausalLM", {}, None),
    "gemma2": ("Gemma2ForCausalLM", LOCAL, None),
    "gemma3": ("Gemma3ForCausalLM", {"sliding_window": WINDOW, "num_hidden_layers": 6}, None),
    "gemma4": ("Gemma4UnifiedForConditionalGeneration", GEMMA4, {}),
    "gemma4-moe": (
        "Gemma4ForConditionalGeneration",
        {**GEMMA4, **ROUTED, "enable_moe_block": True, "top_k_experts": 2},
        {},
    ),
    "gpt-oss": ("GptOssForCausalLM", {**LOCAL, **EXPERTS}, None),
    "granite": ("GraniteForCausalLM", {}, None),
    "granite4": (
        "GraniteMoeHybridForCausalLM",
        {
            **EXPERTS,
            "layer_types": ["attention"] * 4,
            "shared_intermediate_size": 96,
            "mamba_n_heads": 4,
            "position_embedding_type": "rope",
        },
        None,
    ),
    "hunyuan": ("HunYuanDenseV1ForCausalLM", {}, None),
    "lfm2": ("Lfm2ForCausalLM", {**SHORT_CONV, "block_auto_adjust_ff_dim": False}, None),
    "lfm2-moe": ("Lfm2MoeForCausalLM", {**SHORT_CONV, **ROUTED, "num_dense_layers": 1}, None),
    "lfm2-vl": (
        "Lfm2VlForConditionalGeneration",
        {**SHORT_CONV, "block_auto_adjust_ff_dim": False, "model_type": "lfm2"},
        {**VISION, "model_type": "siglip2_vision_model"},
    ),
    "llama": ("LlamaForCausalLM", {}, None),
    "mistral": ("MistralForCausalLM", {"sliding_window": None}, None),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        {"model_type": "mistral", "sliding_window": None},
        VISION,
    ),
    "nemotron": ("NemotronForCausalLM", {"head_dim": 32}, None),
    "olmo": ("OlmoForCausalLM", {}, None),
    "phi2": ("PhiForCausalLM", {"num_attention_heads": 2, "head_dim": 32}, None),
    "phi3": ("Phi3ForCausalLM", {"original_max_position_embeddings": 256}, None),
    "phi3-long": ("Phi3ForCausalLM", LONG_ROPE, None),
    "qwen2": ("Qwen2ForCausalLM", {}, None),
    "qwen2.5-vl": ("Qwen2_5_VLForConditionalGeneration", SECTIONS, QWEN_VISION),
    "qwen3": ("Qwen3ForCausalLM", {}, None),
    "qwen3-vl": (
        "Qwen3VLForConditionalGeneration",
        SECTIONS,
        {**QWEN_VISION, "deepstack_visual_indexes": []},
    ),
    "qwen3.5": ("Qwen3_5ForConditionalGeneration", DELTA, QWEN_VISION),
    "qwen3.5-moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {**DELTA, **ROUTED, "shared_expert_intermediate_size": 64},
        QWEN_VISION,
    ),
    "smollm3": ("SmolLM3ForCausalLM", {"no_rope_layers": [1] * 4}, None),
}
# What the builder reads from a configuration, and transformers 5 has moved elsewhere.
PER_LAYER = {"global_head_dim": 32, "num_global_key_value_heads": 2}
MOVED = {"gemma3": {"rope_local_base_freq": 1000.0}, "gemma4": PER_LAYER, "gemma4-moe": PER_LAYER}


def add_mxfp4_experts(file: Path) -> None:
    """The builder takes GPT-OSS's experts only as they were released."""
    weights = load_file(file)
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights[name].shape
        shape = (experts, outputs, inputs // 32)
        weights[f"{name}_blocks"] = torch.randint(0, 256, (*shape, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(121, 124, shape, dtype=torch.uint8)
    save_file(weights, file, {"format": "pt"})


def save_checkpoint(family: str, folder: Path) -> None:
    name, changes, vision = FAMILIES[family]
    kind = getattr(transformers, name)
    settings = copy.deepcopy(TEXT | changes)
    if vision is not None:
        settings = {"text_config": settings, "vision_config": dict(vision) or None}
    config = kind.config_class(**settings)
    torch.manual_seed(0)
    kind(config).save_pretrained(folder)
    for attribute, value in MOVED.get(family, {}).items():
        setattr(type(config), attribute, value)
    saved = json.loads((folder / "config.json").read_text())
    if family == "gemma3":
        saved["rope_parameters"] = ROPE
    if family.startswith("gemma4"):
        for part in (saved, saved["text_config"]):
            part["allow_global_per_layer_attribute_access"] = True
    (folder / "config.json").write_text(json.dumps(saved))
    if family == "gpt-oss":
        add_mxfp4_experts(folder / "model.safetensors")


def build(family: str, tokenizer: Path, output: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        save_checkpoint(family, Path(scratch))
        for file in tokenizer.glob("tokenizer*.json"):
            shutil.copy(file, scratch)
        sys.argv = ["builder", "-i", scratch, "-o", str(output), "-c", f"{scratch}/cache", "-p", "int4"]
        sys.argv += ["-e", "cpu", "--extra_options", "hf_token=false", "exclude_embeds=false"]
        sys.argv += ["exclude_mtp=true"]
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


if __name__ == "__main__":
    tokenizer, output, *families = sys.argv[1:]
    for family in families:
        build(family, Path(tokenizer), Path(output) / family)
