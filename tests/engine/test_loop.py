import copy
import pickle

import peft
import pytest
import torch
import transformers
from transformers import DynamicCache, LogitsProcessor, MaxLengthCriteria, StoppingCriteria

import hf_fastgen
from hf_fastgen.planning import plan
from hf_fastgen.utils import compat
from tests.support.cases import pairwise
from tests.support.compare import (
    EOS_IDS,
    EVERYTHING,
    assert_close,
    assert_same_layout,
    cache_layers,
    fast,
    paths,
    rows_fed,
)
from tests.support.models import FAMILIES, PAD, VOCABULARY, inputs_for, tiny_model
from tests.support.tokenizers import tokenizer_of

LENGTHS = (7, 4, 6, 3, 7, 5, 2, 6)


def well_rounded(model):
    """In float32, stock's own logits of the tiny T5 are up to 3e-4 from the true ones, which is past the tolerance."""
    return model.double() if model.config.model_type == "t5" and model.device.type != "mps" else model


def ragged(model, **options):
    return {**inputs_for(model, LENGTHS), "eos_token_id": EOS_IDS, "max_new_tokens": 14, **options}


@pytest.mark.parametrize(
    ("family", "overrides"), [*((name, {}) for name in FAMILIES[:4]), ("mistral", {"sliding_window": 5})]
)
def test_greedy_equals_stock_while_rows_leave(device, either_path, family, overrides):
    model = well_rounded(tiny_model(family, device, **overrides))
    options = ragged(model, **EVERYTHING, repetition_penalty=1.5, encoder_no_repeat_ngram_size=2)
    options["stopping_criteria"] = [lambda ids, scores: (torch.arange(8, device=device) % 2 == 1) & (len(scores) > 8)]
    expected = model.generate(**options)
    with rows_fed(model) as sizes:
        output = fast(model, **options)
    assert sizes[-1] < sizes[0] == 8
    assert either_path == "host" or set(sizes) <= {1, 2, 4, 8}
    assert_same_layout(output, expected)
    steps = len(expected.scores)
    for row, length in enumerate(output.generated_lengths.tolist()):
        for key in ("scores", "logits"):
            assert_close(torch.stack(output[key])[:length, row], torch.stack(expected[key])[:length, row])
        for ours, theirs in list(zip(cache_layers(output), cache_layers(expected), strict=True))[:2]:
            valid = max(ours.keys.shape[2] - max(steps - length - 1, 0), 0)  # the closing token is part of the row
            first = 0 if model.config.is_encoder_decoder else int((options.get("attention_mask")[row] == 0).sum())
            first = max(first - ours.get_seq_length() + ours.keys.shape[2], 0)  # the padding's entries are 0
            assert_close(ours.keys[row, :, first:valid], theirs.keys[row, :, first:valid])


def test_whisper_equals_stock(device):
    model = tiny_model("whisper", device)
    options = {**inputs_for(model, LENGTHS), "max_new_tokens": 14, "sequence_bias": [[[1], 3.0]]}
    assert torch.equal(fast(model, **options), model.generate(**options))


@pytest.mark.parametrize(
    "options", [{"use_cache": False}, {"logits_to_keep": 0}, {"renormalize_logits": True}], ids=str
)
def test_other_options_equal_stock(device, options):
    model = tiny_model("llama", device)
    assert torch.equal(fast(model, **ragged(model, **options)), model.generate(**ragged(model, **options)))


@pytest.mark.parametrize("family", ["llama", "bart"])
def test_inputs_embeds(device, family):
    model = tiny_model(family, device)
    options = ragged(model)
    options["inputs_embeds"] = model.get_input_embeddings()(options.pop("input_ids"))
    with rows_fed(model) as sizes:
        output = fast(model, **options)
    assert sizes[-1] < 8 and torch.equal(output, model.generate(**options))


@pairwise
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bart"])
@pytest.mark.parametrize("order", [[0, 1, 0, 2, 1, 0, 2], [0, 0, 0, 0, 0, 1, 2, 3]], ids=["even", "lopsided"])
def test_identical_rows_are_computed_once(device, either_path, family, order):
    model = tiny_model(family, device)
    options = {key: value[order] if isinstance(value, torch.Tensor) else value for key, value in ragged(model).items()}
    expected = model.generate(**options, **EVERYTHING)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    with rows_fed(model) as sizes, rows_fed(encoder) as encoded:
        assert_same_layout(fast(model, **options, **EVERYTHING), expected)
    assert sizes[0] == encoded[0] == len(set(order))


def test_rows_that_differ_only_in_one_embedding_feature_stay_apart():
    model = tiny_model("llama")
    embeds = torch.randn(1, 4, 32).repeat(2, 1, 1)
    embeds[1, 3, 5] += 9
    options = dict(inputs_embeds=embeds, max_new_tokens=1, **EVERYTHING)
    assert_close(fast(model, **options).logits, model.generate(**options).logits)


@pairwise
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bart"])
@pytest.mark.parametrize("samples", [3, 20])
def test_samples_of_one_prompt_get_the_models_logits(device, either_path, family, samples):
    """With 20, the samples stop sharing their keys on the way."""
    model = well_rounded(tiny_model(family, device))
    inputs = inputs_for(model, (5, 3))
    options = dict(do_sample=True, num_return_sequences=samples, max_new_tokens=12, eos_token_id=[1, 5], **EVERYTHING)
    with rows_fed(model) as sizes:
        output = fast(model, **inputs, **options)
    assert sizes[0] == 2
    generated = output.sequences[:, -len(output.logits) :]

    def replay(input_ids, scores):
        step = input_ids.shape[1] - output.sequences.shape[1]
        return torch.full_like(scores, -torch.inf).scatter(1, generated[:, step, None], 0)

    expected = model.generate(**inputs, **options, logits_processor=[replay])
    assert_same_layout(output, expected)
    is_live = torch.arange(len(output.logits), device=device)[:, None] < output.generated_lengths
    assert_close(torch.stack(output.logits)[is_live], torch.stack(expected.logits)[is_live])
    longest = output.generated_lengths.argmax()
    assert_close(*(cache_layers(result)[1].values[longest] for result in (output, expected)))


class Recorder(LogitsProcessor, StoppingCriteria):
    """Somebody else's processor, criterion, streamer and constraint. It works in place and depends on the row."""

    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores):
        self.seen.append(("processor", input_ids.tolist(), scores.shape))
        scores[torch.arange(len(scores)), torch.arange(len(scores)) + 10] += 2
        return scores

    def stop(self, input_ids, scores):
        self.seen.append(("criterion", input_ids.tolist(), len(scores)))
        return (torch.arange(len(input_ids), device=input_ids.device) % 2 == 1) & (len(scores) > 3)

    def allow(self, row, ids):
        self.seen.append(("constraint", row, ids.tolist()))
        return [token for token in range(VOCABULARY) if token != row + 20]

    def put(self, tokens):
        self.seen.append(("streamer", tokens.tolist(), tokens.device.type))

    def end(self):
        self.seen.append("end")


def test_other_peoples_code_sees_what_stock_shows_it(device, either_path):
    model, results = tiny_model("gpt2", device), []
    for generate in (lambda **options: fast(model, **options), model.generate):
        theirs = Recorder()
        extras = dict(logits_processor=[theirs], stopping_criteria=[theirs.stop], prefix_allowed_tokens_fn=theirs.allow)
        with rows_fed(model) as sizes:
            results.append(
                (
                    generate(**ragged(model, **extras, **EVERYTHING, streamer=theirs)).sequences.tolist(),
                    theirs.seen,
                )
            )
        assert (sizes[-1] < 8) == (len(results) == 1)
    assert results[0] == results[1]


def test_a_stopped_row_is_padded_even_without_eos():
    model = tiny_model("gpt2", eos_token_id=None)
    options = dict(
        inputs_for(model), max_new_tokens=4, stopping_criteria=[lambda ids, _: torch.tensor([True, False, False])]
    )
    output, expected = fast(model, **options), model.generate(**options)
    assert output[0, -3:].tolist() == [PAD] * 3 != expected[0, -3:].tolist() and torch.equal(output[1:], expected[1:])
    model.generation_config.pad_token_id = None
    assert torch.equal(fast(model, **options), model.generate(**options))


def test_lora_is_fast_and_prompt_tuning_is_right(device):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    for config in (lora, tuning):
        model = peft.get_peft_model(tiny_model("llama", device), config).eval()
        for beams in (1, 2):
            options = ragged(model, num_beams=beams)
            assert torch.equal(fast(model, **options), model.generate(**options))
        assert (plan.DROPPING in paths(model, **ragged(model)).fast) == (config is lora)


def test_a_users_cache_continues_over_turns(device):
    model, results = tiny_model("llama", device), []
    for generate in (lambda **options: fast(model, **options), model.generate):
        cache, inputs = DynamicCache(), inputs_for(model)
        for _ in range(3):
            ids = generate(**inputs, **{compat.CACHE: cache}, max_new_tokens=4, eos_token_id=EOS_IDS)
            ids = torch.nn.functional.pad(ids, (0, 2), value=11)
            mask = torch.nn.functional.pad(
                inputs["attention_mask"], (0, ids.shape[1] - inputs["input_ids"].shape[1]), value=1
            )
            inputs = {"input_ids": ids, "attention_mask": mask}
        results.append((ids.tolist(), cache.layers[0].keys.shape))
    assert results[0] == results[1]
    assert "supplied the cache" in paths(model, **inputs, **{compat.CACHE: cache}).stock[plan.DROPPING]


def dynamic_rope():
    key = "rope_parameters" if hasattr(transformers.LlamaConfig(), "rope_parameters") else "rope_scaling"
    return {key: {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}, "max_position_embeddings": 8}


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(
    ("family", "overrides", "options", "reason"),
    [
        ("llama", {}, {"cache_implementation": "static"}, "StaticCache"),
        ("llama", dynamic_rope(), {}, "RoPE"),
        ("llama", {}, {"output_hidden_states": True}, "hidden states"),
        ("bart", {"attn_implementation": "eager"}, {"output_attentions": True}, "attentions"),
        ("mamba", {"state_size": 4}, {}, "cache"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, {}, "cache"),
    ],
)
def test_other_calls_keep_every_row_and_equal_stock(device, family, overrides, options, reason, beams):
    if family in ("mamba", "lfm2") and beams > 1 and transformers.__version__.startswith("4."):
        pytest.skip("stock has no beam search for it")
    model = tiny_model(family, device, **overrides)
    options = ragged(model, **options, return_dict_in_generate=True, num_beams=beams)
    expected = copy.deepcopy(model).generate(**options)
    assert reason in paths(model, **options).stock[plan.DROPPING]
    output = fast(model, **options)
    assert list(output) == list(expected)
    assert_close(
        *({key: value for key, value in result.items() if key != compat.CACHE} for result in (output, expected))
    )


def test_a_hook_in_a_layer_keeps_every_row():
    model, steering = tiny_model("llama"), torch.randn(8, 1, 32)
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output + steering)
    assert torch.equal(fast(model, **ragged(model)), model.generate(**ragged(model)))
    assert "forward hook" in paths(model, **ragged(model)).stock[plan.DROPPING]


@pytest.mark.slow
def test_a_compiled_model():
    model = tiny_model("llama")
    options = {**inputs_for(model), "max_new_tokens": 3, "cache_implementation": "static"}
    expected = model.generate(**options)
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    try:
        model.generate(**options)
    except torch._dynamo.exc.Unsupported:
        pytest.skip("this torch cannot compile stock's model")
    torch.compiler.reset()
    assert torch.equal(fast(model, **options), expected)
    assert "compiled" in paths(model, **inputs_for(model)).stock[plan.DROPPING]


def test_images(device):
    vision = dict(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=8
    )
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision),
        text_config=tiny_model("llama").config,
        image_token_index=3,
        vision_feature_layer=-1,
    )
    model = transformers.LlavaForConditionalGeneration(config).to(device).eval()
    ids = torch.tensor([[3, 9, 10]] * 3, device=device)  # equal prompts, other images
    options = dict(input_ids=ids, pixel_values=torch.randn(3, 3, 8, 8, device=device), max_new_tokens=4, **EVERYTHING)
    assert_close(*(result.logits[0] for result in (fast(model, **options), model.generate(**options))))


@pytest.mark.parametrize("how", ["assistant", "lookup"])
def test_assisted_decoding_is_stocks(device, how):
    model = tiny_model("llama", device)
    extra = {"assistant_model": tiny_model("gpt2", device)} if how == "assistant" else {"prompt_lookup_num_tokens": 2}
    options = {**inputs_for(model, (6,)), **extra, "max_new_tokens": 8, "bad_words_ids": [[9]]}
    expected = model.generate(**options)
    with hf_fastgen.install(speculate=False):
        assert torch.equal(model.generate(**options), expected)
        with pytest.raises(ValueError, match="Cannot use `seed`.*assisted"):
            model.generate(**options, seed=1)
    assert "assisted" in paths(model, **options, speculate=False).stock[plan.LOOP]


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"do_sample": True, "top_k": 0, "top_p": 0.9}, {"num_beams": 2}], ids=str
)
@pytest.mark.parametrize(("value", "cause"), [(torch.nan, "NaN"), (-torch.inf, "every token is banned")])
def test_a_broken_live_row_is_an_error_that_names_it(device, options, value, cause):
    model, beams = tiny_model("gpt2", device), options.get("num_beams", 1)

    def spoil(input_ids, scores):
        return (
            scores.index_fill(0, torch.arange(beams, 2 * beams, device=device), value)
            if input_ids.shape[1] == 9
            else scores
        )

    with pytest.raises(RuntimeError, match=f"new token 3 of row 1: .*{cause}"):
        fast(model, **inputs_for(model), **options, max_new_tokens=5, min_new_tokens=5, logits_processor=[spoil])


def test_a_broken_row_that_has_ended_is_no_error(device):
    model = tiny_model("gpt2", device)

    def spoil(input_ids, scores):
        return scores.masked_fill((input_ids[:, -1:] == PAD), torch.nan)

    assert_same_layout(
        fast(model, **ragged(model, **EVERYTHING, logits_processor=[spoil])),
        model.generate(**ragged(model, **EVERYTHING)),
    )


def test_an_output_survives_pickling():
    model = tiny_model("gpt2")
    output = fast(
        model, **ragged(model), return_dict_in_generate=True, tokenizer=tokenizer_of("byte_level"), stop_strings="#"
    )
    restored = pickle.loads(pickle.dumps(output))
    assert restored.texts == output.texts and torch.equal(restored.sequences, output.sequences)


def test_logits_stay_raw_when_a_processor_works_in_place():
    model = tiny_model("llama")
    options = dict(inputs_for(model), max_new_tokens=1, **EVERYTHING)
    output = fast(model, **options, logits_processor=[lambda ids, scores: scores.add_(1)])
    assert_close(output.logits, model.generate(**options).logits)


def test_scores_keep_the_bans_that_were_made_finite():
    model = tiny_model("llama")
    options = dict(do_sample=True, top_k=3, forced_eos_token_id=1, remove_invalid_values=True, max_new_tokens=1)
    options.update(inputs_for(model), **EVERYTHING)
    assert_close(fast(model, **options).scores, model.generate(**options).scores)


def test_a_rows_limit_holds_beside_the_callers_length_criterion():
    model = tiny_model("llama")
    options = dict(inputs_for(model, (4,)), max_new_tokens=2, stopping_criteria=[MaxLengthCriteria(12)])
    assert fast(model, **options, eos_token_id=None).shape[1] == 12
    assert fast(model, **options, per_row=[{"max_new_tokens": 2}]).shape[1] == 6
