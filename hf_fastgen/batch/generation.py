"""`Generation`: the task that answers chats and completions, through the text-generation pipeline's lists."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

from transformers import TextGenerationPipeline

from hf_fastgen.api import patches
from hf_fastgen.api.explanation import explain
from hf_fastgen.api.plugin import install
from hf_fastgen.api.streaming import stream
from hf_fastgen.batch.openings import Openings
from hf_fastgen.batch.records import Entry, Result, answer
from hf_fastgen.batch.system_prompts import SystemPrompts
from hf_fastgen.options.declarations import GRAMMARS, TOOL_OPTIONS
from hf_fastgen.options.values import Values
from hf_fastgen.planning.call import Installed
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.protocol.deltas import Delta, DeltaReader
from hf_fastgen.protocol.fields import check_defaults
from hf_fastgen.protocol.parameters import parameters_of
from hf_fastgen.protocol.replies import writer_of
from hf_fastgen.protocol.requests import Ids, Request, RequestReader, Row
from hf_fastgen.protocol.writer import Writer
from hf_fastgen.utils.bounded_cache import BoundedCache

CHAT_TOKENS = 1024  # for a request that names no limit
_COMPILED = *GRAMMARS, *TOOL_OPTIONS, "choices", "logit_bias"  # options whose faults show only when they compile
_MOST_PREFIX_TOKENS = 8192  # the most tokens of system prompts that are held at once, unless one alone is longer
_NO_STREAM = Values("false in a batch", lambda value: value is False)


@dataclass(frozen=True, eq=False)
class Checked(Request):
    """A request that has passed all checks."""

    entry: Entry
    prefix: Ids  # its system prompt, if that is computed in a pass of its own

    @property
    def call_key(self) -> tuple:
        """Requests with equal keys can share a call."""
        parameters = self.parameters
        kind = parameters.is_chat, self.prompts[0].adds_special_tokens, self.generates
        return *kind, bool(self.prefix), "stop_strings" in parameters.row, parameters.top_logprobs


class Generation:
    def __init__(
        self, model: Any, tokenizer: Any, name: str, defaults: dict[str, Any], seed: int = 0, exact: bool = True
    ) -> None:
        """`defaults` has parameters for the requests that lack them, and replies give `name` as their model."""
        check_defaults(defaults)
        _NO_STREAM.check("stream", defaults.get("stream"))
        self.pipeline = TextGenerationPipeline(model=model, tokenizer=tokenizer, device=model.device)
        self._name, self._defaults, self._seed, self._exact = name, defaults, seed, exact
        self._reader = RequestReader(model, tokenizer, CHAT_TOKENS)
        self._openings = Openings(self._reader) if exact and ModelFacts(model).half_precision else None
        self._system_prompts = SystemPrompts(model)
        self._checked: BoundedCache[None] = BoundedCache(64)

    def __call__(self, entries: list[Entry]) -> Iterator[Result]:
        return answer(entries, self._prepare, _groups, self._run, self.pipeline.device)

    def _prepare(self, entry: Entry) -> Checked:
        parameters = parameters_of(entry.url, json.loads(entry.body), self._defaults)
        _NO_STREAM.check("stream", parameters.given.get("stream"))
        digest = hashlib.sha256(json.dumps([self._seed, entry.custom_id]).encode()).digest()
        read = self._reader.read(parameters, seed=int.from_bytes(digest[:8], "little"))
        if read.generates and not parameters.is_chat:
            self._require_texts(read)
        prefix = self._openings.prefix_of(read) if self._openings and parameters.is_chat else ()
        request = Checked(**vars(read), entry=entry, prefix=prefix)
        compiled = {name: parameters.row[name] for name in _COMPILED if name in parameters.row}
        if compiled and request.generates:
            self._checked.get(json.dumps(compiled), lambda: self._check(request))
        return request

    def _require_texts(self, request: Request) -> None:
        """The pipeline takes only text, so token ids have to come back from theirs."""
        from_ids = [prompt for prompt in request.prompts if not prompt.adds_special_tokens]
        if 0 < len(from_ids) < len(request.prompts):
            raise ValueError("`prompt` cannot have both strings and token ids.")
        if any(self._reader.ids_of(prompt.text) != prompt.ids for prompt in from_ids):
            raise ValueError("The token ids of `prompt` are not those that the tokenizer gives their text.")

    def _check(self, request: Request) -> None:
        """Prepares a call, so that a bad schema raises now, and breaks up no batch."""
        row = request.rows[0]
        with install():
            explain(self.pipeline, row.prompt.text, **self._call_options(request, [row]))

    def _call_options(self, request: Request, rows: list[Row]) -> dict[str, Any]:
        """The pipeline's arguments for `rows`, whose requests all have the `call_key` of this one."""
        options = self._reader.call_options(request.parameters, rows)
        return {**options, "add_special_tokens": request.prompts[0].adds_special_tokens, "return_tensors": True}

    def _run(self, requests: list[Checked]) -> Iterator[tuple[Request, dict[str, Any]]]:
        """Yields each request with its response as soon as all its rows have ended."""
        for writer, delta in self._deltas(requests):
            writer.add(delta)
            if writer.is_done:
                yield writer.request, writer.body()

    def _deltas(self, requests: list[Checked]) -> Iterator[tuple[Writer, Delta]]:
        """Makes one call, as a stream."""
        by_row = []
        for request in requests:
            writer = writer_of(request, self._name, request.entry.custom_id)
            for row in range(len(request.rows)):
                by_row.append((writer, reader := DeltaReader(request, row, self.pipeline.tokenizer)))
                if request.parameters.echoes:
                    yield writer, reader.echo(self.pipeline.model)
        if not requests[0].generates:
            return
        rows = [row for request in requests for row in request.rows]
        prefixes = {request.prompts[0].ids: request.prefix for request in requests if request.prefix}
        self._system_prompts.serve(prefixes)
        pieces = stream(self.pipeline, [row.prompt.text for row in rows], **self._call_options(requests[0], rows))
        pieces._channel.parts_thoughts = self._reader.may_think(requests[0].parameters)
        speed = {"exact": self._exact, "prefix_cache": self._system_prompts if prefixes else None}
        with closing(pieces):
            # The first read starts the stream's thread, which keeps these defaults. Our own reader never sees them.
            with patches.attached(Installed(True, speed)):
                first = next(pieces)
            for piece in chain([first], pieces):
                writer, reader = by_row[piece.row]
                yield writer, reader.read(piece)


def _groups(requests: list[Checked]) -> Iterator[list[Checked]]:
    """Yields the requests of each call. Those with one system prompt stay together."""
    by_key: dict[tuple, list[Checked]] = {}
    for request in sorted(requests, key=lambda request: request.prefix):
        by_key.setdefault(request.call_key, []).append(request)
    for alike in by_key.values():
        group: list[Checked] = []
        prefixes: set[Ids] = set()
        for request in alike:
            prefix = request.prefix
            has_no_room = prefix not in prefixes and sum(map(len, prefixes)) + len(prefix) > _MOST_PREFIX_TOKENS
            if group and has_no_room:
                yield group
                group, prefixes = [], set()
            group.append(request)
            prefixes.add(prefix)
        yield group
