"""`install` and `uninstall`: the only code that patches transformers."""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from transformers import AttentionInterface, GenerationMixin, Pipeline, TextGenerationPipeline
from transformers.pipelines import PIPELINE_REGISTRY

from hf_fastgen.cache.prefix_cache import PrefixCache
from hf_fastgen.fill_mask.pipeline import FastFillMaskPipeline
from hf_fastgen.integration import hooks, pipelines
from hf_fastgen.kernels import matmul
from hf_fastgen.planning.call import HOOK_MARK, RUNNING, Defaults
from hf_fastgen.utils import compat
from hf_fastgen.utils.options import Level, check, check_level


@dataclass
class _Patch:
    """Patches go on classes: the decoding method is looked up on the type, and PEFT passes an instance's by."""

    owner: Any
    name: str
    hook: Callable
    parameters: str  # what the function has to take first, after `self`
    wrapper: Any = None
    stock: Any = None

    def check(self) -> None:
        stock = getattr(self.owner, self.name, None)
        expected = self.parameters.split()
        found = list(inspect.signature(stock).parameters)[1:] if callable(stock) else None
        if found is None or found[: len(expected)] != expected:
            change = "is missing" if found is None else f"takes {found}, where {expected} is expected"
            raise RuntimeError(
                f"hf_fastgen cannot attach to transformers {compat.installed_version()}: "
                f"`{self.owner.__name__}.{self.name}` {change}. Nothing was patched. Upgrade hf_fastgen, or install "
                f"transformers {compat.OLDEST_TESTED} to {compat.NEWEST_TESTED}."
            )

    def apply(self) -> None:
        if self.wrapper is None:
            self.stock = getattr(self.owner, self.name)
            self.wrapper = _wrapped(self.stock, self.hook)
            setattr(self.wrapper, HOOK_MARK, True)
            setattr(self.owner, self.name, self.wrapper)

    def revert(self) -> None:
        # Under somebody else's later patch ours has to stay, and then passes every call through.
        if self.wrapper is not None and getattr(self.owner, self.name) is self.wrapper:
            setattr(self.owner, self.name, self.stock)
            self.wrapper = None


def _wrapped(stock: Any, hook: Callable) -> Callable:
    """`hook` around `stock`, inside a copy of its `deprecate_kwarg`, whose warning names the frame that calls it."""
    if getattr(stock, "__globals__", {}).get("__name__") != "transformers.utils.deprecation":
        return functools.wraps(stock)(lambda *args, **kwargs: hook(stock, *args, **kwargs))
    inner = types.CellType(_wrapped(stock.__wrapped__, hook))
    cells = tuple(inner if cell.cell_contents is stock.__wrapped__ else cell for cell in stock.__closure__)
    return functools.wraps(stock)(types.FunctionType(stock.__code__, stock.__globals__, closure=cells))


class _Kernels:
    """The registered attention functions, as attributes. A model's own choice is in its config, which threads share."""

    __name__ = "AttentionInterface"

    def __getattr__(self, name: str) -> Any:
        return AttentionInterface().get(name)

    def __setattr__(self, name: str, function: Callable) -> None:
        AttentionInterface.register(name, function)


_LOOP_PARAMETERS = "input_ids logits_processor stopping_criteria generation_config synced_gpus"
_PATCHES = [
    _Patch(GenerationMixin, "_sample", hooks.decode, _LOOP_PARAMETERS),
    _Patch(GenerationMixin, "_beam_search", hooks.decode, _LOOP_PARAMETERS),
    _Patch(
        GenerationMixin,
        compat.RUN_ENCODER,
        hooks.run_encoder,
        "inputs_tensor model_kwargs model_input_name generation_config",
    ),
    *(_Patch(GenerationMixin, name, hooks.encode_media, "inputs_tensor model_kwargs") for name in compat.ENCODE_MEDIA),
    _Patch(_Kernels(), "sdpa", hooks.sdpa, "query key value attention_mask"),
    _Patch(GenerationMixin, "generate", hooks.generate, "inputs generation_config"),
    _Patch(GenerationMixin, "_prepare_generation_config", hooks.prepare_config, "generation_config"),
    _Patch(
        GenerationMixin,
        "_get_logits_processor",
        hooks.get_logits_processor,
        "generation_config input_ids_seq_length encoder_input_ids prefix_allowed_tokens_fn logits_processor",
    ),
    _Patch(
        GenerationMixin,
        "_get_stopping_criteria",
        hooks.get_stopping_criteria,
        "generation_config stopping_criteria tokenizer",
    ),
    _Patch(GenerationMixin, "_merge_criteria_processor_list", hooks.merge_lists, "default_list custom_list"),
    _Patch(TextGenerationPipeline, "__call__", pipelines.call, "text_inputs"),
    _Patch(TextGenerationPipeline, "_forward", pipelines.forward, "model_inputs"),
    _Patch(Pipeline, "run_single", pipelines.run_single, "inputs preprocess_params forward_params postprocess_params"),
    _Patch(Pipeline, "get_iterator", pipelines.get_iterator, "inputs num_workers batch_size preprocess_params"),
]


class _State:
    lock = threading.RLock()
    is_permanent = False  # a `FastGenerationConfig` may be alive, and has to outlast `uninstall`
    streams = 0
    stock_fill_mask: dict[str, Any] | None = None


def is_attached() -> bool:
    return all(patch.wrapper is not None for patch in _PATCHES)


def attach(permanently: bool = False) -> None:
    """Attach the hooks, all or none. They change only the calls that ask for hf_fastgen."""
    with _State.lock:
        if not is_attached():
            for patch in _PATCHES:
                patch.check()
            if "impl" not in PIPELINE_REGISTRY.supported_tasks.get("fill-mask", {}):
                raise RuntimeError("hf_fastgen cannot find the fill-mask task in transformers. Nothing was patched.")
        compat.warn_if_untested(compat.installed_version())
        for patch in _PATCHES:
            patch.apply()
        _State.is_permanent |= permanently


def _detach_if_unused() -> None:
    # A call in another thread may depend on the attention hook. Hooks that stay for its sake change nothing else.
    if Defaults.level is None and not (_State.is_permanent or _State.streams or RUNNING):
        for patch in _PATCHES:
            patch.revert()


@contextlib.contextmanager
def attached() -> Iterator[None]:
    with _State.lock:
        attach()
        _State.streams += 1
    try:
        yield
    finally:
        with _State.lock:
            _State.streams -= 1
            _detach_if_unused()


def _set_default(level: Level | None, speed: dict[str, Any]) -> None:
    with _State.lock:
        if level is not None:
            attach()
        Defaults.level, Defaults.speed, matmul.Default.fast_matmul = level, speed, speed.get("fast_matmul")
        _detach_if_unused()
        # Not `register_pipeline`: that drops the default model, and saved pipelines would ask for remote code.
        tasks = PIPELINE_REGISTRY.supported_tasks
        if level and _State.stock_fill_mask is None:
            _State.stock_fill_mask = tasks["fill-mask"]
            tasks["fill-mask"] = {**tasks["fill-mask"], "impl": FastFillMaskPipeline}
        elif not level and _State.stock_fill_mask is not None:
            if tasks["fill-mask"]["impl"] is FastFillMaskPipeline:
                tasks["fill-mask"] = _State.stock_fill_mask
            _State.stock_fill_mask = None


@dataclass(frozen=True)
class _Installation:
    level_before: Level | None
    speed_before: dict[str, Any]

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        _set_default(self.level_before, self.speed_before)

    def __repr__(self) -> str:
        return "<hf_fastgen installed>"


def install(
    fastgen: Level = True,
    *,
    fast_matmul: bool | None = None,
    speculate: bool | None = None,
    replay: bool | Literal["graphs"] | None = None,
    exact: bool | None = None,
    prefix_cache: PrefixCache | int | float | str | None = None,
) -> _Installation:
    """Speed up every `generate` call and every new fill-mask pipeline in this process.

    `fastgen` is the level of the calls that name none, and the speed options are their defaults. `prefix_cache` may be
    a size. As a context manager, it restores the state before it on exit.
    """
    check_level(fastgen)
    if not (isinstance(prefix_cache, PrefixCache | None) or prefix_cache is False):
        prefix_cache = PrefixCache(prefix_cache)
    speed = {"fast_matmul": fast_matmul, "speculate": speculate, "prefix_cache": prefix_cache}
    speed |= {"replay": replay, "exact": exact}
    check(speed)
    with _State.lock:
        installation = _Installation(Defaults.level, Defaults.speed)
        _set_default(fastgen, speed)
    return installation


def uninstall() -> None:
    """Undo `install`. A `FastGenerationConfig`, and a pipeline that is already made, keep working."""
    _set_default(None, {})
