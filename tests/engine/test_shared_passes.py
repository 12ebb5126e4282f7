"""Calls in several threads share passes, and each gets what it gets alone."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_fastgen
from hf_fastgen.engine import engine
from hf_fastgen.engine.engine import engine_of
from hf_fastgen.planning.model import facts
from hf_fastgen.planning.report import observe
from hf_fastgen.runtime.kernels.library import library
from hf_fastgen.runtime.runner.forward import Forward
from hf_fastgen.runtime.runner.model_runner import ModelRunner
from tests.support.cases import pairwise
from tests.support.compare import assert_close, paths, skip_if_it_has_its_own_cache, skip_if_masks_cannot_be_recorded
from tests.support.forcing import early_recordings, guesses, small_products
from tests.support.models import inputs_for, left_padded, random_ids, tiny_model
from tests.support.spies import jobs_per_pass, replays
from tests.support.threads import in_thread, shared, together

pytestmark = pytest.mark.skipif(library() is None, reason="the C kernels are missing")
LOGITS = dict(return_dict_in_generate=True, output_logits=True)


def calls_for(model, count=4, tokens=30, **options):
    lengths = [dict(max_new_tokens=tokens + 3 * index, min_new_tokens=tokens + 3 * index) for index in range(count)]
    return [{**inputs_for(model, (3 + 4 * index,), index), **own, **options} for index, own in enumerate(lengths)]


@pytest.mark.parametrize(
    ("family", "overrides", "dtype"),
    [
        ("llama", {}, torch.bfloat16),
        pytest.param("llama", {}, torch.float32, marks=pytest.mark.slow),
        ("gpt2", {}, torch.float16),
        pytest.param("mistral", {"sliding_window": 64}, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param("bloom", {}, torch.float32, marks=pytest.mark.slow),
        pytest.param("bart", {}, torch.bfloat16, marks=pytest.mark.slow),
        ("lfm2", {}, torch.float32),
    ],
    ids=str,
)
def test_by_default_each_call_has_the_bits_that_it_has_alone(our_order, family, overrides, dtype):
    skip_if_it_has_its_own_cache(family)
    model = tiny_model(family, **overrides).to(dtype)
    calls = calls_for(model, **LOGITS, speculate=False)
    calls[1] |= dict(do_sample=True, seed=3, repetition_penalty=1.3)
    with small_products(), early_recordings(), shared() as groups, hf_fastgen.install():
        expected = [model.generate(**call) for call in calls]
        assert not groups
        with replays() as served:
            outputs = together(model, calls)
    for output, alone in zip(outputs, expected, strict=True):
        assert torch.equal(torch.stack(output.logits), torch.stack(alone.logits))
    assert max(groups) == 4 and max(served) == 4 and not engine_of(model).members


@pairwise
@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize(("family", "overrides"), [("gpt2", {}), ("llama", {}), ("mistral", {"sliding_window": 6})])
def test_the_rows_of_several_calls_make_one_batch(device, either_path, family, overrides, replay):
    skip_if_masks_cannot_be_recorded(replay and family == "mistral")
    model = tiny_model(family, device, **overrides)
    calls = calls_for(model, **LOGITS)
    calls[1] |= inputs_for(model, (9, 2, 5))
    calls[2] |= dict(num_beams=3)
    expected = [model.generate(**call) for call in calls]
    speed = dict(share_passes=True, fast_matmul=False, speculate=False, replay=replay or False)
    with early_recordings(), shared() as groups, replays() as served, hf_fastgen.install(**speed):
        outputs = together(model, calls)
    for output, stock in zip(outputs, expected, strict=True):
        assert torch.equal(output.sequences, stock.sequences)
        assert_close(torch.stack(output.logits), torch.stack(stock.logits))
    assert max(groups) == 4 and (8 in served) == replay


def test_where_rounding_depends_on_company_it_has_to_be_allowed():
    model = tiny_model("llama")
    options = dict(inputs_for(model, (5,)), fast_matmul=False)
    with shared():
        assert "share_passes" in paths(model, **options).stock
        assert "share_passes" in paths(model, **options, exact=False).fast
        assert "share_passes" in paths(model, **options, share_passes=True).fast
        assert "is False" in paths(model, **options, exact=False, share_passes=False).stock["share_passes"]
    with pytest.raises(ValueError, match="Cannot use `share_passes`: only decoders"):
        paths(tiny_model("t5"), **options, share_passes=True)
    with mock.patch("hf_fastgen.planning.reasons.sharing.usable_cores", lambda: 64):
        assert "few of the cores" in paths(model, **inputs_for(model)).stock["share_passes"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "state", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)], ids=["inference", "autocast"]
)
def test_threads_in_another_state_have_passes_of_their_own(state):
    model = tiny_model("llama")
    calls = calls_for(model, **LOGITS, speculate=False)

    def around(index):
        return state() if index % 2 else contextlib.nullcontext()

    with shared() as groups, hf_fastgen.install(share_passes=True, fast_matmul=False):
        outputs = together(model, calls, around)
    assert max(groups) == 2
    for output, call in zip(outputs[::2], calls[::2], strict=True):
        assert_close(torch.stack(output.logits), torch.stack(model.generate(**call_of_stock(call)).logits))


def call_of_stock(call):
    return {name: value for name, value in call.items() if name != "speculate"}


def test_a_call_after_a_change_of_adapter_does_not_join_an_earlier_one():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), config).eval()
    model.add_adapter("other", config)
    first, second = calls_for(model, 2, speculate=False)
    has_recorded, may_go_on = threading.Event(), threading.Event()

    def pause(ids, scores):
        if ids.shape[1] == 20:
            has_recorded.set()
            may_go_on.wait(60)
        return scores

    with early_recordings(), shared(0.01), hf_fastgen.install():
        running = in_thread(lambda: model.generate(**first, logits_processor=[pause]))
        assert has_recorded.wait(60)
        model.set_adapter("other")
        output = model.generate(**second, logits_processor=[lambda ids, scores: may_go_on.set() or scores])
        assert torch.is_tensor(running.result(60))
    assert torch.equal(output, model.generate(**call_of_stock(second)))


@pytest.mark.slow
@pairwise
@pytest.mark.parametrize("speed", [{}, dict(share_passes=True, fast_matmul=False)], ids=["lanes", "rows"])
@pytest.mark.parametrize("fault", ["raises", "interrupted", "blocks", "runs out of positions"])
def test_no_call_can_hurt_another(fault, speed):
    model = tiny_model("gpt2", n_positions=64)
    calls = calls_for(model)
    expected = [model.generate(**call) for call in calls]
    have_ended = threading.Semaphore(0)
    kind = {"raises": KeyError, "interrupted": KeyboardInterrupt, "runs out of positions": IndexError}.get(fault)

    def processor(ids, scores):
        if ids.shape[1] == 15 and fault == "blocks":
            assert all(have_ended.acquire(timeout=120) for _ in calls[1:])
        elif ids.shape[1] == 15:
            raise kind
        return scores

    @contextlib.contextmanager
    def around(index):
        yield
        have_ended.release()

    calls[0] |= inputs_for(model, (50,)) if kind is IndexError else dict(logits_processor=[processor])
    with early_recordings(), shared(0.2) as groups, hf_fastgen.install(speculate=False, **speed):
        first, *others = together(model, calls, around)
    assert isinstance(first, kind) if kind else torch.equal(first, expected[0])
    assert all(map(torch.equal, others, expected[1:])) and max(groups) == 4
    assert not engine_of(model).members


@pytest.mark.slow
@pairwise
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_after_a_shared_pass_fails_each_call_runs_its_step_alone(family, error):
    skip_if_it_has_its_own_cache(family)
    model = tiny_model(family)
    calls, failures, run = calls_for(model), [], Forward.in_lanes
    expected = [model.generate(**call) for call in calls]

    def fail_once(self, passes, steps_left):
        results = run(self, passes, steps_left)
        if len(passes) == 4 and not failures:
            failures.append(error)
            raise error
        return results

    with shared(), hf_fastgen.install(speculate=False), mock.patch.object(Forward, "in_lanes", fail_once):
        outputs = together(model, calls)
    are_right = [torch.is_tensor(one) and torch.equal(one, stock) for one, stock in zip(outputs, expected, strict=True)]
    assert failures and sum(are_right) == 4 - (error is KeyboardInterrupt)


@pytest.mark.slow
@pytest.mark.parametrize(
    "bound", [(engine, "MOST_LANES", 3), (facts, "_LEAST_CACHE_BYTES", 50_000)], ids=["lanes", "bytes"]
)
def test_calls_beyond_a_bound_wait_their_turn(bound):
    model = tiny_model("llama")
    calls = calls_for(model, 6)
    expected = [model.generate(**call) for call in calls]
    with shared() as groups, hf_fastgen.install(speculate=False), mock.patch.object(*bound):
        assert all(map(torch.equal, together(model, calls), expected))
    assert 2 <= max(groups) <= 4


@pytest.mark.parametrize("has_cache", [True, False])
def test_prompts_that_arrive_together_compute_their_prefix_once_if_there_is_a_cache(has_cache):
    model, prefix, barrier = tiny_model("llama"), random_ids(200, 0), threading.Barrier(4)
    calls = [dict(left_padded([prefix + [4 + index] * 5]), max_new_tokens=1) for index in range(4)]
    expected = [model.generate(**call) for call in calls]
    prefill = Forward.prefill

    def slowly(*args):
        threading.Event().wait(0.05)  # so that the others have looked their prompts up
        return prefill(*args)

    def generate(call):
        barrier.wait(60)
        return model.generate(**call)

    with (
        hf_fastgen.install(prefix_cache="1MB" if has_cache else None),
        observe((reports := []).append),
        mock.patch.object(Forward, "prefill", slowly),
    ):
        futures = [in_thread(lambda call=call: generate(call)) for call in calls]
        assert all(map(torch.equal, (future.result(60) for future in futures), expected))
    assert sum(report.tokens_fed for report in reports) == 4 * 5 + (200 if has_cache else 800)


def test_nobody_waits_for_the_prefix_of_a_call_that_has_failed():
    model, cache = tiny_model("llama"), hf_fastgen.PrefixCache("1MB")
    call = dict(left_padded([random_ids(100, 0)]), max_new_tokens=2)
    with hf_fastgen.install(prefix_cache=cache):
        with mock.patch.object(Forward, "prefill", side_effect=KeyError), pytest.raises(KeyError):
            model.generate(**call)
        hf_fastgen.explain(model, **call)
        output = in_thread(lambda: model.generate(**call)).result(60)
    assert torch.equal(output, model.generate(**call))


@pytest.mark.slow
@pytest.mark.checkpoint
def test_threads_on_a_checkpoint_as_it_loads_have_stocks_tokens(our_order):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    texts = "The sky is blue because", "Once upon a time", "To make tea,"
    calls = [dict(tokenizer(text, return_tensors="pt"), max_new_tokens=16) for text in texts]
    expected = [model.generate(**call) for call in calls]
    with shared(2) as groups, hf_fastgen.install():
        assert all(map(torch.equal, together(model, calls), expected))
    assert max(groups) == 3


def test_drafts_pause_while_other_calls_fill_the_pass(our_order):
    model = tiny_model("llama").bfloat16()
    calls = [dict(inputs_for(model, (9,)), max_new_tokens=60, min_new_tokens=60)] * 4
    expected = model.generate(**calls[0])
    with small_products(), early_recordings(), guesses(expected, 1), shared(), hf_fastgen.install():
        with jobs_per_pass() as alone:
            model.generate(**calls[0])
        with jobs_per_pass() as crowded:
            assert all(torch.equal(output, expected) for output in together(model, calls))
    assert len(alone) < 25 and len(crowded) > 4 * 30


@pytest.mark.parametrize(("length", "is_in_turn"), [(128, True), (129, False)])
def test_only_a_short_prompt_takes_turns_with_the_passes(length, is_in_turn):
    model, feed, held = tiny_model("llama"), ModelRunner._feed_prompts, []

    def noting(*arguments):
        held.append(engine_of(model)._turn._is_owned())
        return feed(*arguments)

    with hf_fastgen.install(), mock.patch.object(ModelRunner, "_feed_prompts", noting):
        model.generate(**inputs_for(model, (length,)), max_new_tokens=20)
    assert held == [is_in_turn] and not engine_of(model)._turn._is_owned()
