"""What is known about each masked language model: where its head is, whether it ignores padding, and its length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from hf_fastgen.planning.coupling import coupling_of
from hf_fastgen.planning.known_code import Modules, foreign_code, modules_of

Head = Callable[[Any, torch.Tensor], torch.Tensor]


def _deberta_head(model: PreTrainedModel, hidden: torch.Tensor) -> torch.Tensor:
    return model.cls(hidden) if model.legacy else model.lm_predictions(hidden, model.deberta.embeddings.word_embeddings)


def _distilbert_head(model: PreTrainedModel, hidden: torch.Tensor) -> torch.Tensor:
    return model.vocab_projector(model.vocab_layer_norm(model.activation(model.vocab_transform(hidden))))


# Tests compare each of these with stock, on padded batches.
HEADS: dict[str, Head] = {
    "AlbertForMaskedLM": lambda model, hidden: model.predictions(hidden),
    "BertForMaskedLM": lambda model, hidden: model.cls(hidden),
    "CamembertForMaskedLM": lambda model, hidden: model.lm_head(hidden),
    "DebertaForMaskedLM": _deberta_head,
    "DebertaV2ForMaskedLM": _deberta_head,
    "DistilBertForMaskedLM": _distilbert_head,
    "ElectraForMaskedLM": lambda model, hidden: model.generator_lm_head(model.generator_predictions(hidden)),
    "MPNetForMaskedLM": lambda model, hidden: model.lm_head(hidden),
    "ModernBertForMaskedLM": lambda model, hidden: model.decoder(model.head(hidden)),
    "RobertaForMaskedLM": lambda model, hidden: model.lm_head(hidden),
    "XLMRobertaForMaskedLM": lambda model, hidden: model.lm_head(hidden),
}


@dataclass(frozen=True)
class Limits:
    """Why each fast path is closed to a model, or None where it is open."""

    head: str | None
    padding: str | None
    batching: str | None
    length: int | None  # the most tokens that the model takes
    is_watched: bool = False  # by other people's code, which has to see stock's batches


def limits_of(model: PreTrainedModel) -> Limits:
    if not isinstance(model, torch.nn.Module):
        reason = "the model is not a PyTorch module"
        return Limits(reason, reason, reason, None)
    kind, modules = type(model), modules_of(model)
    length = _most_tokens(model, modules)
    if foreign := foreign_code(modules):
        return Limits(foreign, foreign, foreign, length, is_watched=True)
    if reason := next(filter(None, (coupling_of(module) for _, module in modules)), ""):
        return Limits(reason, reason, reason, length)
    if kind.__name__ not in HEADS or not kind.__module__.startswith("transformers.models."):
        reason = f"{kind.__name__} is not among the tested models"
        return Limits(reason, reason, None, length)
    if model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model) or model._compiled_call_impl:
        return Limits("the model's `forward` is wrapped or compiled", None, None, length)
    return Limits(None, None, None, length)


def _most_tokens(model: PreTrainedModel, modules: Modules) -> int | None:
    """Only a table of positions sets a limit. Without one, stock serves any length, and so do we."""
    for name, table in modules:
        if isinstance(table, torch.nn.Embedding) and name.rpartition(".")[2] in (
            "position_embeddings",
            "embed_positions",
        ):
            rows = table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
            return min(rows, getattr(model.config, "max_position_embeddings", rows))
    return None


def states_at(
    model: PreTrainedModel, batch: dict[str, torch.Tensor], places: list[tuple[int, int]], limits: Limits
) -> torch.Tensor:
    """[places, features] what `logits_of` needs: hidden states, or the logits where the head cannot run apart."""
    states = model(**batch)["logits"] if limits.head else model.base_model(**batch)[0]
    rows, columns = torch.tensor(places, device=states.device).T
    return states[rows, columns]


class _SomeRows(TorchFunctionMode):
    """Runs a linear layer for some outputs alone. A mode holds for its own thread, where a swapped weight would not."""

    def __init__(self, weight: torch.Tensor, rows: torch.Tensor) -> None:
        super().__init__()
        self._weight, self._rows, self.has_run = weight, rows, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and args[1] is self._weight:
            self.has_run = True
            args = args[0], *(None if part is None else part[self._rows] for part in args[1:])
        return function(*args, **(kwargs or {}))


def logits_of(
    model: PreTrainedModel, states: torch.Tensor, limits: Limits, tokens: np.ndarray | None = None
) -> torch.Tensor:
    """[places, vocabulary], or [places, tokens]."""

    def logits() -> torch.Tensor:
        return states if limits.head else HEADS[type(model).__name__](model, states[None])[0]

    if tokens is None:
        return logits()
    # DeBERTa's newer head has no output layer, and names an inner one as such.
    has_layer = not limits.head and getattr(model, "legacy", True)
    columns, layer = torch.from_numpy(tokens), model.get_output_embeddings() if has_layer else None
    if type(layer) is not torch.nn.Linear or layer._forward_hooks or "forward" in vars(layer):
        return logits()[:, columns]
    with _SomeRows(layer.weight, columns.to(layer.weight.device)) as mode:
        found = logits()
    return found if mode.has_run else found[:, columns]
