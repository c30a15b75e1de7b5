"""Real models, downloaded or exported on first use.

They are kept in $ORT_MLX_MODEL_CACHE, or ~/.cache/ort-mlx. Exporters need PyTorch, so each set of
tools gets an environment there, made from its requirements-NAME.txt in tests/models.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download, snapshot_download

from ort_mlx.cli.model import clear_accuracy_levels

CACHE = Path(os.environ.get("ORT_MLX_MODEL_CACHE") or Path.home() / ".cache/ort-mlx")
MINILM = "Xenova/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"


def cached(name, make):
    """The cache's folder `name`. `make(folder)` fills it, unless an earlier call ran to its end."""
    folder = CACHE / name
    done = CACHE / f"{name}.done"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done.exists() and folder.exists()):
            done.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            done.touch()
    return folder


def tools(name="export", on_top_of=None):
    """The Python of the environment that has requirements-NAME.txt, and sees another's packages too."""

    def install(folder):
        requirements = Path(__file__).parents[1] / f"models/requirements-{name}.txt"
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        if on_top_of:
            (theirs,) = tools(on_top_of).parents[1].glob("lib/*/site-packages")
            (ours,) = folder.glob("lib/*/site-packages")
            (ours / "base.pth").write_text(f"{theirs}\n")
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", "-r", requirements], check=True)

    return cached(f"tools-{name}", install) / "bin/python"


def scripted(name, code):
    """The folder in which the export tools ran `code`."""
    return cached(
        name, lambda folder: subprocess.run([tools(), "-c", textwrap.dedent(code)], cwd=folder, check=True)
    )


def optimum(repository, task):
    """The folder with optimum's export of a model, and its tokenizer."""

    def export(folder):
        command = ["-m", "optimum.commands.optimum_cli", "export", "onnx", "-m", repository, "--task", task]
        subprocess.run([tools(), *command, folder], check=True)

    return cached(f"optimum-{repository.split('/')[1]}", export)


def download(repository, file):
    return Path(hf_hub_download(repository, file))


def minilm():
    return download(MINILM, "onnx/model.onnx")


def minilm_int8():
    return download(MINILM, "onnx/model_quantized.onnx")


def _optimized_minilm():
    code = f"""
        from onnxruntime.transformers.optimizer import optimize_model
        model = optimize_model({str(minilm())!r}, "bert", num_heads=12, hidden_size=384, opt_level=0)
        model.save_model_to_file("fused.onnx")
        model.convert_float_to_float16()
        model.save_model_to_file("float16.onnx")
    """
    return scripted("minilm-optimized", code)


def minilm_fused():
    return _optimized_minilm() / "fused.onnx"


def minilm_float16():
    return _optimized_minilm() / "float16.onnx"


def minilm_4bit():
    code = f"""
        import onnx
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
        quantizer = MatMulNBitsQuantizer(onnx.load({str(minilm())!r}), block_size=32)
        quantizer.process()
        quantizer.model.save_model_to_file("model.onnx")
    """
    return scripted("minilm-4bit", code) / "model.onnx"


def minilm_fused_int8():
    code = f"""
        import onnx
        from onnxruntime.quantization import quantize_dynamic
        options = {{"DefaultTensorType": onnx.TensorProto.FLOAT}}
        quantize_dynamic({str(minilm_fused())!r}, "model.onnx", extra_options=options)
    """
    return scripted("minilm-fused-int8", code) / "model.onnx"


def piper():
    return download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def kokoro():
    return download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")


def resnet18():
    code = """
        import timm, torch
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
        torch.onnx.export(model, torch.zeros(1, 3, 224, 224), "model.onnx", opset_version=17,
                          input_names=["image"], dynamic_axes={"image": {0: "n", 2: "h", 3: "w"}})
    """
    return scripted("resnet18", code) / "model.onnx"


def resnet18_int8(form):
    """Statically quantized on noise, in the form `QDQ` or `QOperator`."""
    code = f"""
        import numpy
        from onnxruntime import quantization

        class Noise(quantization.CalibrationDataReader):
            images = iter(numpy.random.default_rng(0).standard_normal((4, 1, 3, 224, 224), "float32"))

            def get_next(self):
                return next(({{"image": image}} for image in self.images), None)

        quantization.quantize_static(
            {str(resnet18())!r}, "model.onnx", Noise(), quantization.QuantFormat.{form},
            activation_type=quantization.QuantType.QUInt8, weight_type=quantization.QuantType.QInt8)
    """
    return scripted(f"resnet18-{form}", code) / "model.onnx"


def mobilenet_v2():
    """Random weights, with batch statistics from one pass of training."""
    code = """
        import torch, torchvision
        torch.manual_seed(0)
        model = torchvision.models.mobilenet_v2()
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        model.train()(torch.randn(4, 3, 224, 224))
        torch.onnx.export(model.eval(), torch.zeros(1, 3, 224, 224), "model.onnx", opset_version=17,
                          input_names=["image"], dynamic_axes={"image": {0: "n"}})
    """
    return scripted("mobilenet-v2", code) / "model.onnx"


def packaged(requirement, file):
    """A model that comes inside a Python package."""

    def install(folder):
        command = [tools(), "-m", "pip", "install", "-q", "--no-deps", "--target", folder, requirement]
        subprocess.run(command, check=True)

    return cached(f"package-{requirement.partition('=')[0]}", install) / file


def text_detector():
    return packaged("rapidocr==3.10.*", "rapidocr/models/PP-OCRv6_det_small.onnx")


def diacritizer():
    return packaged("piper-tts==1.8.*", "piper/tashkeel/model.onnx")


def silero_vad():
    return packaged("silero-vad==6.3.*", "silero_vad/data/silero_vad.onnx")


def whisper():
    """A folder with encoder_model.onnx and decoder_model_merged.onnx."""
    return optimum(WHISPER, "automatic-speech-recognition-with-past")


def whisper_features(waveforms):
    """Whisper's log-mel input for rows of 16 kHz samples."""
    code = f"""
        import sys, numpy, transformers
        extract = transformers.WhisperFeatureExtractor.from_pretrained({str(whisper())!r})
        rows = numpy.frombuffer(sys.stdin.buffer.read(), "float32").reshape({len(waveforms)}, -1)
        features = extract(rows, sampling_rate=16000, return_tensors="np").input_features
        sys.stdout.buffer.write(features.tobytes())
    """
    command = [tools(), "-c", textwrap.dedent(code)]
    output = subprocess.run(command, input=waveforms.tobytes(), stdout=subprocess.PIPE, check=True).stdout
    return np.frombuffer(output, np.float32).reshape(len(waveforms), 80, -1)


def smollm2_optimum():
    return optimum(SMOLLM2, "text-generation-with-past") / "model.onnx"


def smollm2_genai(precision):
    """The folder that onnxruntime-genai's builder makes, for `int4` or `fp32`."""

    def build(folder):
        source = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        command = ["-m", "onnxruntime_genai.models.builder", "-i", source, "-o", folder, "-p", precision]
        options = ["-e", "cpu", "-c", folder / "scratch", "--extra_options", "hf_token=false"]
        subprocess.run([tools("genai"), *command, *options], check=True)

    return cached(f"genai-smollm2-{precision}", build)


def _make_activations_exact(folder):
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    clear_accuracy_levels(model)
    onnx.save(model, folder / "model.onnx")


def smollm2_genai_exact(precision):
    """The same, without the accuracy level at which the CPU provider rounds activations to 8 bits."""
    built = smollm2_genai(precision)

    def copy_with_exact_activations(target):
        shutil.copytree(built, target, dirs_exist_ok=True)
        _make_activations_exact(target)

    return built if precision == "fp32" else cached(f"{built.name}-exact", copy_with_exact_activations)


def tiny_decoders(*families):
    """A folder that has one like it for each of these families in tests/models/tiny_decoders.py."""

    def build(folder):
        script = Path(__file__).parents[1] / "models/tiny_decoders.py"
        tokenizer = snapshot_download(SMOLLM2, allow_patterns=["tokenizer*.json"])
        subprocess.run([tools("genai"), script, tokenizer, folder, *families], check=True)
        for family in families:
            _make_activations_exact(folder / family)

    return cached(f"genai-tiny-{zlib.crc32(repr(families).encode()):x}", build)


def t5():
    """A folder with encoder_model.onnx and decoder_model_merged.onnx."""
    return optimum("google-t5/t5-small", "text2text-generation-with-past")


def detr():
    return optimum("facebook/detr-resnet-50", "object-detection") / "model.onnx"


def wav2vec2():
    return optimum("facebook/wav2vec2-base-960h", "automatic-speech-recognition") / "model.onnx"
