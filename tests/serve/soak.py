"""Soaks the server with good requests, bad ones and disconnects. Nothing may hang, and memory has to stay flat.

It runs in a process of its own, on a tiny model, which serves the most requests in the time.
"""

import argparse
import contextlib
import json
import random
import signal
import socket
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import psutil

from hf_fastgen.protocol.fields import CHAT, COMPLETION, RESPONSE
from hf_fastgen.serve.guards import MOST_BYTES
from tests.batch.helpers import url_of
from tests.serve.helpers import ENDLESS, WAIT, WEATHER, command, parts, post_unread, save
from tests.serve.test_fields import BLAMED
from tests.support.tokenizers import CORPUS

WORDS = " ".join(CORPUS).split()
# Each of these has one right reply, whatever runs beside it.
KNOWN = [{"prompt": word, "max_tokens": 12, "temperature": 0} for word in WORDS[:8]]


class Client:
    """Each of its `ACTS` makes one request, and asserts what has to come of it."""

    def __init__(self, port, seed):
        self.port, self.pick, self.key = port, random.Random(seed), f"key-{seed % 4}"
        headers = {"Authorization": f"Bearer {self.key}"}
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False, timeout=WAIT)
        self.known = {}

    def body(self, url, **fields):
        text = " ".join(self.pick.choices(WORDS, k=self.pick.randint(1, 60)))
        chat = [{"role": "system", "content": CORPUS[0]}, {"role": "user", "content": text}]
        source = {CHAT: {"messages": chat}, COMPLETION: {"prompt": text}, RESPONSE: {"input": chat}}[url]
        return {**source, "max_tokens": self.pick.randint(1, 40), "temperature": self.pick.choice([0, 1]), **fields}

    def post(self, url, body):
        reply = self.http.post(url, json=body)
        assert reply.status_code == 200, reply.text
        return reply

    def ask_again(self):
        body = self.pick.choice(KNOWN)
        choices = self.post(COMPLETION, body).json()["choices"]
        assert choices == self.known.setdefault(body["prompt"], choices)

    def stream(self):
        url = self.pick.choice([CHAT, COMPLETION, RESPONSE])
        last = self.post(url, self.body(url, stream=True)).text.split("\n\n")[-2]
        assert last.startswith(("data: [DONE]", "event: response.completed", "event: response.incomplete")), last

    def sample(self):
        body = self.body(CHAT, n=3, logprobs=True, top_logprobs=2, stop=self.pick.choice(WORDS))
        assert len(self.post(CHAT, body).json()["choices"]) == 3

    def score(self):
        reply = self.post(COMPLETION, self.body(COMPLETION, echo=True, logprobs=1, max_tokens=0)).json()
        assert len(reply["choices"][0]["logprobs"]["tokens"]) == reply["usage"]["prompt_tokens"]

    def follow_a_new_schema(self):
        values = [self.pick.randrange(10**6) for _ in range(2)]
        (choice,) = self.post(CHAT, self.body(CHAT, json_schema={"enum": values}, max_tokens=20)).json()["choices"]
        assert json.loads(choice["message"]["content"]) in values

    def call_a_tool(self):
        body = self.body(CHAT, tools=[WEATHER], tool_choice="get_weather", max_tokens=200)
        assert self.post(CHAT, body).json()["choices"][0]["finish_reason"] == "tool_calls"

    def send_a_bad_request(self):
        body = self.pick.choice([*BLAMED.values(), {"prompt": "x" * 2000}, {"prompt": "a", "n": 999}])
        assert self.http.post(url_of(body), content=json.dumps(body)[: self.pick.choice([9, None])]).status_code == 400

    def send_too_much(self):
        assert self.http.post(CHAT, content=b" " * (MOST_BYTES + 1)).status_code == 413

    def disconnect(self):
        """At once, after some tokens, or after not reading for a while."""
        body = self.body(CHAT, **ENDLESS | {"max_tokens": 500, "stream": self.pick.random() < 0.7})
        with post_unread(self.port, CHAT, body, self.key) as connection:
            time.sleep(self.pick.choice([0, 0.02, 0.5]))
            if body["stream"] and self.pick.random() < 0.5:
                connection.settimeout(WAIT)
                assert connection.recv(99).startswith(b"HTTP/1.1 200")

    def disconnect_within_the_body(self):
        with socket.create_connection(("127.0.0.1", self.port), WAIT) as connection:
            connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{{".encode())

    ACTS = {ask_again: 4, stream: 8, sample: 2, score: 2, follow_a_new_schema: 3, call_a_tool: 1}
    ACTS |= {send_a_bad_request: 4, send_too_much: 0.3, disconnect: 4, disconnect_within_the_body: 1}

    def run(self, end):
        """Goes through all acts once, and then picks among them until the time is up."""
        acts, done = self.pick.sample(list(self.ACTS), len(self.ACTS)), Counter()
        with contextlib.closing(self.http):
            while acts or time.monotonic() < end:
                act = acts.pop() if acts else self.pick.choices(list(self.ACTS), list(self.ACTS.values()))[0]
                act(self)
                done[act.__name__] += 1
        return done


def soak(port, clients, seconds, watch=lambda: None):
    """Counts the acts of each kind. `watch` is called every second."""
    end = time.monotonic() + seconds
    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(Client(port, seed).run, end) for seed in range(clients)]
        while wait(futures, 1).not_done:
            watch()
    return sum((future.result() for future in futures), Counter())


def main():
    parser = argparse.ArgumentParser("python -m tests.serve.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=32)
    arguments, sizes = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with command(save(folder, *parts()), log, "--prefix-cache", "8MB") as (process, port):  # which soon fills
            server = psutil.Process(process.pid)
            idle = server.num_fds()
            done = soak(port, arguments.clients, 60 * arguments.minutes, lambda: sizes.append(server.memory_info().rss))
            time.sleep(2)  # for the last disconnects
            leaked = server.num_fds() - idle
            process.send_signal(signal.SIGTERM)  # after which a request that hangs would keep it running
            code = process.wait(WAIT)
        errors = [line for line in log.read_text().splitlines() if line.startswith(("ERROR", "Traceback"))]
    tenths = [statistics.median(sizes[len(sizes) * i // 10 :][: len(sizes) // 10 + 1]) / 2**20 for i in range(10)]
    print(f"{done.total()} requests: {dict(done)}\nMiB in each tenth of the time:", *map(round, tenths))
    if code or errors or leaked > 0:
        raise SystemExit(f"The server ended with the code {code} and {leaked} more open files, and logged {errors}.")
    if tenths[-1] > 1.03 * tenths[5]:
        raise SystemExit("Memory grew by over 3% in the second half.")


if __name__ == "__main__":
    main()
