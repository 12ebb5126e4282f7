"""`install` and `uninstall`, and the list of what they patch in transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakKeyDictionary

from transformers import AttentionInterface, GenerationConfig, GenerationMixin, Pipeline, TextGenerationPipeline
from transformers.pipelines import PIPELINE_REGISTRY
from transformers.pipelines.base import ChunkPipeline

from hf_fastgen.api import hooks, pipeline_hooks
from hf_fastgen.api.patches import Patch, State, attach, detach_if_unused
from hf_fastgen.options.settings import Level, check, check_level
from hf_fastgen.planning.call import HELD, Defaults, Installed
from hf_fastgen.runtime.cache.native_attention import sdpa
from hf_fastgen.runtime.cache.prefix_cache import PrefixCache
from hf_fastgen.runtime.replay.store import forget_recordings
from hf_fastgen.tasks.fill_mask.pipeline import FastFillMaskPipeline
from hf_fastgen.utils import compat


class _Kernels:
    """The registered attention functions, as attributes. A model's own choice is in its config, which threads share."""

    __name__ = "AttentionInterface"

    def __getattr__(self, name: str) -> Any:
        return AttentionInterface().get(name)

    def __setattr__(self, name: str, function: Callable) -> None:
        AttentionInterface.register(name, function)


_LOOP_PARAMETERS = "input_ids logits_processor stopping_criteria generation_config synced_gpus"
State.patches = [
    Patch(GenerationMixin, "_sample", hooks.decode, _LOOP_PARAMETERS),
    Patch(GenerationMixin, "_beam_search", hooks.decode, _LOOP_PARAMETERS),
    Patch(
        GenerationMixin,
        compat.RUN_ENCODER,
        hooks.run_encoder,
        "inputs_tensor model_kwargs model_input_name generation_config",
    ),
    *(Patch(GenerationMixin, name, hooks.encode_media, "inputs_tensor model_kwargs") for name in compat.ENCODE_MEDIA),
    Patch(_Kernels(), "sdpa", sdpa, "query key value attention_mask"),
    Patch(GenerationMixin, "generate", hooks.generate, "inputs generation_config"),
    Patch(GenerationMixin, "_prepare_generation_config", hooks.prepare_config, "generation_config"),
    Patch(GenerationConfig, "get_generation_mode", hooks.generation_mode, "assistant_model"),
    Patch(
        GenerationMixin,
        "_validate_generation_mode",
        hooks.validate_mode,
        "generation_mode generation_config generation_mode_kwargs",
    ),
    Patch(
        GenerationMixin,
        "_get_logits_processor",
        hooks.get_logits_processor,
        "generation_config input_ids_seq_length encoder_input_ids prefix_allowed_tokens_fn logits_processor",
    ),
    Patch(
        GenerationMixin,
        "_get_stopping_criteria",
        hooks.get_stopping_criteria,
        "generation_config stopping_criteria tokenizer",
    ),
    Patch(GenerationMixin, "_merge_criteria_processor_list", hooks.merge_lists, "default_list custom_list"),
    Patch(TextGenerationPipeline, "__call__", pipeline_hooks.call, "text_inputs"),
    Patch(TextGenerationPipeline, "_forward", pipeline_hooks.forward, "model_inputs"),
    Patch(Pipeline, "forward", pipeline_hooks.forward, "model_inputs"),
    Patch(ChunkPipeline, "get_iterator", pipeline_hooks.get_chunk_iterator, "inputs num_workers batch_size"),
    Patch(
        Pipeline, "run_single", pipeline_hooks.run_single, "inputs preprocess_params forward_params postprocess_params"
    ),
    Patch(Pipeline, "get_iterator", pipeline_hooks.get_iterator, "inputs num_workers batch_size preprocess_params"),
]


class _State:
    stock_fill_mask: dict[str, Any] | None = None
    # In the order in which they began. One that is not used as a context manager is dropped at once.
    installations: "WeakKeyDictionary[_Installation, None]" = WeakKeyDictionary()


def _set_default(level: Level | None, speed: dict[str, Any]) -> None:
    with State.lock:
        if level is not None:
            attach()
        Defaults.level, Defaults.speed = level, speed
        State.set_within = HELD.get()
        detach_if_unused()
        # Not `register_pipeline`: that drops the default model, and saved pipelines would ask for remote code.
        tasks = PIPELINE_REGISTRY.supported_tasks
        if level and _State.stock_fill_mask is None:
            _State.stock_fill_mask = tasks["fill-mask"]
            tasks["fill-mask"] = {**tasks["fill-mask"], "impl": FastFillMaskPipeline}
        elif not level and _State.stock_fill_mask is not None:
            if tasks["fill-mask"]["impl"] is FastFillMaskPipeline:
                tasks["fill-mask"] = _State.stock_fill_mask
            _State.stock_fill_mask = None


@dataclass(eq=False)
class _Installation:
    before: Installed

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        with State.lock:
            order = list(_State.installations)
            later = order[order.index(self) + 1 :] if self in order else []
            _State.installations.pop(self, None)
            if later:  # that block stays in force, and will restore what this one would have
                later[0].before = self.before
            else:
                _set_default(self.before.level, self.before.speed)

    def __repr__(self) -> str:
        return "<hf_fastgen installed>"


def install(
    fastgen: Level = True,
    *,
    fast_matmul: bool | None = None,
    speculate: bool | None = None,
    replay: bool | Literal["graphs"] | None = None,
    exact: bool | None = None,
    share_passes: bool | None = None,
    prefix_cache: PrefixCache | int | float | str | None = None,
) -> _Installation:
    """Speed up every `generate` call and every new fill-mask pipeline in this process.

    `fastgen` is the level of the calls that name none, and the speed options are their defaults. `prefix_cache` may be
    a size. As a context manager, it restores the state before it on exit. Where blocks overlap, the newest that is
    still open holds.
    """
    check_level(fastgen)
    if not (isinstance(prefix_cache, PrefixCache | None) or prefix_cache is False):
        prefix_cache = PrefixCache(prefix_cache)
    speed: dict[str, Any] = {"fast_matmul": fast_matmul, "speculate": speculate, "prefix_cache": prefix_cache}
    speed |= {"replay": replay, "exact": exact, "share_passes": share_passes}
    check(speed)
    with State.lock:
        installation = _Installation(Installed(Defaults.level, Defaults.speed))
        _set_default(fastgen, speed)
        _State.installations[installation] = None
    return installation


def uninstall() -> None:
    """Undo `install`, and free the recordings. Our configs and the pipelines that are made keep working."""
    _set_default(None, {})
    forget_recordings()
