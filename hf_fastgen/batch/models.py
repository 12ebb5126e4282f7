"""Loads a checkpoint, and tells it from any other."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from hf_fastgen.batch.records import Refusal

# The files that identify a checkpoint. Its folder may also hold others, such as the input and the output.
_FILES = "*.safetensors", "*model*.bin", "*config.json", "*token*.json", "*.model", "vocab.*", "merges.txt", "*.jinja"
_CHUNK = 2**24


def load(name: str, task: str, device: torch.device, dtype: str | None) -> tuple[Any, Any]:
    auto = AutoModelForMaskedLM if task == "fill-mask" else AutoModelForCausalLM
    try:
        model = auto.from_pretrained(name, trust_remote_code=False, dtype=getattr(torch, dtype) if dtype else "auto")
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise Refusal(f"Cannot load {name!r} for --task {task}: {str(error).strip().splitlines()[0]}") from None
    # BERT and BART (its decoder alone) also load as causal models, and then write nonsense.
    architectures = model.config.architectures or ()
    if task == "generate" and any(saved.endswith("ForMaskedLM") for saved in architectures):
        raise Refusal(f"{name!r} is a masked language model. Pass --task fill-mask.")
    if task == "generate" and hasattr(model.config, "encoder_layers") and type(model).__name__ not in architectures:
        raise Refusal(f"{name!r} has an encoder, and --task generate takes only causal models.")
    return model.to(device), tokenizer


def identity_of(name: str) -> str:
    """Identifies a checkpoint that was loaded: by the digest of a folder's files, or its name and commit on the Hub."""
    if not Path(name).is_dir():
        configs = [try_to_load_from_cache(name, file) for file in ("config.json", "adapter_config.json")]
        return "@".join([name, *(Path(path).parent.name for path in configs if isinstance(path, str))])
    digest = hashlib.sha256()
    for path in sorted({path for pattern in _FILES for path in Path(name).glob(pattern)}):
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
    return digest.hexdigest()
