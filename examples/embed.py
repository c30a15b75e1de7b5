"""Embeds a few sentences with MiniLM on MLX, and compares with ONNX Runtime's CPU provider."""

import statistics
import time
from collections import Counter

import numpy as np
import numpy.typing as npt
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ort_mlx

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat is sleeping on the sofa.",
    "The kitten naps on the couch.",
    "Interest rates rose again this quarter.",
    "The central bank made borrowing dearer.",
]

Feed = dict[str, npt.NDArray[np.int64]]


def tokenize(sentences: list[str]) -> Feed:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    batch = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([one.ids for one in batch], np.int64),
        "attention_mask": np.array([one.attention_mask for one in batch], np.int64),
        "token_type_ids": np.array([one.type_ids for one in batch], np.int64),
    }


def embed(session: ort.InferenceSession, feed: Feed) -> npt.NDArray[np.float64]:
    summed = (session.run(None, feed)[0] * feed["attention_mask"][..., None]).sum(axis=1)
    return np.asarray(summed / np.linalg.norm(summed, axis=1, keepdims=True))


def warm_milliseconds(session: ort.InferenceSession, feed: Feed) -> float:
    def once() -> float:
        start = time.perf_counter()
        session.run(None, feed)
        return 1000 * (time.perf_counter() - start)

    return statistics.median(once() for _ in range(25))


def main() -> None:
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    feed = tokenize(SENTENCES)

    ort_mlx.register_execution_provider_library()
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    ort_mlx.append_to_session_options(options)
    # By default Python would retry a failure on the CPU provider, in silence.
    mlx = ort.InferenceSession(model, options, enable_fallback=False)
    cpu = ort.InferenceSession(model, providers=["CPUExecutionProvider"])

    embeddings = embed(mlx, feed)
    similarity = embeddings @ embeddings.T
    np.fill_diagonal(similarity, -1)
    for sentence, row in zip(SENTENCES, similarity, strict=True):
        print(f"{sentence:42} is nearest to ({row.max():.2f})  {SENTENCES[row.argmax()]}")

    device = next(device for device in ort.get_ep_devices() if device.ep_name == ort_mlx.ep_name())
    hardware = f"{device.device.vendor} {device.device.type.name}"
    print(f"\nDevice:      {hardware}, through MLX's {device.ep_metadata['backend']} back end")
    parts = mlx.get_provider_graph_assignment_info()
    for name, count in Counter(part.ep_name for part in parts).items():
        nodes = sum(len(part.get_nodes()) for part in parts if part.ep_name == name)
        print(f"Nodes:       {nodes} on {name}, in {count} partition(s)")
    print(f"Difference:  {np.abs(embeddings - embed(cpu, feed)).max():.1e} at most from the CPU provider")
    mlx_time = warm_milliseconds(mlx, feed)
    cpu_time = warm_milliseconds(cpu, feed)
    print(f"Warm run:    {mlx_time:.1f} ms on MLX, {cpu_time:.1f} ms on the CPU provider")


if __name__ == "__main__":
    main()
