"""What is known about each masked language model: where its head is, and whether it ignores padding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Head = Callable[[Any, torch.Tensor], torch.Tensor]


def _deberta_head(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    return model.cls(hidden) if model.legacy else model.lm_predictions(hidden, model.deberta.embeddings.word_embeddings)


def _distilbert_head(model: Any, hidden: torch.Tensor) -> torch.Tensor:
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


def limits_of(model: Any) -> Limits:
    kind = type(model)
    if not isinstance(model, torch.nn.Module):
        return Limits(*["the model is not a PyTorch module"] * 3)
    quantization = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    if getattr(quantization, "load_in_8bit", False) or any(
        "quantized.dynamic" in type(module).__module__ for module in model.modules()
    ):
        return Limits(*["the model quantizes activations by their range, so tokens influence each other"] * 3)
    if kind.__name__ not in HEADS or not kind.__module__.startswith("transformers.models."):
        reason = f"{kind.__name__} is not among the tested models"
        return Limits(reason, reason, None)
    if model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model) or model._compiled_call_impl:
        return Limits("the model's `forward` is hooked, replaced or compiled", None, None)
    return Limits(None, None, None)


def states_at(model: Any, batch: dict[str, torch.Tensor], is_mask: torch.Tensor, limits: Limits) -> torch.Tensor:
    """[masks, features] what `logits_of` needs: hidden states, or the logits where the head cannot run apart."""
    states = model(**batch)["logits"] if limits.head else model.base_model(**batch)[0]
    # Perceiver's logits are longer than its input.
    return states[:, : is_mask.shape[1]][is_mask.to(states.device)]


def logits_of(model: Any, states: torch.Tensor, limits: Limits) -> torch.Tensor:
    return states if limits.head else HEADS[type(model).__name__](model, states[None])[0]
