"""Hybrid and vision-language models."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline

import hf_fastgen
from hf_fastgen import PrefixCache
from hf_fastgen.planning import plan
from hf_fastgen.planning.model import tested
from hf_fastgen.utils.compat import CACHE
from tests.support.compare import (
    EOS_IDS,
    EVERYTHING,
    assert_close,
    fast,
    paths,
    skip_if_it_has_its_own_cache,
    skip_if_masks_cannot_be_recorded,
)
from tests.support.forcing import early_recordings, guesses, small_products
from tests.support.images import image_inputs, tiny_captioner, tiny_vision_model
from tests.support.models import inputs_for, left_padded, random_ids, tiny_model
from tests.support.spies import replays, rows_fed, tokens_fed

SEARCHES = [{}, dict(num_beams=3), dict(do_sample=True, top_k=1, num_return_sequences=3)]


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_each_input_with_images_is_computed_once(search):
    model = tiny_vision_model("llava")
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


def _assert_replays(model, options, has_drafts):
    """A single row in half precision keeps stock's very bits."""
    options = dict(options, max_new_tokens=24, pad_token_id=0, return_dict_in_generate=True, output_logits=True)
    expected = model.generate(**options)
    with small_products(), early_recordings(), guesses(expected.sequences, 0.8), replays() as served:
        output = fast(model, **options)
    assert torch.equal(output.sequences, expected.sequences) and served
    assert not has_drafts or max(served) > len(output.sequences)
    tolerance = dict(atol=1e-3 if model.dtype == torch.float32 else 0, rtol=0)
    torch.testing.assert_close(output.logits, expected.logits, **tolerance)


CALLS = [(torch.bfloat16, (5,), 1), (torch.float32, (5, 12), 1), (torch.float32, (7,), 2)]


@pytest.mark.usefixtures("our_order")
@pytest.mark.parametrize(("dtype", "lengths", "beams"), CALLS, ids=str)
@pytest.mark.parametrize("family", ["llava", "idefics3", "smolvlm", "gemma3", "qwen3_vl"])
def test_steps_after_an_image_are_replayed(family, dtype, lengths, beams):
    skip_if_masks_cannot_be_recorded(len(lengths) > 1 or family in ("gemma3", "qwen3_vl"))
    model = tiny_vision_model(family).to(dtype)
    assert tested.decodes_like_text(model) and len(tested.LIKE_TEXT) == 5
    options = dict(image_inputs(model, lengths), num_beams=beams, suppress_tokens=[1, 3])
    _assert_replays(model, options, has_drafts=beams == 1)


@pytest.mark.usefixtures("our_order")
@pytest.mark.parametrize(("dtype", "lengths", "beams"), CALLS, ids=str)
@pytest.mark.parametrize("decoder", ["trocr", "gpt2", "mbart"])
def test_steps_behind_an_image_encoder_are_replayed(decoder, dtype, lengths, beams):
    skip_if_masks_cannot_be_recorded(decoder == "gpt2")
    model = tiny_captioner(decoder).to(dtype)
    assert type(model.decoder).__name__ in tested.IMAGE_DECODERS and len(tested.IMAGE_DECODERS) == 3
    options = dict(pixel_values=torch.randn(len(lengths), 3, 8, 8).to(dtype), num_beams=beams, suppress_tokens=[1])
    _assert_replays(model, dict(options, decoder_start_token_id=2), has_drafts=beams == 1)


def test_text_alone_closes_nothing():
    model = tiny_vision_model("llava")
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
    generator = pipeline("image-text-to-text", model, processor=processor, device="cpu")
    chat[0]["content"][0]["image"] = image
    expected = generator(text=chat, max_new_tokens=16, return_full_text=False)
    with hf_fastgen.install(), early_recordings(), replays() as served:
        assert {plan.REPLAY, plan.DRAFTS} <= set(hf_fastgen.explain(generator, text=chat, max_new_tokens=16).fast)
        assert generator(text=chat, max_new_tokens=16, return_full_text=False) == expected and served


@pytest.mark.checkpoint
def test_explain_takes_a_speech_pipeline():
    generator = pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    audio, options = torch.arange(16000).div(9).sin().numpy(), dict(generate_kwargs=dict(max_new_tokens=8, num_beams=1))
    assert "does not gain" in hf_fastgen.explain(generator, audio, **options)
    expected = generator(audio, **options)
    with hf_fastgen.install():
        assert plan.REPLAY in hf_fastgen.explain(generator, audio, **options).fast
        assert generator(audio, **options) == expected


@pytest.mark.checkpoint
@pytest.mark.slow
def test_explain_leaves_whispers_attention_as_it_is():
    generator = pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    with hf_fastgen.install():
        explanation = hf_fastgen.explain(generator, torch.zeros(1600).numpy(), return_timestamps="word")
    assert "timestamps of words" in explanation and generator.model.config._attn_implementation == "sdpa"
