"""Each new option, with the values that it takes."""

import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import torch

_LARGEST_NUMBER, _LARGEST_INTEGER = torch.finfo(torch.float32).max, torch.iinfo(torch.int64).max


@dataclass(frozen=True)
class Option:
    expected: str
    is_valid: Callable[[Any], bool]
    # What serves it: our processors and criteria in any loop, either of our loops, one of them, or a path of the plan.
    needs: Literal["processors", "loop", "sampling", "beams", "speed"] = "processors"

    def check(self, name: str, value: Any) -> None:
        if value is not None:
            self.require(name, value)

    def require(self, name: str, value: Any) -> None:
        if not self.is_valid(value):
            raise ValueError(f"`{name}` has to be {self.expected}, but is {reprlib.repr(value)}.")


def _one_of(*choices: str, needs: Any) -> Option:
    expected = " or ".join(f'"{choice}"' for choice in choices)
    return Option(expected, lambda value: isinstance(value, str) and value in choices, needs)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and abs(value) <= _LARGEST_NUMBER  # type: ignore[operator]


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_count(value: Any, least: int) -> bool:
    return _is_integer(value) and least <= value <= _LARGEST_INTEGER


def _is_list(value: Any) -> bool:
    # Not an iterator or an open file, which would be empty at the second call.
    return isinstance(value, Collection) and not isinstance(value, bytes) and getattr(value, "ndim", 1) > 0


def _descends_from(kind: Any, name: str) -> bool:
    # By name, because those classes sit above this module.
    return isinstance(kind, type) and any(
        base.__name__ == name and base.__module__.partition(".")[0] == "hf_fastgen" for base in kind.__mro__
    )


def _is_schema(value: Any) -> bool:
    return isinstance(value, Mapping | str) or (isinstance(value, type) and hasattr(value, "model_json_schema"))


def _are_tags(value: Any) -> bool:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and all(isinstance(tag, str) and 0 < len(tag) <= 100 for tag in value) and value[1] not in value[0]


def _is_tool_choice(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return isinstance(value, str)
    function = value.get("function")
    return value.get("type") == "function" and isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _is_token_id(value: Any) -> bool:
    return re.fullmatch("[0-9]{1,18}", value) is not None if isinstance(value, str) else _is_count(value, 0)


def _are_biases(value: Any) -> bool:
    is_dict = isinstance(value, Mapping) and all(map(_is_token_id, value))
    return is_dict and all(_is_number(bias) and -100 <= bias <= 100 for bias in value.values())


_NATURAL = Option("a non-negative integer that fits int64", lambda value: _is_count(value, 0))
_POSITIVE = Option("a number above 0 that fits float32", lambda value: _is_number(value) and value > 0)
_FRACTION = Option("a number from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1)
_PENALTY = Option("a number from -2 to 2", lambda value: _is_number(value) and -2 <= value <= 2)
COUNT = Option("an integer above 0 that fits int64", lambda value: _is_count(value, 1))
FLAG = Option("True or False", lambda value: isinstance(value, bool))
PROMPT_LENGTH = _NATURAL

WORD_LISTS = ("bad_words", "choices", "force_words")
GRAMMARS = ("json_schema", "regex", "grammar")
TOOL_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls")
# Those that need the model's tokenizer. `per_row` may hold any of them.
TEXT_OPTIONS = (*WORD_LISTS, *GRAMMARS, "tools", "thinking_budget", "thinking_tags", "dry_multiplier", "per_row")
OPTIONS: dict[str, Option] = {
    "bad_words": Option("a string or a list of strings", _is_list),
    "bad_words_match": _one_of("word", "substring", needs="processors"),
    "bad_words_ignore_case": FLAG,
    "choices": Option("a list of strings or of lists of token ids", _is_list),
    "json_schema": Option("a dict, a JSON string or a pydantic class", _is_schema),
    "regex": Option("a string or a compiled pattern", lambda value: isinstance(value, str | re.Pattern)),
    "grammar": Option("a string in Lark or GBNF syntax", lambda value: isinstance(value, str)),
    "tools": Option("a list of JSON schemas or functions", lambda value: isinstance(value, list | tuple | str)),
    "tool_choice": Option(
        '"auto", "required", "none", the name of a tool or {"type": "function", "function": {"name": ...}}',
        _is_tool_choice,
    ),
    "parallel_tool_calls": FLAG,
    "thinking_budget": _NATURAL,
    "thinking_tags": Option("two different strings of up to 100 characters: the opening and closing tag", _are_tags),
    "stop_on_loop": FLAG,
    "top_n_sigma": Option("a number that fits float32, 0 or less for no cut", _is_number),
    "xtc_probability": _FRACTION,
    "xtc_threshold": _FRACTION,
    "dry_multiplier": Option("a number from 0 up that fits float32", lambda value: _is_number(value) and value >= 0),
    "dry_base": Option("a number from 1 up that fits float32", lambda value: _is_number(value) and value >= 1),
    "dry_allowed_length": Option("an integer from 1 to 256", lambda value: _is_integer(value) and 0 < value <= 256),
    "dry_sequence_breakers": Option("a string or a list of strings", _is_list),
    "skip_special_tokens": Option(FLAG.expected, FLAG.is_valid, "loop"),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "repetition_scope": _one_of("all", "generated", needs="processors"),
    "repetition_window": COUNT,
    "stop_scope": _one_of("all", "generated", needs="processors"),
    "seed": Option(
        "an integer or a torch.Generator",
        lambda value: _is_integer(value) or isinstance(value, torch.Generator),
        "loop",
    ),
    "per_row": Option("a list with one dict per prompt", lambda value: isinstance(value, list | tuple), "sampling"),
    "output_logprobs": _one_of("raw", "processed", needs="loop"),
    "beam_scorer": Option(
        "a subclass of FastBeamScorer", lambda value: _descends_from(value, "FastBeamScorer"), "beams"
    ),
    "brevity_penalty": _one_of("hf", "t5", needs="beams"),
    "beam_merge": Option(
        '"text" or a PrefixMerger',
        lambda value: value == "text" or _descends_from(type(value), "PrefixMerger"),
        "beams",
    ),
    "beam_finish": _one_of("top_k", "all", needs="beams"),
    "force_words": Option("a list of strings, or of lists of strings", _is_list, "beams"),
    "top_logprobs": Option(COUNT.expected, COUNT.is_valid, "loop"),
    "prompt_logprobs": Option(FLAG.expected, FLAG.is_valid, "loop"),
    "fast_matmul": Option(FLAG.expected, FLAG.is_valid, "speed"),
    "speculate": Option(FLAG.expected, FLAG.is_valid, "speed"),
    "replay": Option('True, False or "graphs"', lambda value: FLAG.is_valid(value) or value == "graphs", "speed"),
    "share_passes": Option(FLAG.expected, FLAG.is_valid, "speed"),
    "exact": Option(FLAG.expected, FLAG.is_valid, "speed"),
    "prefix_cache": Option(
        "a PrefixCache or False", lambda value: value is False or _descends_from(type(value), "PrefixCache"), "speed"
    ),
}

# What an entry of `per_row` may override.
ROW_OPTIONS: dict[str, Option] = {
    "do_sample": FLAG,
    "temperature": Option(
        "a number that fits float32, 0 for greedy search", lambda value: _is_number(value) and value >= 0
    ),
    "top_k": Option("an integer that fits int64, 0 for no cut", _NATURAL.is_valid),
    "top_p": _FRACTION,
    "min_p": _FRACTION,
    "repetition_penalty": _POSITIVE,
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "logit_bias": Option("a dict from token ids to numbers from -100 to 100", _are_biases),
    "max_new_tokens": COUNT,
    "stop_strings": Option(
        "a string or a list of strings",
        lambda value: isinstance(value, str | list | tuple) and all(isinstance(entry, str) for entry in value),
    ),
    **{
        name: OPTIONS[name] for name in ("seed", "choices", *GRAMMARS, *TOOL_OPTIONS, "thinking_budget", "stop_on_loop")
    },
    **{name: OPTIONS[name] for name in ("top_n_sigma", "xtc_probability", "xtc_threshold")},
    **{name: OPTIONS[name] for name in ("dry_multiplier", "dry_base", "dry_allowed_length")},
}
