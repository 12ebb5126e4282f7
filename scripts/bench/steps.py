"""Workloads on single processors and criteria."""

import itertools
import random
from dataclasses import replace
from typing import Any

import torch
import transformers

import hf_fastgen
from bench.context import Context
from bench.generation import GPT2, generate_with
from bench.measure import Target, Workload
from hf_fastgen.controls.sampling.sampler import Sampler

VOCABULARY = 50_257


def banned_sequences(count: int) -> list[list[int]]:
    generator = random.Random(count)
    return [[generator.randrange(VOCABULARY - 1) for _ in range(generator.randint(1, 5))] for _ in range(count)]


def real_step(context: Context) -> tuple[torch.Tensor, torch.Tensor]:
    """32 rows of 32 tokens, and distilgpt2's logits for the next one. Or random ones, as wide as Llama 3's."""
    if context.has_random_weights:
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(VOCABULARY, (32, 32), generator=generator)
        return ids.to(context.device), 3 * torch.randn(32, 128_256, generator=generator).to(context.device)
    # Processors get float32 scores, whatever the model is in.
    model, tokenizer = replace(context, dtype=torch.float32).load(GPT2)
    ids = context.articles(tokenizer, 1, 1024).input_ids.view(32, 32)
    with torch.no_grad():
        return ids, model(ids, logits_to_keep=1).logits[:, -1].clone()


def ban_step(context: Context) -> Workload:
    ids, scores = real_step(context)

    def step(kind: type, count: int) -> Any:
        processor = kind(banned_sequences(count))
        return lambda: processor(ids, scores)

    fast = hf_fastgen.FastNoBadWordsLogitsProcessor
    variants = {
        "stock": step(transformers.NoBadWordsLogitsProcessor, 50_000),
        "fast": step(fast, 50_000),
        "1,000 entries": step(fast, 1_000),
        "100,000 entries": step(fast, 100_000),
    }
    return Workload(variants, torch.equal, [Target(at_least=10), Target("100,000 entries", "1,000 entries", at_most=2)])


def ban_setup(context: Context) -> Workload:
    """Building the processor and its first step, on one row: stock prepares its tables there."""
    ids, scores = (tensor[:1] for tensor in real_step(context))
    banned = banned_sequences(50_000)
    variants = {
        "stock": lambda: transformers.NoBadWordsLogitsProcessor(banned, VOCABULARY - 1)(ids, scores),
        "fast": lambda: hf_fastgen.FastNoBadWordsLogitsProcessor(banned, VOCABULARY - 1)(ids, scores),
    }
    return Workload(variants, torch.equal, [Target(at_least=10)])


def ban_generate(context: Context) -> Workload:
    model, tokenizer = context.load(GPT2)
    options = {**context.articles(tokenizer, 1, 16), "max_new_tokens": 32, "min_new_tokens": 32}
    variants = generate_with(model, **options, bad_words_ids=banned_sequences(50_000))
    variants["no list"] = generate_with(model, **options)["fast"]
    return Workload(variants, torch.equal, [Target("fast", "no list", at_most=1.1)])


def stop_setup(context: Context) -> Workload:
    """Building the criterion for three strings that it has not seen, and its first step."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    ids = tokenizer(["It is the end 0", "It is the start 0"], return_tensors="pt").input_ids.to(context.device)

    def build(kind: type) -> Any:
        numbers = itertools.count()
        return lambda: kind(tokenizer, [f"{text} {n}" for n in [next(numbers)] for text in ("end", "\n\nQ:", "###")])(
            ids, None
        )

    variants = {"stock": build(transformers.StopStringCriteria), "fast": build(hf_fastgen.FastStopStringCriteria)}
    return Workload(
        variants, lambda stock, fast: stock.tolist() == fast.tolist() == [True, False], [Target(at_least=20)]
    )


def same_cut(stock: torch.Tensor, fast: torch.Tensor) -> bool:
    """Equal, but for a tie or rounding at the cut."""
    return bool(((stock != fast).sum(1) <= 2).all())


def sample_step(context: Context) -> Workload:
    ids, logits = real_step(context)
    temperature = transformers.TemperatureLogitsWarper(0.8)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.1),
            temperature,
            transformers.TopKLogitsWarper(50),
            transformers.TopPLogitsWarper(0.9),
        ]
    )
    warpers = [temperature, hf_fastgen.FastTopKLogitsWarper(50), hf_fastgen.FastTopPLogitsWarper(0.9)]
    sampler = Sampler(
        [hf_fastgen.FastRepetitionPenaltyLogitsProcessor(1.1)], warpers, [True] * 32, [True] * 32, ids.device
    )
    variants = {
        "stock": lambda: torch.multinomial(processors(ids, logits).softmax(-1), 1)[:, 0],
        "fast": lambda: sampler(ids, logits.clone(), torch.rand(32, 2, device=ids.device)).tokens,
    }
    allowed = processors(ids, logits).isfinite()
    return Workload(
        variants, lambda *draws: bool(allowed.gather(1, torch.stack(draws, 1)).all()), [Target(at_least=20)]
    )


def _step(name: str, arguments: Any, at_least: float = 1) -> Any:
    def workload(context: Context) -> Workload:
        ids, scores = real_step(context)
        given = arguments(ids)
        stock, fast = getattr(transformers, name)(*given), getattr(hf_fastgen, f"Fast{name}")(*given)
        variants = {"stock": lambda: stock(ids, scores), "fast": lambda: fast(ids, scores)}
        return Workload(variants, same_cut if "Warper" in name else torch.equal, [Target(at_least=at_least)])

    return workload


WORKLOADS = {
    "ban-step": ban_step,
    "ban-setup": ban_setup,
    "ban-generate": ban_generate,
    "stop-setup": stop_setup,
    "top-p-step": _step("TopPLogitsWarper", lambda ids: [0.9], at_least=5),
    "sample-step": sample_step,
    "top-k-step": _step("TopKLogitsWarper", lambda ids: [50]),
    "min-p-step": _step("MinPLogitsWarper", lambda ids: [0.05]),
    "typical-step": _step("TypicalLogitsWarper", lambda ids: [0.9]),
    "repetition-step": _step("RepetitionPenaltyLogitsProcessor", lambda ids: [1.1]),
    "ngram-step": _step("NoRepeatNGramLogitsProcessor", lambda ids: [3]),
    "encoder-ngram-step": _step("EncoderNoRepeatNGramLogitsProcessor", lambda ids: [3, ids]),
    "suppress-step": _step("SuppressTokensLogitsProcessor", lambda ids: [range(0, 900, 10), ids.device]),
    "min-length-step": _step("MinLengthLogitsProcessor", lambda ids: [64, VOCABULARY - 1, ids.device]),
}
