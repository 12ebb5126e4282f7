"""The bytes that each token adds to a text."""

import functools
import re
from collections.abc import Callable, Hashable
from typing import Any

import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from hf_fastgen.tables.cache import BoundedCache
from hf_fastgen.tables.ragged import Ragged

# A token is decoded after this word, because decoders treat a text's first token differently. Stock uses the same one.
_ANCHOR = "abcdef"
_BYTE_TOKEN = re.compile("<0x([0-9a-fA-F]{2})>")
_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
# Stands for an id that the tokenizer lacks. No UTF-8 text holds these bytes, so nothing matches across it.
UNKNOWN = b"\xff\xfe\xff"


def fingerprint(tokenizer: Any) -> Hashable:
    """Changes when the tokenizer is edited, and takes no pass over a fast tokenizer's vocabulary."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        settings = tuple(item for item in vars(tokenizer).items() if isinstance(item[1], bool | str))
        return _Identity(tokenizer), len(tokenizer), tuple(tokenizer.get_added_vocab().items()), settings
    size = backend.get_vocab_size(with_added_tokens=False)
    # The vocabulary itself can only be replaced whole, which its size and a sample show.
    sample = tuple(map(backend.id_to_token, range(0, size, size // 256 + 1)))
    added = tuple((index, repr(token)) for index, token in backend.get_added_tokens_decoder().items())
    stages = (backend.normalizer, backend.pre_tokenizer, backend.decoder)
    return _Identity(backend), size, sample, added, tuple(map(_settings_of, stages))


def _settings_of(stage: Any) -> bytes:
    """A stage of a fast tokenizer as JSON. One that is written in Python has none to give."""
    try:
        return b"" if stage is None else stage.__getstate__()
    except Exception:  # tokenizers raises nothing more specific
        return b"custom"


class _Identity:
    """Compares by identity, and keeps its object alive so that no other can take its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


DEVICE_TEXTS: BoundedCache[Ragged] = BoundedCache(4)


class TokenText(dict[int, bytes]):
    """Maps a token id to its bytes. Each is worked out when first asked for, so making one costs next to nothing."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend is None:
            self._tokens = {index: token for token, index in tokenizer.get_vocab().items()}
            self._byte_fallback = hasattr(tokenizer, "sp_model")
            self._byte_level = hasattr(tokenizer, "byte_decoder")
            self.spaces_all_words = hasattr(tokenizer, "wordpiece_tokenizer")
        else:
            decoder = _settings_of(self._backend.decoder)
            self._byte_fallback = b'"ByteFallback"' in decoder
            self._byte_level = b'"ByteLevel"' in decoder and not self._byte_fallback
            self.spaces_all_words = b'"WordPiece"' in decoder
        self._anchor = tokenizer.tokenize(_ANCHOR)

    @property
    def splits_characters(self) -> bool:
        return self._byte_level or self._byte_fallback

    @functools.cached_property
    def special_ids(self) -> set[int]:
        """The tokens that `skip_special_tokens` skips."""
        added = self.tokenizer.added_tokens_decoder
        return {index for index, token in added.items() if token.special} | set(self.tokenizer.all_special_ids)

    def shown(self, index: int, is_first: bool) -> bytes | None:
        """What a token adds to a decoded text. None if decoding skips it."""
        if index in self.special_ids or self[index] == UNKNOWN:
            return None
        # Most decoders drop the space that opens a text.
        alone = self.tokenizer.convert_tokens_to_string
        return self._bytes_of(index, lambda token: alone([token])) if is_first else self[index]

    def __missing__(self, index: int) -> bytes:
        self[index] = self._bytes_of(index, self._decode_after_anchor)
        return self[index]

    def _bytes_of(self, index: int, decode: Callable[[str], str]) -> bytes:
        if self._backend is None:
            token = self._tokens.get(index)
        else:
            token = self._backend.id_to_token(index) if 0 <= index < 2**32 else None
        if token is None:
            return UNKNOWN
        if self._byte_level and all(character in _BYTE_OF_CHARACTER for character in token):
            return bytes(map(_BYTE_OF_CHARACTER.__getitem__, token))
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return decode(token).encode()

    def _decode_after_anchor(self, token: str) -> str:
        text = self.tokenizer.convert_tokens_to_string([*self._anchor, token])
        if _ANCHOR in text:
            return text.partition(_ANCHOR)[2]
        return text.removeprefix(self.tokenizer.convert_tokens_to_string(self._anchor))

    def of_all_tokens(self) -> list[bytes]:
        return [self[index] for index in range(max(self.tokenizer.get_vocab().values()) + 1)]

    def on(self, device: torch.device) -> Ragged:
        key = fingerprint(self.tokenizer), device
        return DEVICE_TEXTS.get(key, lambda: Ragged.of_bytes([*self.of_all_tokens(), UNKNOWN], device))
