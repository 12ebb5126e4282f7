"""A server in a thread of the tests' own, with a tiny model, and OpenAI's client for it."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import httpx
import openai
import torch

from hf_fastgen.api import patches
from hf_fastgen.protocol.requests import RequestReader
from hf_fastgen.serve.app import Server
from hf_fastgen.serve.jobs import Jobs
from hf_fastgen.serve.worker import Limits, Worker
from tests.support.models import EOS, tiny_model
from tests.support.tools import chat_tokenizer, tool_of, wishing

WAIT = 120  # seconds after which a test counts as hung
HI = [{"role": "user", "content": "the cat sat"}]
ENDLESS = {"logit_bias": {str(EOS): -100}, "max_tokens": 10**6}  # with the `positions` for it
WEATHER = tool_of("get_weather", city={"enum": ["Paris", "Rome"]})
TIME = tool_of("get_time", zone={"enum": ["UTC"]})


def parts(dtype=torch.float32, style="qwen", positions=1024, device="cpu"):
    tokenizer = chat_tokenizer(style)
    model = tiny_model("llama", device, vocab_size=len(tokenizer), max_position_embeddings=positions)
    return model.to(dtype), tokenizer


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def client_for(port, key="none", kind=openai.OpenAI):
    """It checks each reply against OpenAI's types, and goes through no proxy."""
    direct = openai.DefaultHttpxClient if kind is openai.OpenAI else openai.DefaultAsyncHttpxClient
    options = {"max_retries": 0, "timeout": WAIT, "_strict_response_validation": True}
    return kind(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, http_client=direct(trust_env=False), **options)


def post_unread(port, url, body, key="none"):
    """Sends a request, and returns its socket with nothing read."""
    connection, data = socket.socket(), json.dumps(body).encode()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    connection.connect(("127.0.0.1", port))
    head = f"POST {url} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(data)}"
    connection.sendall(f"{head}\r\n\r\n".encode() + data)
    return connection


@dataclass
class Running:
    model: Any
    tokenizer: Any
    worker: Worker
    server: Server
    thread: threading.Thread
    port: int
    client: openai.OpenAI
    http: httpx.Client

    def chat(self, messages=HI, **options):
        options = {"temperature": 0, "max_tokens": 8, **options}
        return self.client.chat.completions.create(model="tiny", messages=messages, **options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model="tiny", prompt=prompt, **{"temperature": 0, **options})

    def ids_of(self, messages):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]

    def stock(self, prompt, count=8):
        """Stock's greedy text for a chat or a plain prompt, and each of its tokens' log-probability."""
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else self.ids_of(prompt)
        options = {"max_new_tokens": count, "return_dict_in_generate": True, "output_logits": True, "fastgen": False}
        with patches.attached():
            output = self.model.generate(torch.tensor([ids], device=self.model.device), **options)
        new = [token for token in output.sequences[0, len(ids) :].tolist() if token != EOS]
        logprobs = [logits[0].log_softmax(0)[token].item() for logits, token in zip(output.logits, new, strict=False)]
        return self.tokenizer.decode(new, skip_special_tokens=True), logprobs

    @contextlib.contextmanager
    def wishing(self, *texts):
        """The model would like to write each text in turn, one for each choice."""
        scripts, call_options = iter(map(self.tokenizer.encode, texts)), RequestReader.call_options

        def with_wish(reader, parameters, rows):
            wish = wishing([next(scripts)], len(rows[0].prompt.ids))
            return {**call_options(reader, parameters, rows), "logits_processor": [wish]}

        with mock.patch.object(RequestReader, "call_options", with_wish):
            yield


@contextlib.contextmanager
def serving(model, tokenizer, keys=(), limits=Limits(), **options):  # noqa: B008
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        client_for(port := listener.getsockname()[1], *keys[:1]) as client,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=WAIT) as http,
    ):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2048)  # which a client that does not read soon fills
        worker = Worker(Jobs(model, tokenizer, **options), limits)
        server = Server("tiny", worker, list(keys))
        (thread := threading.Thread(target=server.serve_on, args=(listener,), daemon=True)).start()
        try:
            until(lambda: server.started)
            yield Running(model, tokenizer, worker, server, thread, port, client, http)
        finally:
            server.should_exit = True
            thread.join(WAIT)
        assert not thread.is_alive() and not worker.requests


@contextlib.contextmanager
def command(model, log, *options):
    """Starts the server as a user would. Yields its process and its port."""
    arguments = [sys.executable, "-m", "hf_fastgen.serve", model, "--port", "0", "--device", "cpu", *options]
    root = Path(__file__).parents[2]
    with log.open("w") as file, subprocess.Popen(arguments, cwd=root, stdout=file, stderr=file) as process:
        try:
            until(lambda: "Started server" in log.read_text() or process.poll() is not None)
            assert (port := re.search(r"http://127.0.0.1:(\d+)/v1", log.read_text())), log.read_text()
            yield process, int(port[1])
        finally:
            process.kill()


def until(holds):
    deadline = time.monotonic() + WAIT
    while not holds():
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(0.005)


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
