"""Finds code in a model that is not transformers', torch's, accelerate's, PEFT's or a known quantizer's.

Such code may hold a value for each row, read the cache or count the passes, so it has to see what stock shows it.
"""

import functools
import sys
import types

import torch
from torch.nn.modules import module as torch_modules
from transformers import PreTrainedModel, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_fastgen.planning.model.quantization import is_known_quantizer, unknown_scheme
from hf_fastgen.utils.adapters import is_adapter_hook
from hf_fastgen.utils.namespaces import (
    COMMON_OWNERS,
    FEEDING_METHODS,
    Namespace,
    Owner,
    file_of,
    namespace_of,
    owners_of,
)
from hf_fastgen.utils.quantized import library_named, parameters_of
from hf_fastgen.utils.reason import USE_STOCK_CODE, Reason

_PACKAGES = {"transformers", "torch", "accelerate", "peft", "hf_fastgen"}
_PACKAGES |= sys.stdlib_module_names - {"unittest"}  # whose mocks run whatever they are given
# What transformers' models import for themselves.
_PACKAGES |= {
    "huggingface_hub",
    "kernels",
    "fla",
    "causal_conv1d",
    "mamba_ssm",
    "flash_attn",
    "einops",
    "numpy",
    "scipy",
    "typing_extensions",
}
_REMOVE_HOOK = "Remove the hook while generating, unless it has to see each pass."
# TRL's trainers put this around `forward`. It hands on every call that does not ask for their loss.
_TRL_WRAPPER = "trl", "_fused_forward"
# Layers from these places take the place of a model's own, as quantizers and adapters do. Many mix rows or tokens.
_REPLACING = "transformers.integrations.", "transformers.quantizers.", "torch.ao.", "peft.tuners."
_TESTED_TUNERS = "lora", "adalora", "ia3", "ln_tuning", "loha", "lokr", "oft", "trainable_tokens", "vera"
_TESTED_REPLACEMENTS = (
    *(f"peft.tuners.{name}." for name in _TESTED_TUNERS),
    *(f"peft.tuners.{name}." for name in ("tuners_utils", "lycoris_utils", "_buffer_dict")),  # which those build on
    # These have reasons of their own, which close only the paths that they affect.
    "peft.tuners.prompt_tuning.",
    "torch.ao.nn.quantized.dynamic.",
    "torch.ao.nn.quantized.modules.linear.",
)

Modules = list[tuple[str, torch.nn.Module]]


def modules_of(model: torch.nn.Module) -> Modules:
    """Lists the modules with their paths. torch's `named_modules` takes several times as long."""
    found: Modules = [("", model)]
    for path, module in found:
        if module._modules:
            prefix = path + "." if path else ""
            found += [(prefix + name, child) for name, child in module._modules.items() if child is not None]
    return found


def _package(owner: object) -> str:
    return file_of(owner).partition(".")[0]


def _first_unknown_library(*codes: object) -> str | None:
    return next(filter(None, map(_unknown_library, codes)), None)


def _unknown_library(code: object) -> str | None:
    """The library that `code` comes from, if that is not known. What a known wrapper holds is checked too."""
    if isinstance(code, functools.partial):
        return _first_unknown_library(code.func, *filter(_is_function, [*code.args, *code.keywords.values()]))
    if isinstance(code, types.MethodType | staticmethod | classmethod):
        return _unknown_library(code.__func__)
    if isinstance(code, types.FunctionType) and (_package(code), code.__code__.co_name) == _TRL_WRAPPER:
        cell = dict(zip(code.__code__.co_freevars, code.__closure__ or (), strict=True)).get("original_forward")
        return "trl" if cell is None else _unknown_library(cell.cell_contents)
    owner = code if isinstance(code, type | types.FunctionType | types.BuiltinFunctionType) else type(code)
    if _package(owner) not in _PACKAGES and not is_known_quantizer(owner):
        return library_named(file_of(owner)) or _package(owner)
    wrapped = getattr(code, "__dict__", {}).get("__wrapped__")
    return None if wrapped is None else _unknown_library(wrapped)


def _is_function(value: object) -> bool:
    return isinstance(value, types.FunctionType | types.MethodType | functools.partial)


@functools.lru_cache(1024)
def _unknown_function_in(namespace: Namespace) -> str | None:
    """Names an unknown function of a class or a file."""
    for name in sorted(namespace.functions, key=lambda name: name != "forward"):  # `forward` says the most
        if library := _unknown_library(namespace.functions[name]):
            return f"a `{name}` from {library}"
    return None


def _unknown_function(modules: Modules) -> Reason | None:
    """Names a function that a pass may run, and the first module or the file that has it."""
    first_of_class = {type(module): (path, module) for path, module in reversed(modules)}
    users: dict[Owner, str] = {}  # for each class or file that has functions, whom the reason names
    for kind in reversed(first_of_class):
        user = _describe(*first_of_class[kind])
        if source := _untested_source(kind):
            return Reason(f"{user} is a layer from {source}, which is not known code")
        for owner in owners_of(kind):
            users.setdefault(owner, user)
    for owner in COMMON_OWNERS:
        users[owner] = owner.__name__
    for owner, user in users.items():
        if function := _unknown_function_in(namespace_of(owner)):
            return Reason(f"{user} runs {function}, which is not known code", USE_STOCK_CODE)
    return None


def _describe(path: str, module: torch.nn.Module) -> str:
    return f"`{path}` ({type(module).__name__})" if path else type(module).__name__


def _untested_source(kind: type) -> str | None:
    """The file that a layer comes from, if it belongs to a known package but no test has run it."""
    files = (f"{base.__module__}." for base in kind.__mro__ if issubclass(base, torch.nn.Module))
    for file in files:
        if file.startswith(_REPLACING) and not file.startswith(_TESTED_REPLACEMENTS):
            return file.rstrip(".")
    return None


def _unknown_hook(module: torch.nn.Module, follows_adapters: bool) -> Reason | None:
    """The reason's text only names the hook, and the caller makes a sentence of it."""
    if module._forward_hooks or module._forward_pre_hooks:
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if is_adapter_hook(hook):
                if not follows_adapters:
                    return Reason("a forward hook from PEFT, for `adapter_names`", "Use `set_adapter` instead.")
            elif library := _unknown_library(hook):
                return Reason(f"a forward hook from {library}", _REMOVE_HOOK)
            elif _package(getattr(hook, "func", hook)) == "peft":  # such as aLoRA's, with an offset for each row
                return Reason("a forward hook from PEFT", _REMOVE_HOOK)
    device_hook = vars(module).get("_hf_hook")
    if device_hook and (library := _first_unknown_library(device_hook, *getattr(device_hook, "hooks", ()))):
        return Reason(f"a hook from {library} among accelerate's", _REMOVE_HOOK)
    return None


def _unknown_in_instance(module: torch.nn.Module) -> str | None:
    state = vars(module)
    if any(map(callable, state.values())):
        is_model = isinstance(module, PreTrainedModel)
        for name, value in state.items():
            may_run = name in FEEDING_METHODS if is_model else name != "extra_repr"
            if callable(value) and may_run and (library := _unknown_library(value)):
                return f"a replaced `{name}` from {library}"
    for weight in parameters_of(module):
        if weight is not None and type(weight) is not torch.nn.Parameter and (library := _unknown_library(weight)):
            return f"a weight of the type {type(weight).__name__} from {library}"
    return None


def foreign_code(modules: Modules, follows_adapters: bool = False) -> Reason | None:
    """Names the first of `modules` that runs unknown code.

    With `follows_adapters`, the caller tells PEFT's hooks which rows each pass has, through `RowAdapters`.
    """
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        first = _describe(*modules[0])
        return Reason(f"a forward hook is registered for all modules, {first} among them", _REMOVE_HOOK)
    for path, module in modules:
        if reason := unknown_scheme(module):
            return Reason(f"{_describe(path, module)} {reason}", reason.advice)
    if reason := _unknown_function(modules):
        return reason
    for path, module in modules:
        if hook := _unknown_hook(module, follows_adapters):
            return Reason(f"{_describe(path, module)} has {hook}", hook.advice)
        if what := _unknown_in_instance(module):
            return Reason(f"{_describe(path, module)} has {what}", USE_STOCK_CODE)
        if isinstance(module, PreTrainedModel):
            kernel = module.config._attn_implementation
            functions = ALL_ATTENTION_FUNCTIONS.get(kernel), masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(kernel)
            if _first_unknown_library(*functions):
                return Reason(
                    f"the attention kernel {kernel!r} of {_describe(path, module)} is not transformers' own",
                    'Load the model with `attn_implementation="sdpa"`.',
                )
    return None
