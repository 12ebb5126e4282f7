"""Generates, or fills masks, for each line of a file, on several processes. Writes JSON lines in the input's order.

    accelerate launch --multi_gpu --num_processes 2 scripts/shard.py generate distilbert/distilgpt2 in.txt out.jsonl

`--multi_gpu` also starts CPU processes where there is no GPU. Each line has its own seed, and each process takes whole
batches, so the file does not depend on the number of processes.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import hf_fastgen

Batch = dict[int, str]  # texts by their line's number


def generator(name: str, device: torch.device, max_new_tokens: int) -> Callable[[Batch], list[str]]:
    model = AutoModelForCausalLM.from_pretrained(name).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"do_sample": True, "max_new_tokens": max_new_tokens, "return_dict_in_generate": True}

    def answer(batch: Batch) -> list[str]:
        inputs = tokenizer(list(batch.values()), padding=True, return_tensors="pt").to(device)
        seeds = [{"seed": number} for number in batch]
        return model.generate(**inputs, **options, per_row=seeds, tokenizer=tokenizer).texts

    return answer


def filler(name: str, device: torch.device) -> Callable[[Batch], list[str]]:
    fill = pipeline("fill-mask", model=name, device=device)
    return lambda batch: [
        best["sequence"] for (best,) in fill(list(batch.values()), joint=True, top_k=1, squeeze=False)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["generate", "fill-mask"])
    parser.add_argument("model")
    parser.add_argument("input", type=Path, help="a text a line; blank lines are skipped")
    parser.add_argument("output", type=Path)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    arguments = parser.parse_args()

    lines = arguments.input.read_text(encoding="utf-8-sig").split("\n")
    texts, size = [(number, line) for number, line in enumerate(lines, 1) if line.strip()], arguments.batch_size
    batches = [dict(texts[first : first + size]) for first in range(0, len(texts), size)]
    state = PartialState(cpu=not torch.accelerator.is_available())
    hf_fastgen.install()
    if arguments.task == "generate":
        answer = generator(arguments.model, state.device, arguments.max_new_tokens)
    else:
        answer = filler(arguments.model, state.device)
    own = batches[state.process_index :: state.num_processes]
    answers = gather_object([pair for batch in own for pair in zip(batch, answer(batch), strict=True)])
    if state.is_main_process:
        rows = ({"line": number, "input": lines[number - 1], "output": text} for number, text in sorted(answers))
        arguments.output.write_text("".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows), "utf-8")
        print(f"Wrote {len(answers)} lines from {state.num_processes} process(es) to {arguments.output}")
    state.destroy_process_group()


if __name__ == "__main__":
    main()
