"""Warnings that point at the caller's line."""

import sys
import types
import warnings

_LIBRARIES = ("hf_fastgen.", "transformers.", "torch.", "peft.")


def warn(message: str) -> None:
    level = 1
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
