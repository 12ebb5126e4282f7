"""Reads the end of each row as symbols, by table look-ups on the device. All sequences here have the newest first."""

import numpy as np
import torch

from hf_fastgen.controls.constraints.words.alphabet import CODE_POINTS, DOT, Alphabet
from hf_fastgen.text.pieces import Pieces

NO_BYTE = -1  # bytes are signed here, and no UTF-8 text holds 0xFF
AFTER, BEFORE = 4, 3  # bytes that `symbols` needs around a text: `NO_BYTE` after it, and any before it
_STRAY_BYTES = 0xDC00  # where "surrogateescape" puts them
_DOTTED_I, _NO_CHARACTER = 0xD800, 0xD801  # these two get the code points of surrogates, which no text holds
_INVALID = -(2**21)


def _utf8_terms(drops_dots: bool) -> np.ndarray:
    """[first byte, place, byte] terms that add up to a code point, or to less than any signed byte.

    A character has the places 3, 2, 1 and 0, in that order. One of a single byte is left out.
    """
    terms, byte = np.full((256, 4, 256), _INVALID, np.int32), np.arange(256)
    terms[:, 3] = 0
    seconds = {0xE0: (0xA0, 0xC0), 0xED: (0x80, 0xA0), 0xF0: (0x90, 0xC0), 0xF4: (0x80, 0x90)}
    for lead in range(0xC2, 0xF5):
        size = 2 + (lead >= 0xE0) + (lead >= 0xF0)
        terms[lead, : 4 - size] = 0
        terms[lead, 3] = (lead & (0x7F >> size)) << 6 * (size - 1)
        for place in range(1, size):
            low, end = seconds.get(lead, (0x80, 0xC0)) if place == 1 else (0x80, 0xC0)
            terms[lead, 3 - place, low:end] = (byte[low:end] - 0x80) << 6 * (size - 1 - place)
    for lead in b"iI" if drops_dots else ():  # with its dot, it counts as one character of three bytes
        terms[lead, 0], terms[lead, 3] = 0, _DOTTED_I
        terms[lead, [2, 1], list(DOT.encode())] = 0
    return terms


def _symbol_table(alphabet: Alphabet) -> np.ndarray:
    """[characters, most symbols] each one's symbols, padded with -1. A stray byte is found at its negative index."""
    data, lengths = alphabet.flat()
    distances = np.arange(1, lengths.max() + 1, dtype=np.int32)
    places = np.cumsum(lengths, dtype=np.int32)[:, None] - distances
    table = np.where(distances <= lengths[:, None], data[places], np.int32(-1))[:CODE_POINTS]
    table[_DOTTED_I], table[_NO_CHARACTER] = table[ord("i")], -1
    return np.concatenate([table, table[_STRAY_BYTES + 0x80 : _STRAY_BYTES + 0x100]])


class DeviceText:
    """The tables of a tokenizer and an alphabet on a device. All lists of words share them."""

    def __init__(self, encoded: list[bytes], alphabet: Alphabet, device: torch.device) -> None:
        lengths = np.array([*map(len, encoded), 0])
        self.tokens = Pieces.of(np.frombuffer(b"".join(encoded), np.int8), lengths, NO_BYTE, device)
        self._terms = torch.from_numpy(_utf8_terms(alphabet.ignores_case)).to(device)
        self._table = torch.from_numpy(_symbol_table(alphabet)).to(device)
        self._places, self._least = torch.from_numpy(np.array([[0, 1, 2, 3], [0, 0x80, 0x800, 0x10000]])).to(device)
        self.symbols_per_byte = self._table.shape[1]

    def symbols(self, data: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Reads signed bytes as symbols [rows, count], the newest first, after one that stands for the text's end.

        Also gives the place of each symbol's first byte, where the text's last is 1. It is scaled by
        `symbols_per_byte`, and the remainder tells the symbols of one character apart.
        """
        windows = data.unfold(1, 4, 1)
        codes = self._terms[windows[:, :, 3:], self._places, windows].sum(2).maximum(windows[:, :, 3])
        # A byte is inside a character if one that is long enough begins 1, 2 or 3 bytes before it.
        nearby = codes.unfold(1, 4, 1)
        characters = nearby[:, :, 0].masked_fill((nearby[:, :, 1:] >= self._least[1:]).any(2), _NO_CHARACTER)
        spread = self._table[characters].flatten(1)
        order = spread.clamp(max=0).argsort(dim=1, descending=True, stable=True)[:, :count]
        return spread.gather(1, order), order
