"""Loads the model that a command names."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

DTYPES = "float32", "bfloat16", "float16"


class Refusal(Exception):
    """The command cannot go on. The message is all that the user needs."""


def device_named(name: str | torch.device | None) -> torch.device:
    """Without a name, it is cuda or mps where there is one."""
    name = name or next(kind for kind in ("cuda", "mps", "cpu") if torch.get_device_module(kind).is_available())
    try:
        device = torch.device(name)
        if not torch.get_device_module(device).is_available():
            raise RuntimeError(f"this torch finds no {device.type} device")
    except RuntimeError as error:
        raise Refusal(f"Cannot use the device {name!r}: {error}") from None
    return device


def load(name: str, device: torch.device, dtype: str | None, is_masked: bool = False) -> tuple[Any, Any]:
    """A causal or a masked language model, and its tokenizer."""
    auto, kind = (AutoModelForMaskedLM, "masked") if is_masked else (AutoModelForCausalLM, "causal")
    try:
        model = auto.from_pretrained(name, trust_remote_code=False, dtype=getattr(torch, dtype) if dtype else "auto")
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise Refusal(f"Cannot load {name!r} as a {kind} model: {str(error).strip().splitlines()[0]}") from None
    # BERT and BART (its decoder alone) also load as causal models, and then write nonsense.
    architectures = model.config.architectures or ()
    if not is_masked and any(saved.endswith("ForMaskedLM") for saved in architectures):
        raise Refusal(f"{name!r} is a masked language model, which needs the batch runner with --task fill-mask.")
    if not is_masked and hasattr(model.config, "encoder_layers") and type(model).__name__ not in architectures:
        raise Refusal(f"{name!r} has an encoder, and only causal models can answer OpenAI's requests.")
    return model.to(device), tokenizer
