"""Workloads on grammars and on the samplers from llama.cpp. Stock has neither, so it runs free."""

import importlib.util
import json
from collections.abc import Callable
from typing import Any

import regex
import torch

from bench.context import Context
from bench.generation import SMOL, generate_with
from bench.measure import Figure, Target, Workload, peak_bytes
from bench.rounding import is_half

ROWS, NEW_TOKENS = 8, 48
_STORY = {
    "type": "object",
    "properties": {
        "topic": {"type": "string", "maxLength": 30},
        "year": {"type": "integer", "minimum": 0, "maximum": 3000},
    },
    "required": ["topic", "year"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": _STORY, "minItems": 8}  # too long to end, so all variants make the same steps
_FIRST_STORY = r'\[\{"topic": ?"([^"\\]|\\.)*", ?"year": ?(0|[1-9]\d{0,3})\},'


def _xgrammar(model: Any, tokenizer: Any, options: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    """Its processor in stock's loop and in ours, if it is installed. Each instance serves one call."""
    if importlib.util.find_spec("xgrammar") is None:
        return {}
    import xgrammar
    from xgrammar.contrib.hf import LogitsProcessor

    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=model.config.vocab_size)
    compiled = xgrammar.GrammarCompiler(info).compile_json_schema(json.dumps(SCHEMA), any_whitespace=False)

    def run(loop: str) -> torch.Tensor:
        return generate_with(model, **options, logits_processor=[LogitsProcessor(compiled)])[loop]()

    return {"xgrammar": lambda: run("stock"), "xgrammar, ours": lambda: run("fast")}


def _setting(context: Context) -> tuple[Any, Any, dict[str, Any]]:
    model, tokenizer = context.load(SMOL)
    options = {**context.articles(tokenizer, ROWS, 32), "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    return model, tokenizer, options


def json_schema(context: Context) -> Workload:
    """Drafts are off in the two variants that the target compares, since their texts repeat to different degrees."""
    model, tokenizer, options = _setting(context)
    ours = {**options, "speculate": False}
    variants = {
        "stock": generate_with(model, **options)["stock"],
        "fast": lambda: generate_with(model, **ours, json_schema=SCHEMA, tokenizer=tokenizer)["fast"](),
        "free": generate_with(model, **ours)["fast"],
        **_xgrammar(model, tokenizer, options),
    }

    def agree(stock: torch.Tensor, fast: torch.Tensor) -> bool:
        """Each row is cut short, and begins as the schema says."""
        texts = tokenizer.batch_decode(fast[:, -NEW_TOKENS:])
        return stock.shape == fast.shape and all(regex.match(_FIRST_STORY, text, partial=True) for text in texts)

    return Workload(variants, agree, [Target("fast", "free", at_most=1.1), Target("xgrammar", at_least=1)])


def samplers(context: Context) -> Workload:
    model, tokenizer, options = _setting(context)
    options |= {"do_sample": True, "top_p": 0.95}
    ours = {**options, "seed": 0, "speculate": False}
    controls = {"top_n_sigma": 1.5, "xtc_probability": 0.5, "dry_multiplier": 0.8, "tokenizer": tokenizer}
    variants = {
        "stock": generate_with(model, **options)["stock"],
        "fast": lambda: generate_with(model, **ours, **controls)["fast"](),
        "none": generate_with(model, **ours)["fast"],
    }
    return Workload(
        variants,
        lambda stock, fast: stock.shape == fast.shape and not torch.equal(fast, variants["none"]()),
        [Target("fast", "none", at_most=1.05)],
    )


def prompt_logprobs(context: Context) -> Workload:
    """In stock's place, one forward pass with all its logits."""
    model, tokenizer = context.load(SMOL)
    inputs = context.articles(tokenizer, 1, 4096)
    options = {**inputs, "max_new_tokens": 1, "return_dict_in_generate": True}

    @torch.no_grad()
    def stock() -> torch.Tensor:
        return model(**inputs).logits[:, :-1].log_softmax(2).gather(2, inputs.input_ids[:, 1:, None])[..., 0]

    def agree(expected: torch.Tensor, found: torch.Tensor) -> bool:
        if is_half(model):
            return bool((expected - found).abs().mean() < 0.1)
        return torch.allclose(expected, found, atol=1e-3)

    ours, without = (generate_with(model, **options, prompt_logprobs=flag)["fast"] for flag in (True, None))
    peaks = [peak_bytes(call, context.device) or 0 for call in (ours, without)]
    return Workload(
        {"stock": stock, "fast": lambda: ours().prompt_logprobs[:, 1:]},
        agree,
        figures=[Figure("MB more than a call without it", (peaks[0] - peaks[1]) / 1e6, at_most=200)],
    )


WORKLOADS = {"json-schema": json_schema, "samplers": samplers, "prompt-logprobs": prompt_logprobs}
