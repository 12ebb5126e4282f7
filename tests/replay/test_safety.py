"""A recording is never stale, never wrong, and keeps nothing alive."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.overrides import BaseTorchFunctionMode
from transformers.models.llama.modeling_llama import LlamaMLP

import hf_fastgen
from hf_fastgen.planning import call
from hf_fastgen.runtime.cache.layers import PooledLayer
from hf_fastgen.runtime.replay import store
from hf_fastgen.runtime.replay.executable import Executable
from hf_fastgen.runtime.replay.recorder import Recorder
from tests.replay.common import logits_of, replayed
from tests.support.compare import paths
from tests.support.forcing import early_recordings, small_products
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to, replays


@pytest.fixture
def recorded(device):
    model = tiny_model("llama", device)
    options = dict(inputs_for(model, (9,)), speculate=False)
    with small_products():
        assert replayed(model, **options)[0]
        yield model, options


def head_of(model):
    return model.lm_head.weight


EDITS = {
    "data": lambda model: setattr(head_of(model), "data", head_of(model).data * 2),
    "parameter": lambda model: setattr(model.lm_head, "weight", torch.nn.Parameter(-head_of(model))),
    "transposed": lambda model: model.model.layers[0].self_attn.o_proj.weight.detach().t_(),
    "buffer": lambda model: setattr(model.model.rotary_emb, "inv_freq", model.model.rotary_emb.inv_freq * 3),
    "attribute": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 2.0),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "order": lambda model: setattr(model.model, "norm", model.model.layers[0].input_layernorm),
    "type": lambda model: model.to(torch.bfloat16),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_noticed(recorded, edit):
    model, options = recorded
    EDITS[edit](model)
    assert replayed(model, **options)[0]


def test_weights_that_change_in_place_need_no_new_recording(recorded):
    model, options = recorded
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1.1)
    with calls_to(Recorder, "record") as recordings:
        assert len(replayed(model, **options)[0]) == 8 and not recordings


def test_adapters_are_switched_scaled_merged_and_disabled(device):
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(tiny_model("llama", device), config).eval()
    model.add_adapter("other", config)
    options, layer = dict(inputs_for(model, (9,)), speculate=False), model.base_model.model.model.layers[0].self_attn
    changes = (
        lambda: model.set_adapter("other"),
        lambda: layer.v_proj.scale_layer(5),
        model.merge_adapter,
        model.unmerge_adapter,
        model.base_model.disable_adapter_layers,
    )
    for change in (lambda: None, *changes):
        change()
        assert replayed(model.eval(), **options)[0]


def test_a_hook_sees_each_pass(recorded):
    (model, options), seen = recorded, []
    model.model.layers[0].register_forward_hook(lambda *_: seen.append(1))
    served, reason = replayed(model, **options)
    assert not served and "hook" in str(reason) and len(seen) == 20


def test_autocast_and_back(recorded, device):
    model, options = recorded
    with torch.autocast(device.type, torch.bfloat16):
        replayed(model, **options)
    assert replayed(model, **options)[0]


def test_a_processor_that_edits_the_model_between_steps(recorded):
    model, options = recorded

    def edit(input_ids, scores):
        model.model.layers[0].self_attn.scaling = 3.0 if 13 <= input_ids.shape[1] < 18 else 8**-0.5
        return scores

    served, reason = replayed(model, **options, logits_processor=[edit])
    assert served and "changed during the call" in str(reason)


def test_a_mode_of_the_callers_sees_each_op(recorded):
    model, options = recorded
    with BaseTorchFunctionMode():
        served, reason = replayed(model, **options)
    assert not served and "BaseTorchFunctionMode" in str(reason)


FAULTS = {
    "item": (lambda x: x * (x.sum().item() < 1e9), "reads a tensor's values"),
    "tolist": (lambda x: x * (x.flatten().tolist()[0] < 1e9), "reads a tensor's values"),
    "random": (lambda x: x + 0 * torch.rand_like(x), "random"),
    "shape": (lambda x: x + 0 * x[x > 0].sum(), "shape depends on the data"),
    "stranger": (lambda x, outside=torch.ones(()): x * outside, "neither an input nor a weight"),  # noqa: B008
}


@pytest.fixture
def planted(monkeypatch):
    """Puts a function behind each MLP, as if transformers had written it."""
    monkeypatch.setattr(call, "foreign_code", lambda *_: None)
    forward = LlamaMLP.forward
    return lambda function: monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: function(forward(self, x)))


@pytest.mark.parametrize("fault", FAULTS)
def test_what_cannot_be_recorded_runs_eagerly_and_is_explained(planted, fault):
    model, (function, text) = tiny_model("llama"), FAULTS[fault]
    planted(function)
    options = dict(inputs_for(model, (9,)), speculate=False)
    served, reason = replayed(model, **options)
    assert not served and text in str(reason) and text in paths(model, **options).stock["replay"]
    with hf_fastgen.install(), pytest.raises(ValueError, match=f"Cannot use `replay`.*{text}"):
        model.generate(**options, replay=True)


def test_a_frozen_number_shows_before_the_recording_serves(planted):
    model, length = tiny_model("llama"), [9]
    planted(lambda x: x * length[0])

    def count(input_ids, scores):
        length[0] = input_ids.shape[1] % 19 or 9
        return scores

    def criterion(input_ids, scores):
        length[0] = 9 if input_ids.shape[1] == 19 else length[0]
        return torch.zeros(1, dtype=torch.bool)

    options = dict(speculate=False, logits_processor=[count], stopping_criteria=[criterion])
    served, reason = replayed(model, **inputs_for(model, (9,)), **options)
    assert not served and "other logits" in str(reason)


def test_threads_never_share_buffers(recorded):
    model, _ = recorded
    calls = [dict(inputs_for(model, (9,), seed), max_new_tokens=30, min_new_tokens=30) for seed in range(6)]
    expected = [model.generate(**one).tolist() for one in calls]
    running, overlaps, run = set(), [], Executable.run

    def exclusive(executable, *args):
        overlaps.append(executable in running)
        running.add(executable)
        try:
            return run(executable, *args)
        finally:
            running.discard(executable)

    hf_fastgen.install(speculate=False, share_passes=False)
    with mock.patch.object(Executable, "run", exclusive), ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda one: model.generate(**one).tolist(), calls)) == expected
    assert len(overlaps) > 100 and not any(overlaps)


@pytest.mark.parametrize(
    ("owner", "name", "nth"),
    [
        (PooledLayer, "write_and_read", 3),
        (Executable, "run", 1),
        (PooledLayer, "write_and_read", 7),
        (Executable, "run", 3),
    ],
    ids=["recording", "first replay", "its check", "later replay"],
)
def test_ctrl_c_leaves_it_right(owner, name, nth):
    model, calls, original = tiny_model("llama"), [], getattr(owner, name)
    options = dict(inputs_for(model, (9,)), speculate=False)

    def interrupted(*args):
        calls.append(1)
        result = original(*args)
        if len(calls) == nth:
            raise KeyboardInterrupt
        return result

    with mock.patch.object(owner, name, interrupted):
        with hf_fastgen.install(), early_recordings(), pytest.raises(KeyboardInterrupt):
            logits_of(model, **options)
        assert not torch.overrides._get_current_function_mode_stack() and not torch._C._len_torch_dispatch_stack()
        assert replayed(model, **options)[0]


def test_it_keeps_no_model_and_no_weight_alive():
    model = tiny_model("llama")
    with small_products():
        assert replayed(model, **inputs_for(model, (9,)), speculate=False)[0]
    storage, layer = weakref.ref(head_of(model).untyped_storage()), weakref.ref(model.model.layers[1].self_attn)
    head_of(model).data = head_of(model).data.clone()
    del model.model.layers[1]
    gc.collect()
    assert storage() is None and layer() is None and store.store_of(model)
    whole = weakref.ref(model)
    del model
    gc.collect()
    assert whole() is None and not store._STORES


def test_the_oldest_recordings_make_room_and_uninstall_frees_all(monkeypatch):
    monkeypatch.setattr(store, "_LEAST_BYTES", 700_000)
    model = tiny_model("llama")
    for rows in range(1, 7):
        assert replayed(model, **inputs_for(model, (9,) * rows), speculate=False)[0]
        assert 0 < store.store_of(model).nbytes <= 700_000
    assert 1 < len(store.store_of(model)._recordings) < 6
    hf_fastgen.uninstall()
    with hf_fastgen.install(), replays() as served:
        logits_of(model, **inputs_for(model, (9,) * 6), max_new_tokens=3, min_new_tokens=3)
    assert not served
