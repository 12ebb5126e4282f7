"""The workload of `python -m hf_fastgen.batch`, from the input file to the output file."""

import contextlib
import functools
import io
import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import pipeline

from bench.context import Context
from bench.generation import SMOL
from bench.measure import INEXACT, Target, Workload
from bench.rounding import is_half, replies_part_at_a_tie
from hf_fastgen.batch.generation import Generation
from hf_fastgen.batch.inputs import Source
from hf_fastgen.batch.runner import run
from hf_fastgen.batch.spool import Spool
from hf_fastgen.protocol.fields import CHAT

_REQUESTS, _SYSTEM_TOKENS, _NEW_TOKENS, _BATCH_SIZE = 256, 128, 32, 16
_TASKS = "Is this about sport?", "Give a short title for this:", "Say this in simpler words:", "Who is this about?"
_SCHEMA = {
    "type": "object",
    "properties": {"is_sport": {"type": "boolean"}},
    "required": ["is_sport"],
    "additionalProperties": False,
}
_CHECKED = 8  # of the replies that differ from stock's


def _line(number: int, chat: list[dict[str, str]]) -> str:
    body = {"messages": chat, "temperature": 0, "max_tokens": _NEW_TOKENS}
    if number % len(_TASKS) == 0:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "topic", "schema": _SCHEMA}}
    return json.dumps({"custom_id": str(number), "method": "POST", "url": CHAT, "body": body}) + "\n"


def batch_file(context: Context) -> Workload:
    """A quarter of our requests have a schema. Stock is the pipeline in batches of 16, and has none."""
    model, tokenizer = context.load(SMOL)
    generator = pipeline("text-generation", model, tokenizer=tokenizer, device=context.device)
    system = tokenizer.decode(context.articles(tokenizer, 1, _SYSTEM_TOKENS).input_ids[0])
    texts = [
        f"{_TASKS[i % len(_TASKS)]} {text}" for i, text in enumerate(context.sentences(context.part_of(_REQUESTS)))
    ]
    chats = [[{"role": "system", "content": system}, {"role": "user", "content": text}] for text in texts]

    def stock() -> list[str]:
        results = generator(chats, batch_size=_BATCH_SIZE, do_sample=False, max_new_tokens=_NEW_TOKENS)
        return [result["generated_text"][-1]["content"] for (result,) in results]

    def fast(exact: bool = True) -> list[str | None]:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as file:
            source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            source.write_text("".join(_line(*pair) for pair in enumerate(chats)), "utf-8")
            task = Generation(model, tokenizer, SMOL, {}, exact=exact)
            with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
                run(Spool(Source(source).entries(), file), output, {}, [task])
            responses = [json.loads(line)["response"] for line in output.read_bytes().splitlines()]
        return [one and one["body"]["choices"][0]["message"]["content"] for one in responses]

    parts_at_a_tie = functools.partial(replies_part_at_a_tie, model, tokenizer)

    def agree(theirs: list[str], ours: list[Any]) -> bool:
        """In half precision, a text that is tokenized again may hide a tie, so a few get the benefit of the doubt."""
        if None in ours or any(list(json.loads(text)) != ["is_sport"] for text in ours[:: len(_TASKS)]):
            return False
        differing = [i for i in range(len(chats)) if i % len(_TASKS) and theirs[i] != ours[i]][:_CHECKED]
        misses = sum(not parts_at_a_tie(chats[i], theirs[i], ours[i]) for i in differing)
        return misses <= (_CHECKED // 4 if is_half(model) else 0)

    variants = {"stock": stock, "fast": fast}
    if is_half(model):
        variants[INEXACT] = functools.partial(fast, exact=False)
    return Workload(variants, agree, [Target(at_least=5, precision="any")], checks={INEXACT: agree})


WORKLOADS = {"batch-file": batch_file}
