"""A prompt of a pipeline's list, and the order in which prompts are served."""

from dataclasses import dataclass
from typing import Any

import torch

_BLOCK = 16  # tokens; a shorter prefix is not worth keeping prompts together for


@dataclass(frozen=True, eq=False)
class Prompt:
    place: int
    text: Any  # a string or a chat
    ids: list[int]
    mask: torch.Tensor | None  # [1, length]
    row: dict[str, Any]  # its entry in `per_row`
    limit: int  # of generated tokens


def by_prefix_and_length(prompts: list[Prompt]) -> list[Prompt]:
    """Sorts the longest first, so that too big a batch fails at once. Prompts that begin alike stay together."""
    ordered: list[Prompt] = []
    stack = [(0, sorted(prompts, key=lambda prompt: -len(prompt.ids)))]
    while stack:
        start, family = stack.pop()
        if len(family) <= 1 or len(family[0].ids) <= start:
            ordered += family
            continue
        branches: dict[tuple[int, ...], list[Prompt]] = {}
        for prompt in family:
            branches.setdefault(tuple(prompt.ids[start : start + _BLOCK]), []).append(prompt)
        stack += [(start + _BLOCK, branch) for branch in reversed(branches.values())]
    return ordered
