"""Our options through the text-generation pipeline."""

import re

import numpy as np
import pytest
import torch
import transformers
from transformers import pipeline
from transformers.pipelines.pt_utils import KeyDataset

import hf_fastgen
from hf_fastgen.planning import report
from tests.support.models import tiny_model
from tests.support.tokenizers import tokenizer_of

PROMPTS = ["the cat", "the cat", "the dog ran to", "the cat"]
SAMPLED = dict(do_sample=True, max_new_tokens=6, min_new_tokens=6, temperature=1.0)


@pytest.fixture
def generator():
    hf_fastgen.install()
    tokenizer = tokenizer_of("byte_level")
    tokenizer.padding_side = "left"
    return pipeline("text-generation", tiny_model("gpt2", vocab_size=300), tokenizer=tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("seed", [lambda: 1, lambda: torch.Generator().manual_seed(1)], ids=["integer", "generator"])
def test_a_seed_goes_by_the_place_in_the_whole_list(generator, seed, beams):
    options = dict(SAMPLED, num_beams=beams)
    expected = generator(PROMPTS, **options, seed=seed(), batch_size=4)
    assert len({results[0]["generated_text"] for results in expected}) == 4
    assert generator(PROMPTS[0], **options, seed=seed()) == expected[0]
    for batch_size in (None, 1, 3):
        for inputs in (PROMPTS, (text for text in PROMPTS), KeyDataset([{"text": text} for text in PROMPTS], "text")):
            assert list(generator(inputs, **options, seed=seed(), batch_size=batch_size)) == expected


def test_a_seed_gives_what_generate_gives_on_one_batch(generator):
    inputs = generator.tokenizer(PROMPTS[:2], return_tensors="pt")
    results = generator(PROMPTS[:2], **SAMPLED, seed=1, return_tensors=True)
    ids = generator.model.generate(**inputs, **SAMPLED, seed=1)
    assert [one[0]["generated_token_ids"] for one in results] == ids.tolist()


@pytest.mark.parametrize("batch_size", [None, 2, 3])
def test_per_row_has_an_entry_for_each_prompt_of_the_list(generator, batch_size):
    rows = [{"seed": row, "max_new_tokens": row + 1} for row in range(4)]
    expected = [generator(prompt, **SAMPLED, per_row=[row]) for prompt, row in zip(PROMPTS, rows, strict=True)]
    assert generator(PROMPTS, **SAMPLED, per_row=rows, batch_size=batch_size) == expected
    for entries in (rows[:2], rows * 2):
        for inputs in (PROMPTS, (text for text in PROMPTS)):
            with pytest.raises(ValueError, match=f"`per_row` has {len(entries)} entries, but the input has"):
                list(generator(inputs, **SAMPLED, per_row=entries, batch_size=batch_size))


@pytest.mark.parametrize("extra", [{}, {"return_dict_in_generate": True}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("batch_size", [None, 3])
def test_results_hold_logprobs_and_the_finish_reason(generator, batch_size, extra):
    options = dict(SAMPLED, **extra, num_return_sequences=2, output_logprobs="raw", return_tensors=True)
    for results in [*generator(PROMPTS, **options, batch_size=batch_size), generator(PROMPTS[2], **options)]:
        assert len(results) == 2
        for result in results:
            ids = torch.tensor([token for token in result["generated_token_ids"] if token])
            expected = generator.model(ids[None]).logits[0, -7:-1].log_softmax(1).gather(1, ids[-6:, None])[:, 0]
            assert result["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
            assert result["finish_reason"] == "length"


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_results_hold_the_top_tokens_and_the_prompts_logprobs(generator, batch_size):
    options = dict(SAMPLED, num_return_sequences=2, top_logprobs=3, prompt_logprobs=True, return_tensors=True)
    for prompt, results in zip(PROMPTS, generator(PROMPTS, **options, batch_size=batch_size), strict=True):
        length = len(generator.tokenizer.encode(prompt))
        for result in results:
            ids = torch.tensor(result["generated_token_ids"][-length - 6 :])
            logprobs = generator.model(ids[None]).logits[0, :-1].log_softmax(1)
            expected = logprobs[-6:].topk(3)
            assert result["top_token_ids"] == expected.indices.tolist() and "logprobs" not in result
            assert torch.allclose(torch.tensor(result["top_logprobs"]), expected.values, atol=1e-4)
            of_prompt = logprobs.gather(1, ids[1:, None])[: length - 1, 0].tolist()
            assert result["prompt_logprobs"] == pytest.approx([0, *of_prompt], abs=1e-4)


def test_results_count_cached_tokens_if_the_call_names_the_cache(generator):
    prompts, cache = ["the cat sat on the mat " * 8, "ab " * 30], hf_fastgen.PrefixCache("10MiB")
    first, second = (generator(prompts, **SAMPLED, prefix_cache=cache) for _ in range(2))
    assert [results[0]["cached_tokens"] for results in first] == [0, 0]
    for prompt, results in zip(prompts, second, strict=True):
        assert 16 <= results[0]["cached_tokens"] < len(generator.tokenizer.encode(prompt))
    with hf_fastgen.install(prefix_cache=cache):
        assert list(generator(prompts, **SAMPLED)[0][0]) == ["generated_text"]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [({"regex": "[0-9]{2}"}, "[0-9]{2}"), ({"force_words": ["dog"], "num_beams": 3, "do_sample": False}, ".*dog.*")],
    ids=["regex", "force_words"],
)
def test_options_on_text_get_the_tokenizer(generator, options, pattern):
    options = dict(options, max_new_tokens=6, return_full_text=False)
    for results in [generator(PROMPTS[0], **options), *generator(PROMPTS, **options)]:
        assert re.fullmatch(pattern, results[0]["generated_text"], re.DOTALL)


@pytest.mark.parametrize("more", [{}, {"batch_size": 1}, {"batch_size": 2}, {"fastgen": "processors"}], ids=str)
def test_a_result_under_a_constraint_says_why_it_ended(generator, more):
    def reasons(**options):
        results = generator(PROMPTS[1:3], **more, **options, max_new_tokens=6, num_return_sequences=2)
        return {result["finish_reason"] for samples in results for result in samples}

    assert reasons(json_schema={"const": "q" * 20}) == {"length"}
    assert reasons(choices=["cat", "dog"]) == {"eos"}
    assert reasons(regex="q{1,2}z+", stop_strings="z", pad_token_id=1) == {"stop_string"}


def test_a_constraint_in_per_row_or_on_one_prompt_gives_the_reason_too(generator):
    constrained, free = generator(PROMPTS[:2], per_row=[{"regex": "q{9}"}, None], max_new_tokens=3)
    assert constrained[0]["finish_reason"] == "length" and list(free[0]) == ["generated_text"]
    assert generator(PROMPTS[0], regex="q", max_new_tokens=3)[0]["finish_reason"] == "eos"


@pytest.mark.parametrize("options", [{"regex": r"a , it n't \."}, {"choices": ["a , it n't ."]}], ids=str)
def test_the_tokenizers_clean_up_spares_matched_text(generator, options):
    generator.tokenizer.clean_up_tokenization_spaces = True
    options = dict(options, max_new_tokens=16, return_full_text=False)
    for results in [generator(PROMPTS[0], **options), *generator(PROMPTS[1:3], **options)]:
        assert results[0]["generated_text"].lstrip() == "a , it n't ."


@pytest.mark.parametrize("batch_size", [None, 1, 2])
def test_an_empty_prompt_has_no_logprobs(generator, batch_size):
    with pytest.raises(ValueError, match="`prompt_logprobs`: the prompt at position 1 is empty"):
        generator(["the cat", ""], prompt_logprobs=True, max_new_tokens=1, batch_size=batch_size)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_lazy_results_keep_the_level_and_the_defaults_of_their_call(generator, batch_size):
    dataset, reports = KeyDataset([{"text": text} for text in PROMPTS], "text"), []
    hf_fastgen.install(speculate=False)
    results = generator(dataset, choices=["cat"], return_full_text=False, batch_size=batch_size)
    hf_fastgen.uninstall()
    with report.observe(reports.append):
        assert [samples[0]["generated_text"] for samples in results] == [" cat"] * 4
    assert {str(one.paths["speculate"]) for one in reports} == {"`speculate` is False"}


@pytest.mark.checkpoint
def test_whispers_pipeline_supplies_its_tokenizer():
    listen = pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    silence, options = np.zeros(8000, np.float32), dict(max_new_tokens=3, num_beams=1, language="en")
    word = listen(silence, generate_kwargs=options)["text"].split()[0]
    with hf_fastgen.install():
        assert word not in listen(silence, generate_kwargs={**options, "bad_words": [word]})["text"].split()
        assert listen([silence], generate_kwargs={**options, "choices": ["tea"]}) == [{"text": " tea"}]


@pytest.mark.skipif(not hasattr(transformers, "Text2TextGenerationPipeline"), reason="transformers 5 has dropped it")
def test_the_text_to_text_pipeline_supplies_its_tokenizer_and_gives_the_reason():
    hf_fastgen.install()
    model, tokenizer = tiny_model("t5", vocab_size=300), tokenizer_of("byte_level")
    rewrite = pipeline("text2text-generation", model, tokenizer=tokenizer, num_beams=1)
    assert rewrite(PROMPTS[1:3], regex=r"a \.") == [{"generated_text": "a .", "finish_reason": "eos"}] * 2
