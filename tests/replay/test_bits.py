"""A replay serves each kind of call, with the bits of `replay=False`."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_fastgen
from hf_fastgen.planning.report import observe
from hf_fastgen.runtime.replay.recorder import Recorder
from hf_fastgen.runtime.replay.store import store_of
from hf_fastgen.utils import compat
from tests.replay.common import STEPS, logits_of, replayed
from tests.support.cases import pairwise
from tests.support.compare import EOS_IDS, skip_if_masks_cannot_be_recorded
from tests.support.forcing import guesses, small_products
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to, replays

MODELS = {
    "llama": ("llama", {}),
    "gpt2": ("gpt2", {}),
    "window": ("mistral", {"sliding_window": 11}),
    "eager": ("llama", {"attn_implementation": "eager"}),
    "alibi": ("bloom", {}),
    "bart": ("bart", {}),
}
CALLS = {
    "one row": ((7,), {"speculate": False}),
    "samples": ((7, 4), {"do_sample": True, "num_return_sequences": 3}),
    "beams": ((7, 4), {"num_beams": 3}),
}


@pairwise
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", MODELS)
def test_it_serves_each_search(device, name, call):
    skip_if_masks_cannot_be_recorded(name in ("window", "eager"))
    (family, overrides), (lengths, options) = MODELS[name], CALLS[call]
    model = tiny_model(family, device, **overrides)
    served, reason = replayed(model, **inputs_for(model, lengths), **options)
    assert reason is None and len(served) >= 3


@pairwise
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "lfm2", "qwen3_moe", "whisper"])
def test_it_serves_each_type(device, family, dtype):
    if family in ("t5", "lfm2", "qwen3_moe") and compat.installed_version().startswith("4."):
        pytest.skip("on transformers 4, this type reads from its tensors or has a cache of its own")
    model = tiny_model(family, device).to(dtype)
    inputs = inputs_for(model, (7, 4))
    inputs = {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs.items()}
    with small_products():
        served, reason = replayed(model, **inputs, speculate=False, return_dict_in_generate=True)
    assert reason is None and served


def test_a_batch_that_shrinks(device, either_path):
    model = tiny_model("llama", device)
    ends = torch.tensor([13, 13, 19, 25], device=device)
    options = dict(stopping_criteria=[lambda ids, scores: ids.shape[1] >= ends], max_new_tokens=20, min_new_tokens=20)
    served, _ = replayed(model, **inputs_for(model, (7, 4, 6, 5)), **options, speculate=False)
    assert set(served) == {4, 2, 1}


def test_drafts(device):
    skip_if_masks_cannot_be_recorded()
    model = tiny_model("llama", device)
    options = dict(inputs_for(model, (7,)), max_new_tokens=40, min_new_tokens=40)
    with guesses(model.generate(**options), 1):
        assert 4 in replayed(model, **options)[0]


def test_an_adapter_in_training_mode(device):
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(tiny_model("llama", device), config).train()
    assert replayed(model, **inputs_for(model, (7,)), speculate=False)[0]


def test_inference_mode_and_back(device):
    model = tiny_model("llama", device)
    for context in (torch.inference_mode, torch.no_grad, torch.inference_mode):
        with context():
            assert replayed(model, **inputs_for(model, (7,)), speculate=False)[0]


def test_a_short_call_records_nothing_and_a_chat_records_once():
    model = tiny_model("llama")
    hf_fastgen.install(speculate=False)
    with calls_to(Recorder, "record") as recordings, replays() as served:
        model.generate(**inputs_for(model, (9,)), max_new_tokens=4, min_new_tokens=4)
        assert not recordings
        for length in (9, 20, 41):
            model.generate(**inputs_for(model, (length,)), max_new_tokens=20, min_new_tokens=20)
    assert len(recordings) == 1 and len(served) > 2 * 18


def test_the_counts_of_tokens_stay_true():
    model = tiny_model("llama")
    with observe((reports := []).append):
        served, _ = replayed(model, **inputs_for(model), eos_token_id=EOS_IDS, speculate=False)
    assert served and (reports[0].tokens_fed, reports[0].stock_tokens) == (
        reports[1].tokens_fed,
        reports[1].stock_tokens,
    )


def test_a_replay_is_lean():
    model = tiny_model("llama", num_hidden_layers=12)
    replayed(model, **inputs_for(model, (9,)), speculate=False)
    ((recording, *_),) = store_of(model)._recordings.values()
    tape = recording.tape
    assert not any(getattr(op.function, "is_view", False) for op in tape.ops)
    assert len(set(tape.homes.values())) < len(tape.homes) / 10


def test_a_result_is_not_overwritten_by_later_calls():
    model = tiny_model("llama")
    inputs = inputs_for(model, (9,))
    assert replayed(model, **inputs, speculate=False)[0]
    with hf_fastgen.install(speculate=False):
        output = model.generate(**inputs, **STEPS, return_dict_in_generate=True, output_scores=True, eos_token_id=None)
        before = torch.stack(output.scores).clone()
        logits_of(model, **inputs_for(model, (9,), seed=1))
    assert torch.equal(torch.stack(output.scores), before)


@pytest.mark.checkpoint
@pytest.mark.slow
def test_a_model_cards_snippet():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    text = tokenizer.apply_chat_template([{"role": "user", "content": "What is gravity?"}], tokenize=False)
    ids = tokenizer.encode(text, return_tensors="pt")
    expected = model.generate(ids, max_new_tokens=24)
    with hf_fastgen.install(), replays() as served:
        assert torch.equal(model.generate(ids, max_new_tokens=24), expected)
    assert len(served) > 5
