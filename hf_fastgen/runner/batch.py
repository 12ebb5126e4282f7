"""`Batch`: the rows of a call."""

import torch

from hf_fastgen.utils.rows import index_of, spread


class Batch:
    """Stock's rectangle, which other people's code sees, and the rows of it that the model is still fed."""

    def __init__(self, input_ids: torch.Tensor) -> None:
        self.input_ids = input_ids  # [size, length]
        self.size, self.device = len(input_ids), input_ids.device
        self.rows = list(range(self.size))  # those that are fed
        self.index = torch.arange(self.size, device=self.device)  # the same, on the device
        # What the host has read of each row, which may be one step behind. Beam search leaves them as they are.
        self.generated: list[list[int]] = [[] for _ in self.rows]
        self.is_live = [True] * self.size

    def extend(self, tokens: torch.Tensor) -> None:
        self.input_ids = torch.cat([self.input_ids, tokens[:, None]], 1)

    def sync(self, tokens: list[int], is_live: list[bool]) -> None:
        for row, token in enumerate(tokens):
            if self.is_live[row]:
                self.generated[row].append(token)
        self.is_live = is_live

    def reorder(self, sequences: torch.Tensor) -> None:
        """Take the beams [inputs, beams, length] that a search goes on with."""
        self.input_ids = sequences.flatten(0, 1)

    def filter(self, places: list[int]) -> None:
        """Go on with these places of `rows`."""
        self.rows = [self.rows[place] for place in places]
        self.index = index_of(self.rows, self.device)

    def fed(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if len(self.rows) == self.size else whole[self.index]

    def spread(self, fed: torch.Tensor) -> torch.Tensor:
        """The whole batch's values. Rows that have left get 0."""
        return spread(fed, self.index, self.size)
