"""Puts MLX first in onnxruntime-genai's models. That library has an ONNX Runtime of its own."""

import functools
import os
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from .._messages import model_label
from .._native import get_library_path
from .._registration import get_ep_name
from . import ledger, state

MLX = get_ep_name()


class _Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


# A Config can be neither read nor copied. Repeating the calls that made it gives a copy to change.
_histories: weakref.WeakKeyDictionary[Any, list[_Call]] = weakref.WeakKeyDictionary()
# Generators whose last run gave the logits for their next token.
_have_logits: weakref.WeakSet[Any] = weakref.WeakSet()


def install(genai: ModuleType) -> None:
    for name, member in list(vars(genai.Config).items()):
        if (name == "__init__" or not name.startswith("_")) and not isinstance(member, staticmethod):
            setattr(genai.Config, name, _recording(name, getattr(genai.Config, name)))
    create = genai.Model.__init__

    @functools.wraps(create)
    def create_with_mlx(model: Any, source: Any) -> None:
        def load(config: Any) -> None:
            with ledger.loading(model, _label(source)):
                create(model, config)

        _load(genai, load, source)

    genai.Model.__init__ = create_with_mlx
    if ledger.is_kept():
        _count_runs(genai.Generator)


def _recording(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def recorded(config: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(config, *arguments, **keywords)
        if name == "__init__":
            _histories[config] = []
        if config in _histories:
            _histories[config].append(_Call(name, arguments, keywords))
        return result

    return recorded


def _history(source: Any) -> list[_Call]:
    """It is empty for a Config that is older than the wrappers."""
    if isinstance(source, str | os.PathLike):
        return [_Call("__init__", (source,), {})]
    return _histories.get(source, [])


def _label(source: Any) -> str:
    history = _history(source)
    return model_label(history[0].arguments[0]) if history else "an onnxruntime-genai model"


def _load(genai: ModuleType, load: Callable[[Any], None], source: Any) -> None:
    ours = state.options()
    history = _history(source)
    if ours is None or not (history or isinstance(source, genai.Config)):
        return load(source)
    try:
        config = _replayed(genai, history) if history else source
        _register(genai)
        config.clear_providers()
        config.append_provider(MLX)
        own = {call.arguments[1] for call in history if _sets_our_option(call)}
        for name, value in state.with_default_claim(ours).items():
            if name not in own:
                config.set_provider_option(MLX, name, value)
        return load(config)
    except Exception as error:
        failure = error
    finally:
        if not history:
            source.clear_providers()
    load(source)
    return state.warn_of_fallback(_label(source), failure)


def _sets_our_option(call: _Call) -> bool:
    return call.method == "set_provider_option" and call.arguments[0] == MLX


def _replayed(genai: ModuleType, history: list[_Call]) -> Any:
    config = genai.Config(*history[0].arguments)
    for call in history[1:]:
        getattr(config, call.method)(*call.arguments, **call.keywords)
    return config


def _register(genai: ModuleType) -> None:
    try:
        genai.register_execution_provider_library(MLX, get_library_path())
    except RuntimeError as error:
        if "already registered under" not in str(error):
            raise


def _count_runs(generator_class: Any) -> None:
    """The model runs for each batch of tokens appended, and for each token generated but the first."""
    create = generator_class.__init__
    append = generator_class.append_tokens
    generate = generator_class.generate_next_token

    def create_counted(generator: Any, model: Any, *arguments: Any) -> None:
        create(generator, model, *arguments)
        ledger.share_entry(model, generator)

    def append_counted(generator: Any, *arguments: Any) -> None:
        append(generator, *arguments)
        ledger.count_run(generator)
        _have_logits.add(generator)

    def generate_counted(generator: Any) -> None:
        generate(generator)
        if generator not in _have_logits:
            ledger.count_run(generator)
        _have_logits.discard(generator)

    generator_class.__init__ = create_counted
    generator_class.append_tokens = append_counted
    generator_class.generate_next_token = generate_counted
