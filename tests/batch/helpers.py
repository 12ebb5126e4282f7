import json
from pathlib import Path

import torch

from hf_fastgen.batch.cli import main
from hf_fastgen.batch.generation import Generation
from hf_fastgen.batch.records import Entry
from hf_fastgen.protocol.fields import CHAT, COMPLETION, RESPONSE
from tests.support.models import tiny_model
from tests.support.tokenizers import tokenizer_of

TEMPLATE = (
    "{% for one in messages %}{{ one.role }}: {{ one.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SYSTEM = "Be brief, be kind, and never say more than you know. " * 2
TEXTS = ["the cat", "a", "the dog ran to the end of it, and then it ran back", "banana ab", "café 世界", "stop stops"]


def parts(dtype=torch.float32, family="llama", **overrides):
    tokenizer = tokenizer_of("byte_level")
    tokenizer.chat_template = TEMPLATE
    model = tiny_model(family, vocab_size=len(tokenizer), **{"max_position_embeddings": 512, **overrides})
    return model.to(dtype), tokenizer


def save_model(folder, dtype=torch.float32, **overrides):
    for part in parts(dtype, **overrides):
        part.save_pretrained(folder)
    return folder


def task_of(dtype=torch.float32, family="llama", exact=True, **overrides):
    return Generation(*parts(dtype, family, **overrides), "tiny", {"max_tokens": 8}, exact=exact)


def chat(text, system=None, **parameters):
    messages = [{"role": "system", "content": system}] * (system is not None) + [{"role": "user", "content": text}]
    return {"messages": messages, **parameters}


def url_of(body):
    return CHAT if "messages" in body else RESPONSE if "input" in body else COMPLETION


def entries_of(bodies):
    return [Entry(i, f"Line {i + 1}", f"id-{i}", url_of(body), json.dumps(body)) for i, body in enumerate(bodies)]


def answers(task, bodies):
    return sorted(task(entries_of(bodies)), key=lambda result: result.position)


def lines_of(bodies):
    requests = ({"custom_id": f"id-{i}", "method": "POST", "url": url_of(b), "body": b} for i, b in enumerate(bodies))
    return [json.dumps(request, ensure_ascii=False) + "\n" for request in requests]


def write_requests(bodies, name="in.jsonl"):
    Path(name).write_text("".join(lines_of(bodies)), "utf-8")


def run(model, *options, source="in.jsonl", output="out.jsonl"):
    return main([str(model), source, output, "--device", "cpu", *options])


def records_in(name="out.jsonl"):
    """Without the time of each."""
    records = list(map(json.loads, Path(name).read_text("utf-8").splitlines()))
    for record in records:
        if record["response"]:
            record["response"]["body"]["created"] = 0
    return records


def saved_lines(output="out.jsonl"):
    path = Path(f"{output}.partial/results.jsonl")
    return [line for line in path.read_bytes().splitlines(True) if line.endswith(b"\n")] if path.exists() else []
