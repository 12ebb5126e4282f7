"""A fuzz of the C attention, which the other fuzzes miss because their models are in double precision."""

import contextlib
import copy
import functools
import random
import warnings

import torch

import hf_fastgen
from hf_fastgen.controls.sampling.faults import DecodingError
from hf_fastgen.runtime.cache import native_attention
from tests.fuzz.cases import VOCABULARY, case
from tests.replay.common import logits_of
from tests.support.forcing import cheap_passes, early_recordings, small_products
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to


@functools.cache
def _in_float32(model):
    return copy.deepcopy(model).float()


def _forced(stack, pick):
    for forcing in cheap_passes, early_recordings, small_products:
        if pick.random() < 0.5:
            stack.enter_context(forcing())
    return stack.enter_context(calls_to(native_attention, "attend"))


def compare(seed):
    """Any call in float32 gives what it gives with torch's attention. Returns whether ours ran."""
    model, options, new = case(seed)
    if model.config.vocab_size != VOCABULARY or "inputs_embeds" in options:
        return False
    model, pick = _in_float32(model), random.Random(-seed)
    options |= new | {"return_dict_in_generate": True, "output_logprobs": "raw"}
    options |= {"seed": seed} if options["do_sample"] else {}
    with hf_fastgen.install(), warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")
        try:
            expected = model.generate(**options, fast_matmul=False)
        except (DecodingError, ValueError):  # bans leave no token, or options conflict
            return False
        calls = _forced(stack, pick)
        output = model.generate(**options)
    assert output.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(output.logprobs, expected.logprobs, atol=2e-3, rtol=0)
    return bool(calls)


def compare_bits(seed):
    """One greedy row in half precision has stock's bits, whatever its heads and its length."""
    pick = random.Random(seed)
    key_heads, family = pick.choice([1, 2, 3]), pick.choice(["llama", "mistral", "qwen3"])
    shape = {"num_key_value_heads": key_heads, "num_attention_heads": key_heads * pick.choice([1, 2, 4])}
    shape |= {"head_dim": pick.choice([8, 40, 64, 128]), "hidden_size": 48}
    shape |= {"sliding_window": pick.choice([6, 100])} if family == "mistral" else {}
    model = tiny_model(family, **shape).to(pick.choice([torch.bfloat16, torch.bfloat16, torch.float16]))
    inputs = inputs_for(model, [pick.choice([pick.randint(1, 120), pick.randint(500, 520)])], seed)
    expected = logits_of(model, **inputs)
    with hf_fastgen.install(), contextlib.ExitStack() as stack:
        calls = _forced(stack, pick)
        assert torch.equal(logits_of(model, **inputs), expected)
    return bool(calls)
