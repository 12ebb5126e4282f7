"""What the hooks know about the `generate` call that they are in."""

from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from hf_fastgen.planning.known_code import Modules, foreign_code, modules_of
from hf_fastgen.utils import compat
from hf_fastgen.utils.options import Level, PerRow, Settings, entries_of

HOOK_MARK = "_is_hf_fastgen_hook"


class Defaults:
    """Set by `install`."""

    level: Level | None = None
    speed: dict[str, Any] = {}  # the options that were given


@dataclass
class Prompts:
    """Some of a pipeline's prompts, which one call serves."""

    places: list[int]  # in the pipeline's whole list
    seeds: dict[Any, int]  # what each `torch.Generator` has given for that list
    record: Any = None  # the loop leaves it here


@dataclass(frozen=True)
class CallMode:
    """Why `explain`, `stream` or a pipeline makes a call."""

    is_dry_run: bool = False
    listener: Any = None
    prompts: Prompts | None = None


@dataclass(eq=False)
class Call:
    model: PreTrainedModel
    arguments: dict[str, Any]  # of `generate`, by name
    mode: CallMode
    # Each part of the work, with why it takes stock's path, or None where it takes ours.
    paths: dict[str, str | None] = field(default_factory=dict)
    # The hooks fill in the rest, in this order.
    given_max_length: int | None = None  # before `generate` adds the prompt's length to it
    processor_arguments: dict[str, Any] = field(default_factory=dict)
    per_row: PerRow = PerRow([])
    loop_fallback: str | None = "the model builds its processors itself"
    settings: Settings = Settings(False, {})
    lookup_tokens: int | None = None  # `prompt_lookup_num_tokens`, where our drafts stand in for it
    media: dict[str, Any] | None = None  # encoded images and audio, before `generate` repeats them
    exits: ExitStack = field(default_factory=ExitStack)  # unwound when `generate` ends
    tokens_fed: int = 0
    stock_tokens: int = 0

    @cached_property
    def modules(self) -> Modules:
        return modules_of(self.model)

    @cached_property
    def foreign_code(self) -> str | None:
        return foreign_code(self.modules)

    @property
    def has_own_cache(self) -> bool:
        return any(self.arguments.get(name) is not None for name in compat.CACHE_NAMES)

    def speed_option(self, name: str) -> Any:
        return self.settings.options.get(name, Defaults.speed.get(name))


class DryRunEnded(BaseException):
    """Leaves `generate` once its plan is known. Not an `Exception`, so that no wrapper takes it for a failure."""

    def __init__(self, call: Call) -> None:
        self.call = call


CURRENT: ContextVar[Call | None] = ContextVar("hf_fastgen_call", default=None)
CALL_MODE: ContextVar[CallMode | None] = ContextVar("hf_fastgen_purpose", default=None)
RUNNING: set[Call] = set()  # in any thread


def call_on(model: PreTrainedModel) -> Call | None:
    """None if the model's own `generate` goes around `GenerationMixin.generate`."""
    call = CURRENT.get()
    return call if call is not None and call.model is model else None


def settings_of(prepared_config: GenerationConfig) -> Settings:
    """The settings that the config hook wrote into a call's config."""
    return Settings.resolve(Defaults.level, entries_of(prepared_config)) or Settings(False, {})
