"""Workloads that need no download: large models with random weights, on random tokens."""

import functools
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import hf_fastgen
from bench import steps
from bench.context import Context
from bench.generation import NO_SLOWER, generate_with
from bench.measure import GRAPHS, Target, Workload
from hf_fastgen.controls.sampling.sampler import Sampler

_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA |= {"max_position_embeddings": 8192, "pad_token_id": 0}
SHAPES: dict[str, dict[str, Any]] = {
    "0.6b": {  # Qwen3-0.6B
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "1b": {
        **_LLAMA,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "8b": {**_LLAMA, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "bart": {"model_type": "bart", "forced_eos_token_id": None},  # the defaults are BART-large's
}
_DTYPES = {"cpu": torch.float32, "mps": torch.float16}
_GRAPH_AIMS = {"1b": 3, "8b": 1.3}
_GRAPH_TYPES = {"cuda"}
_MOST_MEAN_ERROR = 0.1  # in a log-probability. Half precision gives a few hundredths, and a wrong cache about 1


@functools.lru_cache(1)
def model_of(shape: str, device: torch.device, dtype: torch.dtype | None) -> Any:
    config = AutoConfig.for_model(**SHAPES[shape])
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    torch.manual_seed(0)
    with device:
        return auto.from_config(config, dtype=dtype or _DTYPES.get(device.type, torch.bfloat16)).eval()


@torch.no_grad()
def _follows_the_model(model: Any, options: dict[str, Any]) -> bool:
    """Whether the first row's log-probabilities are those of one plain forward pass over its tokens."""
    output = generate_with(model, **options, return_dict_in_generate=True, output_logprobs="raw")["fast"]()
    count, steps = int(output.generated_lengths[0]), output.logprobs.shape[1]
    tokens = output.sequences[:1, : output.sequences.shape[1] - steps + count]
    if model.config.is_encoder_decoder:
        logits = model(options["input_ids"][:1], decoder_input_ids=tokens[:, :-1]).logits
    else:
        logits = model(tokens[:, :-1], logits_to_keep=count).logits
    expected = logits[0].float().log_softmax(1).gather(1, tokens[0, -count:, None])[:, 0]
    return bool((expected - output.logprobs[0, :count]).abs().mean() < _MOST_MEAN_ERROR)


def _generation(shape: str, rows: int, length: int, tokens: int, *targets: Target, **options: Any) -> Any:
    def workload(context: Context) -> Workload:
        model = context.place(model_of(shape, context.device, context.dtype))
        ids = torch.randint(4, model.config.vocab_size, (rows, length), generator=torch.Generator().manual_seed(0))
        given = {**options, "max_new_tokens": tokens, "min_new_tokens": tokens}
        given |= {"input_ids": ids.to(context.device), "attention_mask": torch.ones_like(ids).to(context.device)}
        # Random weights leave near ties at every step, so batches in half precision and other draws give other tokens.
        is_one_row = rows == options.get("num_beams", 1) == 1
        is_exact = (model.dtype == torch.float32 or is_one_row) and not options.get("do_sample")

        def agree(stock: torch.Tensor, fast: torch.Tensor) -> bool:
            return (
                torch.equal(stock, fast) if is_exact else stock.shape == fast.shape and _follows_the_model(model, given)
            )

        return Workload(
            generate_with(model, **given), agree, [replace(one, precision="any") for one in targets or [NO_SLOWER]]
        )

    return workload


def one_row(context: Context, shape: str) -> Workload:
    workload = _generation(shape, 1, 16, 32)(context)
    if context.device.type in _GRAPH_TYPES:
        workload.variants[GRAPHS] = functools.partial(workload.variants["fast"], replay="graphs")
        workload.checks[GRAPHS] = workload.agree
        workload.targets.append(Target(under=GRAPHS, at_least=_GRAPH_AIMS[shape], precision="any"))
    return workload


def _ends_by_row(input_ids: torch.Tensor, scores: Any) -> torch.Tensor:
    """After a prompt of 64 tokens, row i ends with its 128 - 4i-th new token."""
    return input_ids.shape[1] >= 64 + 128 - 4 * torch.arange(len(input_ids), device=input_ids.device)


def top_p_draw(context: Context) -> Workload:
    ids, logits = steps.real_step(context)
    top_p, rows = transformers.TopPLogitsWarper(0.9), len(ids)
    sampler = Sampler([], [hf_fastgen.FastTopPLogitsWarper(0.9)], [True] * rows, [False] * rows, ids.device)
    variants = {
        "stock": lambda: torch.multinomial(top_p(ids, logits).softmax(-1), 1)[:, 0],
        "fast": lambda: sampler(ids, logits, torch.rand(rows, 2, device=ids.device)).tokens,
    }
    allowed = transformers.TopPLogitsWarper(0.9001)(ids, logits).isfinite()
    return Workload(variants, lambda *draws: bool(allowed.gather(1, torch.stack(draws, 1)).all()), [Target(at_least=3)])


def _no_slower(build: Any) -> Any:
    """The higher targets are a CPU's."""
    return lambda context: Workload(**{**vars(build(context)), "targets": [NO_SLOWER]})


WORKLOADS = {name: _no_slower(build) for name, build in steps.WORKLOADS.items() if name.endswith("-step")}
WORKLOADS["top-p-draw"] = top_p_draw
WORKLOADS["bart-beams"] = _generation("bart", 4, 512, 56, num_beams=4)
for size in ("1b", "8b"):
    WORKLOADS |= {
        f"{size}-one-row": functools.partial(one_row, shape=size),
        f"{size}-ragged": _generation(size, 32, 64, 128, stopping_criteria=[_ends_by_row]),
        f"{size}-best-of-16": _generation(size, 1, 512, 32, do_sample=True, top_p=0.9, num_return_sequences=16),
        f"{size}-beam-short": _generation(size, 4, 16, 64, num_beams=4),
        f"{size}-beam-prompt": _generation(
            size, 1, 4096, 32, Target(at_least=3), Target(at_least=4, memory=True), num_beams=8
        ),
    }
