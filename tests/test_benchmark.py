"""The benchmark that needs no download, on small shapes. Nothing here asserts a time."""

import pytest
import torch
from bench import random_weights
from bench.context import Context
from bench.measure import measure

from hf_fastgen.runner.model_runner import ModelRunner

pytestmark = pytest.mark.slow
SMALL = dict(vocab_size=500, hidden_size=64, num_attention_heads=4, num_hidden_layers=2, initializer_range=0.15)
BART = dict(decoder_layers=1, decoder_attention_heads=4, encoder_ffn_dim=64, decoder_ffn_dim=64, init_std=0.15)


@pytest.fixture(autouse=True)
def small_shapes(monkeypatch):
    shapes = random_weights.SHAPES
    monkeypatch.setitem(shapes, "1b", {**shapes["1b"], **SMALL, "intermediate_size": 64, "num_key_value_heads": 2})
    monkeypatch.setitem(shapes, "bart", {**shapes["bart"], **SMALL, **BART})
    monkeypatch.setitem(random_weights._DTYPES, "cpu", torch.bfloat16)
    random_weights._model.cache_clear()


def result_of(name, device):
    workload = random_weights.WORKLOADS[name](Context(device, "", has_random_weights=True))
    return measure(workload, 1, device, lambda: None)


@pytest.mark.parametrize("name", ["top-p-draw", "bart-beams", "1b-ragged", "1b-best-of-16", "1b-beam-short"])
def test_a_workload_agrees_with_stock(device, name):
    assert set(result_of(name, device)["variants"]) >= {"stock", "fast"}


def test_a_wrong_cache_gets_no_time(device, monkeypatch):
    monkeypatch.setattr(ModelRunner, "reorder", lambda runner, parents: None)
    assert "answers differ" in result_of("1b-beam-short", device)["error"]
