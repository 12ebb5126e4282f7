"""Workloads on `bad_words` and `choices`."""

import random
import re
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

import hf_fastgen
from bench.context import Context
from bench.generation import GPT2, generate_with
from bench.measure import Figure, Target, Workload
from bench.steps import VOCABULARY, real_step
from hf_fastgen.controls.constraints.words import alphabet, spellings
from hf_fastgen.controls.constraints.words.bad_words import WORD_TABLES

EOS = VOCABULARY - 1


def _phrases(context: Context, count: int) -> list[str]:
    """The given phrases. More are made by joining their words, or the text's, at random."""
    given = context.phrases.read_text(encoding="utf-8-sig").splitlines() if context.phrases else []
    words, generator = re.findall(r"\w+", " ".join(given) or context.text), random.Random(0)
    phrases = dict.fromkeys(given[:count])
    while len(phrases) < count:
        phrases[" ".join(generator.choices(words, k=generator.randint(2, 4)))] = None
    return list(phrases)


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _first_compile(phrases: list[str], tokenizer: Any) -> tuple[float, float]:
    """Seconds and peak megabytes, with nothing remembered about Unicode, the tokenizer or the list."""

    def compile_() -> None:
        WORD_TABLES.clear()
        spellings.SPELLINGS.clear()
        alphabet.alphabet_of.cache_clear()
        alphabet.ranking.cache_clear()
        hf_fastgen.BadWordsLogitsProcessor(phrases, tokenizer)

    seconds = _seconds(compile_)
    tracemalloc.start()
    compile_()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def bad_words(context: Context) -> Workload:
    """Stock has no such option, so it runs with no ban."""
    model, tokenizer = context.load(GPT2)
    phrases = _phrases(context, 2_500)
    seconds, megabytes = _first_compile(phrases, tokenizer)
    options = {**context.articles(tokenizer, 8, 16), "max_new_tokens": 64, "min_new_tokens": 64}
    unbanned = generate_with(model, **options)
    variants = {
        "stock": unbanned["stock"],
        "fast": generate_with(model, **options, bad_words=phrases, tokenizer=tokenizer)["fast"],
        "no ban": unbanned["fast"],
    }
    listed = re.compile(rf"(?i)(?<!\w)({'|'.join(re.escape(phrase.strip()) for phrase in phrases)})(?!\w)")
    return Workload(
        variants,
        lambda stock, fast: not any(map(listed.search, tokenizer.batch_decode(fast[:, 16:]))),
        [Target("fast", "no ban", at_most=1.1)],
        [Figure("first compile, s", seconds, 2), Figure("first compile, MB", megabytes, 200)],
    )


def bad_words_step(context: Context) -> Workload:
    """Stock bans one tokenization of each of the 2,500 phrases, with a leading space."""
    ids, scores = (tensor[:8] for tensor in real_step(context))
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    few, many = _phrases(context, 2_500), _phrases(context, 25_000)
    growth = np.divide(_first_compile(many, tokenizer), _first_compile(few, tokenizer))
    processors = {
        "stock": transformers.NoBadWordsLogitsProcessor(tokenizer([f" {phrase}" for phrase in few]).input_ids),
        "fast": hf_fastgen.BadWordsLogitsProcessor(few, tokenizer),
        "25,000 entries": hf_fastgen.BadWordsLogitsProcessor(many, tokenizer),
    }
    return Workload(
        {name: lambda processor=processor: processor(ids, scores) for name, processor in processors.items()},
        lambda stock, fast: bool((fast.isinf() >= stock.isinf()).all()),
        [Target("25,000 entries", "fast", at_most=2)],
        [Figure("growth of compile time", growth[0], 10), Figure("growth of memory", growth[1], 10)],
    )


def choices_step(context: Context) -> Workload:
    """Item ids of four tokens from a code book of 256 each, at the step after the first."""
    generator = np.random.default_rng(0)
    items, million = ((generator.integers(256, size=(n, 4)) + [0, 256, 512, 768]).tolist() for n in (10**5, 10**6))
    seconds = _seconds(lambda: hf_fastgen.ChoicesLogitsProcessor(million, 32, EOS))
    trie: dict[int, dict] = {}
    for item in items:
        node = trie
        for token in [*item, EOS]:
            node = node.setdefault(token, {})

    def allowed(index: int, row: torch.Tensor) -> list[int]:
        node = trie
        for token in row[32:].tolist():
            node = node[token]
        return list(node)

    prompts, logits = (tensor[:8].repeat_interleave(16, 0) for tensor in real_step(context))
    ids = torch.cat([prompts, torch.tensor(items[:128], device=context.device)[:, :1]], 1)
    stock = transformers.PrefixConstrainedLogitsProcessor(allowed, 16)
    fast = hf_fastgen.ChoicesLogitsProcessor(items, 32, EOS)
    variants = {
        "stock": lambda: stock(ids, logits),
        "fast": lambda: fast(ids, logits),
        "filling the result": lambda: torch.full_like(logits, -torch.inf),
    }
    return Workload(variants, torch.equal, [Target(at_least=10)], [Figure("compiling a million, s", seconds, 15)])


WORKLOADS = {"bad-words": bad_words, "bad-words-step": bad_words_step, "choices-step": choices_step}
