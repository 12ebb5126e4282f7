"""What the hooks know about the `generate` call that they are in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from hf_fastgen.options.declarations import is_on
from hf_fastgen.options.per_row import PerRow
from hf_fastgen.options.settings import Level, Settings, entries_of
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.planning.model.known_code import foreign_code
from hf_fastgen.runtime.kernels.matmul import Products
from hf_fastgen.runtime.runner.feeding import Tally
from hf_fastgen.utils import compat
from hf_fastgen.utils.adapters import RowAdapters
from hf_fastgen.utils.reason import Paths, Reason

HOOK_MARK = "_is_hf_fastgen_hook"
ASSISTANT = "assistant_model"  # the argument, and its path


class Defaults:
    """The level and the speed options that `install` has set."""

    level: Level | None = None
    speed: dict[str, Any] = {}  # the options that were given


@dataclass(frozen=True, eq=False)
class Installed:
    """The `Defaults` of one moment. A call keeps those that it started with."""

    level: Level | None
    speed: dict[str, Any]


HELD: ContextVar[Installed | None] = ContextVar("hf_fastgen_defaults", default=None)


def installed() -> Installed:
    """The defaults of the running call, or else the present ones."""
    return HELD.get() or Installed(Defaults.level, Defaults.speed)


@dataclass
class Prompts:
    """Some of a pipeline's prompts, which one call serves."""

    list_indices: list[int]  # in the pipeline's whole list
    seeds: dict[Any, int]  # what each `torch.Generator` has given for that list
    are_separate: bool = False  # each has to get the bits that it gets alone
    has_company: bool = False  # other prompts of the list are running, and will share its passes
    record: Any = None  # the loop leaves it here
    wants_reasons: bool = False
    finish_reasons: list[str] | None = None  # after one of stock's loops, which leave no record
    replies: list[Any] = field(default_factory=list)  # likewise: their tool calls


@dataclass
class Handover:
    """Where `prepare` takes a call. Only the first call counts, and it has no job if stock's loop would run it."""

    call: "Call | None" = None
    job: Any = None


@dataclass(frozen=True)
class CallMode:
    """What `prepare`, `stream` or a pipeline tells a call, past any wrapper around `generate`."""

    handover: Handover | None = None
    listener: Any = None  # of a stream
    prompts: Prompts | None = None
    tokenizer: Any = None  # of the pipeline that makes the call
    late_calls: Iterator[int] = field(default_factory=count)  # counts those that are made when it is over

    @property
    def is_over(self) -> bool:
        """Whether `prepare` has its call, or the reader of a stream has gone."""
        if self.handover is not None:
            return self.handover.call is not None
        return self.listener is not None and self.listener.is_closed


@dataclass(eq=False)
class Call:
    model: PreTrainedModel
    arguments: dict[str, Any]  # of `generate`, by name
    mode: CallMode
    defaults: Installed = field(default_factory=installed)
    paths: Paths = field(default_factory=dict)
    is_outermost: bool = True  # and not made within another call, as an assistant's is
    # The hooks fill in the rest, in this order.
    given_max_length: int | None = None  # before `generate` adds the prompt's length to it
    allows_rounding: bool = False  # its passes may round otherwise than stock's, and by the calls that share them
    products: Products | None = None  # what `fast_matmul` may do
    processor_arguments: dict[str, Any] = field(default_factory=dict)
    processors: list = field(default_factory=list)
    per_row: PerRow = PerRow([])
    against_loop: Reason | None = Reason("the model builds its processors itself")
    criteria: list = field(default_factory=list)
    settings: Settings = Settings(False, {})
    lookup_tokens: int | None = None  # `prompt_lookup_num_tokens`, where our drafts stand in for it
    takes_assistant: bool = False  # our loop stands in for stock's assisted generation
    assistant: "Call | None" = None  # of the assistant's own passes, where it is to make drafts
    media: dict[str, Any] | None = None  # encoded images and audio, before `generate` repeats them
    has_job: bool = False  # one of our loops serves it
    is_handed_over: bool = False  # to `prepare`, so that it outlives `generate`
    exits: ExitStack = field(default_factory=ExitStack)  # unwound when its work ends
    tally: Tally = field(default_factory=Tally)

    @cached_property
    def facts(self) -> ModelFacts:
        return ModelFacts(self.model)

    @cached_property
    def foreign_code(self) -> Reason | None:
        follows_adapters = bool(self.adapters.hooks) and not self.model.config.is_encoder_decoder
        return foreign_code(self.facts.named_modules, follows_adapters)

    @cached_property
    def adapters(self) -> RowAdapters:
        return RowAdapters.of(self.facts.modules)

    @property
    def inputs(self) -> list[Any]:
        """The tensors among the arguments that have a row for each input, the prompt first."""
        names = "inputs", "input_ids", self.model.main_input_name, "inputs_embeds", "attention_mask"
        return [self.arguments[name] for name in names if torch.is_tensor(self.arguments.get(name))]

    @property
    def has_custom_cache(self) -> bool:
        return any(self.arguments.get(name) is not None for name in compat.CACHE_NAMES)

    @property
    def samples_freely(self) -> bool:
        """Whether it allows other rounding only because nobody could tell."""
        return self.allows_rounding and self.speed_option("exact") is None

    def require(self, path: str, reason: Reason | None) -> None:
        """A path that the call asks for by name must be open."""
        if reason and is_on(path, self.settings.options.get(path)):
            raise ValueError(f"Cannot use `{path}`: {reason}.")

    def speed_option(self, name: str) -> Any:
        """The call's own value, or else that of `install`."""
        return self.settings.options.get(name, self.defaults.speed.get(name))

    def why_off(self, name: str) -> Reason | None:
        """The reason against a path that its own option has turned off."""
        return Reason(f"`{name}` is False", f"Leave out `{name}=False`.") if self.speed_option(name) is False else None


CURRENT: ContextVar[Call | None] = ContextVar("hf_fastgen_call", default=None)
CALL_MODE: ContextVar[CallMode | None] = ContextVar("hf_fastgen_purpose", default=None)


def call_mode() -> CallMode:
    return CALL_MODE.get() or CallMode()


@contextmanager
def mode_with(**changes: Any) -> Iterator[None]:
    token = CALL_MODE.set(replace(call_mode(), **changes))
    try:
        yield
    finally:
        CALL_MODE.reset(token)


def call_on(model: PreTrainedModel) -> Call | None:
    """The running call, unless the model's own `generate` has gone around `GenerationMixin.generate`."""
    call = CURRENT.get()
    return call if call is not None and call.model is model else None


def settings_of(prepared_config: GenerationConfig) -> Settings:
    """The settings that the config hook wrote into a call's config."""
    return Settings.resolve(installed().level, entries_of(prepared_config)) or Settings(False, {})
