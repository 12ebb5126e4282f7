"""Whatever changes between two calls, or within one, the answer is stock's."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional

import hf_fastgen
from hf_fastgen.engine.preparation.prepare import prepare
from hf_fastgen.engine.scheduler import Scheduler
from hf_fastgen.planning.report import observe
from hf_fastgen.runtime.replay.recorder import Recorder
from hf_fastgen.runtime.replay.replayer import Replayer
from hf_fastgen.runtime.replay.static_ops import StaticOps
from hf_fastgen.utils.identity import identity_of
from tests.replay.common import logits_of, replayed
from tests.support import changes
from tests.support.changes import assert_close
from tests.support.compare import paths
from tests.support.forcing import early_recordings, guesses, small_products
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to, replays
from tests.support.tokenizers import tokenizer_of

LONG = dict(max_new_tokens=24, min_new_tokens=24)


def assert_stocks_logits(model, **options):
    """Returns the tokens of each replayed pass."""
    with hf_fastgen.install(speculate=False), replays() as served:
        logits = logits_of(model, **LONG, **options)
    assert_close(logits, logits_of(model, **LONG, **options))
    return served


@pytest.mark.slow
@pytest.mark.parametrize("name", changes.KNOWN)
def test_after_a_change_to_known_code_it_records_again(name):
    model = tiny_model("llama")
    inputs = inputs_for(model, (9,))
    with small_products(), early_recordings():
        assert assert_stocks_logits(model, **inputs)
        for factor in (0.5, -0.7, 0.9, 1.3):
            with contextlib.ExitStack() as stack:
                changes.KNOWN[name](model, factor, stack)
                assert assert_stocks_logits(model, **inputs)
        assert assert_stocks_logits(model, **inputs)


@pytest.mark.parametrize("name", changes.FOREIGN)
def test_the_users_code_in_a_pass_sees_what_it_sees_under_stock(name):
    model = tiny_model("llama")
    inputs = inputs_for(model, (9, 4))
    assert assert_stocks_logits(model, **inputs)
    with contextlib.ExitStack() as stack:
        changes.FOREIGN[name](model, 0.5, stack)
        assert not assert_stocks_logits(model, **inputs)
        closed = paths(model, **inputs).stock
        assert all("not known code" in closed[path] for path in ("replay", "speculate", "each prefix computed once"))
    assert assert_stocks_logits(model, **inputs)


def test_a_patch_that_begins_to_act_late_in_a_call():
    model, softmax = tiny_model("llama", attn_implementation="eager"), functional.softmax
    inputs = inputs_for(model, (9,))
    assert_stocks_logits(model, **inputs)
    with mock.patch.object(functional, "softmax", lambda x, **more: softmax(x * (x.shape[-1] < 20), **more)):
        assert_stocks_logits(model, **inputs)


def test_a_library_may_wrap_torchs_other_functions():
    model = tiny_model("llama")
    with mock.patch.object(torch, "load", lambda: None), mock.patch.object(torch.Tensor, "__repr__", lambda _: ""):
        assert assert_stocks_logits(model, **inputs_for(model, (9,)))


def test_one_check_does_not_vouch_for_recordings_of_other_code():
    model = tiny_model("llama")
    options = dict(inputs_for(model, (9,)), **LONG)
    with early_recordings(), contextlib.ExitStack() as stack, hf_fastgen.install():
        changes.closure(model, 0.5, stack)
        with guesses(model.generate(**options, fastgen=False), 1):
            model.generate(**options)  # records wide passes alone
        changes.closure(model, -1.0, stack)
        expected = model.generate(**options, fastgen=False)
        model.generate(**options, speculate=False)  # records narrow ones, without a look at the others
        with guesses(expected, 0.5), mock.patch("hf_fastgen.engine.drafts.verifier.Verifier._best_width") as width:
            width.side_effect = [1, 1, 1] + [4] * 24
            assert_close(logits_of(model, **options), logits_of(model, **options, fastgen=False))


def test_a_call_checks_one_step_however_many_recordings_it_uses():
    model = tiny_model("llama")
    ends = torch.tensor([14, 14, 20, 26])
    options = dict(inputs_for(model, (7, 4, 6, 5)), stopping_criteria=[lambda ids, scores: ids.shape[1] >= ends])
    with early_recordings(), hf_fastgen.install(speculate=False):
        model.generate(**options, **LONG)
        with calls_to(Replayer, "_check") as checks, replays() as served:
            model.generate(**options, **LONG)
    assert len(checks) == 1 and set(served) == {4, 2, 1}


def test_a_reply_that_is_too_short_to_pay_for_the_check_runs_eagerly():
    model = tiny_model("llama")
    inputs = inputs_for(model, (9,))
    assert assert_stocks_logits(model, **inputs)
    with hf_fastgen.install(), calls_to(Replayer, "_run") as runs:
        model.generate(**inputs, max_new_tokens=3, min_new_tokens=3)
    assert not runs


@pytest.mark.parametrize("name", ["shared memory", "another forward", "new activation", "F.linear", "torch.rsqrt"])
def test_a_streamer_changes_something_during_a_call(name):
    def logits():
        model = tiny_model("llama")
        with contextlib.ExitStack() as stack:
            streamer, change = mock.Mock(), {**changes.KNOWN, **changes.FOREIGN}[name]
            streamer.put.side_effect = lambda _: streamer.put.call_count == 14 and change(model, 0.5, stack)
            return logits_of(model, **inputs_for(model, (9,)), **LONG, streamer=streamer)

    expected = logits()
    with hf_fastgen.install(speculate=False, fast_matmul=name != "F.linear"), small_products(), replays() as served:
        assert_close(logits(), expected)
    assert 0 < len(served) < 14


def test_weights_that_another_thread_moves_are_not_read_at_their_old_address():
    model, run = tiny_model("llama"), Replayer.run

    def then_move(*args):
        results = run(*args)
        if len(served) == 3:
            model.share_memory()
        return results

    with small_products(), replays() as served, mock.patch.object(Replayer, "run", then_move):
        assert len(assert_stocks_logits(model, **inputs_for(model, (9,)))) == 3


def test_the_reader_of_a_stream_changes_the_model():
    model = tiny_model("llama", vocab_size=300)
    options = dict(inputs_for(model, (9,)), max_new_tokens=60, min_new_tokens=60, speculate=False)
    with early_recordings(), observe((reports := []).append):
        for count, _ in enumerate(hf_fastgen.stream(model, **options, tokenizer=tokenizer_of("byte_level"))):
            if count == 10:
                model.model.layers[0].self_attn.scaling = 3.0
    assert "changed during the call" in str(reports[0].paths["replay"])


@pytest.mark.parametrize("name", ["another forward", "new activation", "edited activation", "F.linear"])
def test_a_prefix_cache_notices_other_code(name):
    model, cache = tiny_model("llama"), hf_fastgen.PrefixCache("1MB")
    inputs = inputs_for(model, (40,))
    for factor in (None, 0.5, -0.7):
        with contextlib.ExitStack() as stack:
            if factor:
                {**changes.KNOWN, **changes.FOREIGN}[name](model, factor, stack)
            with hf_fastgen.install(prefix_cache=cache):
                logits = logits_of(model, **inputs)
            assert_close(logits, logits_of(model, **inputs))
    assert cache.nbytes


def test_weights_can_be_swapped_right_after_a_call():
    model = tiny_model("llama")
    gc.disable()
    try:
        with small_products():
            assert replayed(model, **inputs_for(model, (9,)), speculate=False)[0]
        for weight in model.parameters():
            torch.utils.swap_tensors(weight, torch.nn.Parameter(weight.data * 2))
    finally:
        gc.enable()
    assert assert_stocks_logits(model, **inputs_for(model, (9,)))


def test_a_new_object_never_has_the_identity_of_a_dead_one():
    functions = (lambda: None for _ in range(100))
    addresses, identities = zip(*((id(one), identity_of(one)) for one in functions), strict=True)
    assert len(set(addresses)) < len(set(identities)) == 100


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_backends_own_kernel_runs_in_a_replay(mode):
    def linear(inputs, weight, bias=None):
        return (inputs[..., None, :] * weight).flip(-1).sum(-1)  # other bits than a matrix product has

    model = tiny_model("llama")
    with torch.library._scoped_library("aten", "IMPL") as library, mode(), small_products():
        library.impl("linear", linear, "CPU")
        library.impl("linear", torch.library.fallthrough_kernel, "AutogradCPU")
        inputs = inputs_for(model, (9,))
        with hf_fastgen.install(speculate=False), replays() as served:
            logits = logits_of(model, **inputs, **LONG)
        assert torch.equal(logits, logits_of(model, **inputs, **LONG)) and served


def test_the_result_of_a_step_that_is_being_recorded_is_not_used():
    model, record = tiny_model("llama"), StaticOps._record

    def with_other_bits(self, op, *rest):
        result = record(self, op, *rest)
        return result.mul_(2) if op is torch.ops.aten.rsqrt.default else result

    with mock.patch.object(StaticOps, "_record", with_other_bits), calls_to(Recorder, "record") as recordings:
        assert_stocks_logits(model, **inputs_for(model, (9,)))
    assert recordings


@pytest.mark.slow
def test_recordings_that_go_unused_become_rare_and_come_back():
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = get_peft_model(tiny_model("llama"), config).eval()
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    options = dict(inputs_for(model, (9,)), max_new_tokens=16, min_new_tokens=16)
    hf_fastgen.install(speculate=False)
    with calls_to(Recorder, "record") as recordings:
        for _ in range(48):
            layer.scale_layer(1.01)
            model.generate(**options)
    assert 1 < len(recordings) <= 10
    with replays() as served:
        for _ in range(96):
            served.clear()
            model.generate(**options)
    assert len(served) == 14


def test_one_check_serves_the_calls_that_began_before_it():
    model = tiny_model("llama")
    options = dict(inputs_for(model, (9,)), max_new_tokens=10, min_new_tokens=10, speculate=False)
    expected = model.generate(**inputs_for(model, (9,)), max_new_tokens=10, min_new_tokens=10)
    with hf_fastgen.install(), early_recordings():
        model.generate(**options)
        with calls_to(Replayer, "_check") as checks, replays() as served:
            jobs = [prepare(model.generate, **options) for _ in range(3)]
            assert all(torch.equal(Scheduler(model).run(job), expected) for job in jobs)
            assert len(checks) == 1 and len(served) == 8 + 9 + 9
            model.generate(**options)
            assert len(checks) == 2
