"""OpenVINO as a second peer, behind the one method of a session that the workloads call."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any


def is_installed() -> bool:
    return importlib.util.find_spec("openvino") is not None


class Session:
    def __init__(self, model: Path, threads: int) -> None:
        # It would otherwise compute in bfloat16 on a processor that has that.
        config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        core = importlib.import_module("openvino").Core()
        self.request = core.compile_model(model, "CPU", config).create_infer_request()

    def run(self, _: None, feed: dict[str, Any]) -> Any:
        return self.request.infer(feed).to_tuple()
