"""Puts MLX first in ONNX Runtime's sessions.

The class itself is changed, so subclasses and names imported earlier follow. The method that is wrapped
serves both the constructor and `set_providers`, with which some libraries go back to the CPU provider.
"""

import functools
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._messages import model_label
from .._options import as_texts
from .._registration import get_ep_name, register_execution_provider_library
from . import ledger, state

MLX = get_ep_name()
RUN_METHODS = ("run", "run_async", "run_with_iobinding", "run_with_ort_values", "run_with_ortvaluevector")

# Each provider's options, in order of precedence.
Providers = dict[str, dict[str, Any]]


def install(onnxruntime: ModuleType) -> None:
    session_class = onnxruntime.InferenceSession
    create = session_class._create_inference_session

    @functools.wraps(create)
    def create_with_mlx(session: Any, providers: Any, provider_options: Any, *rest: Any, **more: Any) -> None:
        session_options = session._sess_options

        def load(providers: Any, provider_options: Any) -> None:
            session._sess_options = session_options
            with ledger.loading(session, _label(session)):
                create(session, providers, provider_options, *rest, **more)

        _load(session, load, providers, provider_options)
        if state.options() is not None:
            session._asked_before_mlx = (providers, provider_options)

    session_class._create_inference_session = create_with_mlx
    for name in ("run", "run_with_ort_values"):
        setattr(session_class, name, _surviving_fork(getattr(session_class, name)))
    options_class = onnxruntime.SessionOptions
    options_class.add_initializer = _taking_session_weights(options_class.add_initializer)
    if ledger.is_kept():
        for name in RUN_METHODS:
            setattr(session_class, name, _counting(getattr(session_class, name)))


def _surviving_fork(run: Callable[..., Any]) -> Callable[..., Any]:
    """A program that loads a model and then forks works without the switch, so it must work with it."""

    @functools.wraps(run)
    def run_or_reload(session: Any, *arguments: Any, **more: Any) -> Any:
        try:
            return run(session, *arguments, **more)
        except Exception as error:
            if "MLX does not survive fork" not in str(error) or not hasattr(session, "_asked_before_mlx"):
                raise
        # Releasing the parent's session would wait for threads that this process does not have.
        session._left_by_the_parent = session._sess
        session._sess_options = session._sess_options_initial
        session._create_inference_session(*session._asked_before_mlx)
        return run(session, *arguments, **more)

    return run_or_reload


def _taking_session_weights(add_initializer: Callable[..., None]) -> Callable[..., None]:
    """The provider cannot tell which weights were replaced, so it has to be told to take them all anew."""

    def add_and_tell(session_options: Any, name: str, ort_value: Any) -> None:
        add_initializer(session_options, name, ort_value)
        if not _has_option(session_options, "weights"):
            session_options.add_session_config_entry("ep.mlx.weights", "session")

    return add_and_tell


def _counting(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def counted_run(session: Any, *arguments: Any, **more: Any) -> Any:
        ledger.count_run(session)
        return run(session, *arguments, **more)

    return counted_run


def _label(session: Any) -> str:
    if session._model_path:
        return model_label(session._model_path)
    return f"a model of {len(session._model_bytes or b'')} bytes"


def _load(session: Any, load: Callable[[Any, Any], None], providers: Any, provider_options: Any) -> None:
    ours = state.options()
    if ours is None:
        return load(providers, provider_options)
    session_options = session._sess_options
    is_in_options = not providers and session_options is not None and session_options.has_providers()
    if is_in_options:
        # Only a session can tell which providers its options hold.
        load(providers, provider_options)
        if session.get_providers()[0] == MLX:
            return None
    try:
        if session_options is not None and session_options.optimized_model_filepath:
            raise ValueError("optimized_model_filepath is set, and what MLX compiles cannot be saved")
        register_execution_provider_library()
        if is_in_options:
            asked = {name: session.get_provider_options().get(name, {}) for name in session.get_providers()}
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Specified 'providers'")
                return load(_mlx_first(ours, asked, session_options), None)
        return load(_mlx_first(ours, _asked(providers, provider_options), session_options), None)
    except Exception as error:
        failure = error
    # If this fails too, the fault is not MLX's, and the library gets the error that it would have got.
    load(providers, provider_options)
    return state.warn_of_fallback(_label(session), failure)


def _asked(providers: Any, provider_options: Any) -> Providers:
    """A provider's options come with its name, or in a list of their own."""
    if providers and provider_options:
        return dict(zip(providers, provider_options, strict=True))
    return dict((one, {}) if isinstance(one, str) else one for one in providers or [])


def _mlx_first(ours: dict[str, str], asked: Providers, session_options: Any) -> list[tuple[str, Any]]:
    options = ours | as_texts(asked.pop(MLX, {}))
    if not _has_option(session_options, "claim"):
        options = state.with_default_claim(options)
    return [(MLX, options), *asked.items()]


def _has_option(session_options: Any, name: str) -> bool:
    try:
        return session_options is not None and bool(
            session_options.get_session_config_entry(f"ep.mlx.{name}")
        )
    except RuntimeError:
        return False
