"""Both loops and the shared cache, run on a CPU as an accelerator would run them."""

import functools
import weakref
from unittest import mock

import pytest
import torch

import hf_fastgen
from hf_fastgen.controls.constraints.choices import processor as choices
from hf_fastgen.planning import call
from hf_fastgen.runtime.cache.attention import JoinedKeys, SharedKeys
from hf_fastgen.runtime.cache.kv_cache import SharedCrossCache
from hf_fastgen.runtime.cache.layers import PooledLayer
from hf_fastgen.runtime.cache.shared import SharedCache
from hf_fastgen.runtime.runner.model_runner import ModelRunner
from hf_fastgen.utils import compat
from hf_fastgen.utils import device as device_paths
from tests.fill_mask.test_pipeline import TEXTS, pipelines
from tests.support.cases import pairwise
from tests.support.compare import EOS_IDS, EVERYTHING, assert_same_layout, fast, rows_fed
from tests.support.device_checks import DTYPES, caches, runs_on_mps, watching
from tests.support.forcing import cheap_passes
from tests.support.models import inputs_for, left_padded, random_ids, tiny_model
from tests.support.spies import calls_to
from tests.support.tokenizers import tokenizer_of
from tests.support.two_devices import two_devices

PER_ROW = [{"top_k": 0, "top_p": 0.8}, {"do_sample": False}, {"seed": 1, "stop_strings": "end", "max_new_tokens": 2}]
CALLS = {
    "greedy": dict(bad_words="the", bad_words_ids=[[11, 12]], no_repeat_ngram_size=2, repetition_window=4),
    "per row": dict(do_sample=True, top_k=5, min_p=0.1, presence_penalty=0.5, per_row=PER_ROW, forced_eos_token_id=1),
    "samples": dict(do_sample=True, top_p=0.9, num_return_sequences=3, repetition_penalty=1.2, seed=1),
    "beams": dict(num_beams=3, stop_strings="end", beam_merge="text", min_new_tokens=2),
    "shortlist": dict(num_beams=2, eos_token_id=1, output_scores=False, output_logprobs=None),
    "beam samples": dict(num_beams=2, do_sample=True, choices=["the cat sat on", "the dog ran to", "abcdef fedcba"]),
}


@pytest.fixture(autouse=True)
def as_an_accelerator(monkeypatch):
    monkeypatch.setattr(device_paths, "HOST_TYPES", set())
    yield
    for cache in caches():
        cache.clear()


def call_of(model, name):
    common = dict(tokenizer=tokenizer_of("byte_level"), max_new_tokens=10, output_logprobs="processed", **EVERYTHING)
    return {**inputs_for(model), "eos_token_id": [1, *range(150, 200)], **common, **CALLS[name]}


@pairwise
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", ["llama", "bart"])
@pytest.mark.parametrize("name", CALLS)
def test_a_step_reads_once_and_is_fit_for_mps(monkeypatch, name, family, dtype):
    model, step, starts = tiny_model(family, vocab_size=300).to(dtype), ModelRunner.logits, []
    run_model = type(model).__call__

    def stepped(runner, batch):
        starts.append(len(watch.reads))
        return step(runner, batch)

    @functools.wraps(run_model)
    def unwatched(*args, **kwargs):
        """transformers reads from its masks. Our cache and attention within it are checked below."""
        before = len(watch.reads)
        outputs = run_model(*args, **kwargs)
        del watch.reads[before:]
        return outputs

    monkeypatch.setattr(ModelRunner, "logits", stepped)
    monkeypatch.setattr(type(model), "__call__", unwatched, raising=False)
    monkeypatch.setattr(call, "foreign_code", lambda *_: None)
    with watching("cpu") as watch:
        fast(model, **call_of(model, name), speculate=False, fast_matmul=False)
    assert len(starts) > 2 and watch.reads[starts[1] : starts[-1]] == ["tolist"] * (len(starts) - 2)
    assert not watch.float64 and not {op for op in watch.ops if not runs_on_mps(op) and "for_cpu" not in op}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_shared_cache_makes_no_read(monkeypatch, dtype):
    model, watches = tiny_model("bart").to(dtype), {}

    def watch_calls(owner, name):
        original = getattr(owner, name)

        def watched(*args, **kwargs):
            with watching("cpu") as watch:
                watches.setdefault((owner, name), []).append(watch)
                return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, watched)

    for name in ("prepare", "fork", "reorder", "filter", "to_stock"):
        watch_calls(SharedCache, name)
    watch_calls(SharedCrossCache, "filter")
    watch_calls(PooledLayer, "write_and_read")
    watch_calls(hf_fastgen.runtime.cache.attention, "attend")
    options = dict(num_beams=2, early_stopping=True, eos_token_id=EOS_IDS, max_new_tokens=30, **EVERYTHING)
    fast(model, **inputs_for(model, (7, 4, 6, 3, 7, 5, 2, 6)), **options)
    assert len(watches) == 8 and not any(watch.reads for some in watches.values() for watch in some)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "t5", "bart"])
@pytest.mark.parametrize("name", CALLS)
def test_no_call_mixes_devices(monkeypatch, name, family):
    monkeypatch.setattr(choices, "_HOST", "host")  # so that its table is moved, although to a CPU
    model = tiny_model(family, vocab_size=300)
    options = call_of(model, name)
    if model.config.is_encoder_decoder:
        options["decoder_input_ids"] = torch.tensor([[2, 9, 8], [2, 9, 0], [2, 0, 0]])
        options["decoder_attention_mask"] = (options["decoder_input_ids"] > 0).long()
    with two_devices():
        assert fast(model, **options).texts


def test_fill_mask_does_not_mix_devices():
    _, fill = pipelines()
    with two_devices():
        for options in ({}, {"whole_targets": True}, {"joint": True}):
            assert fill(TEXTS, targets=["cat", "the dog"], **options)
        assert fill.score(TEXTS[:2], ["cat", "dog"], normalize="targets").shape == (2, 2)


@pytest.mark.parametrize(
    "fault",
    [
        lambda given: given + torch.arange(3),
        lambda given: torch.cat([given, given.cpu()]),
        lambda given: torch.zeros(3)[given],
        lambda given: given.numpy(),
    ],
)
def test_a_planted_mix_is_caught(fault):
    given = torch.arange(3)
    with two_devices(__name__):
        assert (given + torch.arange(3).to(given.device)).cpu().numpy().sum() == 6
        with pytest.raises(AssertionError, match="device"):
            fault(given)


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize(("limit", "overruns"), [(1, 0), (2, 0), (3, 0), (40, 1)])
def test_a_late_stop_check_changes_nothing(device, monkeypatch, cache, limit, overruns):
    model, streamers = tiny_model("llama", device), (Streamer(), Streamer())
    options = dict(inputs_for(model, (7, 4, 6, 3, 5)), eos_token_id=EOS_IDS, max_new_tokens=limit)
    options.update(cache_implementation=cache, disable_compile=True)
    expected = model.generate(**options, streamer=streamers[0])
    monkeypatch.setattr(device_paths, "LATE_TYPES", {device.type})
    with rows_fed(model) as sizes, calls_to(device_paths.LateRead, "wait") as late_reads:
        assert torch.equal(fast(model, **options, speculate=False, streamer=streamers[1]), expected)
    assert streamers[0] == streamers[1]
    assert len(sizes) == expected.shape[1] - 7 + overruns == len(late_reads) + 1


@pytest.mark.parametrize("options", [EVERYTHING, {"logits_processor": [lambda ids, scores: scores]}], ids=list)
def test_the_check_is_late_where_stocks_is_or_no_further_step_shows(monkeypatch, options):
    model = tiny_model("llama")
    options = dict(inputs_for(model), eos_token_id=EOS_IDS, max_new_tokens=40, **options)
    expected = model.generate(**options)
    monkeypatch.setattr(device_paths, "LATE_TYPES", {"cpu"})
    with calls_to(device_paths.LateRead, "wait") as late_reads:
        output = fast(model, **options, speculate=False)
    if "logits_processor" in options:
        assert torch.equal(output, expected) and bool(late_reads) == compat.DEFERS_STOP_CHECK
    else:
        assert_same_layout(output, expected)
        assert late_reads


def test_a_fault_that_is_heard_late_names_its_own_step(monkeypatch):
    monkeypatch.setattr(device_paths, "LATE_TYPES", {"cpu"})
    model = tiny_model("llama")
    options = dict(inputs_for(model, (7,)), min_new_tokens=9, max_new_tokens=9)
    second = model.generate(**options)[0, 8]
    model.get_input_embeddings().weight.data[second] = torch.nan
    with calls_to(device_paths.LateRead, "wait") as reads, pytest.raises(ValueError, match="token 3 of row 0.*NaN"):
        fast(model, **options, speculate=False)
    assert reads


@pytest.mark.parametrize("kind", [SharedKeys, JoinedKeys])
def test_shared_keys_keep_their_layout_when_they_are_moved(kind):
    """On some versions, Gemma 3n's last layers move an earlier layer's keys to their own device."""
    layout = object()
    moved = kind.of(torch.ones(1, 2, 3, 4), layout).to("meta")
    assert type(moved) is kind and moved.pool_layout is layout and moved.is_meta


def attention_inputs(model, calls):
    with calls_to(torch.nn.functional, "scaled_dot_product_attention") as seen:
        for options in calls:
            model.generate(**options)
    return [arguments[:3] for arguments in seen]


@pytest.mark.slow
def test_attention_sees_few_shapes_and_strides_and_no_expanded_keys(monkeypatch):
    monkeypatch.setattr(call, "foreign_code", lambda *_: None)  # the spy is none
    model = tiny_model("llama", num_hidden_layers=1)
    calls = [dict(inputs_for(model, (length,)), max_new_tokens=40, min_new_tokens=40) for length in range(5, 45, 4)]
    calls += [dict(inputs_for(model, (length,)), num_beams=3, max_new_tokens=9) for length in (9, 14)]
    stock = {(key.shape, key.stride()) for _, key, _ in attention_inputs(model, calls)}
    with hf_fastgen.install(speculate=False, replay=False):
        keys = [key for _, key, _ in attention_inputs(model, calls)]
    assert len({(key.shape, key.stride()) for key in keys}) <= 1.2 * len(stock) and all(
        all(key.stride()) for key in keys
    )


@pytest.mark.parametrize("beams", [1, 3])
def test_on_mps_a_steps_attention_gets_contiguous_inputs(monkeypatch, beams):
    monkeypatch.setattr(call, "foreign_code", lambda *_: None)
    monkeypatch.setattr(device_paths, "CONTIGUOUS_TYPES", {"cpu"})
    model = tiny_model("llama")
    with hf_fastgen.install(speculate=False):
        steps = attention_inputs(model, [dict(inputs_for(model, (7, 7)), num_beams=beams, max_new_tokens=6)])[2:]
    assert steps and all(tensor.is_contiguous() for inputs in steps for tensor in inputs)


def test_an_upload_lives_until_the_device_has_been_read():
    model, alive, upload = tiny_model("llama"), [], SharedCache.upload

    def tracked(cache, array):
        result = upload(cache, array)
        alive.append((len(watch.reads), weakref.ref(result)))
        assert all(tensor() is not None for reads, tensor in alive if reads == len(watch.reads))
        return result

    prompts = left_padded([random_ids(length, length) for length in range(3, 90, 2)])
    with mock.patch.object(SharedCache, "upload", tracked), cheap_passes(), watching("cpu") as watch:
        fast(model, **prompts, max_new_tokens=4, prefix_cache=hf_fastgen.PrefixCache("1MB"))
    assert len(alive) > 40
