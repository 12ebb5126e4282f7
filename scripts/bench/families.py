"""Eight samples of a long prompt on hybrid and sliding-window models, with about 150M random weights."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from bench.context import Context
from bench.generation import generate_with
from bench.measure import Figure, Target, Workload
from bench.rounding import batch_agreement

_COMMON = {"vocab_size": 49_152, "hidden_size": 768, "intermediate_size": 2560, "num_hidden_layers": 12}
_COMMON |= {"num_attention_heads": 12, "num_key_value_heads": 4, "pad_token_id": 0, "tie_word_embeddings": True}
_SHAPES = {
    "qwen3_5_text": {"head_dim": 64, "linear_num_key_heads": 8, "linear_num_value_heads": 8},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention"] * 4, "intermediate_size": 4608},
    "gemma3_text": {"head_dim": 64, "sliding_window": 256, "intermediate_size": 3328},
}


def samples(context: Context, model_type: str) -> Workload:
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **_COMMON | _SHAPES[model_type])
    model = context.place(AutoModelForCausalLM.from_config(config, **context.dtype_option)).eval()
    ids = torch.randint(4, config.vocab_size, (1, 512)).to(context.device)
    options = {"do_sample": True, "top_k": 1, "num_return_sequences": 8, "max_new_tokens": 16, "min_new_tokens": 16}
    options |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    figures = [Figure("M weights", model.num_parameters() / 1e6)]
    return Workload(generate_with(model, **options), batch_agreement(model, options), [Target(at_least=3)], figures)


WORKLOADS = {name.removesuffix("_text"): functools.partial(samples, model_type=name) for name in _SHAPES}
