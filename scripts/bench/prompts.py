"""Workloads in which prompts share a prefix, differ in length, or come again."""

import functools
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_fastgen
from bench.context import Context
from bench.generation import NEAR_FLOAT32, SMOL, float32_variant, generate_batch, generate_with
from bench.measure import NO_MATMUL, Figure, Target, Workload
from bench.rounding import batch_agreement, part_at_a_tie
from bench.tally import Tally


def _questions(context: Context, tokenizer: Any, count: int) -> list[list[int]]:
    return tokenizer([" " + " ".join(text.split()[:14]) for text in context.sentences(count)]).input_ids


def _batch(context: Context, model: Any, tokenizer: Any, prompts: list[list[int]], most: float) -> Workload:
    """`most` bounds the prompt tokens fed, over the distinct ones."""
    inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(context.device)
    distinct = len({tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))})
    options = {**inputs, "max_new_tokens": 8}

    def count(tally: Tally, _: Any) -> list[Figure]:
        return [Figure("prompt tokens fed, over the distinct ones", (tally.tokens_fed - tally.tokens) / distinct, most)]

    variants = generate_with(model, **options) | float32_variant(model, **options)
    return Workload(variants, batch_agreement(model, options), count=count)


def few_shot(context: Context) -> Workload:
    model, tokenizer = context.load(SMOL)
    header = context.articles(tokenizer, 1, 512).input_ids[0].tolist()
    prompts = [header + question for question in _questions(context, tokenizer, 16)]
    workload = _batch(context, model, tokenizer, prompts, 1.1)
    workload.variants |= generate_batch(model, prompts, max_new_tokens=8)
    workload.targets += [Target(at_least=7), Target(at_least=4, memory=True), Target("generate_batch", at_least=1)]
    workload.targets.append(NEAR_FLOAT32)
    return workload


def mixed_lengths(context: Context) -> Workload:
    model, tokenizer = context.load(SMOL)
    lengths = [512, 256, *[128] * 2, *[64] * 3, *[32] * 4, *[16] * 5]
    articles = context.articles(tokenizer, 16, 512).input_ids.tolist()
    prompts = [ids[:length] for ids, length in zip(articles, lengths, strict=True)]
    workload = _batch(context, model, tokenizer, prompts, 1.2)
    workload.targets += [Target(at_least=4.5), Target(at_least=1, memory=True)]
    return workload


def _chat(context: Context) -> tuple[Any, Any]:
    """The model, and a function that holds some turns of a conversation."""
    model, tokenizer = context.load(SMOL)
    article, questions = context.articles(tokenizer, 1, 512).input_ids, _questions(context, tokenizer, 6)

    def talk(turns: int = 6) -> torch.Tensor:
        ids = article
        for turn, question in enumerate(questions):
            ids = torch.cat([ids, ids.new_tensor([question])], 1)
            if turn == turns:
                break
            ids = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, min_new_tokens=16)
        return ids

    return model, talk


def chat(context: Context) -> Workload:
    model, talk = _chat(context)

    def fast(**speed: Any) -> torch.Tensor:
        with hf_fastgen.install(prefix_cache="1GiB", **speed):
            return talk()

    agree = functools.partial(part_at_a_tie, model)
    return Workload({"stock": talk, "fast": fast}, agree, [Target(under=NO_MATMUL, at_least=1.7)])


def first_token(context: Context) -> Workload:
    """Of the sixth turn. Each call finds the cache as the fifth left it."""
    (model, talk), cache = _chat(context), hf_fastgen.PrefixCache("1GiB")
    with hf_fastgen.install(prefix_cache=cache):
        ids = talk(5)
    first_word, calls = ids.shape[1] - len(_questions(context, context.load(SMOL)[1], 6)[5]), iter(range(10**6))

    def fast() -> torch.Tensor:
        new = ids.clone()
        new[0, first_word] += next(calls)  # or the next call would find this one's question too
        with hf_fastgen.install(prefix_cache=cache):
            return model.generate(new, attention_mask=torch.ones_like(ids), max_new_tokens=1)

    stock = generate_with(model, inputs=ids, attention_mask=torch.ones_like(ids), max_new_tokens=1)["stock"]
    return Workload({"stock": stock, "fast": fast}, functools.partial(part_at_a_tie, model), [Target(at_least=6)])


def cache_miss(context: Context) -> Workload:
    """Two prompts in turn, of which the cache can hold one."""
    (model, tokenizer), cache = context.load(SMOL), hf_fastgen.PrefixCache("16MB")
    prompts = context.articles(tokenizer, 2, 256).input_ids[:, None]

    def run(level: bool, **speed: Any) -> list:
        with hf_fastgen.install(level, **speed):
            return [model.generate(ids, max_new_tokens=8, min_new_tokens=8) for ids in prompts]

    variants = {
        "stock": lambda: run(False),
        "fast": lambda: run(True, prefix_cache=cache),
        "no prefix_cache": lambda: run(True),
    }

    def agree(stock: list, fast: list) -> bool:
        return all(part_at_a_tie(model, *pair) for pair in zip(stock, fast, strict=True))

    return Workload(variants, agree, [Target("fast", "no prefix_cache", at_most=1.03)])


def roll_out(context: Context) -> Workload:
    """As a trainer calls it. `top_k=1` makes the samples comparable."""
    model, tokenizer = context.load(SMOL)
    inputs = {name: value.repeat_interleave(8, 0) for name, value in context.articles(tokenizer, 4, 256).items()}
    options = {**inputs, "do_sample": True, "top_k": 1, "max_new_tokens": 16, "min_new_tokens": 16}
    variants = generate_with(model.train(), **options) | float32_variant(model, **options)
    return Workload(variants, batch_agreement(model, options), [Target(at_least=3), NEAR_FLOAT32])


def image(context: Context) -> Workload:
    from PIL import Image

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = context.place(AutoModelForImageTextToText.from_pretrained(name, **context.dtype_option))
    processor = AutoProcessor.from_pretrained(name, size={"longest_edge": 1024})  # four tiles, and the whole
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this image."}]}]
    text, picture = processor.apply_chat_template(chat, add_generation_prompt=True), Image.radial_gradient("L")
    inputs = processor(text=text, images=[picture.convert("RGB")], return_tensors="pt").to(context.device)
    options = {
        **inputs,
        "do_sample": True,
        "top_k": 1,
        "num_return_sequences": 4,
        "max_new_tokens": 16,
        "min_new_tokens": 16,
    }
    return Workload(generate_with(model, **options), batch_agreement(model, options), [Target(at_least=2)])


WORKLOADS = {
    "few-shot": few_shot,
    "mixed-lengths": mixed_lengths,
    "chat": chat,
    "first-token": first_token,
    "cache-miss": cache_miss,
    "roll-out": roll_out,
    "image": image,
}
