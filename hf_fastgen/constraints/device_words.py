"""A `BadWordTable` in tensors, for devices that must not be read. A step takes a fixed number of kernels."""

import numpy as np
import torch
from torch.nn.functional import pad

from hf_fastgen.constraints.alphabet import DOT, code_points
from hf_fastgen.constraints.word_tables import BadWordTable
from hf_fastgen.utils.ragged import expand

_NO_BYTE, _NO_CHARACTER = 0xFF, -1  # no UTF-8 text holds that byte
_STRAY_BYTES = 0xDC00  # where "surrogateescape" puts them


def _characters(data: torch.Tensor) -> torch.Tensor:
    """UTF-8 bytes [rows, n] as code points, each at the place of its first byte."""
    later = pad(data, (0, 3), value=_NO_BYTE).unfold(1, 4, 1)[:, :, 1:] - 0x80  # 0 to 63 if they continue a character
    continues = (later >= 0) & (later < 64)
    code, sizes = torch.where(data < 0x80, data, _STRAY_BYTES + data), torch.ones_like(data)
    for size, lead, values, least in ((2, 0xC0, 32, 0x80), (3, 0xE0, 16, 0x800), (4, 0xF0, 8, 0x10000)):
        value = (data - lead).clamp(0, values - 1)
        for place in range(size - 1):
            value = value * 64 + later[:, :, place]
        is_whole = (data >= lead) & (data < lead + values) & continues[:, :, : size - 1].all(2)
        is_whole &= (value >= least) & (value < 0x110000) & (value // 0x800 != 0x1B)  # the last are surrogates
        code, sizes = torch.where(is_whole, value, code), torch.where(is_whole, size, sizes)
    earlier_sizes = pad(sizes, (3, 0)).unfold(1, 4, 1)[:, :, :3]
    is_inside = (earlier_sizes > torch.arange(3, 0, -1, device=data.device)).any(2)
    return torch.where(is_inside, _NO_CHARACTER, code)


def _hash_terms(symbols: torch.Tensor | np.ndarray, distances: torch.Tensor | np.ndarray, depth: int):  # type: ignore[no-untyped-def]
    """Summed over an opening, these say where to look for it. All stays below 2**24, as mps needs."""
    mixed = (symbols % 4093 * 1543 + symbols // 4093 + distances * 2897) % 4093
    return (mixed * mixed + distances * 31) % (2**24 // (depth + 1))


class DeviceWords:
    def __init__(self, table: BadWordTable, device: torch.device) -> None:
        def moved(*arrays: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(np.stack(arrays).astype(np.int64)).to(device)

        spellings = table.spellings
        self._tokens, self._symbols = spellings.on(device)
        self._letters, self._no_symbol = spellings.alphabet.letters, ord(spellings.alphabet.read(bytes([_NO_BYTE])))
        self._depth, self._reach, self._drops_dots = table.depth, table.reach, spellings.alphabet.ignores_case

        data, starts = _overlaid(table.openings)
        lengths = np.array([len(opening) for opening in table.openings])
        hashes = np.zeros(len(lengths), np.int64)
        for distance in range(table.depth):
            longer = np.flatnonzero(lengths > distance)
            symbols = data[starts[longer] + lengths[longer] - 1 - distance]
            hashes[longer] += _hash_terms(symbols, np.array(distance), table.depth)
        order = np.argsort(hashes)
        self._probes = int(np.unique(hashes, return_counts=True)[1].max())
        self._data = moved(np.append(data, 0))[0]
        self._hashes, self._nodes, self._lengths, self._lasts = moved(
            hashes[order], order, lengths[order], (starts + lengths - 1)[order]
        )
        self._offsets = moved(table.offsets)[0]
        self._firsts, self._ends = moved(np.append(table.firsts, 0), np.append(table.ends, 0))

        # A row has one opening of each length at most, and gets as many slots for it as the largest has spans.
        widths = np.zeros(table.depth + 1, np.int64)
        np.maximum.at(widths, lengths, np.diff(table.offsets[::2]))
        self._slot_lengths, self._slots = moved(np.repeat(np.arange(len(widths)), widths), expand(0 * widths, widths))
        self._places, always = moved(np.argsort(spellings.whole.tokens), table.always)
        self._always = always.bool()
        fragments = [[token, *spellings.fragments[token].ljust(3, bytes([_NO_BYTE]))] for token in table.after_fragment]
        self._fragments = moved(np.array(fragments).reshape(-1, 4))[0]

    def __call__(self, input_ids: torch.Tensor, prompt_length: int) -> torch.Tensor:
        """[rows, tokens] which are banned."""
        input_ids = pad(input_ids, (1, 0), value=-1)  # so that there is a column
        data = self._tokens.tail(input_ids, self._reach, _NO_BYTE)
        characters = _characters(data)
        if self._drops_dots:
            before = pad(data, (1, -1))
            is_dropped = (characters == ord(DOT)) & ((before == ord("i")) | (before == ord("I")))
            characters = characters.masked_fill(is_dropped, _NO_CHARACTER)
        symbols = self._symbols.tail(characters, self._depth + 1, self._no_symbol).flip(1)  # newest first

        new_bytes = self._tokens.lengths_of(input_ids[:, 1 + prompt_length :]).sum(1, keepdim=True)
        is_new = torch.arange(self._reach, 0, -1, device=data.device) <= new_bytes
        new_symbols = (self._symbols.lengths_of(characters) * is_new).sum(1, keepdim=True)
        lengths = torch.arange(self._depth + 1, device=data.device)
        is_boundary = ~self._is_letter(symbols) | (lengths == new_symbols)  # before the opening of each length

        nodes, is_found = self._openings(symbols[:, :-1], lengths)
        starts = self._offsets[2 * nodes]
        counts = (self._offsets[2 * nodes + 1 + is_boundary] - starts) * is_found
        is_real = self._slots < counts[:, self._slot_lengths]
        spans = (starts[:, self._slot_lengths] + self._slots) * is_real
        changes = data.new_zeros(len(data), len(self._places) + 1)
        changes.scatter_add_(1, self._firsts[spans], is_real.int()).scatter_add_(1, self._ends[spans], -is_real.int())
        banned = (changes.cumsum(1, dtype=torch.int32) > 0)[:, self._places] | self._always
        if len(self._fragments):
            banned[:, self._fragments[:, 0]] |= ~self._ends_letter(data[:, -3:])
        return banned

    def _is_letter(self, symbols: torch.Tensor) -> torch.Tensor:
        return (symbols >= self._letters.start) & (symbols < self._letters.stop)

    def _openings(self, symbols: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """[rows, lengths] the opening that each row ends with, and whether there is one."""
        distances = lengths[:-1]
        hashes = pad(_hash_terms(symbols, distances, self._depth).cumsum(1), (1, 0))
        probes = torch.arange(self._probes, device=symbols.device)
        places = (torch.searchsorted(self._hashes, hashes)[:, :, None] + probes).clamp(max=len(self._hashes) - 1)
        stored = self._data[(self._lasts[places][..., None] - distances).clamp(min=0)]  # [rows, lengths, probes, depth]
        is_same = ((stored == symbols[:, None, None]) | (distances >= lengths[:, None, None])).all(3)
        is_same &= self._lengths[places] == lengths[:, None]
        return (self._nodes[places] * is_same).amax(2), is_same.any(2)

    def _ends_letter(self, last_bytes: torch.Tensor) -> torch.Tensor:
        """[rows, fragments] whether the text's last symbol would be a letter."""
        fragments = self._fragments[:, 1:].int().expand(len(last_bytes), -1, -1)
        data = torch.cat([last_bytes[:, None].expand_as(fragments), fragments], 2).flatten(0, 1)
        is_padding = (data == _NO_BYTE) & (torch.arange(6, device=data.device) >= 3)
        last = self._symbols.tail(_characters(data).masked_fill(is_padding, _NO_CHARACTER), 1, self._no_symbol)
        return self._is_letter(last).view(len(last_bytes), -1)


def _overlaid(openings: dict[str, int]) -> tuple[np.ndarray, np.ndarray]:
    """The symbols of all openings, and where each starts. One that begins another is not stored again."""
    stored, starts, end = [""], np.zeros(len(openings), np.int64), 0
    for opening in sorted(openings, reverse=True):
        if not stored[-1].startswith(opening):
            stored.append(opening)
            end += len(opening)
        starts[openings[opening]] = end - len(stored[-1])
    return code_points("".join(stored)), starts
