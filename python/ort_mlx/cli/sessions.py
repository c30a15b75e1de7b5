"""Opening and running sessions, with errors as one line."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from .. import append_to_session_options, get_ep_name
from .._messages import cause
from .._options import first_error
from . import bfloat16
from .console import CommandError, RunError, failing_as

CPU = "CPUExecutionProvider"
MLX = get_ep_name()

Feed = dict[str, Any]


@dataclass(frozen=True)
class Edited:
    """A model in memory, and the folder of its external data."""

    content: bytes
    folder: Path | None = None


def _options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    # Errors come back as exceptions, and the log would only repeat them.
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return options


def _open(model: Path | Edited, options: ort.SessionOptions, name: str, **more: Any) -> ort.InferenceSession:
    if isinstance(model, Edited) and model.folder:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(model.folder)
        )
    with failing_as(f"{name} cannot load the model"):
        source = model.content if isinstance(model, Edited) else model
        return ort.InferenceSession(source, options, enable_fallback=False, **more)


def open_mlx(model: Path | Edited, provider_options: Mapping[str, str]) -> ort.InferenceSession:
    options = _options()
    if error := first_error(provider_options):
        raise CommandError(error)
    with failing_as("cannot load the provider"):
        append_to_session_options(options, provider_options)
    return _open(model, options, MLX)


def open_other(
    model: Path | Edited, provider: str, provider_options: Mapping[str, str]
) -> ort.InferenceSession:
    return _open(model, _options(), provider, providers=[(provider, dict(provider_options))])


def open_reference(model: Path | Edited) -> ort.InferenceSession:
    """The CPU provider on the graph that MLX is offered. Its later fusions trade accuracy for speed."""
    options = _options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return _open(model, options, CPU, providers=[CPU])


def save_as_onnx(model: Path, target: Path) -> None:
    options = _options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(target)
    ort.InferenceSession(model, options, providers=[CPU], enable_fallback=False)


def prepared_run(session: ort.InferenceSession, feed: Feed) -> Callable[[], Any]:
    """A call that runs the session, with all conversions done beforehand, for timing."""
    quiet = ort.RunOptions()
    quiet.log_severity_level = 4
    failure = f"the run failed on {session.get_providers()[0]}"
    method = session.run
    if any(value.type == bfloat16.ORT_TYPE for value in (*session.get_inputs(), *session.get_outputs())):
        method = session.run_with_ort_values
        with failing_as(failure, RunError):
            feed = {name: bfloat16.to_ort(array) for name, array in feed.items()}

    def call() -> Any:
        try:
            return method(None, feed, quiet)
        except Exception as error:
            raise RunError(f"{failure}: {cause(error)}") from error

    return call


def run(session: ort.InferenceSession, feed: Feed) -> Feed:
    """The outputs by name."""
    results = prepared_run(session, feed)()
    return {
        output.name: bfloat16.from_ort(result) if isinstance(result, ort.OrtValue) else result
        for output, result in zip(session.get_outputs(), results, strict=True)
    }


def placement(session: ort.InferenceSession, provider: str = MLX) -> tuple[int, list[str]]:
    """How many nodes the provider took, and the operator of each that it left."""
    nodes = [
        (part.ep_name, node.op_type)
        for part in session.get_provider_graph_assignment_info()
        for node in part.get_nodes()
    ]
    left = [op_type for name, op_type in nodes if name != provider]
    return len(nodes) - len(left), left
