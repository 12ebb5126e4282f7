"""The optional llama.cpp column. Its answers are not checked."""

import atexit
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from bench.context import Context


def serve(gguf: Path | None, slots: int, tokens: int = 512) -> Callable[..., dict[str, Any]] | None:
    """Starts `llama-server` on this computer, so that no run pays for loading the model."""
    if gguf is None:
        return None
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = {"--model": gguf, "--port": port, "--threads": torch.get_num_threads()}
    flags |= {"--parallel": slots, "--ctx-size": tokens * slots}
    command = ["llama-server", "--log-disable", "--poll", "0", *(str(part) for flag in flags.items() for part in flag)]
    server = subprocess.Popen(command)
    atexit.register(server.terminate)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(prompt: list[int], count: int, **options: Any) -> dict[str, Any]:
        body = json.dumps({"prompt": prompt, "n_predict": count, "temperature": 0, "cache_prompt": False, **options})
        with direct.open(f"http://127.0.0.1:{port}/completion", body.encode()) as reply:
            return json.load(reply)

    while server.poll() is None:
        try:
            complete([1], 1)
            return complete
        except OSError:  # it is still loading
            time.sleep(0.5)
    raise SystemExit(f"llama-server could not serve {gguf}.")


def variant(context: Context, prompts: list[list[int]], new_tokens: int) -> dict[str, Callable[[], Any]]:
    complete = serve(context.gguf, slots=1)
    return {"llama.cpp": lambda: [complete(prompt, new_tokens) for prompt in prompts]} if complete else {}
