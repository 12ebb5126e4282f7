"""Joins the pieces of text that ids stand for, in a few kernels and without reading the device."""

from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Pieces:
    """A short sequence of bytes for each token id, on a device. The last one stands for all ids out of range."""

    data: torch.Tensor  # begins with the filler, which stands for all that is before a text
    bounds: torch.Tensor  # [ids + 1, 2] each one's length, and its end in `data`
    longest: int

    @classmethod
    def of(cls, data: np.ndarray, lengths: np.ndarray, filler: int, device: torch.device) -> "Pieces":
        bounds = np.stack([lengths, np.cumsum(lengths) + 1], 1).astype(np.int32)
        data = np.insert(data.astype(np.int32), 0, filler)
        return cls(torch.from_numpy(data).to(device), torch.from_numpy(bounds).to(device), int(lengths.max()))

    @classmethod
    def of_bytes(cls, texts: list[bytes], device: torch.device) -> "Pieces":
        data, lengths = np.frombuffer(b"".join(texts), np.uint8), np.array([len(text) for text in texts])
        return cls.of(data, lengths, 0xFF, device)  # no UTF-8 text holds that byte

    def known(self, ids: torch.Tensor) -> torch.Tensor:
        """`ids`, with those out of range sent to the last piece."""
        return ids.clamp(-1, len(self.bounds) - 1)


class Joined:
    """Each row's pieces as one text. `ids` [rows, n] have been through `Pieces.known`, and n is not 0."""

    def __init__(self, pieces: Pieces, ids: torch.Tensor) -> None:
        self.lengths, ends = pieces.bounds[ids].unbind(2)
        self.reaches = self.lengths.cumsum(1)  # where each piece ends in the text
        self._data = pieces.data
        self._shifts = ends - self.reaches  # from a place in the text to its place in `data`

    def places(self, back: torch.Tensor) -> torch.Tensor:
        """[rows, places] the places that lie `back` bytes from each text's end, where 1 is its last byte."""
        return self.reaches[:, -1:] - back

    def at(self, places: torch.Tensor) -> torch.Tensor:
        """[rows, places] the bytes at `places`, or the filler before a text's start. No place may be past its end."""
        owners = torch.searchsorted(self.reaches, places, right=True)
        return self._data[(self._shifts.gather(1, owners) + places) * (places >= 0)]
