"""Holes in a recording: functions that a replay calls again, because their shapes change at each step."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

RECORDER: ContextVar[Any] = ContextVar("hf_fastgen_recorder", default=None)


def _recorder() -> Any:
    return None if torch.compiler.is_compiling() else RECORDER.get()  # the compiler cannot trace a context variable


def cache_hole(function: Callable, *args: Any) -> Any:
    """Calls a function that gives keys and values [rows, heads, any length, features]."""
    recorder = _recorder()
    return function(*args) if recorder is None else recorder.cache_hole(function, args)


def attention_hole(function: Callable, *args: Any, **kwargs: Any) -> Any:
    """Calls one of transformers' attention functions, whose result does not grow with the cache."""
    recorder = _recorder()
    return function(*args, **kwargs) if recorder is None else recorder.attention_hole(function, args, kwargs)
