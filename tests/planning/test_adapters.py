"""Under PEFT's `adapter_names`, each row keeps its adapter on every path."""

import pytest
import torch

import hf_fastgen
from hf_fastgen.planning import plan
from hf_fastgen.planning.report import observe
from hf_fastgen.runtime.replay.recorder import Recorder
from tests.support.compare import EOS_IDS, assert_close, fast, paths
from tests.support.forcing import cheap_passes, early_recordings, guesses
from tests.support.models import inputs_for, left_padded, random_ids, tiny_model
from tests.support.quantized import quantized, with_lora
from tests.support.spies import calls_to, replays, rows_fed

NAMES = ["a", "b", "__base__", "a", "b", "a"]
HEADER = random_ids(40, 0)
FEW_SHOT = left_padded([HEADER + random_ids(length, length) for length in (3, 3, 3, 3, 9, 5)])


@pytest.fixture
def model():
    return with_lora(tiny_model("llama"), ("a", "b"))


def report_of(model, **options):
    """Asserts stock's tokens."""
    with hf_fastgen.install(fastgen=False):
        expected = model.generate(**options)
    with observe((reports := []).append):
        assert torch.equal(fast(model, **options), expected)
    return reports[0]


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"use_cache": False}], ids=str)
@pytest.mark.parametrize("scheme", [None, "bitsandbytes nf4", "torchao int8"])
def test_rows_leave_and_share_with_stocks_tokens(model, scheme, options):
    model = with_lora(quantized(scheme), ("a", "b")) if scheme else model
    options = dict(FEW_SHOT, **options, adapter_names=list(NAMES), eos_token_id=EOS_IDS, max_new_tokens=12)
    with early_recordings():
        report = report_of(model, **options)
    assert report.tokens_fed < report.stock_tokens and options["adapter_names"] == NAMES
    assert not any(report.paths[path] for path in (plan.DROPPING, plan.PROMPT_ONCE))
    assert not torch.equal(model.generate(**options), model.generate(**options | {"adapter_names": ["a"] * 6}))


def test_finished_rows_leave(model):
    with rows_fed(model) as rows:
        fast(model, **FEW_SHOT, adapter_names=NAMES, eos_token_id=EOS_IDS, max_new_tokens=12)
    assert rows[-1] < len(NAMES)


@pytest.mark.parametrize("names", [["a"] * 6, NAMES])
def test_a_prefix_is_computed_once_for_each_adapter(model, names):
    with cheap_passes():
        fed = report_of(model, **FEW_SHOT, adapter_names=names, max_new_tokens=1).tokens_fed
    assert fed // len(HEADER) == len(set(names))


def test_the_prefix_cache_keeps_adapters_apart(model):
    options = dict(left_padded([HEADER]), max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    cache, fed = hf_fastgen.PrefixCache("1MB"), []
    for names in ({"adapter_names": [name]} if name else {} for name in ("b", "__base__", None, "b", "__base__")):
        with observe(lambda report: fed.append(report.tokens_fed)):
            output = fast(model, **options, **names, prefix_cache=cache)
        assert_close(output.logits, model.generate(**options, **names).logits)
    assert fed == [40, 40, 40, 1, 1]


def test_a_reply_is_stored_under_its_adapter(model):
    with hf_fastgen.install(prefix_cache="1MB"):
        reply = model.generate(**left_padded([HEADER]), adapter_names=["b"], max_new_tokens=9, min_new_tokens=9)
        turn = dict(left_padded(reply.tolist()), max_new_tokens=1)
        assert report_of(model, **turn).tokens_fed == 49
        assert report_of(model, **turn, adapter_names=["b"]).tokens_fed == 1


def test_a_recording_serves_later_calls_with_the_same_names_alone(model):
    options = dict(inputs_for(model, (5, 5)), max_new_tokens=6, min_new_tokens=6)
    recordings = []
    for names in (["a", "b"], ["b", "a"], ["a", "b"]):
        with hf_fastgen.install(speculate=False), early_recordings(), calls_to(Recorder, "record") as recorded:
            with replays() as served:
                report_of(model, **options, adapter_names=names)
            recordings.append(bool(recorded))
        assert served
    assert recordings == [True, True, False]


def test_drafts(model):
    options = dict(inputs_for(model), adapter_names=NAMES[:3], max_new_tokens=12, min_new_tokens=12)
    with guesses(model.generate(**options), 1), rows_fed(model) as passes:
        output = fast(model, **options)
    assert torch.equal(output, model.generate(**options)) and len(passes) < 12


def test_a_processor_that_runs_the_model_finds_stocks_names(model):
    def rerun(ids, scores):
        return scores + model.get_base_model()(ids[:, -1:]).logits[:, 0]

    options = dict(FEW_SHOT, adapter_names=NAMES, eos_token_id=EOS_IDS, max_new_tokens=8, logits_processor=[rerun])
    assert report_of(model, **options).paths[plan.DROPPING] is None


def test_samples_of_one_prompt_with_different_adapters(model):
    options = dict(inputs_for(model, (5,)), do_sample=True, top_k=1, num_return_sequences=2, max_new_tokens=6)
    assert "PEFT" in str(report_of(model, **options, adapter_names=["a", "b"]).paths[plan.PROMPT_ONCE])


def test_too_few_names_raise_as_in_stock(model):
    with pytest.raises(ValueError, match="Length of `adapter_names`"):
        fast(model, **FEW_SHOT, adapter_names=NAMES[:2], max_new_tokens=2)


def test_an_encoder_keeps_stocks_rows():
    model = with_lora(tiny_model("t5"), ("a", "b"), task_type="SEQ_2_SEQ_LM", target_modules=["q", "v"])
    inputs = {name: value[[0, 0, 1]] for name, value in inputs_for(model).items()}
    options = dict(inputs, adapter_names=NAMES[:3], max_new_tokens=6)
    report_of(model, **options)
    assert "from PEFT, for `adapter_names`" in paths(model, **options).stock[plan.DROPPING]
