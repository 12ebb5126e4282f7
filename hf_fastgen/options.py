"""The `fastgen` level and each new option: declared, checked and resolved once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

Level = bool | Literal["processors"]

LEVEL = "fastgen"
# Marks a config as ours. Without a mark, an entry such as `seed` in a checkpoint's config stays as dead as in stock.
FORMAT, CURRENT_FORMAT = "fastgen_format", 1


@dataclass(frozen=True)
class Option:
    expected: str
    is_valid: Callable[[Any], bool]


OPTIONS: dict[str, Option] = {}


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
        if (value := unshared(entries.get(name))) is not None and not option.is_valid(value):
            raise ValueError(f"`{name}` has to be {option.expected}, but is {value!r}.")


def entries_of(config: Any) -> dict[str, Any]:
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
