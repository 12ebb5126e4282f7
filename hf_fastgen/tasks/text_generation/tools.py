"""`tools` in a pipeline. They always reach the chat template, and `generate` only together with a `tool_choice`."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from transformers import Pipeline, TextGenerationPipeline

from hf_fastgen.options.tools import schemas_of
from hf_fastgen.tasks.text_generation.settings import is_set, setting
from hf_fastgen.text.calls.reply import Reply


def _takes_tools(stage: Callable) -> bool:
    """transformers 4 has no such keyword, and 5.17 has it for the prompt alone."""
    return "tools" in inspect.signature(stage).parameters


def with_tools(pipeline: Pipeline, params: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], ...]:
    """The three stages' parameters. The pipeline keeps `tools` from the second, which may need them."""
    if not isinstance(pipeline, TextGenerationPipeline) or (tools := params[0].get("tools")) is None:
        return params
    if not any(is_set(pipeline, params[1], name) for name in ("tool_choice", "per_row")):
        return params
    return params[0], {**params[1], "tools": tools}, params[2]


def for_template(pipeline: Pipeline, given: Any, params: dict[str, Any], tools: Any) -> dict[str, Any]:
    """The parameters of `preprocess` for a prompt that has these tools."""
    if tools is None or not (isinstance(pipeline, TextGenerationPipeline) and hasattr(given, "messages")):
        return params
    schemas = schemas_of(tools) or None
    if _takes_tools(TextGenerationPipeline.preprocess):
        return params if tools is params.get("tools") else {**params, "tools": schemas}
    return {**params, "tokenizer_encode_kwargs": {**params.get("tokenizer_encode_kwargs", {}), "tools": schemas}}


def for_generate(pipeline: Pipeline, params: Mapping[str, Any]) -> Mapping[str, Any]:
    """The parameters of `forward`, with tools for only those rows that have a `tool_choice`."""
    if is_set(pipeline, params, "tool_choice"):
        return params
    changes: dict[str, Any] = {}
    if (common := setting(pipeline, params, "tools")) is not None:
        changes["tools"] = None

    def entry_for(row: Mapping[str, Any]) -> dict[str, Any]:
        tools = common if row.get("tools") is None else row["tools"]
        return {**row, "tools": None if row.get("tool_choice") is None else tools}

    if params.get("per_row") is not None:
        changes["per_row"] = [entry_for(row or {}) for row in params["per_row"]]
    return {**params, **changes}


def postprocessed(pipeline: Pipeline, outputs: Any, params: dict[str, Any], tools: Any, are_held: bool) -> Any:
    """The pipeline's `postprocess`, in which a tokenizer with a response template parses the reply."""
    if tools and isinstance(pipeline, TextGenerationPipeline) and _takes_tools(pipeline.postprocess):
        params = {**params, "tools": schemas_of(tools)}
    try:
        return pipeline.postprocess(outputs, **params)
    except ValueError:
        if not (are_held and getattr(pipeline.tokenizer, "response_template", None)):
            raise
    # Such a parser fails on some valid calls, such as one with a closing tag in a string. Ours has read them.
    pipeline = copy.copy(pipeline)
    pipeline.tokenizer = copy.copy(pipeline.tokenizer)
    pipeline.tokenizer.response_template = None
    return pipeline.postprocess(outputs, **params)


def put_in_chat(result: dict[str, Any], prompt: Any, reply: Reply) -> None:
    """In a chat that is returned, the calls take the place of their text, so that the chat can go on."""
    chat = result.get("generated_text")
    if not (isinstance(chat, list) and hasattr(prompt, "messages")):
        return
    if not reply.tool_calls:
        if reply.invalid_tool_calls:  # which a response template takes for good ones
            chat[-1] = {key: value for key, value in chat[-1].items() if key != "tool_calls"}
        elif reply.message and len(chat) > len(prompt.messages):
            chat[-1] = {**chat[-1], "content": "", **reply.message}
        return
    message = {**chat[-1], "tool_calls": reply.message["tool_calls"]}
    if len(chat) == len(prompt.messages):  # the last message went on
        message["content"] = (prompt.messages[-1]["content"].removesuffix(reply.resumed) + reply.content).rstrip()
    elif "tool_calls" in chat[-1]:  # a response template has found them, and has taken the thought out of the content
        message["content"] = reply.answer.strip()
    else:
        message |= {"content": "", **reply.message}
    chat[-1] = message
