"""Runs a masked language model at its masks alone, as far as that is exact."""

import copy
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_fastgen.planning.model.coupling import coupling_of
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.planning.model.known_code import foreign_code
from hf_fastgen.tasks.fill_mask.stand_ins import AtPlaces, Computed, Replace, SomeOutputs, replaced
from hf_fastgen.tasks.fill_mask.tested import Traits, traits_of
from hf_fastgen.utils.device import is_host
from hf_fastgen.utils.reason import Reason

_LEAST_TOKENS_SPARED = 16  # sparing the last layers fewer tokens does not repay the making of stand-ins
NO_MODULE = Reason("the model is not a PyTorch module")
_WRAPPED = Reason(
    "the model's `forward` is wrapped or compiled", "Use the model without the wrapper, hook or compilation."
)


@dataclass(frozen=True)
class Limits:
    """Why each fast path is closed to a model, or None where it is open."""

    head: Reason | None
    padding: Reason | None
    batching: Reason | None
    length: int | None  # the most tokens that the model takes
    is_watched: bool = False  # whether other people's code runs in the model, and has to see stock's batches
    tail: tuple[str, ...] = ()  # the base model's linear layers that are needed at the masks alone
    output_layer: str | None = None  # its path, if it can run for some tokens alone

    def closed(self, reason: Reason | None) -> "Limits":
        """These limits with every path closed, if there is a reason."""
        if reason is None:
            return self
        reasons = self.head or reason, self.padding or reason, self.batching or reason
        return Limits(*reasons, self.length, self.is_watched)


def limits_of(model: PreTrainedModel, traits: Traits | None = None) -> Limits:
    if not isinstance(model, torch.nn.Module):
        return Limits(NO_MODULE, NO_MODULE, NO_MODULE, None)
    facts = ModelFacts(model)
    traits = traits or traits_of(model)
    # Without a table of positions stock serves any length, and so do we.
    length = int(facts.positions) if facts.has_position_table and facts.positions < math.inf else None
    if foreign := foreign_code(facts.named_modules):
        return Limits(foreign, foreign, foreign, length, is_watched=True)
    for module in facts.modules:
        if reason := coupling_of(module) or _switches_attention(module):
            return Limits(reason, reason, reason, length)
    untested = Reason(f"{type(model).__name__} is not among the tested models for which it is exact")
    padding = None if traits.padding else untested
    if not traits.head:
        return Limits(head=untested, padding=padding, batching=None, length=length)
    if model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model) or model._compiled_call_impl:
        return Limits(head=_WRAPPED, padding=padding, batching=None, length=length)
    # Outputs of each layer are collected by hooks that are put on the modules once.
    is_traced = any(getattr(model.config, flag) for flag in ("output_hidden_states", "output_attentions"))
    tail = () if is_traced or model.training else traits.tail
    output_layer = _output_layer(model, facts) if traits.columns else None
    return Limits(head=None, padding=padding, batching=None, length=length, tail=tail, output_layer=output_layer)


def _switches_attention(module: torch.nn.Module) -> Reason | None:
    if vars(module).get("attention_type") != "block_sparse":
        return None
    return Reason(
        "a short text switches block-sparse attention off for all later ones",
        'Load the model with `attention_type="original_full"`, if its answers may change.',
    )


def _output_layer(model: PreTrainedModel, facts: ModelFacts) -> str | None:
    layer = model.get_output_embeddings()
    # DeBERTa's newer head has no output layer, and names an inner one as such.
    if type(layer) is not torch.nn.Linear or layer.out_features != facts.vocabulary:
        return None
    is_wrapped = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    if is_wrapped or type(layer.weight) is not torch.nn.Parameter:
        return None
    return next(path for path, module in facts.named_modules if module is layer)


def states_at(
    model: PreTrainedModel, batch: dict[str, torch.Tensor], places: list[tuple[int, int]], limits: Limits
) -> torch.Tensor:
    """Runs a batch, and returns [places, features]: hidden states, or logits if the head cannot run apart."""
    ids = batch["input_ids"]
    rows, columns = torch.tensor(places, device=ids.device).T
    base = model if limits.head else model.base_model
    # On an accelerator, the further launches may cost more than they spare.
    if limits.tail and is_host(ids.device) and ids.numel() - 2 * len(places) >= _LEAST_TOKENS_SPARED:
        at_places = partial(AtPlaces, shape=ids.shape, places=rows * ids.shape[1] + columns)
        base = replaced(base, dict.fromkeys(limits.tail, at_places))
    states = base(**batch)["logits" if limits.head else 0]
    return states[rows.to(states.device), columns.to(states.device)]


def logits_of(
    model: PreTrainedModel, states: torch.Tensor, limits: Limits, tokens: np.ndarray | None = None
) -> torch.Tensor:
    """Turns the result of `states_at` into [places, vocabulary], or [places, tokens] for sorted, distinct tokens."""
    columns = None if tokens is None else torch.from_numpy(tokens)
    logits = states
    if not limits.head:
        stand_ins: dict[str, Replace] = {model.base_model_prefix: partial(Computed, states=states[None])}
        if columns is not None and limits.output_layer:
            stand_ins[limits.output_layer] = partial(SomeOutputs, outputs=columns)
        head = replaced(model, stand_ins)
        # A head has no attention, but may pad its output for a flash kernel, or compile itself for each copy.
        vars(head)["config"] = copy.copy(model.config)
        vars(head.config).update(_attn_implementation_internal="eager", reference_compile=False)
        ids = torch.zeros(1, len(states), dtype=torch.long, device=states.device)
        logits = head.forward(input_ids=ids)[0][0]
    return logits if columns is None or logits.shape[1] == len(columns) else logits[:, columns]
