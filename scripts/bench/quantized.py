"""`few-shot` and `open-chat`, with weights that torchao has quantized to int8."""

import importlib.util
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, TorchAoConfig

from bench.context import Context
from bench.generation import SMOL, generate_with
from bench.measure import Figure, Target, Workload
from bench.prompts import _questions
from bench.replies import _OPEN, _replies
from bench.rounding import batch_agreement
from bench.tally import Tally, counting


class _Int8(Context):
    def load(self, name: str) -> tuple[Any, Any]:
        from torchao.quantization import Int8WeightOnlyConfig

        options = {"quantization_config": TorchAoConfig(Int8WeightOnlyConfig()), "device_map": self.device}
        return AutoModelForCausalLM.from_pretrained(name, **options, **self.dtype_option), super().load(name)[1]


def _in_int8(context: Context) -> Context:
    return _Int8(**vars(replace(context, gguf=None)))


@torch.no_grad()
def _dequantize_into(plain: Any, quantized: Any) -> None:
    for name, weight in quantized.named_parameters():
        plain.get_parameter(name).copy_(weight if type(weight) is torch.nn.Parameter else weight.dequantize())


def few_shot(context: Context) -> Workload:
    (plain, tokenizer), (model, _) = context.load(SMOL), _in_int8(context).load(SMOL)
    _dequantize_into(plain, model)  # so it can judge the answers, in float32
    header = context.articles(tokenizer, 1, 512).input_ids[0].tolist()
    prompts = [header + question for question in _questions(context, tokenizer, 16)]
    options = {**tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(context.device), "max_new_tokens": 8}
    with counting() as of_plain:
        generate_with(plain, **options)["fast"]()

    def count(tally: Tally, _: Any) -> list[Figure]:
        ours, plains = (one.tokens_fed - one.tokens for one in (tally, of_plain))
        return [Figure("prompt tokens fed, over the plain model's", ours / plains, at_most=1)]

    return Workload(generate_with(model, **options), batch_agreement(plain, options), count=count)


def open_chat(context: Context) -> Workload:
    return _replies(_in_int8(context), list(_OPEN), [Target(at_least=1, precision="any")])


# Without torchao, a run of all workloads leaves these out.
WORKLOADS = {"int8": few_shot, "int8-chat": open_chat} if importlib.util.find_spec("torchao") else {}
