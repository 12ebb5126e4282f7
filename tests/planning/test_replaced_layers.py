"""A layer that a known package puts in place of the model's own opens the fast paths only if a test runs it."""

import pytest
import torch
from transformers.integrations import bitnet

import hf_fastgen
from hf_fastgen.planning import plan
from hf_fastgen.planning.report import observe
from tests.replay.common import logits_of
from tests.support.compare import EOS_IDS, fast, paths
from tests.support.forcing import cheap_passes, early_recordings, guesses
from tests.support.models import left_padded, random_ids, tiny_model
from tests.support.spies import replays

FEW_SHOT = left_padded([random_ids(20, 0) + random_ids(length, length) for length in (3, 9, 5, 2, 9)])
LAYERS = {
    "FP8Linear": lambda: fp8().FP8Linear(32, 48, block_size=(16, 16)),
    "BitLinear": lambda: bitnet.BitLinear(32, 48, bias=False, dtype=torch.float32),
    "AutoBitLinear": lambda: bitnet.AutoBitLinear(32, 48, bias=False, online_quant=True),
    "FakeQuantize": lambda: torch.ao.quantization.FakeQuantize(),
}
TARGETS = {"target_modules": ["v_proj", "down_proj"]}
TUNERS = {
    "LoraConfig": {**TARGETS, "use_dora": True},
    "AdaLoraConfig": {**TARGETS, "total_step": 1},
    "IA3Config": {**TARGETS, "feedforward_modules": ["down_proj"]},
    "LNTuningConfig": {"target_modules": ["input_layernorm"]},
    "LoHaConfig": TARGETS,
    "LoKrConfig": TARGETS,
    "OFTConfig": {**TARGETS, "oft_block_size": 4},
    "TrainableTokensConfig": {"target_modules": ["embed_tokens"], "token_indices": list(range(10, 30))},
    "VeraConfig": {**TARGETS, "r": 4},
}


def fp8():
    """transformers 4 needs triton to import it."""
    return pytest.importorskip("transformers.integrations.finegrained_fp8")


def assert_closed(model, name):
    closed = paths(model, **FEW_SHOT).stock
    for path in (plan.DROPPING, plan.PREFIX_ONCE, plan.REPLAY, plan.MATMUL):
        assert f"({name}) is a layer from" in closed[path]


def with_tuner(name, **settings):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_model("llama"), getattr(peft, name)(task_type="CAUSAL_LM", **settings))
    for weight in model.parameters():
        if weight.requires_grad:  # a new adapter changes nothing
            weight.data += 0.3 * torch.randn_like(weight)
    return model.eval()


@pytest.mark.parametrize("name", LAYERS)
def test_an_untested_layer_closes_the_paths(name):
    model = tiny_model("llama")
    model.model.layers[1].mlp.up_proj = LAYERS[name]().eval()
    assert_closed(model, name)


def test_bitnet_keeps_stocks_bits():
    model, options = tiny_model("llama"), dict(FEW_SHOT, max_new_tokens=3, min_new_tokens=3)
    model.model.layers[1].mlp.up_proj = LAYERS["AutoBitLinear"]().eval()
    with torch.compiler.set_stance("force_eager"):  # its functions would be compiled
        expected = logits_of(model, **options)
        with hf_fastgen.install():
            assert torch.equal(logits_of(model, **options), expected)


def test_an_untested_adapter_closes_the_paths():
    assert_closed(with_tuner("HRAConfig", **TARGETS), "HRALinear")


@pytest.mark.parametrize("name", TUNERS)
def test_a_tested_adapter_takes_the_paths_with_stocks_tokens(name):
    model, options = with_tuner(name, **TUNERS[name]), dict(FEW_SHOT, eos_token_id=EOS_IDS, max_new_tokens=8)
    expected = model.generate(**options)
    assert not torch.equal(expected, tiny_model("llama").generate(**options))
    with cheap_passes(), early_recordings(), replays() as served, observe((reports := []).append):
        assert torch.equal(fast(model, **options, speculate=False), expected)
    assert served and reports[0].tokens_fed < reports[0].stock_tokens
    with guesses(expected, 0.8):
        assert torch.equal(fast(model, **options, speculate=True), expected)
