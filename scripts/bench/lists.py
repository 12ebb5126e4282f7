"""Workloads on the text-generation pipeline, with a list of prompts."""

from collections.abc import Callable
from typing import Any
from unittest import mock

from transformers import pipeline

import hf_fastgen
from bench.context import Context
from bench.generation import SMOL, generate_batch
from bench.measure import OTHER_ORDER, Target, Workload
from bench.rounding import SAMPLING, is_half, sample_agreement
from hf_fastgen.tasks.text_generation import batcher

_DRAINING = "no refill"
_BATCH_SIZES = 16, 64, 256
# The model ends each reply itself: the first after a few tokens, the last seldom before the limit.
_TASKS = (
    "{} Answer with one word: is that about sport?",
    "Give a short title for this: {}",
    "Say this in simpler words: {}",
    "Write a paragraph that begins like this: {}",
)


def _variants(generator: Any, inputs: list, batch_size: int | None, **options: Any) -> dict[str, Callable[[], Any]]:
    def fast(**speed: Any) -> Any:
        with hf_fastgen.install(**speed):
            return generator(inputs, **options)

    return {"stock": lambda: generator(inputs, batch_size=batch_size, **options), "fast": fast}


def _generator(context: Context) -> Any:
    model, tokenizer = context.load(SMOL)
    return pipeline("text-generation", model, tokenizer=tokenizer, device=context.device)


def prompt_list(context: Context) -> Workload:
    variants = _variants(_generator(context), context.sentences(16), None, do_sample=False, max_new_tokens=24)
    return Workload(variants, list.__eq__, [Target(at_least=6, precision="any")])


def sampled_list(context: Context) -> Workload:
    generator, options = _generator(context), {"max_new_tokens": 24, "min_new_tokens": 24, "return_tensors": True}
    variants = _variants(generator, context.sentences(16), None, **SAMPLING, **options)
    are_alike = sample_agreement(generator.model, 24)

    def agree(*answers: list) -> bool:
        return are_alike(*([result["generated_token_ids"] for (result,) in answer] for answer in answers))

    return Workload(variants, agree, [Target(under=OTHER_ORDER, at_least=5, precision="half")])


def uneven_chats(context: Context) -> list[list[dict[str, str]]]:
    texts = [
        _TASKS[place % len(_TASKS)].format(text) for place, text in enumerate(context.sentences(context.part_of(256)))
    ]
    return [[{"role": "user", "content": text}] for text in texts]


def uneven_replies(context: Context) -> Workload:
    """256 chats, and up to 128 tokens each. "stock" has a `batch_size` of 16."""
    generator, chats = _generator(context), uneven_chats(context)
    options = {"do_sample": False, "max_new_tokens": 128}
    variants = _variants(generator, chats, _BATCH_SIZES[0], **options)
    for size in _BATCH_SIZES[1:]:
        variants[f"stock, batches of {size}"] = _variants(generator, chats, size, **options)["stock"]
    variants[_DRAINING] = mock.patch.object(batcher, "_REFILL_AT", -1)(variants["fast"])
    prompts = generator.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    variants |= generate_batch(generator.model, prompts, max_new_tokens=128)

    def agree(stock: list, fast: list) -> bool:
        """In half precision stock's batches round otherwise. We promise what it gives each chat alone."""
        differing = [place for place, (theirs, ours) in enumerate(zip(stock, fast, strict=True)) if theirs != ours]
        if not is_half(generator.model):
            return not differing
        return all(generator(chats[place], **options) == fast[place] for place in differing[:2])

    targets = [Target(name, at_least=1) for name in variants if name not in ("fast", _DRAINING)]
    return Workload(variants, agree, [*targets, Target(_DRAINING, at_least=1.2, precision="any")])


WORKLOADS = {"prompt-list": prompt_list, "sampled-list": sampled_list, "uneven-replies": uneven_replies}
