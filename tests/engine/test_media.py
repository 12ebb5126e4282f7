"""Hybrid and vision-language models."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, LlavaConfig

from hf_fastgen import PrefixCache
from hf_fastgen.planning import plan
from hf_fastgen.utils.compat import CACHE
from tests.support.compare import EOS_IDS, EVERYTHING, assert_close, fast, paths, skip_if_it_has_its_own_cache
from tests.support.models import inputs_for, left_padded, random_ids, tiny_model
from tests.support.spies import rows_fed, tokens_fed

SEARCHES = [{}, dict(num_beams=3), dict(do_sample=True, top_k=1, num_return_sequences=3)]


def tiny_llava():
    vision = dict(model_type="clip_vision_model", hidden_size=16, intermediate_size=16, num_hidden_layers=2)
    vision.update(num_attention_heads=2, image_size=8, patch_size=4, initializer_factor=9.0)
    config = LlavaConfig(vision_config=vision, text_config=tiny_model("llama").config.to_dict(), image_token_index=3)
    return AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_each_input_with_images_is_computed_once(search):
    model = tiny_llava()
    image, text = [3] * 4, random_ids(5, 0)
    options = left_padded([image + text, image + text, text + image + [9] + image + text, image + text[:2]])
    options.update(search, pixel_values=9 * torch.randn(5, 3, 8, 8), max_new_tokens=16, pad_token_id=0)
    options.update(eos_token_id=EOS_IDS, suppress_tokens=[3])
    if search:  # stock repeats the images of a row with two in another order on some versions
        options.update({name: options[name][[0, 1, 3]] for name in ("input_ids", "attention_mask", "pixel_values")})
    expected = model.generate(**options, **EVERYTHING)
    with rows_fed(model) as sizes:
        output = fast(model, **options, **EVERYTHING)
    assert torch.equal(output.sequences, expected.sequences) and sizes[0] == len(options["input_ids"])
    assert_close(output.logits[1], expected.logits[1])
    assert plan.DROPPING in paths(model, **options).fast and (search or sizes[-1] < 4)
    with pytest.raises(ValueError, match="Cannot use `prefix_cache`: the call has the input"):
        fast(model, **options, prefix_cache=PrefixCache("1MB"))


def test_text_alone_closes_nothing():
    model = tiny_llava()
    options = dict(
        left_padded([random_ids(40, 0) + [4], random_ids(40, 0) + [5] * 30]), max_new_tokens=8, pad_token_id=0
    )
    assert {plan.DROPPING, plan.SHARED_CACHE, plan.PREFIX_ONCE} <= set(paths(model, **options).fast)
    assert torch.equal(fast(model, **options), model.generate(**options))


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_a_hybrid_shares_prefixes_and_drops_rows(search):
    model = tiny_model("lfm2")
    skip_if_it_has_its_own_cache("lfm2")
    prompts = [random_ids(90, 0) + [4 + row] * (1 + row % 2 * 30) for row in range(6)]
    options = dict(left_padded(prompts), **search, max_new_tokens=20, eos_token_id=list(range(12, 24)))
    with tokens_fed(model) as fed:
        output = fast(model, **options)
    assert torch.equal(output, model.generate(**options))
    assert sum(fed[:3]) == 90 + 3 * 32 and (search.get("num_beams") or fed[-1] < fed[3])
    assert "cannot be trimmed" in paths(model, **inputs_for(model, (5,))).stock[plan.DRAFTS]


def test_a_hybrids_returned_cache_serves_a_second_turn():
    model = tiny_model("lfm2")
    options = dict(left_padded([random_ids(60, 0) + [4], random_ids(60, 0) + [5] * 9]), max_new_tokens=9, **EVERYTHING)
    turns = []
    for output in fast(model, **options, eos_token_id=EOS_IDS), model.generate(**options, eos_token_id=EOS_IDS):
        mask = torch.nn.functional.pad(options["attention_mask"], (0, len(output.scores)), value=1)
        turn = dict(attention_mask=mask, max_new_tokens=3, **{CACHE: output[CACHE]}, **EVERYTHING)
        turns.append(model.generate(output.sequences, **turn).logits)
    assert_close(*turns)


@pytest.mark.slow
@pytest.mark.checkpoint
def test_smolvlm():
    image = pytest.importorskip("PIL.Image").radial_gradient("L").convert("RGB")
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}]
    inputs = processor(
        text=processor.apply_chat_template(chat, add_generation_prompt=True), images=[image], return_tensors="pt"
    )
    with tokens_fed(model.model.text_model) as fed:
        output = fast(model, **inputs, num_beams=2, max_new_tokens=5)
    assert fed[0] == inputs["input_ids"].numel()
    assert torch.equal(output, model.generate(**inputs, num_beams=2, max_new_tokens=5))
