"""The bytes that each token adds to a text."""

import ctypes
import functools
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from hf_fastgen.text.entries import require_tokenizer
from hf_fastgen.text.pieces import Pieces
from hf_fastgen.utils.bounded_cache import BoundedCache

# A token is decoded after this word, because decoders treat a text's first token differently. Stock uses the same one.
_ANCHOR = "abcdef"
_BYTE_TOKEN = re.compile("<0x([0-9a-fA-F]{2})>")
_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
# Stands for an id that the tokenizer lacks. No UTF-8 text holds these bytes, so nothing matches across it.
UNKNOWN = b"\xff\xfe\xff"


def fingerprint(tokenizer: PreTrainedTokenizerBase) -> Hashable:
    """A key for tables made from a tokenizer. It changes with any edit, and takes no pass over a fast vocabulary."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        attributes = vars(tokenizer)
        settings = tuple((name, value) for name, value in attributes.items() if isinstance(value, bool | str))
        tables = [item for item in attributes.values() if isinstance(item, dict) or hasattr(type(item), "id_to_piece")]
        added = tuple(tokenizer.get_added_vocab().items()), tuple(tokenizer.all_special_tokens)
        return _Identity(tokenizer), len(tokenizer), added, settings, tuple(map(_Identity, tables))
    size, model = backend.get_vocab_size(with_added_tokens=False), backend.model
    # Each read of `model` makes a new wrapper with no `==`. Its one field is the address of the vocabulary's owner.
    owner = _Identity(model, ctypes.c_size_t.from_address(id(model) + object.__basicsize__).value)
    # Only training changes a vocabulary in place, which its size and a sample show.
    sample = tuple(map(backend.id_to_token, range(0, size, size // 256 + 1)))
    tokens = tuple((index, repr(token)) for index, token in backend.get_added_tokens_decoder().items())
    stages = (backend.normalizer, backend.pre_tokenizer, backend.decoder)
    return _Identity(backend), owner, size, sample, tokens, tuple(map(_settings_of, stages))


def _settings_of(stage: Any) -> bytes:
    """A stage of a fast tokenizer as JSON. One that is written in Python has none to give."""
    try:
        return b"" if stage is None else stage.__getstate__()
    except Exception:  # tokenizers raises nothing more specific
        return b"custom"


class _Identity:
    """Compares by identity, and keeps its object alive so that no other can take its address."""

    def __init__(self, value: Any, address: int | None = None) -> None:
        self._value, self._address = value, id(value) if address is None else address

    def __hash__(self) -> int:
        return self._address

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._address == self._address


DEVICE_TEXTS: BoundedCache[Pieces] = BoundedCache(4)


class TokenText(dict[int, bytes]):
    """Maps a token id to its bytes. Each is worked out when first asked for, so making one costs next to nothing."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, skips_special: bool = True) -> None:
        require_tokenizer(tokenizer)
        self._skips_special = skips_special
        self.tokenizer = tokenizer
        self._decode = tokenizer.convert_tokens_to_string
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._anchor = tokenizer.tokenize(_ANCHOR)
        # In BPE as GPT-1 and fairseq have it, a token says whether a space follows it.
        self._marks_ends = any(token.endswith(("</w>", "@@")) for token in self._anchor)
        self.trims = self._marks_ends  # whether decoding drops all white space around a text
        self._is_bytes = False  # as in ByT5
        if self._backend is None:
            has_target_vocabulary = getattr(tokenizer, "separate_vocabs", False)
            vocabulary = tokenizer.target_encoder if has_target_vocabulary else tokenizer.get_vocab()
            self._tokens = {index: token for token, index in vocabulary.items()}
            self._added_ids = set(tokenizer.get_added_vocab().values())
            self._byte_fallback = hasattr(tokenizer, "sp_model") or hasattr(tokenizer, "spm_target")
            self._byte_level = hasattr(tokenizer, "byte_decoder")
            self._is_bytes = not self._byte_level and tokenizer.tokenize("é") == list("é".encode().decode("latin-1"))
            self.spaces_all_words = hasattr(tokenizer, "wordpiece_tokenizer")
            if "▁" in vocabulary and not self._byte_level:
                self.trims |= self._decode([*self._anchor, "▁"]) == self._decode(self._anchor)
        else:
            decoder = _settings_of(self._backend.decoder)
            self._byte_fallback = b'"ByteFallback"' in decoder
            self._byte_level = b'"ByteLevel"' in decoder and not self._byte_fallback
            self.spaces_all_words = b'"WordPiece"' in decoder
        self.spaces_all_words |= self._marks_ends
        # What decoding does with bytes that are no UTF-8.
        self.errors = "ignore" if self._is_bytes and not self._decode(["\xff"]) else "replace"

    @property
    def splits_characters(self) -> bool:
        return self._byte_level or self._byte_fallback or self._is_bytes

    @functools.cached_property
    def special_ids(self) -> set[int]:
        """The tokens that `skip_special_tokens` skips."""
        if self._backend is None:
            return set(self.tokenizer.all_special_ids)
        return {index for index, token in self._backend.get_added_tokens_decoder().items() if token.special}

    def added_tokens_in(self, text: str) -> dict[str, int]:
        """The added tokens that occur in a text, other than white space."""
        added = self.tokenizer.get_added_vocab()
        return {word: index for word, index in added.items() if word.strip() and word.strip() in text}

    def shown(self, index: int, is_first: bool) -> bytes | None:
        """What a token adds to a decoded text. None if decoding skips it."""
        if (self._skips_special and index in self.special_ids) or self[index] == UNKNOWN:
            return None
        if not is_first:
            return self[index]
        # Most decoders drop the space that opens a text.
        if self.trims:
            return self[index].lstrip() or None
        return self._bytes_of(index, lambda token: self._decode([token]))

    def __missing__(self, index: int) -> bytes:
        self[index] = self._bytes_of(index, self._decode_within_text)
        return self[index]

    def join(self, ids: Iterable[int]) -> bytes:
        """The bytes of these tokens, one after the other. Special tokens are not skipped."""
        return b"".join(map(self.__getitem__, ids))

    def knows(self, index: int) -> bool:
        return self[index] != UNKNOWN

    def _bytes_of(self, index: int, decode: Callable[[str], str]) -> bytes:
        if self._backend is None:
            token = self._tokens.get(index)
        else:
            token = self._backend.id_to_token(index) if 0 <= index < 2**32 else None
        if token is None:
            return UNKNOWN
        if self._byte_level and all(character in _BYTE_OF_CHARACTER for character in token):
            return bytes(map(_BYTE_OF_CHARACTER.__getitem__, token))
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)) and int(byte[1], 16) != ord(" "):
            return bytes.fromhex(byte[1])
        if self._is_bytes and len(token) == 1 and index not in self._added_ids:
            return token.encode("latin-1")
        return decode(token).encode()

    def _decode_within_text(self, token: str) -> str:
        if self._marks_ends:
            return self._decode([token, *self._anchor]).removesuffix(self._decode(self._anchor))
        after = self._anchor if self.trims else []  # a word after the token keeps its white space from being trimmed
        text = self._decode([*self._anchor, token, *after])
        text = text.partition(_ANCHOR)[2] if _ANCHOR in text else text.removeprefix(self._decode(self._anchor))
        return text.removesuffix(self._decode(self._anchor)).removesuffix(" ") if self.trims else text

    def of_all_tokens(self) -> list[bytes]:
        ids = self._tokens if self._backend is None else self.tokenizer.get_vocab().values()
        return [self[index] for index in range(max(ids) + 1)]

    def on(self, device: torch.device) -> Pieces:
        key = fingerprint(self.tokenizer), device
        return DEVICE_TEXTS.get(key, lambda: Pieces.of_bytes([*self.of_all_tokens(), UNKNOWN], device))
