"""Groups tokenized texts into batches that waste little on padding."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch.nn.utils.rnn import pad_sequence

from hf_fastgen.utils.device import is_host

Encoded = Mapping[str, torch.Tensor]  # each [1, length]

# The most tokens in a batch, padding included, and the padding that costs as much as one more forward pass.
_HOST_BUDGET, _ACCELERATOR_BUDGET = (1024, 48), (8192, 2048)


def length_of(text: Encoded) -> int:
    return text["input_ids"].shape[1]


def batches(
    texts: list[Encoded], device: torch.device, batch_size: int | None, may_pad: bool, token_limit: float = math.inf
) -> Iterator[list[int]]:
    """Yields each batch's indices into `texts`. The longest come first, so a lack of memory shows at once."""
    most_tokens, most_padding = _HOST_BUDGET if is_host(device) else _ACCELERATOR_BUDGET
    batch: list[int] = []
    width = padding = 0
    for index in sorted(range(len(texts)), key=lambda index: -length_of(texts[index])):
        gap = width - length_of(texts[index])
        if batch_size is None:
            is_full = (len(batch) + 1) * width > min(most_tokens, token_limit) or padding + gap > most_padding
        else:
            is_full = len(batch) == batch_size
        fits_width = gap == 0 or (may_pad and "attention_mask" in texts[index])
        if batch and (is_full or not fits_width):
            yield batch
            batch = []
        if not batch:
            width, padding, gap = length_of(texts[index]), 0, 0
        batch.append(index)
        padding += gap
    if batch:
        yield batch


def collate(texts: list[Encoded], pad_token_id: int) -> dict[str, torch.Tensor]:
    """Pads at the right, whatever the tokenizer prefers, so that every token keeps its position."""
    return {
        key: pad_sequence([text[key][0] for text in texts], True, pad_token_id if key == "input_ids" else 0)
        for key in texts[0]
    }
