"""The `fastgen` level and each new option: declared, checked and resolved once."""

import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import torch
from transformers import GenerationConfig

Level = bool | Literal["processors"]

LEVEL = "fastgen"
# Marks a config as ours. Without a mark, an entry such as `seed` in a checkpoint's config stays as dead as in stock.
FORMAT, CURRENT_FORMAT = "fastgen_format", 1
# The prompts' length, on a call's own config: `generate` tells it to the builder of processors, and not of criteria.
PROMPT_END = "_fastgen_prompt_length"
# In the same way: the tokenizer's EOS, where it ends some rows' answers and is no EOS of the call.
TURN_END = "_fastgen_turn_end"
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
        base.__name__ == name and base.__module__.startswith("hf_fastgen.") for base in kind.__mro__
    )


def _is_schema(value: Any) -> bool:
    return isinstance(value, Mapping | str) or (isinstance(value, type) and hasattr(value, "model_json_schema"))


def _are_tags(value: Any) -> bool:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and all(isinstance(tag, str) and 0 < len(tag) <= 100 for tag in value) and value[1] not in value[0]


_NATURAL = Option("a non-negative integer that fits int64", lambda value: _is_count(value, 0))
_POSITIVE = Option("a number above 0 that fits float32", lambda value: _is_number(value) and value > 0)
_FRACTION = Option("a number from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1)
_PENALTY = Option("a number from -2 to 2", lambda value: _is_number(value) and -2 <= value <= 2)
COUNT = Option("an integer above 0 that fits int64", lambda value: _is_count(value, 1))
FLAG = Option("True or False", lambda value: isinstance(value, bool))
PROMPT_LENGTH = _NATURAL

WORD_LISTS = ("bad_words", "choices", "force_words")
GRAMMARS = ("json_schema", "regex", "grammar")
# Those that need the model's tokenizer. `per_row` may hold any of them.
TEXT_OPTIONS = (*WORD_LISTS, *GRAMMARS, "thinking_budget", "thinking_tags", "dry_multiplier", "per_row")
OPTIONS: dict[str, Option] = {
    "bad_words": Option("a string or a list of strings", _is_list),
    "bad_words_match": _one_of("word", "substring", needs="processors"),
    "bad_words_ignore_case": FLAG,
    "choices": Option("a list of strings or of lists of token ids", _is_list),
    "json_schema": Option("a dict, a JSON string or a pydantic class", _is_schema),
    "regex": Option("a string or a compiled pattern", lambda value: isinstance(value, str | re.Pattern)),
    "grammar": Option("a string in Lark or GBNF syntax", lambda value: isinstance(value, str)),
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
    "max_new_tokens": COUNT,
    "stop_strings": Option(
        "a string or a list of strings",
        lambda value: isinstance(value, str | list | tuple) and all(isinstance(entry, str) for entry in value),
    ),
    **{name: OPTIONS[name] for name in ("seed", "choices", *GRAMMARS, "thinking_budget", "stop_on_loop")},
    **{name: OPTIONS[name] for name in ("top_n_sigma", "xtc_probability", "xtc_threshold")},
    **{name: OPTIONS[name] for name in ("dry_multiplier", "dry_base", "dry_allowed_length")},
}


@dataclass(frozen=True, eq=False)
class Shared:
    """Carries a value through the deep copies and JSON dumps that transformers makes of a call's config."""

    value: Any

    def __deepcopy__(self, memo: dict) -> "Shared":
        return self

    def to_dict(self) -> None:
        return None


def unshared(value: Any) -> Any:
    return value.value if isinstance(value, Shared) else value


def check_level(level: Any) -> None:
    if not (isinstance(level, bool) or (isinstance(level, str) and level == "processors")):
        raise ValueError(f'`fastgen` has to be True, False or "processors", but is {level!r}.')


def check(entries: Mapping[str, Any]) -> None:
    """Check the entries that are ours. None always means unset."""
    if entries.get(LEVEL) is not None:
        check_level(entries[LEVEL])
    if entries.get(FORMAT) not in (None, CURRENT_FORMAT):
        raise ValueError(
            f"This config has `{FORMAT}` {entries[FORMAT]!r}, but this hf_fastgen reads format {CURRENT_FORMAT}. "
            "Upgrade hf_fastgen."
        )
    for name, option in OPTIONS.items():
        option.check(name, unshared(entries.get(name)))
    for row, overrides in enumerate(unshared(entries.get("per_row")) or ()):
        if not isinstance(overrides, Mapping | None):
            raise ValueError(f"Row {row} of `per_row` has to be a dict, but is {reprlib.repr(overrides)}.")
        for name, value in (overrides or {}).items():
            if name not in ROW_OPTIONS:
                raise ValueError(
                    f"Row {row} of `per_row` has the unknown key {name!r}. Known: {', '.join(ROW_OPTIONS)}."
                )
            ROW_OPTIONS[name].check(f"per_row[{row}][{name!r}]", value)


def entries_of(config: GenerationConfig) -> dict[str, Any]:
    """Our entries that are set in a generation config. Empty unless the config is marked as ours."""
    entries = getattr(config, "__dict__", {})
    if entries.get(FORMAT) is None and entries.get(LEVEL) is None:
        return {}
    return {name: unshared(entries[name]) for name in (FORMAT, LEVEL, *OPTIONS) if entries.get(name) is not None}


@dataclass(frozen=True)
class Settings:
    """What holds for one call."""

    level: Level
    options: dict[str, Any]  # those that are set

    @classmethod
    def resolve(cls, installed: Level | None, *sources: Mapping[str, Any]) -> "Settings | None":
        """Later sources win. None if nothing asks for hf_fastgen."""
        merged = {name: value for source in sources for name, value in source.items()}
        is_marked = any(source.get(FORMAT) is not None for source in sources)
        levels = [source.get(LEVEL) for source in reversed(sources)] + [installed, is_marked or None]
        level = next((level for level in levels if level is not None), None)
        if level is None:
            return None
        check(merged)
        return cls(level, {name: merged[name] for name in OPTIONS if merged.get(name) is not None})


@dataclass(frozen=True)
class PerRow:
    """`per_row`, with each prompt's entry repeated for its samples."""

    rows: list[Mapping[str, Any]]

    @classmethod
    def of(cls, settings: Settings, prompts: int, samples: int) -> "PerRow":
        entries = settings.options.get("per_row")
        if entries is None:
            return cls([])
        cls.require_prompts(entries, prompts, "batch")
        greedy = {"do_sample": False, "temperature": None}
        rows = [{**entry, **greedy} if entry and entry.get("temperature") == 0 else entry or {} for entry in entries]
        return cls([row for row in rows for _ in range(samples)])

    @staticmethod
    def require_prompts(entries: Collection[Any], prompts: int, owner: str) -> None:
        if len(entries) != prompts:
            fault = f"row {len(entries)} has no entry" if len(entries) < prompts else f"row {prompts} has no prompt"
            raise ValueError(f"`per_row` has {len(entries)} entries, but the {owner} has {prompts} prompts: {fault}.")

    def values(self, name: str, default: Any) -> list[Any] | None:
        """Each row's value, or None if no row has its own."""
        if all(row.get(name) is None for row in self.rows):
            return None
        return [default if row.get(name) is None else row[name] for row in self.rows]


def thinking_rows(options: Mapping[str, Any], per_row: PerRow) -> list[bool]:
    """For each row, or once for all: whether it has a thinking option."""
    is_common = "thinking_budget" in options or "thinking_tags" in options
    return [is_common or row.get("thinking_budget") is not None for row in per_row.rows] or [is_common]


def answer_forms(options: Mapping[str, Any], per_row: PerRow) -> list[tuple[str, Any] | None]:
    """For each row, or once for all: the name and value of its `choices` or grammar, or else the call's."""

    def form_of(entries: Mapping[str, Any], owner: str) -> tuple[str, Any] | None:
        forms = [(name, entries[name]) for name in ("choices", *GRAMMARS) if entries.get(name) is not None]
        if len(forms) > 1:
            raise ValueError(
                f"Cannot use `{forms[0][0]}`: {owner} also has `{forms[1][0]}`, and an answer has one form."
            )
        return forms[0] if forms else None

    common = form_of(options, "the call")
    return [form_of(row, "that entry of `per_row`") or common for row in per_row.rows] or [common]
