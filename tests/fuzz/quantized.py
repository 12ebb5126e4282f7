"""The fuzz's random calls, on quantized models and with an adapter for each row."""

import contextlib
import copy
import functools
import random
from unittest import mock

import pytest
import torch

import hf_fastgen
from tests.fuzz import cases, compare
from tests.support.compare import EVERYTHING, assert_close, fast
from tests.support.forcing import cheap_passes, early_recordings, guesses, small_products
from tests.support.models import tiny_model
from tests.support.quantized import WEIGHT_ONLY, shared, with_lora

_NOT_SERVED = ValueError, TypeError, IndexError, RuntimeError, AttributeError


def _on(model):
    return mock.patch.object(cases, "model_of", lambda *_: model)


def _quantized(seed, dtype):
    """None if the library is absent."""
    with contextlib.suppress(pytest.skip.Exception), torch.no_grad():
        model = shared(random.Random(seed).choice(list(WEIGHT_ONLY)), dtype, vocab_size=cases.VOCABULARY)
        model(torch.tensor([[4]]))  # compressed-tensors unpacks its weights
        return model


def _assert_close_but_for_a_cut(actual, expected):
    """The libraries have no float64, so rounding may decide whether a warper keeps its last token."""
    if torch.is_tensor(actual) and (is_cut := actual.isinf() != expected.isinf()).sum() <= 2:
        actual = torch.where(is_cut, expected, actual)
    assert_close(actual, expected)


def compare_quantized(seed):
    if (model := _quantized(seed, torch.float32)) is None:
        return False
    with _on(model), mock.patch.object(compare, "assert_close", _assert_close_but_for_a_cut):
        return compare.compare(seed)


def compare_quantized_half(seed):
    if (model := _quantized(seed, torch.bfloat16)) is None:
        return False
    as_it_is = mock.Mock(deepcopy=lambda _: mock.Mock(to=lambda _: model))  # a quantized model cannot be cast
    with _on(model), mock.patch.object(compare, "copy", as_it_is):
        return compare.compare_half(seed)


@functools.cache
def _with_adapters():
    return with_lora(tiny_model("llama", vocab_size=cases.VOCABULARY), ("a", "b")).double()


def compare_adapters(seed):
    """On copies of the model, since PEFT leaves its hooks behind when a call raises."""
    with _on(_with_adapters()):
        (model, options, new), pick = cases.case(seed), random.Random(-seed)
    samples = options.get("num_return_sequences", 1) if options["do_sample"] else 1
    names = pick.choices(pick.choice([["b"], ["a", "b", "__base__"]]), k=len(options["attention_mask"]))
    options["adapter_names"] = [name for name in names for _ in range(samples)]
    if options["do_sample"]:
        options |= {"top_k": 1, "typical_p": 1.0}
    try:
        with hf_fastgen.install():
            expected = compare._stock(copy.deepcopy(model), options, new)
    except _NOT_SERVED:
        return False
    if not torch.stack(expected.scores).amax(2).isfinite().all() or compare._all_tie(expected):
        return False
    speed = {"prefix_cache": pick.choice([None, "1MB"]), "speculate": pick.choice([None, True, False])}
    forcings = cheap_passes, early_recordings, small_products, lambda: guesses(expected.sequences, 0.7)
    with hf_fastgen.install(**speed), contextlib.ExitStack() as stack:
        for forcing in pick.sample(forcings, 3):
            stack.enter_context(forcing())
        model = copy.deepcopy(model)
        for _ in range(1 + bool(speed["prefix_cache"])):
            vars(model.get_base_model()).pop("_cache", None)
            output = fast(model, **options, **new, **EVERYTHING)
            (compare._compare_beams if options["num_beams"] > 1 else compare._compare_rows)(output, expected)
    return True


CHECKS = [compare_quantized, compare_quantized_half, compare_adapters]
