"""The workload of OpenAI's API: 8 clients stream 32 chats from each server, which runs in a process of its own."""

import contextlib
import functools
import http.client
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import sysconfig
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from bench.context import Context
from bench.generation import SMOL
from bench.measure import Figure, Target, Workload
from bench.rounding import is_half, replies_part_at_a_tie
from hf_fastgen.api import patches
from hf_fastgen.engine.scheduler import Scheduler
from hf_fastgen.protocol.fields import CHAT
from hf_fastgen.serve.jobs import Jobs

_CLIENTS, _REQUESTS, _SYSTEM_TOKENS, _NEW_TOKENS = 8, 32, 256, 64
_HOST = "127.0.0.1"
_BATCHING, _NO_HTTP, _LLAMA = "stock, batching", "no HTTP", "llama.cpp"
# Their replies run past the limit, which no parameter could ensure on all servers.
_TASKS = "Write a long story about {}.", "Write a long essay on {}.", "List ten facts about {}.", "Write a poem on {}."
_TOPICS = "the sea", "a lighthouse", "bread", "the moon", "an old train", "bees", "a violin", "the desert"
_CHECKED = 8  # of the replies that differ from stock's


class _Reply(NamedTuple):
    text: str
    tokens: int
    wait: float  # seconds to the first text


def _body(chat: list[dict[str, str]]) -> bytes:
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps({"model": SMOL, "messages": chat, "temperature": 0, "max_tokens": _NEW_TOKENS, **stream}).encode()


class _Process:
    """A server on the loopback address, which ends with this object."""

    def __init__(self, *command: Any) -> None:
        with socket.create_server((_HOST, 0)) as free:
            self._port = free.getsockname()[1]
        arguments = list(map(str, [*command, "--host", _HOST, "--port", self._port]))
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(torch.get_num_threads())}
        process = subprocess.Popen(arguments, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        weakref.finalize(self, lambda: (process.kill(), process.wait()))
        while process.poll() is None:
            with contextlib.suppress(ConnectionError):  # it is still loading
                self._stream([{"role": "user", "content": "Hi"}])
                return
            time.sleep(0.5)
        raise SystemExit(f"This server has ended: {' '.join(arguments)}")

    def __call__(self, chats: list) -> list[_Reply]:
        with ThreadPoolExecutor(_CLIENTS) as clients:
            return list(clients.map(self._stream, chats))

    def _stream(self, chat: list) -> _Reply:
        """`openai`'s client would take more of the cores that the server runs on."""
        text, tokens, wait, start = "", 0, 0.0, time.perf_counter()
        with contextlib.closing(http.client.HTTPConnection(_HOST, self._port)) as connection:
            connection.request("POST", CHAT, _body(chat), {"Content-Type": "application/json"})
            reply = connection.getresponse()
            if reply.status == http.HTTPStatus.SERVICE_UNAVAILABLE:
                raise ConnectionError
            for chunk in (json.loads(line.removeprefix(b"data:")) for line in reply if line.startswith(b"data: {")):
                text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                if text and not wait:
                    wait = time.perf_counter() - start
        if not tokens:
            raise RuntimeError(f"A server has sent no tokens, and the status {reply.status}.")
        return _Reply(text, tokens, wait)


def _without_http(model: Any, tokenizer: Any) -> Callable[[list], list[_Reply]]:
    """Our server's jobs in a plain loop, with no socket, no event loop and no other thread."""
    jobs = Jobs(model, tokenizer)

    def answer(chats: list) -> list[_Reply]:
        waiting, deltas = deque(chats), {}
        with patches.attached(), Scheduler(model) as scheduler:
            while waiting or not scheduler.is_idle:
                if waiting and len(scheduler.running) < _CLIENTS:
                    request, own = jobs.read(CHAT, _body(waiting.popleft())), []
                    job = jobs.prepare(SimpleNamespace(request=request, caller=b"", is_closed=False, put=own.append), 0)
                    deltas[job] = own
                    scheduler.submit(job)
                for job in scheduler.step():
                    job.result()
                    deltas[job].append(job.listener.last)
        return [_Reply("".join(one.text for one in own), sum(one.tokens for one in own), 0) for own in deltas.values()]

    return answer


def _servers(context: Context, dtype: torch.dtype) -> dict[str, Callable[[list], list[_Reply]]]:
    placing = "--device", context.device, "--dtype", str(dtype).removeprefix("torch.")
    stock = Path(sysconfig.get_path("scripts"), "transformers"), "serve", SMOL, *placing
    # By default it takes most of the free memory.
    memory = "--cb-num-blocks", 768, "--cb-block-size", 32, "--cb-max-batch-tokens", 512
    servers = {
        "stock": _Process(*stock),
        _BATCHING: _Process(*stock, "--continuous-batching", *memory),
        "fast": _Process(sys.executable, "-m", "hf_fastgen.serve", SMOL, *placing),
    }
    if context.gguf is not None:
        size = "--parallel", _CLIENTS, "--ctx-size", 512 * _CLIENTS, "--threads", torch.get_num_threads()
        servers[_LLAMA] = _Process("llama-server", "--model", context.gguf, "--poll", 0, *size)
    return servers


def server(context: Context) -> Workload:
    """Stock is `transformers serve`, and each of its two modes has the target."""
    model, tokenizer = context.load(SMOL)
    system = tokenizer.decode(context.articles(tokenizer, 1, _SYSTEM_TOKENS).input_ids[0])
    questions = [task.format(topic) for topic in _TOPICS for task in _TASKS][: context.part_of(_REQUESTS)]
    runs: dict[str, list[tuple[float, list[_Reply]]]] = {}

    def chats_of(run: int) -> list:
        """Each run has a system prompt of its own, so that no server has it cached from the last."""
        opening = {"role": "system", "content": f"{run + 1}. {system}"}
        return [[opening, {"role": "user", "content": question}] for question in questions]

    def timed(name: str, answer: Callable[[list], list[_Reply]]) -> Callable[[], list[str]]:
        numbers = itertools.count()

        def run() -> list[str]:
            start = time.perf_counter()
            replies = answer(chats_of(next(numbers)))
            runs.setdefault(name, []).append((time.perf_counter() - start, replies))
            return [reply.text for reply in replies]

        return run

    parts_at_a_tie = functools.partial(replies_part_at_a_tie, model, tokenizer)

    def agree(theirs: list[str], ours: list[str]) -> bool:
        """Of the first runs. A text that is tokenized again may hide a tie, so a few get the benefit of the doubt."""
        cases = zip(chats_of(0), theirs, ours, strict=True)
        differing = [(chat, one, other) for chat, one, other in cases if one != other][:_CHECKED]
        return sum(not parts_at_a_tie(*case) for case in differing) <= (_CHECKED // 4 if is_half(model) else 0)

    def figures(*_: Any) -> list[Figure]:
        found = []
        for name, own in runs.items():
            own = own[1:] or own  # the first warms up
            rates = [sum(reply.tokens for reply in replies) / seconds for seconds, replies in own]
            found.append(Figure(f"{name}: tokens a second", statistics.median(rates)))
            if name != _NO_HTTP:
                waits = [reply.wait for _, replies in own for reply in replies]
                found.append(Figure(f"{name}: median seconds to the first token", statistics.median(waits)))
                found.append(Figure(f"{name}: worst seconds to the first token", max(waits)))
        return found

    answers = {**_servers(context, model.dtype), _NO_HTTP: _without_http(model, tokenizer)}
    bounds = {"stock": 5, _BATCHING: 5, _NO_HTTP: 0.9, _LLAMA: 1}
    targets = [Target(name, at_least=bound, precision="any") for name, bound in bounds.items()]
    return Workload({name: timed(name, answer) for name, answer in answers.items()}, agree, targets, count=figures)


WORKLOADS = {"server": server}
