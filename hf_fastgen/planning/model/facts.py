"""`ModelFacts`: what we know of a model, whichever task it serves."""

import math
from functools import cached_property
from typing import Any

import torch
from transformers import PretrainedConfig

from hf_fastgen.planning.model import tested
from hf_fastgen.planning.model.known_code import Modules, modules_of
from hf_fastgen.planning.model.quantization import narrower_type
from hf_fastgen.utils.device import autocast_dtype, is_host

_LEAST_LOGITS, _MOST_LOGITS = 2**22, 2**26  # in float32, 16 MiB and 256 MiB
_LEAST_CACHE_BYTES = 2**30
_POSITION_TABLES = "position_embeddings", "embed_positions"


class ModelFacts:
    """Each fact is read when it is first asked for. A model may change between calls, so make one for each call."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @cached_property
    def named_modules(self) -> Modules:
        return modules_of(self._model)

    @cached_property
    def modules(self) -> list[torch.nn.Module]:
        """The model itself comes first."""
        return [module for _, module in self.named_modules]

    @cached_property
    def text_config(self) -> PretrainedConfig:
        """The config of the part that writes text."""
        return self._model.config.get_text_config(decoder=True)

    @cached_property
    def traits(self) -> frozenset[str]:
        return tested.traits_of(self._model)

    @cached_property
    def vocabulary(self) -> int:
        """The number of tokens that have a logit."""
        head = self._model.get_output_embeddings()
        size = getattr(self.text_config, "vocab_size", None) or getattr(head, "out_features", None)
        return size or self._model.get_input_embeddings().num_embeddings

    @cached_property
    def fed_vocabulary(self) -> int:
        """The number of tokens that have both a logit and an embedding."""
        return min(self.vocabulary, len(self._model.get_input_embeddings().weight))

    @cached_property
    def half_precision(self) -> str | None:
        """The name of the type that the model computes in, if it is narrower than float32."""
        if not isinstance(getattr(self._model, "dtype", None), torch.dtype):
            return None
        dtype = autocast_dtype(self._model.device) or self._model.dtype
        if dtype.itemsize >= 4:
            dtype = narrower_type(self.modules) or dtype
        return str(dtype).removeprefix("torch.") if dtype.itemsize < 4 else None

    @cached_property
    def positions(self) -> float:
        """The most tokens that the model, or its decoder, takes in one row. It may be infinite."""
        return self._positions_of("decoder")

    @cached_property
    def encoder_positions(self) -> float:
        return self._positions_of("encoder") if self._model.config.is_encoder_decoder else math.inf

    @cached_property
    def has_position_table(self) -> bool:
        """Whether the model fails beyond its `positions`. Others run on, and only get worse."""
        tables = (path for path, module in self.named_modules if isinstance(module, torch.nn.Embedding))
        return any(path.rpartition(".")[2] in _POSITION_TABLES for path in tables)

    @cached_property
    def first_position(self) -> int:
        """RoBERTa and its kin count positions from after the pad id."""
        tables = (module for path, module in self.named_modules if path.endswith("embeddings.position_embeddings"))
        pads = (getattr(table, "padding_idx", None) for table in tables)
        return max((pad + 1 for pad in pads if pad is not None), default=0)

    def _positions_of(self, side: str) -> float:
        model = self._model
        part = getattr(model.config, side, None)
        config = (part if isinstance(part, PretrainedConfig) else model.config).get_text_config()
        own_names = {"decoder": "max_target_positions", "encoder": "max_source_positions"}
        names = f"max_{side}_position_embeddings", "max_position_embeddings", own_names[side], "max_seq_len"
        limits = (getattr(config, name, None) or 0 for name in names)
        limit = next((limit for limit in limits if limit > 0), math.inf)

        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
        if rope.get("rope_type", rope.get("type")) in ("linear", "dynamic", "yarn"):
            unscaled = rope.get("original_max_position_embeddings") or limit  # the config may give either length
            limit = max(limit, unscaled * (rope.get("factor") or 1))
        stack = ModelFacts(getattr(model, f"get_{side}")()) if model.config.is_encoder_decoder else self
        return limit if limit == math.inf else int(limit) - stack.first_position

    @cached_property
    def _weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self._model.parameters())

    @property
    def cache_budget(self) -> int:
        """The most bytes of keys and values in one pass: 1 GiB, or half as much as the weights."""
        return max(_LEAST_CACHE_BYTES, self._weight_bytes // 2)

    @property
    def most_logits(self) -> int:
        """The most logits that one pass may give. Processing them takes a few copies more.

        A CPU allows an eighth of the weights' memory, since only large weights repay a large batch there.
        """
        device = self._model.device
        if not is_host(device) and device.type != "meta":
            return _MOST_LOGITS
        return min(max(self._weight_bytes // 8 // 4, _LEAST_LOGITS), _MOST_LOGITS)
