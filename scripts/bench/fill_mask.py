"""Workloads on the fill-mask pipeline."""

import functools
import importlib.util
import math
import random
import re
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from transformers import __version__, pipeline

import hf_fastgen
from bench.context import Context
from bench.generation import NO_SLOWER
from bench.measure import INEXACT, Figure, Target, Workload, by_make
from bench.rounding import is_half
from hf_fastgen.tasks.fill_mask import batching

XLM_R, DISTILBERT = "FacebookAI/xlm-roberta-base", "distilbert/distilbert-base-uncased"
_HALF_ERROR = 0.5  # the most by which rounding moves a log-probability


def same_answers(stock: Any, fast: Any) -> bool:
    if isinstance(stock, list):
        return len(stock) == len(fast) and all(map(same_answers, stock, fast))
    return {**stock, "score": 0} == {**fast, "score": 0} and abs(stock["score"] - fast["score"]) <= 1e-5


def _close_answers(stock: Any, fast: Any) -> bool:
    """Rounding may swap two candidates, so only the scores at each rank are compared."""
    if isinstance(stock, list):
        return len(stock) == len(fast) and all(map(_close_answers, stock, fast))
    return math.isclose(stock["score"], fast["score"], rel_tol=_HALF_ERROR)


def _agreement(model: Any) -> Callable[[Any, Any], bool]:
    return _close_answers if is_half(model) else same_answers


def _tolerance(model: Any) -> float:
    """Of a log-probability."""
    return _HALF_ERROR if is_half(model) else 1e-3


def _pipelines(context: Context, name: str) -> tuple[Any, Any]:
    stock = pipeline("fill-mask", model=name, device=context.device, **context.dtype_option)
    context.place(stock.model)
    return stock, hf_fastgen.FastFillMaskPipeline(stock.model, stock.tokenizer, device=context.device)


def targets(context: Context) -> Workload:
    stock, fast = _pipelines(context, XLM_R)
    words = random.Random(0).sample(sorted(stock.tokenizer.get_vocab()), 10_000)
    text = "The capital of France is <mask>."
    variants = {"stock": lambda: stock(text, targets=words), "fast": lambda: fast(text, targets=words)}
    return Workload(variants, _agreement(stock.model), [Target(at_least=3.5)])


def targets_unknown(context: Context) -> Workload:
    stock, fast = _pipelines(context, "google-bert/bert-base-chinese")
    characters = sorted(token for token in stock.tokenizer.get_vocab() if len(token) == 1 and "一" <= token <= "龥")
    generator = random.Random(0)
    words = ["".join(generator.sample(characters, 2)) for _ in range(10_000)]
    verse = "床前明[MASK]光，疑是地上霜。"
    variants = {
        "stock": lambda: stock(verse, targets=words),
        "fast": lambda: fast(verse, targets=words),
        "no targets": lambda: fast(verse),
    }
    return Workload(variants, _agreement(stock.model), [Target(at_least=4), Target("fast", "no targets", at_most=1.15)])


def _masked_sentences(context: Context, count: int, mask: str) -> list[str]:
    sentences = map(str.split, context.sentences(count))
    return [" ".join([*words[: len(words) // 2], mask, *words[len(words) // 2 + 1 :]]) for words in sentences]


def cloze(context: Context, name: str, count: int, target: Target) -> Workload:
    stock, fast = _pipelines(context, name)
    texts = _masked_sentences(context, count, stock.tokenizer.mask_token)
    variants: dict[str, Callable] = {"stock": lambda: stock(texts), "fast": lambda **speed: fast(texts, **speed)}
    if is_half(stock.model):
        variants[INEXACT] = functools.partial(variants["fast"], exact=False)
    return Workload(variants, _agreement(stock.model), [target], checks={INEXACT: _close_answers})


def _vocabulary_words(tokenizer: Any, count: int, prefix: str = "") -> list[str]:
    """Words that are one token after a space. `prefix` marks such tokens."""
    words = [token[len(prefix) :] for token in sorted(tokenizer.get_vocab()) if token.startswith(prefix)]
    words = [word for word in words if word.isascii() and word.isalpha()]
    words = [word for word, ids in zip(words, _ids(tokenizer, words), strict=True) if len(ids) == 1]
    return random.Random(0).sample(words, count)


def _ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=False).input_ids


def _scores_agree(model: Any, answer: list[dict[str, Any]], words: list[str], scores: torch.Tensor) -> bool:
    by_word = {one["token_str"].strip(): one["score"] for one in answer}
    return torch.allclose(torch.tensor([by_word[word] for word in words]).log(), scores.float(), atol=_tolerance(model))


def score_many(context: Context) -> Workload:
    stock, fast = _pipelines(context, "google-bert/bert-base-uncased")
    text, words = "The capital of France is [MASK].", _vocabulary_words(stock.tokenizer, 10_000)
    variants = {
        "stock": lambda: stock(text, targets=words, top_k=len(words)),
        "fast": lambda: fast.score(text, words),
        "no targets": lambda: fast(text),
    }
    targets = [Target(at_least=4), Target("fast", "no targets", at_most=1.2)]
    return Workload(variants, lambda answer, scores: _scores_agree(stock.model, answer, words, scores[0]), targets)


def score_cloze(context: Context) -> Workload:
    stock, fast = _pipelines(context, XLM_R)
    texts, words = _masked_sentences(context, 64, "<mask>"), _vocabulary_words(stock.tokenizer, 100, "▁")
    encoded = [stock.tokenizer(text, return_tensors="pt") for text in texts]
    groups = batching.batches(encoded, context.device, None, may_pad=True)
    inputs = [batching.collate([encoded[index] for index in group], stock.tokenizer.pad_token_id) for group in groups]
    inputs = [stock.ensure_tensor_on_device(**batch) for batch in inputs]

    def agree(answers: list[Any], scores: torch.Tensor) -> bool:
        totals = torch.tensor([sum(one["score"] for one in answer) for answer in answers])
        rows = zip(answers, scores + totals.log()[:, None], strict=True)
        return all(_scores_agree(stock.model, answer, words, row) for answer, row in rows)

    variants = {
        "stock": lambda: stock(texts, targets=[f"▁{word}" for word in words], top_k=len(words)),
        "fast": lambda: fast.score(texts, words, normalize="targets"),
        "encoder alone": torch.no_grad()(lambda: [stock.model.base_model(**batch)[0].shape for batch in inputs]),
    }
    return Workload(variants, agree, [Target(at_least=1), Target("fast", "encoder alone", at_most=1.1)])


def whole_targets(context: Context) -> Workload:
    """Stock has no such option. In its place, each word gets its own passes, in batches, with the head at one place."""
    _, fast = _pipelines(context, "FacebookAI/roberta-base")
    tokenizer, model, text = fast.tokenizer, fast.model, "She poured a cup of <mask>."
    running = re.findall("[A-Za-z]+", context.text)
    pool = [" ".join(running[first : first + size]) for size in (1, 2, 3) for first in range(len(running))]
    pool = list(dict.fromkeys(pool))
    tokens_of = dict(zip(pool, _ids(tokenizer, [f" {word}" for word in pool]), strict=True))
    by_length = {length: [word for word in pool if len(tokens_of[word]) == length][:500] for length in range(1, 5)}
    words, ids = list(chain(*by_length.values())), tokenizer(text).input_ids
    place = ids.index(tokenizer.mask_token_id)

    @torch.no_grad()
    def separately() -> list[tuple[str, float]]:
        scores = []
        for length, group in by_length.items():
            for tokens in torch.tensor([tokens_of[word] for word in group], device=context.device).split(64):
                around = [*ids[:place], *[ids[place]] * length, *ids[place + 1 :]]
                rows, total = torch.tensor([around] * len(tokens), device=context.device), 0
                for known in range(length):
                    log_probs = model.lm_head(model.base_model(rows)[0][:, place + known]).log_softmax(1)
                    total += log_probs.gather(1, tokens[:, known, None])[:, 0]
                    rows[:, place + known] = tokens[:, known]
                scores += total.tolist()
        return sorted(zip(words, scores, strict=True), key=lambda pair: -pair[1])[:5]

    def agree(expected: list[tuple[str, float]], answer: list[dict[str, Any]]) -> bool:
        pairs = zip(expected, answer, strict=True)
        if is_half(model):
            return all(abs(score - one["log_score"]) < _HALF_ERROR for (_, score), one in pairs)
        return all(word == one["token_str"] and abs(score - one["log_score"]) < 1e-3 for (word, score), one in pairs)

    variants = {"stock": separately, "fast": lambda: fast(text, targets=words, whole_targets=True)}
    return Workload(variants, agree, [Target(at_least=20)], [Figure("words", len(words))])


def likelihood(context: Context) -> Workload:
    """Stock has no such method. In its place, the whole model runs on one batch of masked copies for each text."""
    _, fast = _pipelines(context, "google-bert/bert-base-uncased")
    tokenizer, model, texts = fast.tokenizer, fast.model, context.sentences(16)

    @torch.no_grad()
    def by_text(text: str) -> float:
        encoding = tokenizer(text, return_tensors="pt").to(context.device)
        ids, words = encoding.input_ids[0], torch.tensor([-1, *encoding.word_ids()[1:-1], -1], device=context.device)
        hidden = (words[:, None] == words).triu()[1:-1]
        logits = model(torch.where(hidden, tokenizer.mask_token_id, ids)).logits.diagonal(1).T
        return logits.log_softmax(1).gather(1, ids[1:-1, None]).sum().item()

    variants = {
        "stock": lambda: torch.tensor(list(map(by_text, texts))),
        "fast": lambda: fast.pseudo_log_likelihood(texts),
    }
    targets = [Target(at_least=1.2)]
    if importlib.util.find_spec("minicons") and __version__.startswith("4."):  # it does not run on transformers 5
        peer = importlib.import_module("minicons.scorer").MaskedLMScorer(model, str(context.device), tokenizer)
        variants["minicons"] = lambda: peer.sequence_score(texts, torch.sum, PLL_metric="within_word_l2r")
        targets.append(Target("minicons", at_least=2))
    agree = functools.partial(torch.allclose, rtol=0.03 * is_half(model), atol=_tolerance(model))
    return Workload(variants, agree, targets)


WORKLOADS = {
    "targets": targets,
    "targets-unknown": targets_unknown,
    "cloze": lambda context: cloze(context, XLM_R, 64, Target(at_least=by_make(12, 5))),
    "cloze-small": lambda context: cloze(context, DISTILBERT, 64, Target(at_least=2.3)),
    "one-text": lambda context: cloze(context, DISTILBERT, 1, NO_SLOWER),
    "score-many": score_many,
    "score-cloze": score_cloze,
    "whole-targets": whole_targets,
    "likelihood": likelihood,
}
