"""Workloads on whole `generate` calls."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import TopKLogitsWarper, TopPLogitsWarper

import hf_fastgen
from bench import ctranslate
from bench.context import Context
from bench.measure import FLOAT32, NO_REPLAY, Target, Workload, by_make
from bench.rounding import batch_agreement, in_float32, is_half

NO_SLOWER = Target(at_least=0.97, precision="any")  # the rest is noise
NO_BIGGER = Target(at_least=1, memory=True)
AHEAD = Target("CTranslate2", at_least=by_make(1, 1 / 1.2))
AHEAD_ON_ANY_CPU = Target("CTranslate2", at_least=1)
REPLAY_GAINS = Target(NO_REPLAY, at_least=1.25)
NEAR_FLOAT32 = Target("fast", FLOAT32, at_most=1.15, precision="half")
GPT2, T5, SMOL = "distilbert/distilgpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate_with(model: Any, **options: Any) -> dict[str, Callable[[], Any]]:
    """Stock runs with no hook attached."""

    def fast(**speed: Any) -> Any:
        with hf_fastgen.install(**speed):
            return model.generate(**options)

    return {"stock": lambda: model.generate(**options), "fast": fast}


def float32_variant(model: Any, **options: Any) -> dict[str, Callable[[], Any]]:
    """Our side on a float32 copy of a half-precision model."""
    return {FLOAT32: generate_with(in_float32(model), **options)["fast"]} if is_half(model) else {}


def generate_batch(model: Any, prompts: list[list[int]], **options: Any) -> dict[str, Callable[[], Any]]:
    """Stock's continuous batching, as a peer."""
    if not hasattr(transformers, "ContinuousBatchingConfig"):
        return {}
    ends = {name: getattr(model.generation_config, name) for name in ("eos_token_id", "pad_token_id")}
    config = transformers.GenerationConfig(**options, **ends, do_sample=False)

    def run() -> Any:
        # Its default takes most of the free memory. This is about as much as our largest batch.
        memory = transformers.ContinuousBatchingConfig(num_blocks=768, block_size=32, max_batch_tokens=512)
        outputs = model.generate_batch(prompts, config, continuous_batching_config=memory, progress_bar=False)
        if len(outputs) != len(prompts) or not all(output.generated_tokens for output in outputs.values()):
            raise RuntimeError("`generate_batch` left a prompt unanswered.")

    return {"generate_batch": run}


def one_row(context: Context, **options: Any) -> Workload:
    model, tokenizer = context.load(GPT2)
    variants = generate_with(model, **context.articles(tokenizer, 1, 16), max_new_tokens=32, **options)
    return Workload(variants, torch.equal, [Target(at_least=by_make(1.6, 1)), NO_BIGGER])


def _translation(context: Context) -> tuple[Any, dict[str, Any]]:
    model, tokenizer = context.load(T5)
    texts = [f"translate English to German: {sentence}" for sentence in context.sentences(32)]
    return model, {**tokenizer(texts, padding=True, return_tensors="pt").to(context.device), "max_new_tokens": 128}


def ragged(context: Context) -> Workload:
    model, options = _translation(context)
    variants = generate_with(model, **options) | ctranslate.variant(context, T5, options)
    targets = [Target(at_least=by_make(3.3, 2)), AHEAD_ON_ANY_CPU, REPLAY_GAINS]
    return Workload(variants, batch_agreement(model, options), targets)


def best_of_16(context: Context) -> Workload:
    model, tokenizer = context.load("HuggingFaceTB/SmolLM2-135M")
    options = {**context.articles(tokenizer, 1, 512), "do_sample": True, "top_p": 0.9, "num_return_sequences": 16}
    options.update(max_new_tokens=32, min_new_tokens=32)
    top_k, top_p = (75, 0.95) if is_half(model) else (50, 0.9001)  # rounding moves the nucleus's edge

    def agree(stock: torch.Tensor, fast: torch.Tensor) -> bool:
        """The draws differ, so every token of our first two samples has to lie in stock's nucleus."""
        with torch.no_grad():
            logits = in_float32(model)(fast[:2, :-1], logits_to_keep=32).logits.flatten(0, 1)
        logits[:, tokenizer.eos_token_id] = -torch.inf
        allowed = TopPLogitsWarper(top_p)(fast, TopKLogitsWarper(top_k)(fast, logits)).isfinite()
        return stock.shape == fast.shape and bool(allowed.gather(1, fast[:2, -32:].reshape(-1, 1)).all())

    variants = generate_with(model, **options) | float32_variant(model, **options)
    return Workload(variants, agree, [Target(at_least=by_make(11, 3.5)), NEAR_FLOAT32])


def beams(context: Context, name: str, shape: tuple[int, int, int, int], targets: list[Target]) -> Workload:
    """`shape` is the number of articles, their length, the beams and the new tokens."""
    count, length, num_beams, tokens = shape
    model, tokenizer = context.load(name)
    options = {**context.articles(tokenizer, count, length), "max_new_tokens": tokens, "min_new_tokens": tokens}
    options["num_beams"] = num_beams
    variants = generate_with(model, **options)
    if tokens <= 64:
        variants |= ctranslate.variant(context, name, options)
    return Workload(variants, batch_agreement(model, options), targets)


def beam_translate(context: Context) -> Workload:
    model, options = _translation(context)
    options["num_beams"] = 4
    variants = generate_with(model, **options) | ctranslate.variant(context, T5, options)
    targets = [Target(at_least=by_make(3.9, 2.7)), AHEAD_ON_ANY_CPU, REPLAY_GAINS]
    return Workload(variants, batch_agreement(model, options), targets)


def beam_groups(context: Context) -> Workload:
    """Stock has no groups, so it runs plain beams."""
    model, tokenizer = context.load(GPT2)
    options = {**context.articles(tokenizer, 4, 64), "num_beams": 8, "max_new_tokens": 32, "min_new_tokens": 32}
    plain, groups = (
        generate_with(model, **options),
        generate_with(model, **options, num_beam_groups=4, diversity_penalty=1.0),
    )
    variants = {"stock": plain["stock"], "fast": lambda: groups["fast"](), "plain beams": plain["fast"]}
    return Workload(
        variants, lambda stock, fast: stock.shape == fast.shape, [Target("fast", "plain beams", at_most=1.2)]
    )


WORKLOADS = {
    "one-row": one_row,
    "one-word": lambda context: one_row(context, bad_words_ids=[[968, 1971]]),
    "ragged": ragged,
    "best-of-16": best_of_16,
    "beam-prompt": lambda context: beams(
        context, GPT2, (2, 512, 8, 32), [Target(at_least=by_make(7, 5.3)), AHEAD, Target(at_least=4, memory=True)]
    ),
    "beam-summary": lambda context: beams(
        context, "facebook/bart-large-cnn", (4, 512, 4, 56), [Target(at_least=by_make(4.3, 2.4)), AHEAD_ON_ANY_CPU]
    ),
    "beam-translate": beam_translate,
    "beam-groups": beam_groups,
    "beam-short": lambda context: beams(context, GPT2, (4, 16, 4, 64), [Target(at_least=1.1), AHEAD, NO_BIGGER]),
    "beam-long": lambda context: beams(context, GPT2, (4, 16, 4, 512), [Target(at_least=1.1), NO_BIGGER]),
}
