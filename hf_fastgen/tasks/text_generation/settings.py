"""What a pipeline's call will hand to `generate`."""

from collections.abc import Mapping
from typing import Any

from transformers import Pipeline, TextGenerationPipeline

from hf_fastgen.engine.preparation.configs import requested
from hf_fastgen.options.declarations import OPTIONS, is_on
from hf_fastgen.options.settings import entries_of


def setting(pipeline: Pipeline, keywords: Mapping[str, Any], name: str) -> Any:
    """The value that `generate` will get for an option, ours or stock's."""
    configs = (
        keywords.get("generation_config"),
        getattr(pipeline, "_generate_kwargs", {}).get("generation_config"),
        vars(pipeline).get("generation_config"),
        pipeline.model.generation_config,
    )
    entries = (entries_of(config) if name in OPTIONS else getattr(config, "__dict__", {}) for config in configs)
    sources = keywords, getattr(pipeline, "_generate_kwargs", {}), *entries
    return next((source[name] for source in sources if source.get(name) is not None), None)


def is_set(pipeline: Pipeline, keywords: Mapping[str, Any], name: str) -> bool:
    return is_on(name, setting(pipeline, keywords, name))


def require_text_generation(user: str, pipeline: Pipeline, args: tuple, kwargs: Mapping[str, Any]) -> None:
    if not isinstance(pipeline, TextGenerationPipeline):
        raise ValueError(f"`{user}` does not take a {type(pipeline).__name__}. Pass its model and encoded inputs.")
    if not args and "text_inputs" not in kwargs:
        raise ValueError(f"`{user}` needs the pipeline's input, as in `{user}(pipeline, prompts)`.")


def is_requested(pipeline: Pipeline, params: Mapping[str, Any]) -> bool:
    """Whether `install`, a config or a keyword asks for hf_fastgen in a call with those parameters."""
    keywords = {**getattr(pipeline, "_generate_kwargs", {}), **pipeline._forward_params, **params}
    keywords.pop("per_row", None)  # each entry is checked in its prompt's turn
    keywords.pop("skip_special_tokens", None)  # the pipeline has a keyword of that name
    config = keywords.get("generation_config") or vars(pipeline).get("generation_config")
    return requested(pipeline.model, config, keywords)[0] is not None
