"""The benchmark that needs no download, on small shapes. Nothing here asserts a time."""

import time

import pytest
import torch
from bench import random_weights
from bench.context import Context
from bench.measure import Target, Workload, measure
from bench.rounding import batch_agreement

from hf_fastgen.runtime.runner.model_runner import ModelRunner

pytestmark = pytest.mark.slow
SMALL = dict(vocab_size=500, hidden_size=64, num_attention_heads=4, num_hidden_layers=2, initializer_range=0.15)
BART = dict(decoder_layers=1, decoder_attention_heads=4, encoder_ffn_dim=64, decoder_ffn_dim=64, init_std=0.15)


@pytest.fixture(autouse=True)
def small_shapes(monkeypatch):
    shapes = random_weights.SHAPES
    monkeypatch.setitem(shapes, "1b", {**shapes["1b"], **SMALL, "intermediate_size": 64, "num_key_value_heads": 2})
    monkeypatch.setitem(shapes, "bart", {**shapes["bart"], **SMALL, **BART})
    monkeypatch.setitem(random_weights._DTYPES, "cpu", torch.bfloat16)
    random_weights.model_of.cache_clear()


def result_of(name, device, **options):
    workload = random_weights.WORKLOADS[name](Context(device, "", has_random_weights=True))
    return measure(workload, 1, device, lambda: None, **options)


@pytest.mark.parametrize("name", ["top-p-draw", "bart-beams", "1b-ragged", "1b-best-of-16", "1b-beam-short"])
def test_a_workload_agrees_with_stock(device, name):
    assert set(result_of(name, device, budget=1, only=())["variants"]) >= {"stock", "fast"}


def test_a_wrong_cache_gets_no_time(device, monkeypatch):
    monkeypatch.setattr(ModelRunner, "reorder", lambda runner, parents: None)
    assert "answers differ" in result_of("1b-beam-short", device, budget=1, only=())["error"]


def test_one_row_is_timed_once_it_replays(device):
    variants = result_of("1b-one-row", device, only={"no replay"})["variants"]
    assert {name: one.get("replayed") for name, one in variants.items()} == {"stock": None, "fast": 1, "no replay": 0}
    assert "first_s" in variants["fast"]


@pytest.mark.parametrize("is_half", [False, True])
def test_a_target_applies_in_its_own_precision(device, is_half):
    targets = [Target(at_least=1, precision=precision) for precision in ("float32", "half", "any")]
    result = measure(
        Workload({"stock": lambda: 0, "fast": lambda: 0}, int.__eq__, targets), 1, device, int, is_half=is_half
    )
    assert [target["precision"] for target in result["targets"]] == ["half" if is_half else "float32", "any"]


def test_a_slow_call_is_not_repeated_past_the_budget(device, monkeypatch):
    calls = []
    monkeypatch.setattr(time, "perf_counter", lambda: 10.0 * len(calls))
    variants = {name: lambda name=name: calls.append(name) for name in ("stock", "fast", "other")}
    measure(Workload(variants, lambda *answers: True, [Target(at_least=1, memory=True)]), 5, device, int, 15, only=())
    assert calls == ["fast", "stock", "fast"]


@pytest.mark.parametrize("num_beams", [1, 3])
def test_unlikely_tokens_do_not_pass_for_rounding(device, num_beams):
    model = random_weights.model_of("1b", device, torch.bfloat16)
    ids = torch.arange(4, 28, device=device).view(3, 8)
    options = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 8, "num_beams": num_beams}
    stock, agree = model.generate(**options), batch_agreement(model, options)
    wrong = torch.cat([ids, stock[:, 8:].roll(1, 0)], 1)
    assert agree(stock, stock) and not agree(stock, wrong)
