"""`Snapshot`: the attributes and functions of a model, which a recording freezes. It leaves out the weights' values."""

import hashlib
import marshal
import operator
from itertools import chain
from numbers import Number
from typing import Any

import torch
from transformers import PretrainedConfig

from hf_fastgen.utils.adapters import is_adapter_hook
from hf_fastgen.utils.identity import identity_of
from hf_fastgen.utils.namespaces import all_owners, namespace_of
from hf_fastgen.utils.quantized import state_of

_PLAIN = {bool, int, float, str, type(None)}
_READ_BY_A_PASS = {"training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_IGNORED = (vars(torch.nn.Module()).keys() - _READ_BY_A_PASS) | {"generation_config"}


class Snapshot:
    """It holds the weights' memory, so it must not outlive a call. Its `digest` may.

    Two snapshots with one digest have the same modules, and at each position in `tensors` the same memory.
    """

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        owners = all_owners(modules)
        self.tensors: list[torch.Tensor] = []
        self._marks: list[Any] = [namespace_of(owner).identity for owner in owners]
        self._containers: dict[int, Any] = {}
        for module in modules:
            self._marks += identity_of(module), identity_of(type(module))
            self._walk(vars(module))
        self.digest = hashlib.sha1(marshal.dumps(self._marks, 2)).digest()
        self._storages = [tensor.untyped_storage() for tensor in self.tensors]
        self._contents = [one.values() if isinstance(one, dict) else one for one in self._containers.values()]
        self._contents += [vars(owner).values() for owner in owners]
        self._values, self._addresses = self._values_now(), self._addresses_now()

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
                self._add_tensor(value)
            elif isinstance(value, PretrainedConfig):
                self._walk(vars(value))
            else:
                marks.append(repr(value) if isinstance(value, Number) else identity_of(value))
                if state := state_of(value):
                    self._walk(state)

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        self.tensors.append(tensor)
        self._marks += tensor.data_ptr(), tensor.storage_offset(), *tensor.shape, tensor.stride()
        self._marks += id(tensor.dtype), tensor.requires_grad  # a dtype lives for good
        if type(tensor) is not torch.nn.Parameter:
            self._marks.append(identity_of(type(tensor)))
            if state := state_of(tensor):
                self._walk(state)

    def _values_now(self) -> list[Any]:
        return list(chain.from_iterable(self._contents))

    def _addresses_now(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, self.tensors))

    def has_moved(self) -> bool:
        """Whether a weight has other memory by now, so that the C code would read what has been freed."""
        return self._addresses_now() != self._addresses

    def is_intact(self) -> bool:
        """Whether nothing has been replaced or moved since. It costs a tenth of a new snapshot."""
        values = self._values_now()
        is_same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return is_same and not self.has_moved()
