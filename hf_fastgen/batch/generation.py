"""`Generation`: the task that answers chats and completions, through the text-generation pipeline's lists."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from transformers import TextGenerationPipeline

from hf_fastgen.api import patches
from hf_fastgen.api.explanation import explain
from hf_fastgen.api.plugin import install
from hf_fastgen.api.streaming import stream
from hf_fastgen.batch.prompts import Encoder, Prompt
from hf_fastgen.batch.records import Entry, Result, TooLong, isolating, prepared
from hf_fastgen.batch.system_prompts import Ids, SystemPrompts
from hf_fastgen.controls.sampling.rng import as_integer, seed_at
from hf_fastgen.options.declarations import GRAMMARS, TOOL_OPTIONS
from hf_fastgen.options.per_row import PerRow
from hf_fastgen.planning.call import Installed
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.protocol.parameters import Parameters, check_defaults, parameters_of
from hf_fastgen.protocol.replies import Replies, Sample
from hf_fastgen.text.calls.call_reader import CallReader
from hf_fastgen.utils.bounded_cache import BoundedCache

CHAT_TOKENS, COMPLETION_TOKENS = 1024, 16  # for a request that names no limit
_OPENAI_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
_COMPILED = *GRAMMARS, *TOOL_OPTIONS, "choices", "logit_bias"
_MOST_PREFIX_TOKENS = 8192  # of the system prompts that are held at once, unless one alone is longer
_MOST_LATE_REQUESTS = 64  # of a call whose results come only at its end


@dataclass(frozen=True)
class Job:
    """A request that has passed all checks."""

    entry: Entry
    parameters: Parameters
    prompts: list[Prompt]
    rows: list[tuple[Prompt, dict[str, Any]]]  # for each choice, its prompt and its entry of `per_row`

    @property
    def kind(self) -> tuple:
        """Jobs of one kind can share a call."""
        first, has_stops = self.prompts[0], "stop_strings" in self.parameters.row
        return first.adds_special_tokens, bool(first.prefix), has_stops, self.parameters.top_logprobs

    @property
    def is_late(self) -> bool:
        """Whether it needs more than a stream's pieces hold."""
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
        self._replies, self._system_prompts = Replies(name, tokenizer), SystemPrompts(model)
        self._checked: BoundedCache[None] = BoundedCache(64)
        self._positions = facts.positions
        # What the checkpoint recommends comes before OpenAI's defaults.
        own = model.generation_config.to_diff_dict()
        self._sampling = _OPENAI_SAMPLING | {name: own[name] for name in _OPENAI_SAMPLING if own.get(name) is not None}
        # A chat model may end its turn with the tokenizer's EOS, though its config names another.
        ends = model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        self._eos_ids = sorted({token for token in ends if token is not None and token < facts.vocabulary})

    def __call__(self, entries: list[Entry]) -> Iterator[Result]:
        jobs, failed = prepared(entries, self._job)
        yield from failed
        for group in _groups(jobs):
            yield from isolating(self._run, group, torch.ones(1, device=self.pipeline.device).item)

    def _job(self, entry: Entry) -> Job:
        parameters = parameters_of(entry.url, json.loads(entry.body), self._defaults)
        if parameters.is_chat:
            prompts = [self._encoder.chat(parameters.prompts[0], parameters.template_options)]
        else:
            prompts = list(map(self._encoder.text, parameters.prompts))
        if len({prompt.adds_special_tokens for prompt in prompts}) > 1:
            raise ValueError("`prompt` cannot have both strings and token ids.")
        rows = [
            (prompt, {**self._row(entry, parameters, sample), "max_new_tokens": self._limit(parameters, prompt)})
            for prompt in prompts
            for sample in range(parameters.samples)
        ]
        job = Job(entry, parameters, prompts, rows)
        if compiled := {name: parameters.row[name] for name in _COMPILED if name in parameters.row}:
            self._checked.get(json.dumps(compiled), lambda: self._check(job))
        return job

    def _check(self, job: Job) -> None:
        """Prepares a call, so that a bad schema raises now, and breaks up no batch."""
        prompt, row = job.rows[0]
        with install():
            explain(self.pipeline, prompt.text, **self._options(job, [row]))

    def _row(self, entry: Entry, parameters: Parameters, sample: int) -> dict[str, Any]:
        row = self._sampling | parameters.row
        if row["temperature"] == 0:  # OpenAI's requests often have these anyway, and `generate` would warn of them
            return {name: value for name, value in row.items() if name not in (*_OPENAI_SAMPLING, "min_p", "seed")}
        digest = hashlib.sha256(json.dumps([self._seed, entry.custom_id]).encode()).digest()
        seed = as_integer(row.get("seed", int.from_bytes(digest[:8], "little")))
        return {**row, "do_sample": True, "seed": seed_at(seed, sample)}

    def _limit(self, parameters: Parameters, prompt: Prompt) -> int:
        asked, room = parameters.row.get("max_new_tokens"), self._positions - len(prompt.ids)
        if room < (asked or 1):
            raise TooLong(
                f"The model takes {self._positions} tokens, but the prompt has {len(prompt.ids)} and the reply needs "
                f"{asked or 1}. Shorten the prompt, or lower `max_tokens`."
            )
        return asked or int(min(CHAT_TOKENS if parameters.is_chat else COMPLETION_TOKENS, room))

    def _options(self, job: Job, per_row: list[dict[str, Any]]) -> dict[str, Any]:
        """For a call of that job's kind."""
        top = job.parameters.top_logprobs
        return {
            "per_row": per_row,
            "max_new_tokens": max(row["max_new_tokens"] for row in per_row),
            "add_special_tokens": job.prompts[0].adds_special_tokens,
            "do_sample": False,
            "num_beams": 1,
            "num_return_sequences": 1,
            "return_tensors": True,
            **({"eos_token_id": self._eos_ids} if self._eos_ids else {}),
            **({"stop_scope": "generated"} if "stop_strings" in job.parameters.row else {}),
            **({} if top is None else {"output_logprobs": "raw"}),
            **({"top_logprobs": top} if top else {}),
        }

    def _run(self, jobs: list[Job]) -> Iterator[Result]:
        """One call, as a stream, which tells when each row ends."""
        rows = [row for job in jobs for row in job.rows]
        samples = [[Sample() for _ in job.rows] for job in jobs]
        owners = [(job, own, sample) for job, own in zip(jobs, samples, strict=True) for sample in own]
        prefixes = {prompt.ids: prompt.prefix for prompt, _ in rows if prompt.prefix}
        self._system_prompts.serve(prefixes)
        options = self._options(jobs[0], [row for _, row in rows])
        pieces = stream(self.pipeline, [prompt.text for prompt, _ in rows], **options)
        speed = {"exact": self._exact, "prefix_cache": self._system_prompts if prefixes else None}
        with closing(pieces):
            # The first read starts the stream's thread, which keeps these defaults. Our own reader never sees them.
            with patches.attached(Installed(True, speed)):
                first = next(pieces)
            for piece in chain([first], pieces):
                job, own, sample = owners[piece.row]
                sample.add(piece)
                if piece.finish_reason and not job.is_late and all(one.finish_reason for one in own):
                    yield self._result(job, own)
        if jobs[0].is_late:
            for (_, _, sample), (output,) in zip(owners, pieces.output, strict=True):
                steps = zip(output["top_token_ids"], output["top_logprobs"], strict=True)
                sample.top = [list(zip(*step, strict=True)) for step in steps]
            yield from map(self._result, jobs, samples)

    def _result(self, job: Job, samples: list[Sample]) -> Result:
        if "tools" in job.parameters.row:
            reader = CallReader(self.pipeline.tokenizer, {}, PerRow([job.parameters.row]))
            for sample in samples:
                sample.reply = reader.read(0, list(job.prompts[0].ids), sample.token_ids)
        prompt_tokens = sum(len(prompt.ids) for prompt in job.prompts)
        body = self._replies.body(job.entry.custom_id, job.parameters, prompt_tokens, samples)
        return Result(job.entry.position, job.entry.custom_id, body)


def _groups(jobs: list[Job]) -> Iterator[list[Job]]:
    """The jobs of each call. Those with one system prompt stay together."""
    kinds: dict[tuple, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.prompts[0].prefix):
        kinds.setdefault(job.kind, []).append(job)
    for alike in kinds.values():
        group: list[Job] = []
        prefixes: set[Ids] = set()
        for job in alike:
            prefix = job.prompts[0].prefix
            has_no_room = prefix not in prefixes and sum(map(len, prefixes)) + len(prefix) > _MOST_PREFIX_TOKENS
            if group and (has_no_room or (job.is_late and len(group) == _MOST_LATE_REQUESTS)):
                yield group
                group, prefixes = [], set()
            group.append(job)
            prefixes.add(prefix)
        yield group
