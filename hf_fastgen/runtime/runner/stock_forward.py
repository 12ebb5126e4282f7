"""`StockForward`: passes whose inputs transformers makes, for any model and any input."""

from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedModel

from hf_fastgen.runtime.runner.feeding import Feeding
from hf_fastgen.runtime.runner.inputs import keeps_logits
from hf_fastgen.runtime.runner.logprobs import logprobs_of
from hf_fastgen.utils import compat
from hf_fastgen.utils.rows import index_of, is_empty, take

# The keys of the output that get an entry at each step, and the options that ask for them.
_DECODER_TRACES = {"attentions": "output_attentions", "hidden_states": "output_hidden_states"}
_SEQ2SEQ_TRACES = {
    "decoder_attentions": "output_attentions",
    "cross_attentions": "output_attentions",
    "decoder_hidden_states": "output_hidden_states",
}


class StockForward:
    def __init__(self, model: PreTrainedModel, config: GenerationConfig, model_kwargs: dict[str, Any]) -> None:
        self._model, self._config, self.kwargs = model, config, dict(model_kwargs)
        self._is_seq2seq = model.config.is_encoder_decoder
        self.is_compiled = config.num_beams == 1 and model._valid_auto_compile_criteria(self.kwargs, config)
        flags = _SEQ2SEQ_TRACES if self._is_seq2seq else _DECODER_TRACES
        wanted = [key for key, flag in flags.items() if config.return_dict_in_generate and getattr(config, flag)]
        self._traces: dict[str, tuple] = dict.fromkeys(wanted, ())

    def length_after(self, input_ids: torch.Tensor) -> int:
        """The columns of the cache after the first pass."""
        embeds = None if self._is_seq2seq else self.kwargs.get("inputs_embeds")
        return (input_ids if embeds is None else embeds).shape[1]

    def constant_inputs(self) -> dict[str, Any]:
        """What every pass gets, besides its own tokens, mask and positions."""
        kept = (compat.CACHE, "encoder_outputs", "attention_mask") if self._is_seq2seq else (compat.CACHE,)
        inputs = {name: value for name, value in self.kwargs.items() if not is_empty(value)}
        return {name: value for name, value in inputs.items() if name in kept or isinstance(value, int | float | str)}

    def first(
        self, input_ids: torch.Tensor, rows: list[int], feeding: Feeding
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Runs one row of each distinct prompt. Gives their next logits, and if wanted their tokens' logprobs."""
        self._device = input_ids.device
        self._forward = self._model.get_compiled_call(self._config.compile_config) if self.is_compiled else self._model
        self.kwargs = {name: value for name, value in self.kwargs.items() if name not in feeding.media}
        encoded = {name: value for name, value in self.kwargs.items() if name == "encoder_outputs"}
        has_repeats = len(rows) < len(input_ids)
        if has_repeats:
            index = index_of(rows, self._device)
            input_ids, self.kwargs = input_ids[index], take(self.kwargs, index)
        mask = self.kwargs.get("decoder_attention_mask" if self._is_seq2seq else "attention_mask")
        outputs = self._first_forward(input_ids, feeding)
        logprobs = _prompt_logprobs(outputs.logits, input_ids, mask) if feeding.wants_prompt_logprobs else None
        logits = self._absorb(outputs)
        if has_repeats:  # back to all rows. The encoder's outputs for those are at hand, and need no copy
            index = index_of(feeding.prompt_of_row, self._device)
            self.kwargs = take(self.kwargs | dict.fromkeys(encoded), index) | encoded
        return logits, logprobs

    def _first_forward(self, input_ids: torch.Tensor, feeding: Feeding) -> Any:
        """Adds the inputs that only the first pass gets, and takes them out again."""
        extra = dict(feeding.media)
        if feeding.wants_prompt_logprobs and keeps_logits(self._model):
            extra["logits_to_keep"] = 0
        replaced = {name: self.kwargs[name] for name in extra.keys() & self.kwargs.keys()}
        kwargs = self.kwargs | extra
        outputs = compat.first_forward(self._model, input_ids, self._config, kwargs)
        self.kwargs = {name: value for name, value in kwargs.items() if name not in extra} | replaced
        return outputs

    def next_image_positions(self) -> np.ndarray | None:
        """Each row's next position, where positions have several axes and an image takes fewer than its tokens."""
        positions = self.kwargs.get("position_ids")  # [axes, rows, length], and text has the same on the last three
        return positions[-1, :, -1].cpu().numpy() if positions is not None and positions.dim() == 3 else None

    def next(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self._absorb(compat.next_forward(self._model, self._forward, input_ids, self.kwargs))

    def _absorb(self, outputs: Any) -> torch.Tensor:
        self.kwargs = self._model._update_model_kwargs_for_generation(
            outputs, self.kwargs, is_encoder_decoder=self._is_seq2seq
        )
        for key in self._traces:
            self._traces[key] += (getattr(outputs, key),)
        # Beam search only reads the logits, but a view would keep those of all positions alive.
        is_copied = self._config.num_beams == 1 or self._config.output_logits or outputs.logits.shape[1] > 1
        return outputs.logits[:, -1].to(self._device, torch.float32, copy=bool(is_copied))

    def _cache_name(self, names: list[str]) -> str | None:
        return next((name for name in names if self.kwargs.get(name) is not None), None)

    def reorder(self, parents: list[int]) -> None:
        """Reorders a cache that no `KVCache` owns."""
        if (name := self._cache_name(compat.REORDERED_CACHES)) is None:
            return
        if hasattr(self._model, "_reorder_cache"):
            self.kwargs[name] = self._model._reorder_cache(self.kwargs[name], index_of(parents, self._device))
        elif hasattr(self.kwargs[name], "reorder_cache"):
            self.kwargs[name].reorder_cache(index_of(parents, self._device))
        else:
            raise ValueError(f"{type(self._model).__name__} has a cache that beam search cannot reorder.")

    def trim(self, steps: int, crops: bool) -> None:
        self._traces = {key: trace[:-steps] for key, trace in self._traces.items()}
        if crops:
            self.kwargs[compat.CACHE].crop(-steps)

    def outputs(self) -> dict[str, Any]:
        name = self._cache_name(compat.RETURNED_CACHES)
        outputs = {**self._traces, compat.CACHE: None if name is None else self.kwargs[name]}
        for key, flag in _DECODER_TRACES.items():
            if self._is_seq2seq and getattr(self._config, flag):
                outputs[f"encoder_{key}"] = self.kwargs["encoder_outputs"].get(key)
        return outputs


def _prompt_logprobs(logits: torch.Tensor, input_ids: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    if logits.shape[:2] != input_ids.shape:
        raise ValueError("Cannot use `prompt_logprobs`: the model gives no logits for each token of the prompt.")
    tokens = input_ids.roll(-1, 1).clamp(max=logits.shape[2] - 1)  # a placeholder may lie beyond the head
    values = logprobs_of(logits.flatten(0, 1), tokens.reshape(-1, 1)).view_as(input_ids).to(input_ids.device)[:, :-1]
    if mask is not None:
        values = values.where((mask[:, 1:] != 0) & (mask[:, :-1] != 0), 0)
    return torch.nn.functional.pad(values, (1, 0))
