"""`Snapshot`: all of a model that a recording freezes. The values of its weights are no part of that."""

import hashlib
import marshal
import operator
from collections.abc import Iterable
from itertools import chain
from numbers import Number
from typing import Any

import torch
from transformers import PretrainedConfig

from hf_fastgen.utils.adapters import is_adapter_hook
from hf_fastgen.utils.quantized import state_of

_PLAIN = {bool, int, float, str, type(None)}
_READ_BY_A_PASS = {"training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_IGNORED = (vars(torch.nn.Module()).keys() - _READ_BY_A_PASS) | {"generation_config"}


class Snapshot:
    """It holds the weights' memory, so it must not outlive a call. Its `digest` may."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self.tensors: list[torch.Tensor] = []
        self._marks: list[Any] = []
        self._containers: dict[int, Any] = {}
        for module in modules:
            self._marks += id(module), id(type(module))
            self._walk(vars(module))
        self.digest = hashlib.sha1(marshal.dumps(self._marks, 2)).digest()
        self._storages = [tensor.untyped_storage() for tensor in self.tensors]
        self._contents = [one.values() if isinstance(one, dict) else one for one in self._containers.values()]
        self._values, self._addresses = self._now()

    def _walk(self, container: Any) -> None:
        if id(container) in self._containers:
            return
        self._containers[id(container)] = container
        marks = self._marks
        for name, value in container.items() if isinstance(container, dict) else enumerate(container):
            # PEFT makes its hooks anew for each call. The adapters that they name are in the step's key.
            if name in _IGNORED or (type(name) is int and is_adapter_hook(value)):
                continue
            marks.append(name if type(name) in _PLAIN else repr(name))
            if type(value) in _PLAIN:
                marks.append(value)
            elif isinstance(value, dict | list | tuple | set):
                marks.append(len(value))
                self._walk(value)
            elif isinstance(value, torch.Tensor):
                self.tensors.append(value)
                marks += id(value), value.data_ptr(), id(value.dtype), value.requires_grad, *value.shape, value.stride()
                if type(value) is not torch.nn.Parameter and (state := state_of(value)):
                    self._walk(state)
            elif isinstance(value, PretrainedConfig):
                marks.append(id(value))
                self._walk(vars(value))
            else:
                marks.append(repr(value) if isinstance(value, Number) else (id(value), id(type(value))))
                if state := state_of(value):
                    self._walk(state)

    def _now(self) -> tuple[list[Any], list[int]]:
        return list(chain.from_iterable(self._contents)), list(map(torch.Tensor.data_ptr, self.tensors))

    def holds(self) -> bool:
        """Whether nothing has been replaced since. It costs a tenth of a new snapshot."""
        values, addresses = self._now()
        is_same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return is_same and addresses == self._addresses
