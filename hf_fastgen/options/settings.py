"""What holds for one call: the `fastgen` level and the options, from keywords and configs."""

import operator
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from transformers import GenerationConfig

from hf_fastgen.options.declarations import OPTIONS, ROW_OPTIONS

Level = bool | Literal["processors"]

LEVEL = "fastgen"
# Marks a config as ours. Without a mark, an entry such as `seed` in a checkpoint's config stays as dead as in stock.
FORMAT, CURRENT_FORMAT = "fastgen_format", 1
# The prompts' length, on a call's own config: `generate` tells it to the builder of processors, and not of criteria.
PROMPT_END = "_fastgen_prompt_length"
# In the same way: the tokenizer's EOS, where it ends some rows' answers and is no EOS of the call.
TURN_END = "_fastgen_turn_end"


@dataclass(frozen=True, eq=False)
class Shared:
    """Carries a value through the deep copies and JSON dumps that transformers makes of a call's config."""

    value: Any

    def __deepcopy__(self, memo: dict) -> "Shared":
        return self

    def __reduce__(self) -> tuple:
        return operator.getitem, ([self.value], 0)  # a pickle holds the plain value, and names nothing private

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
        option.check(unshared(entries.get(name)))
    for row, overrides in enumerate(unshared(entries.get("per_row")) or ()):
        if not isinstance(overrides, Mapping | None):
            raise ValueError(f"Row {row} of `per_row` has to be a dict, but is {reprlib.repr(overrides)}.")
        for name, value in (overrides or {}).items():
            if name not in ROW_OPTIONS:
                raise ValueError(
                    f"Row {row} of `per_row` has the unknown key {name!r}. Known: {', '.join(ROW_OPTIONS)}."
                )
            ROW_OPTIONS[name].values.check(f"per_row[{row}][{name!r}]", value)


def entries_of(config: GenerationConfig) -> dict[str, Any]:
    """Our entries that are set in a generation config. Empty unless the config is marked as ours."""
    entries = getattr(config, "__dict__", {})
    if entries.get(FORMAT) is None and entries.get(LEVEL) is None:
        return {}
    return {name: unshared(entries[name]) for name in (FORMAT, LEVEL, *OPTIONS) if entries.get(name) is not None}


@dataclass(frozen=True)
class Settings:
    """The level and the options of one call."""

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
