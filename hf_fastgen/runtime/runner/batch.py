"""`Batch`: the rows of a call."""

import torch

from hf_fastgen.runtime.runner.request import Request
from hf_fastgen.utils.rows import index_of, spread


class Batch:
    """The whole padded batch, which other people's code sees as under stock, and the rows of it that are still fed."""

    def __init__(self, input_ids: torch.Tensor, requests: list[Request]) -> None:
        self.input_ids = input_ids  # [size, length]
        self.requests = requests  # one for each row
        self.size, self.device = len(input_ids), input_ids.device
        self.rows = list(range(self.size))  # those that are fed
        self.index = torch.arange(self.size, device=self.device)  # the same, on the device

    def extend(self, tokens: torch.Tensor) -> None:
        self.input_ids = torch.cat([self.input_ids, tokens[:, None]], 1)

    def reorder(self, sequences: torch.Tensor) -> None:
        """Takes the beams [inputs, beams, length] that a search goes on with."""
        self.input_ids = sequences.flatten(0, 1)

    def filter(self, indices: list[int]) -> None:
        """Goes on with these indices of `rows`."""
        self.rows = [self.rows[i] for i in indices]
        self.index = index_of(self.rows, self.device)

    def others(self, indices: list[int]) -> list[int]:
        """The indices of `rows` that are not among these."""
        return sorted(set(range(len(self.rows))) - set(indices))

    def fed(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if len(self.rows) == self.size else whole[self.index]

    def spread(self, fed: torch.Tensor) -> torch.Tensor:
        """The whole batch's values. Rows that have left get 0."""
        return spread(fed, self.index, self.size)
