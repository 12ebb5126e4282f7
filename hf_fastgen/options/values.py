"""`Values`: what an argument may be, and how to say that in an error."""

import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch

from hf_fastgen.options.tool_choice import parsed_choice

_LARGEST_NUMBER, _LARGEST_INTEGER = torch.finfo(torch.float32).max, torch.iinfo(torch.int64).max


@dataclass(frozen=True)
class Values:
    expected: str  # completes "has to be"
    is_valid: Callable[[Any], bool]

    def check(self, name: str, value: Any) -> None:
        """As `require`, but None stands for unset."""
        if value is not None:
            self.require(name, value)

    def require(self, name: str, value: Any) -> None:
        if not self.is_valid(value):
            raise ValueError(f"`{name}` has to be {self.expected}, but is {reprlib.repr(value)}.")


def one_of(*choices: str) -> Values:
    expected = " or ".join(f'"{choice}"' for choice in choices)
    return Values(expected, lambda value: isinstance(value, str) and value in choices)


def number(expected: str, least: float = -_LARGEST_NUMBER, most: float = _LARGEST_NUMBER) -> Values:
    return Values(expected, lambda value: _is_plain(value, Real) and least <= value <= most)


def integer(expected: str, least: int, most: int = _LARGEST_INTEGER) -> Values:
    return Values(expected, lambda value: _is_plain(value, Integral) and least <= value <= most)


def instance(expected: str, kinds: Any) -> Values:
    return Values(expected, lambda value: isinstance(value, kinds))


def collection(expected: str) -> Values:
    """It refuses an iterator or an open file, which would be empty at the second call."""

    def is_valid(value: Any) -> bool:
        return isinstance(value, Collection) and not isinstance(value, bytes) and getattr(value, "ndim", 1) > 0

    return Values(expected, is_valid)


def _is_plain(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _descends_from(kind: Any, name: str) -> bool:
    """It goes by name, because those classes sit above this module."""
    bases = kind.__mro__ if isinstance(kind, type) else ()
    return any(base.__name__ == name and base.__module__.startswith("hf_fastgen.") for base in bases)


def _is_schema(value: Any) -> bool:
    return isinstance(value, Mapping | str) or (isinstance(value, type) and hasattr(value, "model_json_schema"))


def _are_tags(value: Any) -> bool:
    if not isinstance(value, list | tuple) or len(value) != 2:
        return False
    opening, closing = value
    return all(isinstance(tag, str) and 0 < len(tag) <= 100 for tag in value) and closing not in opening


def _is_token_id(value: Any) -> bool:
    """The keys of a JSON object are strings."""
    return bool(re.fullmatch("[0-9]{1,18}", value)) if isinstance(value, str) else NATURAL.is_valid(value)


def _are_biases(value: Any) -> bool:
    is_bias = number("a bias", -100, 100).is_valid
    return isinstance(value, Mapping) and all(map(_is_token_id, value)) and all(map(is_bias, value.values()))


def _are_strings(value: Any) -> bool:
    return isinstance(value, str | list | tuple) and all(isinstance(entry, str) for entry in value)


FLAG = instance("True or False", bool)
NATURAL = integer("a non-negative integer that fits int64", 0)
COUNT = integer("an integer above 0 that fits int64", 1)
FRACTION = number("a number from 0 to 1", 0, 1)
PENALTY = number("a number from -2 to 2", -2, 2)
POSITIVE = Values(
    "a number above 0 that fits float32", lambda value: _is_plain(value, Real) and 0 < value <= _LARGEST_NUMBER
)
SEED = Values(
    "an integer or a torch.Generator", lambda value: _is_plain(value, Integral) or isinstance(value, torch.Generator)
)
STRINGS = Values("a string or a list of strings", _are_strings)
SCHEMA = Values("a dict, a JSON string or a pydantic class", _is_schema)
TAGS = Values("two different strings of up to 100 characters: the opening and closing tag", _are_tags)
TOOL_CHOICE = Values(
    '"auto", "required", "none", the name of a tool, {"type": "function", "function": {"name": ...}} or '
    '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [one such function or more]}}',
    lambda value: parsed_choice(value) is not None,
)
BIASES = Values("a dict from token ids to numbers from -100 to 100", _are_biases)
REPLAY = Values('True, False or "graphs"', lambda value: isinstance(value, bool) or value == "graphs")
BEAM_SCORER = Values("a subclass of FastBeamScorer", lambda value: _descends_from(value, "FastBeamScorer"))
BEAM_MERGE = Values(
    '"text" or a PrefixMerger', lambda value: value == "text" or _descends_from(type(value), "PrefixMerger")
)
PREFIX_CACHE = Values(
    "a PrefixCache or False", lambda value: value is False or _descends_from(type(value), "PrefixCache")
)
