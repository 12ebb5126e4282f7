"""Counts the ops other than views in a step, on the accelerator's path. A small model on a GPU waits for launches."""

from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

from bench.generation import generate_with
from hf_fastgen.utils import device

CASES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "stop strings": {"stop_strings": ["the end", "Question:"]},
    "top-k and top-p": {"do_sample": True, "top_k": 50, "top_p": 0.9},
    "beams": {"num_beams": 4},
    "bad_words_ids": {"bad_words_ids": [[5], [6, 7], [8, 9, 10]]},
    "four samples": {"do_sample": True, "num_return_sequences": 4},
    "bad_words": {"bad_words": ["the cat", "dog"]},  # stock bans nothing
}
_STEPS = 4, 20


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.count += not func.is_view and func.name() != "aten::_unsafe_view"
        return func(*args, **(kwargs or {}))


def ops_in_a_step(case: str, tokenizer: Any, lengths: tuple[int, ...]) -> dict[str, float]:
    """Stock's and ours, on an 8-layer Llama and prompts of these lengths, without drafts or replay."""
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=8, pad_token_id=0, **shape)
    ).eval()
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    inputs = {"input_ids": torch.randint(4, len(tokenizer), mask.shape) * mask, "attention_mask": mask}

    def count(side: str, steps: int) -> int:
        options = {**CASES[case], "tokenizer": tokenizer, "max_new_tokens": steps, "speculate": False}
        ours = ("speculate", "bad_words", *["tokenizer"] * ("stop_strings" not in options))
        options = {name: value for name, value in options.items() if side == "fast" or name not in ours}
        with mock.patch.object(device, "HOST_TYPES", set()), Launches() as mode:
            output = generate_with(model, **inputs, **options)[side]()
        assert output.shape[1] == max(lengths) + steps, "it ended early"
        return mode.count

    count("fast", 2)  # tables are made once
    few, many = _STEPS
    return {side: (count(side, many) - count(side, few)) / (many - few) for side in ("stock", "fast")}


def table(tokenizer: Any) -> str:
    lines = [f"{'Ops in a step':18}{'one prompt':>14}{'three, padded':>16}"]
    for case in CASES:
        counts = (ops_in_a_step(case, tokenizer, lengths) for lengths in ((9,), (9, 5, 7)))
        lines.append(f"{case:16}" + "".join(f"{one['stock']:9.0f} -> {one['fast']:3.0f}" for one in counts))
    return "\n".join(lines)
