"""Reads a call's prompts on the host, and finds those that are equal."""

from dataclasses import dataclass

import numpy as np
import torch

from hf_fastgen.planning.call import Call
from hf_fastgen.planning.reasons.inputs import MEDIA
from hf_fastgen.utils.rows import groups_of, members_of, renumbered, tensors_in


@dataclass(frozen=True)
class DistinctPrompts:
    prompt_of_row: list[int]
    ids: np.ndarray | None  # [distinct prompts, length], unless they are embeddings
    mask: np.ndarray  # the same shape, false for padding

    @classmethod
    def unread(cls, rows: int) -> "DistinctPrompts":
        """Stands in where the model has to be fed every row anyway."""
        return cls(list(range(rows)), None, np.ones((1, 1), bool))

    @property
    def count(self) -> int:
        return max(self.prompt_of_row) + 1

    @property
    def first_rows(self) -> list[int]:
        return [rows[0] for rows in members_of(self.prompt_of_row)]


def read_prompts(
    call: Call, input_ids: torch.Tensor, model_kwargs: dict, repeats: int, has_media: bool
) -> DistinctPrompts:
    """`generate` has made `repeats` rows of each input. Plain text takes one transfer."""
    ids, mask = _to_host(call, input_ids, model_kwargs, repeats)
    others = tensors_in({name: value for name, value in model_kwargs.items() if name not in MEDIA})
    has_other_inputs = any(call.arguments.get(name) is not None for name in others.keys() - {"attention_mask"})
    if has_media:
        groups = list(range(len(mask)))
    elif ids is None or call.model.config.is_encoder_decoder or has_other_inputs:
        groups = groups_of([input_ids, *others.values()], repeats)[::repeats]
    else:
        groups = renumbered([row.tobytes() + is_real.tobytes() for row, is_real in zip(ids, mask, strict=True)])
    if adapter_names := call.adapters.names[::repeats]:
        groups = renumbered(list(zip(groups, adapter_names, strict=True)))
    firsts = [members[0] for members in members_of(groups)]
    return DistinctPrompts(np.repeat(groups, repeats).tolist(), None if ids is None else ids[firsts], mask[firsts])


def _to_host(
    call: Call, input_ids: torch.Tensor, model_kwargs: dict, repeats: int
) -> tuple[np.ndarray | None, np.ndarray]:
    """The ids and the mask [inputs, length]."""
    is_seq2seq = call.model.config.is_encoder_decoder
    mask = model_kwargs.get("decoder_attention_mask" if is_seq2seq else "attention_mask")
    embeds = None if is_seq2seq else model_kwargs.get("inputs_embeds")
    if mask is None and embeds is not None:
        return None, np.ones(embeds[::repeats].shape[:2], bool)
    if mask is None:
        ids = input_ids[::repeats].cpu().numpy()
        return ids, np.ones(ids.shape, bool)
    if embeds is not None or mask.shape != input_ids.shape:
        return None, mask[::repeats].cpu().numpy() != 0
    ids, flags = torch.stack([input_ids[::repeats], mask[::repeats].to(input_ids)]).cpu().numpy()
    return ids, flags != 0
