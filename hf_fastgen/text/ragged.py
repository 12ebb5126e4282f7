"""Many short sequences in one flat array."""

from dataclasses import dataclass

import numpy as np
import torch


def expand(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each `range(start, start + count)`, one after the other."""
    return np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts)


@dataclass(frozen=True)
class Ragged:
    """A sequence for each id, on a device. The last one stands for all ids out of range."""

    data: torch.Tensor
    ends: torch.Tensor  # [ids + 1]
    lengths: torch.Tensor  # [ids + 1]
    longest: int

    @classmethod
    def of(cls, data: np.ndarray, lengths: np.ndarray, device: torch.device) -> "Ragged":
        bounds = torch.from_numpy(np.stack([np.cumsum(lengths), lengths]).astype(np.int32)).to(device)
        return cls(torch.from_numpy(data.copy()).to(device), bounds[0], bounds[1], int(lengths.max()))

    @classmethod
    def of_bytes(cls, texts: list[bytes], device: torch.device) -> "Ragged":
        return cls.of(np.frombuffer(b"".join(texts), np.uint8), np.array([len(text) for text in texts]), device)

    def _known(self, ids: torch.Tensor) -> torch.Tensor:
        last = len(self.lengths) - 1
        return torch.where(ids < 0, last, ids.clamp(max=last))

    def tail(self, ids: torch.Tensor, width: int, filler: int) -> torch.Tensor:
        """[rows, width] the end of each row's sequences joined, after `filler` if they are too short."""
        ids = self._known(ids).flip(1)  # newest first
        lengths = self.lengths[ids]
        reaches = lengths.cumsum(1)
        back = torch.arange(width - 1, -1, -1, device=ids.device).repeat(len(ids), 1)  # distance from the end
        owners = torch.searchsorted(reaches.contiguous(), back, right=True).clamp(max=ids.shape[1] - 1)
        places = (self.ends[ids] + reaches - lengths).gather(1, owners) - 1 - back
        return torch.where(back < reaches[:, -1:], self.data[places.clamp(min=0)].int(), filler)
