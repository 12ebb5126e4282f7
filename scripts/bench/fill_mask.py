"""Workloads on the fill-mask pipeline."""

import random
from typing import Any

import torch
from transformers import pipeline

import hf_fastgen
from bench.context import Context
from bench.generation import NO_SLOWER
from bench.measure import Target, Workload

XLM_R, DISTILBERT = "FacebookAI/xlm-roberta-base", "distilbert/distilbert-base-uncased"


def same_answers(stock: Any, fast: Any) -> bool:
    if isinstance(stock, list):
        return len(stock) == len(fast) and all(map(same_answers, stock, fast))
    return {**stock, "score": 0} == {**fast, "score": 0} and abs(stock["score"] - fast["score"]) <= 1e-5


def _pipelines(context: Context, name: str) -> tuple[Any, Any]:
    stock = pipeline("fill-mask", model=name, device=context.device, dtype=torch.float32)
    return stock, hf_fastgen.FastFillMaskPipeline(stock.model, stock.tokenizer, device=context.device)


def targets(context: Context) -> Workload:
    stock, fast = _pipelines(context, XLM_R)
    words = random.Random(0).sample(sorted(stock.tokenizer.get_vocab()), 10_000)
    text = "The capital of France is <mask>."
    variants = {"stock": lambda: stock(text, targets=words), "fast": lambda: fast(text, targets=words)}
    return Workload(variants, same_answers, [Target(at_least=3.5)])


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
    return Workload(variants, same_answers, [Target(at_least=4), Target("fast", "no targets", at_most=1.15)])


def cloze(context: Context, name: str, count: int, target: Target) -> Workload:
    stock, fast = _pipelines(context, name)
    texts = []
    for sentence in context.sentences(count):
        words = sentence.split()
        words[len(words) // 2] = stock.tokenizer.mask_token
        texts.append(" ".join(words))
    return Workload({"stock": lambda: stock(texts), "fast": lambda: fast(texts)}, same_answers, [target])


WORKLOADS = {
    "targets": targets,
    "targets-unknown": targets_unknown,
    "cloze": lambda context: cloze(context, XLM_R, 64, Target(at_least=4.5)),
    "cloze-small": lambda context: cloze(context, DISTILBERT, 64, Target(at_least=2.3)),
    "one-text": lambda context: cloze(context, DISTILBERT, 1, NO_SLOWER),
}
