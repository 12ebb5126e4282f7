"""The workload of a server: a thread for each request."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from transformers.generation import BaseStreamer

import hf_fastgen
from bench import llama_cpp
from bench.context import Context
from bench.generation import SMOL, generate_batch
from bench.measure import OTHER_ORDER, Figure, Target, Workload, is_default
from bench.rounding import SAMPLING, sample_agreement

_QUESTIONS = (
    "Why is the sky blue?",
    "Give me three tips for a job interview.",
    "What should I cook tonight, and how?",
    "How do vaccines work?",
    "Tell me a story about a lighthouse.",
    "What is the difference between a comet and an asteroid?",
    "How can I learn to play the guitar?",
    "Explain inflation to a child.",
)
_GAP, _TOKENS = 0.1, 48  # seconds between two requests; tokens of each
_ALONE = "no share_passes"


def _arriving(work: Callable[[int], Any]) -> list[Any]:
    def request(place: int) -> Any:
        time.sleep(place * _GAP)
        return work(place)

    with ThreadPoolExecutor(len(_QUESTIONS)) as pool:
        return list(pool.map(request, range(len(_QUESTIONS))))


class Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        self.wait = self.times[2] - self.times[0]  # it gets the prompt first


def threads(context: Context, is_sampled: bool = False) -> Workload:
    model, tokenizer = context.load(SMOL)
    template = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": True}
    chats = ([{"role": "user", "content": question}] for question in _QUESTIONS)
    inputs = [tokenizer.apply_chat_template(chat, **template).to(context.device) for chat in chats]
    prompts, waits = [one.input_ids[0].tolist() for one in inputs], {}
    sampling = {**SAMPLING, "min_new_tokens": _TOKENS} if is_sampled else {}

    def reply(place: int, **options: Any) -> list[int]:
        return model.generate(**inputs[place], max_new_tokens=_TOKENS, **sampling, **options)[0].tolist()

    def served(name: str | None) -> list[list[int]]:
        def timed(place: int) -> tuple[list[int], float]:
            return reply(place, streamer=(clock := Clock())), clock.wait

        replies, seconds = zip(*_arriving(timed), strict=True)
        if name:
            waits[name] = seconds
        return list(replies)

    def fast(name: str = "fast", **speed: Any) -> list[list[int]]:
        with hf_fastgen.install(**speed):
            return served(name if name == _ALONE or is_default(speed) else None)

    def first_tokens(*_: Any) -> list[Figure]:
        summaries = {"median": statistics.median, "worst": max}
        pairs = ((name, kind) for name in waits for kind in summaries)
        return [
            Figure(f"{name}: {kind} seconds to the first token", summaries[kind](waits[name])) for name, kind in pairs
        ]

    variants = {"stock": lambda: served("stock"), "fast": fast, _ALONE: lambda: fast(_ALONE, share_passes=False)}
    variants["stock, in turn"] = lambda: [reply(place) for place in range(len(inputs))]
    if is_sampled:
        targets = [Target(name, OTHER_ORDER, at_least=3.5, precision="half") for name in ("stock", "stock, in turn")]
        return Workload(variants, sample_agreement(model, _TOKENS), targets)
    variants |= generate_batch(model, prompts, max_new_tokens=_TOKENS)
    if complete := llama_cpp.serve(context.gguf, slots=len(prompts)):
        variants["llama.cpp"] = lambda: _arriving(lambda place: complete(prompts[place], _TOKENS))
    targets = [Target(name, at_least=5.5, precision="half") for name in ("stock", "stock, in turn")]
    targets += [Target(name, at_least=1, precision="any") for name in ("generate_batch", "llama.cpp", _ALONE)]
    return Workload(variants, list.__eq__, targets, count=first_tokens)


WORKLOADS = {"threads": threads, "sampled-threads": lambda context: threads(context, is_sampled=True)}
