"""The classes and files from which a model's pass takes its functions, and so the places where people patch it."""

import sys
import types
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from operator import is_

import torch
from transformers import activations, cache_utils, masking_utils, modeling_rope_utils
from transformers.integrations import sdpa_attention

from hf_fastgen.utils.identity import identity_of

Owner = type | types.ModuleType

# Of the many methods that every model inherits, those that decide what it is fed.
FEEDING_METHODS = {
    "__call__",
    "_call_impl",
    "forward",
    "_old_forward",
    "_original_forward_func",  # which compressed-tensors' `forward` calls
    "prepare_inputs_for_generation",
    "_prefill",
    "_update_model_kwargs_for_generation",
    "_expand_inputs_for_generation",
    "_get_initial_cache_position",
}
_BASES = ("transformers.modeling_utils", "transformers.generation.", "transformers.integrations.peft", "torch.")
# Every model may use these.
COMMON_OWNERS: tuple[Owner, ...] = (
    *(torch, torch.Tensor, torch.nn.functional),
    *(activations, masking_utils, modeling_rope_utils, sdpa_attention),
    *(cache_utils.Cache, cache_utils.DynamicCache, cache_utils.CacheLayerMixin),
    *(cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer),
)
# Of torch's own names only the tensor ops count. Libraries often wrap others, such as `torch.load`.
_OPS: dict[Owner, set[str]] = {
    torch: set(dir(torch._C._VariableFunctions)) - {"from_numpy"},
    torch.Tensor: {*dir(torch._C.TensorBase), *dir(int)} - set(dir(object)),  # an `int` has all operators
}
_MOST_NAMESPACES = 1024


@dataclass(frozen=True, eq=False)
class Namespace:
    """A class or a file as it was at one time."""

    values: list[object]
    functions: dict[str, Callable]  # those that a pass may run
    identity: Hashable  # of those functions


_namespaces: dict[Owner, Namespace] = {}


def owners_of(kind: type) -> list[Owner]:
    """A module's class and its bases, with the files of those that belong to one of transformers' models."""
    bases = kind.__mro__[:-1]
    files = [sys.modules[base.__module__] for base in bases if base.__module__.startswith("transformers.models.")]
    return [*bases, *files]


def all_owners(modules: Iterable[torch.nn.Module]) -> list[Owner]:
    kinds = dict.fromkeys(map(type, modules))
    return [*dict.fromkeys(owner for kind in kinds for owner in owners_of(kind)), *COMMON_OWNERS]


def namespace_of(owner: Owner) -> Namespace:
    """The same object for as long as nothing in `owner` is replaced."""
    values, known = list(vars(owner).values()), _namespaces.get(owner)
    if known is not None and len(values) == len(known.values) and all(map(is_, values, known.values)):
        return known
    if len(_namespaces) > _MOST_NAMESPACES:
        _namespaces.clear()
    functions = {name: value for name, value in dict(vars(owner)).items() if _may_run(owner, name, value)}
    identity = hash(frozenset((name, identity_of(_without_ours(one))) for name, one in functions.items()))
    _namespaces[owner] = found = Namespace(values, functions, identity)
    return found


def _may_run(owner: Owner, name: str, value: object) -> bool:
    if not (callable(value) or isinstance(value, classmethod)):
        return False
    if owner in _OPS:
        return name in _OPS[owner]
    if not isinstance(owner, type):
        return not isinstance(value, type)
    if owner.__module__.startswith(_BASES):
        return name in FEEDING_METHODS
    return name not in ("__init__", "generate")


def file_of(code: object) -> str:
    """The name of the file that defines a function or a class."""
    # `functools.wraps` copies `__module__`, but not the globals.
    name = code.__globals__.get("__name__") if isinstance(code, types.FunctionType) else None
    return str(name or getattr(code, "__module__", None) or "builtins")


def _without_ours(function: Callable) -> Callable:
    """Our own patches come and go with the calls of other threads."""
    return getattr(function, "__wrapped__", function) if file_of(function).startswith("hf_fastgen.") else function
