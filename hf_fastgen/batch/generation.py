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
from hf_fastgen.batch.prompts import Encoder, Prompt
from hf_fastgen.batch.records import Entry, Result, TooLong, answer
from hf_fastgen.batch.system_prompts import Ids, SystemPrompts
from hf_fastgen.controls.sampling.rng import as_integer, seed_at
from hf_fastgen.options.declarations import GRAMMARS, TOOL_OPTIONS
from hf_fastgen.options.per_row import PerRow
from hf_fastgen.planning.call import Installed
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.protocol.messages import without_nulls
from hf_fastgen.protocol.parameters import Parameters, check_defaults, parameters_of
from hf_fastgen.protocol.replies import Replies, Sample
from hf_fastgen.text.calls.call_reader import CallReader
from hf_fastgen.utils.bounded_cache import BoundedCache

CHAT_TOKENS, COMPLETION_TOKENS = 1024, 16  # for a request that names no limit
_OPENAI_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
_COMPILED = *GRAMMARS, *TOOL_OPTIONS, "choices", "logit_bias"  # options whose faults show only when they compile
_MOST_PREFIX_TOKENS = 8192  # the most tokens of system prompts that are held at once, unless one alone is longer
_MOST_LATE_REQUESTS = 64  # the most requests in a call whose results come only at its end


@dataclass(frozen=True)
class Row:
    """One choice of a request, which is one row of a call."""

    prompt: Prompt
    options: dict[str, Any]  # its entry of `per_row`


@dataclass(frozen=True, eq=False)
class Request:
    """A request that has passed all checks."""

    entry: Entry
    parameters: Parameters
    prompts: list[Prompt]
    rows: list[Row]

    @property
    def prefix(self) -> Ids:
        """Only a chat has a system prompt, and a request has only one chat."""
        return self.prompts[0].prefix

    @property
    def call_key(self) -> tuple:
        """Requests with equal keys can share a call."""
        has_stops = "stop_strings" in self.parameters.row
        return self.prompts[0].adds_special_tokens, bool(self.prefix), has_stops, self.parameters.top_logprobs

    @property
    def is_late(self) -> bool:
        """Whether its result waits for the call's end, since a stream's pieces lack the top log-probabilities."""
        return bool(self.parameters.top_logprobs)


class Generation:
    def __init__(
        self, model: Any, tokenizer: Any, name: str, defaults: dict[str, Any], seed: int = 0, exact: bool = True
    ) -> None:
        """`defaults` has parameters for the requests that lack them, and replies give `name` as their model."""
        check_defaults(defaults)
        self.pipeline = TextGenerationPipeline(model=model, tokenizer=tokenizer, device=model.device)
        self._defaults, self._seed, self._exact = defaults, seed, exact
        facts = ModelFacts(model)
        self._encoder = Encoder(tokenizer, finds_prefixes=exact and bool(facts.half_precision))
        self._replies = Replies(name, tokenizer)
        self._system_prompts = SystemPrompts(model)
        self._checked: BoundedCache[None] = BoundedCache(64)
        self._positions = facts.positions
        # What the checkpoint recommends comes before OpenAI's defaults.
        recommended = without_nulls(model.generation_config.to_diff_dict())
        self._sampling = {name: recommended.get(name, default) for name, default in _OPENAI_SAMPLING.items()}
        # A chat model may end its turn with the tokenizer's EOS, though its config names another.
        ends = model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        self._eos_ids = sorted({token for token in ends if token is not None and token < facts.vocabulary})

    def __call__(self, entries: list[Entry]) -> Iterator[Result]:
        return answer(entries, self._prepare, _groups, self._run, self.pipeline.device)

    def _prepare(self, entry: Entry) -> Request:
        parameters = parameters_of(entry.url, json.loads(entry.body), self._defaults)
        if parameters.is_chat:
            prompts = [self._encoder.chat(parameters.prompts[0], parameters.template_options)]
        else:
            prompts = list(map(self._encoder.text, parameters.prompts))
        if len({prompt.adds_special_tokens for prompt in prompts}) > 1:
            raise ValueError("`prompt` cannot have both strings and token ids.")
        rows = [
            Row(prompt, self._row_options(entry, parameters, prompt, sample))
            for prompt in prompts
            for sample in range(parameters.samples)
        ]
        request = Request(entry, parameters, prompts, rows)
        if compiled := {name: parameters.row[name] for name in _COMPILED if name in parameters.row}:
            self._checked.get(json.dumps(compiled), lambda: self._check(request))
        return request

    def _check(self, request: Request) -> None:
        """Prepares a call, so that a bad schema raises now, and breaks up no batch."""
        row = request.rows[0]
        with install():
            explain(self.pipeline, row.prompt.text, **self._call_options(request, [row]))

    def _row_options(self, entry: Entry, parameters: Parameters, prompt: Prompt, sample: int) -> dict[str, Any]:
        row = {**self._sampling, **parameters.row, "max_new_tokens": self._max_new_tokens(parameters, prompt)}
        if row["temperature"] == 0:  # OpenAI's requests often have these anyway, and `generate` would warn of them
            return {name: value for name, value in row.items() if name not in (*_OPENAI_SAMPLING, "min_p", "seed")}
        digest = hashlib.sha256(json.dumps([self._seed, entry.custom_id]).encode()).digest()
        seed = as_integer(row.get("seed", int.from_bytes(digest[:8], "little")))
        return {**row, "do_sample": True, "seed": seed_at(seed, sample)}

    def _max_new_tokens(self, parameters: Parameters, prompt: Prompt) -> int:
        asked = parameters.row.get("max_new_tokens")
        room = self._positions - len(prompt.ids)
        if room < (asked or 1):
            raise TooLong(
                f"The model takes {self._positions} tokens, but the prompt has {len(prompt.ids)} and the reply needs "
                f"{asked or 1}. Shorten the prompt, or lower `max_tokens`."
            )
        return asked or int(min(CHAT_TOKENS if parameters.is_chat else COMPLETION_TOKENS, room))

    def _call_options(self, request: Request, rows: list[Row]) -> dict[str, Any]:
        """The pipeline's arguments for `rows`, whose requests all have the `call_key` of this one."""
        options = {
            "per_row": [row.options for row in rows],
            "max_new_tokens": max(row.options["max_new_tokens"] for row in rows),
            "add_special_tokens": request.prompts[0].adds_special_tokens,
            "do_sample": False,
            "num_beams": 1,
            "num_return_sequences": 1,
            "return_tensors": True,
        }
        if self._eos_ids:
            options["eos_token_id"] = self._eos_ids
        if "stop_strings" in request.parameters.row:
            options["stop_scope"] = "generated"
        if request.parameters.top_logprobs is not None:
            options["output_logprobs"] = "raw"
        if request.parameters.top_logprobs:
            options["top_logprobs"] = request.parameters.top_logprobs
        return options

    def _run(self, requests: list[Request]) -> Iterator[tuple[Request, dict[str, Any]]]:
        """Makes one call, as a stream, and yields each request with its response as soon as all its rows have ended."""
        rows = [row for request in requests for row in request.rows]
        samples_of = {request: [Sample() for _ in request.rows] for request in requests}
        by_row = [(request, sample) for request in requests for sample in samples_of[request]]
        prefixes = {row.prompt.ids: row.prompt.prefix for row in rows if row.prompt.prefix}
        self._system_prompts.serve(prefixes)
        pieces = stream(self.pipeline, [row.prompt.text for row in rows], **self._call_options(requests[0], rows))
        speed = {"exact": self._exact, "prefix_cache": self._system_prompts if prefixes else None}
        with closing(pieces):
            # The first read starts the stream's thread, which keeps these defaults. Our own reader never sees them.
            with patches.attached(Installed(True, speed)):
                first = next(pieces)
            for piece in chain([first], pieces):
                request, sample = by_row[piece.row]
                sample.add(piece)
                samples = samples_of[request]
                if piece.finish_reason and not request.is_late and all(sample.finish_reason for sample in samples):
                    yield request, self._response(request, samples)
        if requests[0].is_late:
            for (_, sample), (output,) in zip(by_row, pieces.output, strict=True):
                steps = zip(output["top_token_ids"], output["top_logprobs"], strict=True)
                sample.top = [list(zip(ids, logprobs, strict=True)) for ids, logprobs in steps]
            for request in requests:
                yield request, self._response(request, samples_of[request])

    def _response(self, request: Request, samples: list[Sample]) -> dict[str, Any]:
        if "tools" in request.parameters.row:
            reader = CallReader(self.pipeline.tokenizer, {}, PerRow([request.parameters.row]))
            for sample in samples:
                sample.reply = reader.read(0, list(request.prompts[0].ids), sample.token_ids)
        prompt_tokens = sum(len(prompt.ids) for prompt in request.prompts)
        return self._replies.body(request.entry.custom_id, request.parameters, prompt_tokens, samples)


def _groups(requests: list[Request]) -> Iterator[list[Request]]:
    """Yields the requests of each call. Those with one system prompt stay together."""
    by_key: dict[tuple, list[Request]] = {}
    for request in sorted(requests, key=lambda request: request.prefix):
        by_key.setdefault(request.call_key, []).append(request)
    for alike in by_key.values():
        group: list[Request] = []
        prefixes: set[Ids] = set()
        for request in alike:
            prefix = request.prefix
            has_no_room = prefix not in prefixes and sum(map(len, prefixes)) + len(prefix) > _MOST_PREFIX_TOKENS
            if group and (has_no_room or (request.is_late and len(group) == _MOST_LATE_REQUESTS)):
                yield group
                group, prefixes = [], set()
            group.append(request)
            prefixes.add(prefix)
        yield group
