"""Workloads of shapes that leave nothing to save, on tiny random models. We must not lose to stock on them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast, pipeline

import hf_fastgen
from bench.context import Context
from bench.generation import generate_with
from bench.measure import Figure, Target, Workload, peak_bytes
from bench.rounding import batch_agreement, part_at_a_tie

_VOCABULARY, _MIB = 512, 2**20
_COMMON = {"vocab_size": _VOCABULARY, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
_SHAPES: dict[str, dict[str, Any]] = {
    "llama": {
        "hidden_size": 64,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 16_384,
        "initializer_range": 0.3,
    },
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 8, "initializer_range": 0.3},
    "t5": {"d_model": 64, "d_kv": 16, "d_ff": 192, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
}
Variants = dict[str, Callable[..., Any]]
Prompts = list[list[int]]


def _model(family: str, context: Context) -> Any:
    config = AutoConfig.for_model(family, **_COMMON, **_SHAPES[family])
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    torch.manual_seed(0)
    return context.place(auto.from_config(config, **context.dtype_option)).eval()


def _prompts(lengths: list[int], shared: int = 0) -> Prompts:
    """Random tokens, of which the first `shared` are the same in all."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(1, _VOCABULARY, (len(lengths), max(lengths)), generator=generator)
    ids[1:, :shared] = ids[0, :shared]
    return [row[:length] for row, length in zip(ids.tolist(), lengths, strict=True)]


def _beyond_keys_and_values(call: Callable[[], Any], model: Any, tokens: int) -> float | None:
    """The call's peak in MiB, less the keys and values of so many tokens."""
    peak = peak_bytes(call, model.device)
    token_bytes = 2 * model.config.num_hidden_layers * model.config.hidden_size * model.dtype.itemsize
    return None if peak is None else max(peak - tokens * token_bytes, 0) / _MIB


def _workload(
    variants: Variants, agree: Callable, model: Any, tokens: int, stock_peak: float | None = None
) -> Workload:
    """Holds each of our variants to stock's time and memory. `tokens` have keys and values."""
    if stock_peak is None:
        stock_peak = _beyond_keys_and_values(variants["stock"], model, tokens)
    workload = Workload(variants, agree)
    for name in [name for name in variants if name != "stock"]:
        workload.targets.append(Target(name, "stock", at_most=1.1, precision="any"))
        peak = _beyond_keys_and_values(variants[name], model, tokens)
        if peak is not None and stock_peak is not None:
            bound = math.floor(2 * stock_peak) + 256
            workload.figures.append(Figure(f"{name}, peak MiB beyond the keys and values", peak, at_most=bound))
    return workload


def _batch(family: str, lengths: list[int], shared: int = 0) -> Callable[[Context], Workload]:
    def workload(context: Context) -> Workload:
        model, prompts = _model(family, context), _prompts(lengths, shared)
        ids = torch.tensor([[0] * (max(lengths) - len(prompt)) + prompt for prompt in prompts], device=context.device)
        options = {"input_ids": ids, "attention_mask": (ids != 0).long(), "max_new_tokens": 4}
        tokens = len(lengths) * (max(lengths) + 4)
        return _workload(generate_with(model, **options), batch_agreement(model, options), model, tokens)

    return workload


def _short_hit(context: Context) -> Workload:
    """The `prefix_cache` has the first 40 of a prompt's 16,000 tokens."""
    model, ids = _model("llama", context), torch.tensor(_prompts([16_000]), device=context.device)

    def chat(**speed: Any) -> Any:
        return [model.generate(prompt, max_new_tokens=1, **speed) for prompt in (ids[:, :40], ids)]

    def fast() -> Any:
        with hf_fastgen.install():
            return chat(prefix_cache=hf_fastgen.PrefixCache("1GiB"))

    def agree(stock: list, fast: list) -> bool:
        return all(part_at_a_tie(model, *pair) for pair in zip(stock, fast, strict=True))

    return _workload({"stock": chat, "fast": fast}, agree, model, ids.numel())


def _long_reply(context: Context) -> Workload:
    model, ids = _model("llama", context), torch.tensor(_prompts([16]), device=context.device)
    # Stock's peak is next to nothing, and slow to profile over so many steps. 0 only tightens the bound.
    return _workload(generate_with(model, input_ids=ids, max_new_tokens=2000), torch.equal, model, 2016, stock_peak=0)


def _tokenizer() -> Any:
    """Each token is its id in digits."""
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(_VOCABULARY)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=["input_ids", "attention_mask"])


def _list(family: str, lengths: list[int], shared: int = 0) -> Callable[[Context], Workload]:
    """Also with a `prefix_cache`, which is empty at the start of each run."""

    def workload(context: Context) -> Workload:
        model = _model(family, context)
        generator = pipeline("text-generation", model, tokenizer=_tokenizer(), device=context.device)
        generate = functools.partial(generator, do_sample=False, max_new_tokens=1)
        texts = [" ".join(map(str, prompt)) for prompt in _prompts(lengths, shared)]

        def fast(prefix_cache: str | None = None) -> Any:
            with hf_fastgen.install(prefix_cache=prefix_cache):
                return generate(texts)

        variants = {"stock": lambda: generate(texts), "fast": fast, "with prefix_cache": lambda: fast("1GiB")}
        # Stock runs one prompt at a time, so the longest has its peak.
        longest = texts[lengths.index(max(lengths))]
        stock_peak = _beyond_keys_and_values(lambda: generate(longest), model, max(lengths))
        return _workload(variants, list.__eq__, model, sum(lengths), stock_peak)

    return workload


_THOUSANDS = [20 + row % 21 for row in range(2000)]
WORKLOADS = {
    "equal-lengths": _batch("llama", [512] * 64),
    "equal-lengths-list": _list("bloom", [512] * 64),
    "equal-lengths-encoder": _batch("t5", [512] * 32),
    "16k-short-prefix": _batch("llama", [16_000] * 2, shared=40),
    "16k-short-hit": _short_hit,
    "2000-rows": _batch("llama", _THOUSANDS, shared=16),
    "2000-prompts": _list("llama", _THOUSANDS, shared=16),
    "2000-new-tokens": _long_reply,
}
