"""Workloads of one reply after a long prompt. Their times are those of the tokens after the first."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from bench import llama_cpp, random_weights
from bench.context import Context
from bench.generation import SMOL, generate_with
from bench.measure import Figure, Target, Timed, Workload, is_default
from bench.threads import Clock

_TOKENS = 64


def _reply(model: Any, ids: torch.Tensor, gguf: Path | None, at_least: float) -> Workload:
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS}
    waits: dict[str, list[float]] = defaultdict(list)

    def timed(side: str, **speed: Any) -> Timed:
        clock = Clock()
        generate = generate_with(model, input_ids=ids, **options, streamer=clock)[side]
        output = generate(**speed | {"speculate": False}) if side == "fast" else generate()
        if is_default(speed):
            waits[side].append(clock.wait)
        return Timed(output, clock.times[-1] - clock.times[2])

    def first_tokens(*_: Any) -> list[Figure]:
        return [Figure(f"{name}: seconds to the first token", statistics.median(own)) for name, own in waits.items()]

    variants: dict[str, Callable] = {"stock": lambda: timed("stock")}
    variants["fast"] = lambda **speed: timed("fast", **speed)
    if complete := llama_cpp.serve(gguf, slots=1, tokens=ids.shape[1] + 2 * _TOKENS):

        def peer() -> Timed:
            timings = complete(ids[0].tolist(), _TOKENS, ignore_eos=True)["timings"]
            waits["llama.cpp"].append(timings["prompt_ms"] / 1000)
            return Timed(None, timings["predicted_ms"] / 1000)

        variants["llama.cpp"] = peer
    targets = [Target(at_least=at_least, precision="half"), Target("llama.cpp", at_least=1, precision="half")]
    return Workload(variants, torch.equal, targets, count=first_tokens)


def long_chat(context: Context, length: int) -> Workload:
    model, tokenizer = context.load(SMOL)
    return _reply(model, context.articles(tokenizer, 1, length).input_ids, context.gguf, at_least=4)


def larger_chat(context: Context) -> Workload:
    model = context.place(random_weights.model_of("0.6b", context.device, context.dtype or torch.bfloat16))
    ids = torch.randint(4, model.config.vocab_size, (1, 512), generator=torch.Generator().manual_seed(0))
    return _reply(model, ids.to(context.device), context.larger_gguf, at_least=2.4)


WORKLOADS = {
    "long-chat": lambda context: long_chat(context, 2048),
    "long-chat-8000": lambda context: long_chat(context, 8000),
    "chat-0.6b": larger_chat,
}
