"""What the hooks know about the `generate` call that they are in."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from hf_fastgen.options import Level, Settings, entries_of


class Defaults:
    level: Level | None = None  # set by `install`


@dataclass
class Call:
    model: Any
    arguments: dict[str, Any]  # of `generate`, by name
    is_dry_run: bool = False
    # Each part of the work, with why it takes stock's path, or None where it takes ours.
    paths: dict[str, str | None] = field(default_factory=dict)


class DryRunEnded(BaseException):
    """Leaves `generate` once its plan is known. Not an `Exception`, so that no wrapper takes it for a failure."""

    def __init__(self, call: Call) -> None:
        self.call = call


CURRENT: ContextVar[Call | None] = ContextVar("hf_fastgen_call", default=None)
IS_EXPLAINING: ContextVar[bool] = ContextVar("hf_fastgen_is_explaining", default=False)


def call_on(model: Any) -> Call | None:
    """None if the model's own `generate` goes around `GenerationMixin.generate`."""
    call = CURRENT.get()
    return call if call is not None and call.model is model else None


def settings_of(prepared_config: Any) -> Settings:
    """The settings that the config hook wrote into a call's config."""
    return Settings.resolve(Defaults.level, entries_of(prepared_config)) or Settings(False, {})
