"""Runs a model's head on chosen tokens alone, a few at a time.

Many models scale, cap or bias their logits in `forward`. So `forward` itself runs for each piece, on a shallow copy of
the model whose layers run only the first time. Other threads may be using the model, so it is not changed.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_fastgen.planning.call import Call
from hf_fastgen.planning.model import tested
from hf_fastgen.planning.reasons.model import untested
from hf_fastgen.tasks.fill_mask.stand_ins import replaced
from hf_fastgen.utils.reason import Reason

Logits = Callable[[torch.Tensor], torch.Tensor]  # takes [2, n] rows and negative columns, and gives [n, vocabulary]


def why_not_split_head(call: Call) -> Reason | None:
    model = call.model
    if not isinstance(model, PreTrainedModel) or model._compiled_call_impl or _is_wrapped(model):
        return Reason("the model's `forward` is wrapped or compiled", "Score with the model inside.")
    if reason := call.foreign_code or untested(model, tested.DIRECT, "run its head apart"):
        return reason
    if not (path := _head_path(call)) or not _inner_models(model):
        return Reason(f"{type(model).__name__} has no head that is apart from its layers")
    around_head = (module for name, module in call.facts.named_modules if name and path.startswith(f"{name}."))
    if any("forward" in vars(module) for module in around_head):
        return Reason("the `forward` of the model's head is wrapped")
    return None


def _is_wrapped(model: PreTrainedModel) -> bool:
    """Whether `forward` is wrapped by more than the hook that accelerate adds for a `device_map`."""
    if "forward" not in vars(model):
        return False
    has_hook = "_hf_hook" in vars(model) and isinstance(model.forward, functools.partial)
    return not (has_hook and getattr(model._old_forward, "__func__", None) is type(model).forward)


def _head_path(call: Call) -> str | None:
    head, inner_models = call.model.get_output_embeddings(), _inner_models(call.model)
    paths = (path for path, module in call.facts.named_modules if module is head)
    return next((path for path in paths if path.partition(".")[0] not in inner_models), None)


def _inner_models(module: torch.nn.Module) -> dict[str, PreTrainedModel]:
    return {name: child for name, child in module.named_children() if isinstance(child, PreTrainedModel)}


class _StandIn:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _RunOnce(_StandIn):
    """Stands in for a model's layers. They run in the first call, and later calls get the same output."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self._output = None
        for name, inner in _inner_models(module).items():  # OPT's `forward` calls a model inside the base model
            setattr(self, name, _RunOnce(inner))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._output is None:
            self._output = self._module(*args, **kwargs)
        return self._output


class _HeadAt(_StandIn):
    """Stands in for the head, and runs it only at `positions`."""

    positions: torch.Tensor

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        rows, columns = self.positions.to(states.device)
        return self._module(states[rows, columns][None])


def split_pass(call: Call, inputs: dict[str, Any]) -> Logits:
    """The pass runs when the first logits are asked for."""
    model = call.model
    for hook in list(model._forward_pre_hooks.values()):  # compressed-tensors unpacks its weights in such a hook
        hook(model, ())
    head = _HeadAt(model.get_output_embeddings())
    stand_ins: dict[Any, Any] = {**dict.fromkeys(_inner_models(model), _RunOnce), _head_path(call): lambda _: head}
    view = replaced(model, stand_ins)
    forward = types.MethodType(type(model).forward, view)
    if "forward" in vars(model):  # accelerate's hook, which has to call the copy
        vars(view)["_old_forward"] = forward
        forward = functools.partial(model.forward.func, view)  # type: ignore[assignment]

    def logits_at(positions: torch.Tensor) -> torch.Tensor:
        head.positions = positions
        return forward(**inputs).logits[0]

    return logits_at


def whole_pass(call: Call, inputs: dict[str, Any]) -> Logits:
    """Runs the model as it is, which works for any model, and keeps all of its logits."""
    logits = call.model(**inputs).logits
    return lambda positions: logits[tuple(positions.to(logits.device))]
