"""A `BadWordTable` in tensors, for devices that must not be read. A step takes a fixed number of kernels."""

import numpy as np
import torch
from torch.nn.functional import pad

from hf_fastgen.controls.constraints.words.alphabet import CODE_POINTS, code_points
from hf_fastgen.controls.constraints.words.device_text import AFTER, BEFORE, NO_BYTE
from hf_fastgen.controls.constraints.words.word_tables import BadWordTable
from hf_fastgen.text.pieces import Joined
from hf_fastgen.text.ragged import expand

_FAR = 2**23  # bytes back, which is before any text


class DeviceWords:
    """Finds the banned tokens in scores of one width. Openings are looked up by a hash, and then compared."""

    def __init__(self, table: BadWordTable, device: torch.device, width: int) -> None:
        self._device, self._depth, self._text = device, table.depth, table.spellings.on(device)
        self._index_openings(table)
        self._index_spans(table)
        back = np.append([_FAR] * AFTER, np.arange(1, table.reach + 4 + BEFORE + 1))

        # A model may have more tokens than its tokenizer, or fewer. No span covers the place after the last token.
        tokens = table.spellings.whole.tokens
        places = np.append(np.argsort(tokens), np.full(width, len(tokens)))[:width]
        floors = -np.append(table.always, np.zeros(width, bool))[:width].astype(np.int32)
        # The bytes that each of these tokens would end the text with: its fragment's, then those at places in `back`.
        after_fragment = [token for token in table.after_fragment if token < width]
        newest_first = [np.frombuffer(table.spellings.fragments[token], np.int8)[::-1] for token in after_fragment]
        fragments = [[NO_BYTE] * AFTER + list(fragment) for fragment in newest_first]
        size = AFTER + 4 + BEFORE
        padded = np.array([[*fragment, *[0] * (size - len(fragment))] for fragment in fragments]).reshape(-1, size)
        sources = np.array([np.arange(size) + AFTER - len(fragment) for fragment in fragments]).reshape(-1, size)
        self._back, self._places, self._floors, self._fragment_tokens, self._fragments, self._sources = self._moved(
            back, places, floors, np.array(after_fragment), padded, sources
        )
        self._is_text = self._sources >= AFTER
        self._no_changes = torch.zeros(1, len(tokens) + 1, dtype=torch.int32, device=device)

    def _moved(self, *arrays: np.ndarray) -> list[torch.Tensor]:
        """Moves the arrays to the device in one transfer."""
        joined = torch.from_numpy(np.concatenate([array.ravel().astype(np.int64) for array in arrays])).to(self._device)
        parts = joined.split([array.size for array in arrays])
        return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]

    def _index_openings(self, table: BadWordTable) -> None:
        depth, alphabet = table.depth, table.spellings.alphabet
        generator = np.random.default_rng(0)
        # A hash sums a number for each symbol, mixed with one for its distance. It stays below 2**24, as mps needs.
        limit = 2 ** (24 - (depth + 1).bit_length())
        numbers, salts = generator.integers(limit, size=CODE_POINTS), generator.integers(limit, size=depth + 1)
        data, starts = _overlaid(table.openings)
        lengths = np.array([len(opening) for opening in table.openings])
        hashes = np.full(len(lengths), numbers[ord(alphabet.read(b"\xff"))] ^ salts[0])
        for distance in range(1, depth + 1):
            longer = np.flatnonzero(lengths >= distance)
            hashes[longer] += numbers[data[starts[longer] + lengths[longer] - distance]] ^ salts[distance]
        order = np.argsort(hashes)
        probes = int(np.unique(hashes, return_counts=True)[1].max())
        # Of each opening: its first group of spans, its length, and where its symbols are in the reversed data.
        entries = np.stack([2 * order + 2, lengths[order], (len(data) - starts - lengths)[order]], 1)
        is_boundary = np.ones(CODE_POINTS, bool)
        is_boundary[alphabet.letters.start : alphabet.letters.stop] = False
        self._traits = torch.from_numpy(np.stack([numbers, is_boundary], 1).astype(np.int32)).to(self._device)
        self._salts, self._hashes, entries_, data_, self._lengths = self._moved(
            salts,
            hashes[order],
            np.pad(entries, ((0, probes), (0, 0))),
            np.pad(data[::-1], (1, depth)),
            np.arange(depth + 1),
        )
        self._entries, self._stored = entries_.unfold(0, probes, 1), data_.unfold(0, depth + 1, 1)
        self._is_spare = ((self._lengths > self._lengths[:, None]) | (self._lengths == 0))[:, None]

    def _index_spans(self, table: BadWordTable) -> None:
        """Opening n has the group 2n + 2, and 2n + 3 after a word boundary. Each group ends with an empty span."""
        firsts = np.repeat(table.offsets[:-1:2], 2)
        counts = np.append([0, 0], table.offsets[1:] - firsts)
        ends = np.cumsum(counts + 1) - 1
        spans = np.zeros((ends[-1] + 1, 2), np.int64)
        spans[expand(ends - counts, counts)] = np.stack([table.firsts, table.ends], 1)[expand(firsts, counts[2:])]
        # A row has one opening of each length at most, and gets as many slots for it as the largest has spans.
        widths = np.zeros(table.depth + 1, np.int64)
        np.maximum.at(widths, [len(opening) for opening in table.openings], counts[3::2])
        self._groups, self._spans, self._slot_lengths, self._slots, signs = self._moved(
            np.stack([ends - counts, ends], 1),
            spans,
            np.repeat(np.arange(len(widths)), widths),
            expand(0 * widths, widths),
            np.tile([1, -1], (1, widths.sum())),
        )
        self._signs = signs.int()

    def __call__(self, input_ids: torch.Tensor, prompt_length: int) -> torch.Tensor:
        """[rows, width] which tokens are banned."""
        rows, length = input_ids.shape
        tokens = self._text.tokens
        text = Joined(tokens, tokens.known(input_ids if length else pad(input_ids, (1, 0), value=-1)))
        data = text.at(text.places(self._back))
        symbols, order = self._text.symbols(data, self._depth + 3)
        numbers, is_boundary = self._traits[symbols].unbind(2)
        if prompt_length and length:
            new_bytes = text.places(text.reaches[:, min(prompt_length, length) - 1, None])
            firsts = order[:, :-1] // self._text.symbols_per_byte
            is_boundary = is_boundary.scatter(1, torch.searchsorted(firsts, new_bytes, right=True), 1)

        groups = self._openings(symbols[:, :-2], numbers[:, :-2]) + is_boundary[:, 1:-1]  # [rows, lengths]
        starts, ends = self._groups[groups[:, self._slot_lengths]].unbind(2)
        spans = self._spans[(starts + self._slots).minimum(ends)].flatten(1)
        changes = self._no_changes.expand(rows, -1).scatter_add(1, spans, self._signs.expand(rows, -1))
        banned = changes.cumsum(1, dtype=torch.int32)[:, self._places] > self._floors
        if len(self._fragments):  # these are banned unless their first bytes end a letter
            endings = torch.where(self._is_text, data[:, self._sources], self._fragments).flatten(0, 1)
            last = self._text.symbols(endings, 2)[0][:, 1].view(rows, -1)
            banned[:, self._fragment_tokens] |= self._traits[last, 1] > 0
        return banned

    def _openings(self, symbols: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        """[rows, lengths] the first group of the opening that each row ends with, or 0."""
        hashes = (numbers ^ self._salts).cumsum(1)
        groups, lengths, starts = self._entries[torch.searchsorted(self._hashes, hashes)].unbind(2)  # [.., probes]
        is_same = ((self._stored[starts] == symbols[:, None, None]) | self._is_spare).all(3)
        return (groups * (is_same & (lengths == self._lengths[:, None]))).amax(2)


def _overlaid(openings: dict[str, int]) -> tuple[np.ndarray, np.ndarray]:
    """The symbols of all openings, and where each starts. One that begins another is not stored again."""
    stored = [""]
    starts = np.zeros(len(openings), np.int64)
    end = 0
    for opening in sorted(openings, reverse=True):
        if not stored[-1].startswith(opening):
            stored.append(opening)
            end += len(opening)
        starts[openings[opening]] = end - len(stored[-1])
    return code_points("".join(stored)), starts
