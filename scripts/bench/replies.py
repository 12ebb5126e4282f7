"""Workloads of one chat a call, which drafts may shorten."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache

import hf_fastgen
from bench import llama_cpp
from bench.context import Context
from bench.generation import REPLAY_GAINS, SMOL
from bench.measure import OTHER_ORDER, Figure, Target, Workload, by_make
from bench.rounding import SAMPLING, sample_agreement
from bench.tally import Tally

_OPEN = "Why is the sky blue?", "Give me three tips for a job interview.", "What should I cook tonight, and how?"
_MATHS = (
    "A farmer has 24 cows. He sells 9 of them and then buys 14 more. How many cows does the farmer have now?",
    "A ticket costs 12 dollars. Ann buys 4 tickets and pays with a 50 dollar bill. How much change does Ann get?",
)
_LOOKUP, _ALONE = "prompt lookup", "no share_passes"


def _tokens_a_pass(tally: Tally, replies: list[list[int]]) -> list[Figure]:
    """Each reply's first token comes from its prompt's pass."""
    return [Figure("tokens a pass", sum(map(len, replies)) / (tally.passes + len(replies)))] if tally.passes else []


def _replies(context: Context, requests: list[str], targets: list[Target], **options: Any) -> Workload:
    model, tokenizer = context.load(SMOL)
    chats = ([{"role": "user", "content": request}] for request in requests)
    template = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": True}
    inputs = [tokenizer.apply_chat_template(chat, **template).to(context.device) for chat in chats]

    def run(**more: Any) -> list[list[int]]:
        torch.manual_seed(0)
        outputs = (model.generate(**one, max_new_tokens=96, **options, **more) for one in inputs)
        return [output[0, one.input_ids.shape[1] :].tolist() for one, output in zip(inputs, outputs, strict=True)]

    def fast(**speed: Any) -> list[list[int]]:
        with hf_fastgen.install(**speed):
            return run()

    variants: dict[str, Callable] = {"stock": run, "fast": fast}
    if any(target.over == _LOOKUP for target in targets):
        variants[_LOOKUP] = lambda: run(prompt_lookup_num_tokens=10)
    if options.get("do_sample"):
        are_alike, prompts = sample_agreement(model, 96), [one.input_ids[0].tolist() for one in inputs]

        def agree(*answers: list[list[int]]) -> bool:
            return are_alike(*(list(map(list.__add__, prompts, replies)) for replies in answers))

        return Workload(variants, agree, targets, count=_tokens_a_pass)
    if requests == list(_OPEN):
        variants[_ALONE] = lambda: fast(share_passes=False)
        variants |= llama_cpp.variant(context, [one.input_ids[0].tolist() for one in inputs], 96)
    return Workload(variants, list.__eq__, targets, count=_tokens_a_pass)


def _passages(context: Context, count: int, sentences: int) -> list[str]:
    lines = context.sentences(count * sentences)
    return [" ".join(lines[first : first + sentences]) for first in range(0, len(lines), sentences)]


def open_chat(context: Context) -> Workload:
    targets = [Target(at_least=by_make(1.5, 1)), REPLAY_GAINS, Target("fast", _ALONE, at_most=1.02, precision="any")]
    targets += [Target(at_least=2.4, precision="half"), Target("llama.cpp", at_least=1, precision="half")]
    return _replies(context, list(_OPEN), targets)


def _edits(context: Context) -> list[str]:
    texts = [text.replace(" the ", " teh ") for text in _passages(context, 4, 3)]
    return [f"Fix the spelling in this text and return all of it:\n\n{text}" for text in texts]


def edit(context: Context) -> Workload:
    targets = [Target(at_least=by_make(2.5, 1.6)), Target(_LOOKUP, at_least=1), Target(at_least=4, precision="half")]
    return _replies(context, _edits(context), targets)


def sampled_edit(context: Context) -> Workload:
    targets = [Target(under=OTHER_ORDER, at_least=2, precision="half")]
    return _replies(context, _edits(context), targets, **SAMPLING, min_new_tokens=96)


def own_cache(context: Context) -> Workload:
    """Four turns of 48 tokens, with one cache that the caller keeps."""
    model, tokenizer = context.load(SMOL)

    def run() -> list[int]:
        cache, text = DynamicCache(config=model.config), []
        for question in (*_OPEN, _MATHS[0]):
            turn = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
            ids = torch.tensor([text + tokenizer.encode(turn)], device=context.device)
            options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 48, "min_new_tokens": 48}
            text = model.generate(ids, past_key_values=cache, **options)[0].tolist() + tokenizer.encode("<|im_end|>\n")
        return text

    def fast(**speed: Any) -> list[int]:
        with hf_fastgen.install(**speed):
            return run()

    return Workload({"stock": run, "fast": fast}, list.__eq__, [Target(at_least=1.8, precision="any")])


def grounded(context: Context) -> Workload:
    """Two each of summaries, answers from a document, and maths problems."""
    tasks = "Summarize this text.", "Who is this text about, and what did they say or do?"
    requests = [f"{text}\n\n{tasks[place % 2]}" for place, text in enumerate(_passages(context, 4, 8))]
    return _replies(context, requests + [f"{problem} Solve it step by step." for problem in _MATHS], [])


WORKLOADS = {
    "open-chat": open_chat,
    "open-sampled": lambda context: _replies(context, list(_OPEN), [], do_sample=True, min_new_tokens=96),
    "edit": edit,
    "sampled-edit": sampled_edit,
    "own-cache": own_cache,
    "grounded": grounded,
}
