"""Offloaded models, and several processes."""

import datetime
import sys

import pytest
import torch
from transformers import FillMaskPipeline

import hf_fastgen
from hf_fastgen.planning import plan
from tests.fill_mask.test_pipeline import TEXTS, assert_same, pipelines
from tests.support.compare import EOS_IDS, fast, paths
from tests.support.models import inputs_for, tiny_model
from tests.support.tokenizers import tokenizer_of

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def offloaded(model, folder, device, parts):
    """The model saved and loaded again, with the modules named `parts` on disk."""
    model.save_pretrained(folder / "model")
    leaves = [name for name, module in model.named_modules() if module._parameters or module._buffers]
    device_map = {name: "disk" if any(part in name for part in parts) else str(device) for name in leaves}
    device_map = {name: place for name, place in device_map.items() if name}
    device_map |= dict.fromkeys(model._buffers, str(device))
    loaded = type(model).from_pretrained(folder / "model", device_map=device_map, offload_folder=folder / "offload")
    assert any(parameter.is_meta for parameter in loaded.parameters())
    return loaded


@pytest.mark.parametrize("family", ["llama", "bart"])
@pytest.mark.parametrize("beams", [1, 3])
def test_an_offloaded_model_generates_as_in_stock(tmp_path, device, family, beams):
    model = offloaded(tiny_model(family), tmp_path, device, ["layers.1."])
    options = dict(inputs_for(model, (7, 4, 6, 3, 5)), num_beams=beams, eos_token_id=EOS_IDS, max_new_tokens=12)
    assert torch.equal(fast(model, **options), model.generate(**options))
    assert {plan.DROPPING, plan.SHARED_CACHE if beams > 1 else plan.LOOP} <= set(paths(model, **options).fast)


@pytest.mark.parametrize("parts", [["layer.1."], ["vocab_"]], ids=["a layer", "the head"])
def test_an_offloaded_model_fills_masks_as_in_stock(tmp_path, device, parts):
    whole, _ = pipelines("distilbert", tie_word_embeddings=False)
    model = offloaded(whole.model, tmp_path, device, parts)
    stock, fill = (kind(model, whole.tokenizer) for kind in (FillMaskPipeline, hf_fastgen.FastFillMaskPipeline))
    assert_same(fill(TEXTS), stock(TEXTS))
    expected = {one["token_str"]: one["score"] for one in stock(TEXTS[0], targets=["cat", "dog"])}
    scores = fill.score(TEXTS[0], list(expected), normalize="targets")[0].exp().tolist()
    assert scores == pytest.approx([score / sum(expected.values()) for score in expected.values()], abs=1e-5)


def _generate_in_step(rank, rendezvous):
    torch.distributed.init_process_group(
        "gloo", f"file://{rendezvous}", datetime.timedelta(seconds=60), world_size=2, rank=rank
    )
    model, tokenizer = tiny_model("llama", vocab_size=300), tokenizer_of("byte_level")
    calls = [dict(inputs_for(model, seed=rank), num_beams=beams, max_new_tokens=3 + 9 * rank) for beams in (1, 3)]
    expected = [model.generate(**options, bad_words_ids=[[9]]) for options in calls]
    # As sharded weights do, every forward pass needs both processes.
    model.register_forward_pre_hook(lambda *_: torch.distributed.all_reduce(torch.ones(1)))
    with hf_fastgen.install():
        for options, sequences in zip(calls, expected, strict=True):
            assert torch.equal(model.generate(**options, bad_words_ids=[[9]], synced_gpus=True), sequences)
        words = model.generate(**calls[0], bad_words="the", tokenizer=tokenizer, synced_gpus=True)
        assert words.shape[1] == 7 + 3 + 9 * rank
        with pytest.raises(ValueError, match="`seed`.*`synced_gpus`"):
            model.generate(**calls[0], do_sample=True, seed=1, synced_gpus=True)
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_synced_ranks_may_finish_at_different_steps(tmp_path, monkeypatch):
    monkeypatch.setenv(*next(iter(LOOPBACK.items())))
    torch.multiprocessing.spawn(_generate_in_step, (tmp_path / "rendezvous",), nprocs=2)
