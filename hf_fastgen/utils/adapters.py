"""PEFT's `adapter_names`. For the length of one call, a hook on each of its layers names an adapter for each row."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
import torch

_NAMES = "adapter_names"
_salts = itertools.count(2**32, 2**32)  # above all token ids


def is_adapter_hook(hook: object) -> TypeGuard[functools.partial]:
    if type(hook) is not functools.partial or _NAMES not in hook.keywords:
        return False
    name = getattr(hook.func, "__module__", None), getattr(hook.func, "__name__", None)
    return name == ("peft.tuners.lora.model", "_adapter_names_pre_forward_hook")


@functools.lru_cache(4096)
def _salt_of(name: str) -> int:
    return next(_salts)


@dataclass(frozen=True)
class RowAdapters:
    """PEFT's hooks, and the adapter of each row. Both are empty in a call without `adapter_names`."""

    hooks: tuple[functools.partial, ...] = ()
    names: tuple[str, ...] = ()  # for each row

    @classmethod
    def of(cls, modules: Iterable[torch.nn.Module]) -> "RowAdapters":
        hooked = (module._forward_pre_hooks for module in modules if module._forward_pre_hooks)
        hooks = tuple(hook for own in hooked for hook in own.values() if is_adapter_hook(hook))
        # PEFT leaves the hooks of a call that has raised. The last one on a layer overrules them.
        return cls(hooks, tuple(hooks[-1].keywords[_NAMES]) if hooks else ())

    @property
    def current(self) -> tuple[str, ...]:
        """What the layers would be told in a pass that starts now."""
        return tuple(self.hooks[-1].keywords[_NAMES]) if self.hooks else ()

    def take(self, rows: Iterable[int]) -> "RowAdapters":
        return RowAdapters(self.hooks, tuple(self.names[row] for row in rows)) if self.hooks else self

    @contextlib.contextmanager
    def serving(self, rows: Iterable[int]) -> Iterator[None]:
        """Within it, the layers are told the adapters of just those rows."""
        names, before = list(self.take(rows).names), [hook.keywords[_NAMES] for hook in self.hooks]
        try:
            for hook in self.hooks:
                hook.keywords[_NAMES] = names
            yield
        finally:
            for hook, own in zip(self.hooks, before, strict=True):
                hook.keywords[_NAMES] = own

    def salted(self, row: int, tokens: np.ndarray) -> np.ndarray:
        """Gives the tokens a first one that no other adapter has, so that only rows of one adapter share a prefix."""
        return np.append(int(tokens[0]) + _salt_of(self.names[row]), tokens[1:]) if self.hooks else tokens


NO_ADAPTERS = RowAdapters()
