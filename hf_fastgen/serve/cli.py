"""The arguments of `python -m hf_fastgen.serve`, and what it does with them."""

import argparse
import contextlib
import gc
import importlib.util
import ipaddress
import os
import signal
import socket
import sys
from typing import Literal

import transformers

from hf_fastgen.cli.loading import DTYPES, Refusal, device_named, load
from hf_fastgen.cli.main import count
from hf_fastgen.runtime.cache.prefix_cache import PrefixCache
from hf_fastgen.serve.jobs import PREFIX_CACHE_SIZE, Jobs
from hf_fastgen.serve.worker import Limits, Worker

KEY_VARIABLE = "HF_FASTGEN_API_KEY"
# In seconds. A pass gives up the GIL at each op, and would wait 5 ms to get it back while a schema compiles.
_SWITCH_INTERVAL = 1e-4


def _key(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("is empty")
    return text.strip()


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"has to be from 0 to 65535, but is {text!r}")
    return int(text)


def _prefix_cache(size: str) -> PrefixCache | Literal[False]:
    try:
        return False if size == "0" else PrefixCache(size)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    description = "Serves a model with OpenAI's API. Requests that run at the same time go through it together."
    parser = argparse.ArgumentParser("python -m hf_fastgen.serve", description=description, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="a name on the Hub, or a folder")
    listening = parser.add_argument_group("listening").add_argument
    listening("--host", default="127.0.0.1", help="any but a loopback address needs a key (default: %(default)s)")
    listening("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    keys = f"repeat it for several callers (default: those in {KEY_VARIABLE}, with commas between them)"
    listening("--api-key", type=_key, action="append", metavar="KEY", help=keys)
    running = parser.add_argument_group("running the model").add_argument
    running("--device", help="default: cuda or mps where there is one")
    running("--dtype", choices=DTYPES, help="default: the checkpoint's")
    running("--exact", action="store_true", help="keep stock's bits in half precision, whatever that costs")
    running("--prefix-cache", type=_prefix_cache, metavar="SIZE", help=f"0 for none (default: {PREFIX_CACHE_SIZE})")
    limit = parser.add_argument_group("limits").add_argument
    for flag, default, meaning in (
        ("--max-requests", Limits.requests, "running or waiting. Any more get 429 (default: %(default)s)"),
        ("--max-running", Limits.rows, "replies that are generated at once (default: %(default)s)"),
        ("--max-running-tokens", None, "no reply starts beyond so many (default: by the model's size)"),
    ):
        limit(flag, type=count, default=default, metavar="N", help=meaning)
    return parser


def _listen(host: str, port: int, has_keys: bool) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (has_keys or ipaddress.ip_address(address[0]).is_loopback):
            raise Refusal(f"Other computers could call a server on {host}. Pass --api-key, or set {KEY_VARIABLE}.")
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise Refusal(f"Cannot listen on port {port} of {host!r}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token may wait for the last one's receipt
    return listener


def _worker(arguments: argparse.Namespace) -> Worker:
    model, tokenizer = load(arguments.model, device_named(arguments.device), arguments.dtype)
    transformers.logging.set_verbosity_error()  # or each call repeats its advice
    try:
        jobs = Jobs(model, tokenizer, arguments.exact, arguments.prefix_cache)
    except ValueError as error:
        raise Refusal(f"Cannot serve {arguments.model!r}: {error}") from None
    if jobs.why_unshared:
        print(f"Each request has passes of its own, since {jobs.why_unshared}.", file=sys.stderr)
    return Worker(jobs, Limits(arguments.max_requests, arguments.max_running, arguments.max_running_tokens))


def _serve(arguments: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise Refusal('The server needs FastAPI and uvicorn. Install them with `pip install "hf_fastgen[serve]"`.')
    from hf_fastgen.serve.app import Server

    keys = arguments.api_key or [key.strip() for key in os.environ.get(KEY_VARIABLE, "").split(",") if key.strip()]
    with _listen(arguments.host, arguments.port, bool(keys)) as listener:
        server = Server(arguments.model, _worker(arguments), keys)
        gc.freeze()  # or each full collection holds up the replies while it walks torch and transformers
        sys.setswitchinterval(_SWITCH_INTERVAL)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        host, port = listener.getsockname()[:2]
        print(f"Serving {arguments.model} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
        server.serve_on(listener)


def main(command: list[str] | None = None) -> None:
    try:
        with contextlib.suppress(KeyboardInterrupt):
            _serve(_parser().parse_args(command))
    except Refusal as error:
        raise SystemExit(str(error)) from None
