"""Workloads in which prompts share a prefix, differ in length, or come again."""

from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_fastgen
from bench.context import Context
from bench.generation import SMOL, generate_batch, generate_with
from bench.measure import NO_MATMUL, Figure, Target, Workload, tokens_fed


def _questions(context: Context, tokenizer: Any, count: int) -> list[list[int]]:
    return tokenizer([" " + " ".join(text.split()[:14]) for text in context.sentences(count)]).input_ids


def _batch(context: Context, model: Any, tokenizer: Any, prompts: list[list[int]], most: float) -> Workload:
    """`most` bounds the prompt tokens fed, over the distinct ones."""
    inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(context.device)
    distinct = len({tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))})
    fed = tokens_fed(generate_with(model, **inputs, max_new_tokens=1)["fast"])[0]
    figures = [Figure("prompt tokens fed, over the distinct ones", fed / distinct, most)]
    return Workload(generate_with(model, **inputs, max_new_tokens=8), torch.equal, [], figures)


def few_shot(context: Context) -> Workload:
    model, tokenizer = context.load(SMOL)
    header = context.articles(tokenizer, 1, 512).input_ids[0].tolist()
    prompts = [header + question for question in _questions(context, tokenizer, 16)]
    workload = _batch(context, model, tokenizer, prompts, 1.1)
    workload.variants |= generate_batch(model, prompts, max_new_tokens=8)
    workload.targets += [Target(at_least=7), Target(at_least=4, memory=True), Target("generate_batch", at_least=1)]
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
    _, talk = _chat(context)

    def fast(**speed: Any) -> torch.Tensor:
        with hf_fastgen.install(prefix_cache="1GiB", **speed):
            return talk()

    return Workload({"stock": talk, "fast": fast}, torch.equal, [Target(under=NO_MATMUL, at_least=1.7)])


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
    return Workload({"stock": stock, "fast": fast}, torch.equal, [Target(at_least=6)])


def cache_miss(context: Context) -> Workload:
    """Two prompts in turn, of which the cache can hold one."""
    (model, tokenizer), cache = context.load(SMOL), hf_fastgen.PrefixCache("16MB")
    prompts = context.articles(tokenizer, 2, 256).input_ids[:, None]

    def run(level: bool, **speed: Any) -> list:
        with hf_fastgen.install(level, **speed):
            return [model.generate(ids, max_new_tokens=8, min_new_tokens=8).tolist() for ids in prompts]

    variants = {
        "stock": lambda: run(False),
        "fast": lambda: run(True, prefix_cache=cache),
        "no prefix_cache": lambda: run(True),
    }
    return Workload(variants, list.__eq__, [Target("fast", "no prefix_cache", at_most=1.03)])


def roll_out(context: Context) -> Workload:
    """As a trainer calls it. `top_k=1` makes the samples comparable."""
    model, tokenizer = context.load(SMOL)
    inputs = {name: value.repeat_interleave(8, 0) for name, value in context.articles(tokenizer, 4, 256).items()}
    options = {"do_sample": True, "top_k": 1, "max_new_tokens": 16, "min_new_tokens": 16}
    return Workload(generate_with(model.train(), **inputs, **options), torch.equal, [Target(at_least=3)])


def image(context: Context) -> Workload:
    from PIL import Image

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).to(context.device)
    processor = AutoProcessor.from_pretrained(name, size={"longest_edge": 1024})  # four tiles, and the whole
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this image."}]}]
    text, picture = processor.apply_chat_template(chat, add_generation_prompt=True), Image.radial_gradient("L")
    inputs = processor(text=text, images=[picture.convert("RGB")], return_tensors="pt").to(context.device)
    options = {"do_sample": True, "top_k": 1, "num_return_sequences": 4, "max_new_tokens": 16, "min_new_tokens": 16}
    return Workload(generate_with(model, **inputs, **options), torch.equal, [Target(at_least=2)])


WORKLOADS = {
    "few-shot": few_shot,
    "mixed-lengths": mixed_lengths,
    "chat": chat,
    "first-token": first_token,
    "cache-miss": cache_miss,
    "roll-out": roll_out,
    "image": image,
}
