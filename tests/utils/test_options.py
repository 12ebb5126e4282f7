import itertools
import json

import pytest
import torch
from transformers import GenerationConfig, StopStringCriteria, pipeline

import hf_fastgen
from hf_fastgen import FastGenerationConfig
from hf_fastgen.options.declarations import OPTIONS, ROW_OPTIONS
from tests.support.compare import EVERYTHING, assert_close, fast
from tests.support.models import PAD, inputs_for, tiny_model
from tests.support.tokenizers import tokenizer_of

SAMPLING = dict(do_sample=True, max_new_tokens=10, min_new_tokens=10)


@pytest.mark.parametrize("beams", [1, 2])
def test_an_integer_seed_replays_and_a_generator_moves_on(device, beams):
    model = tiny_model("gpt2", device)
    options = {**inputs_for(model), **SAMPLING, "num_beams": beams}
    before = torch.get_rng_state()
    assert torch.equal(fast(model, **options, seed=3), fast(model, **options, seed=3))
    assert not torch.equal(fast(model, **options, seed=3), fast(model, **options, seed=-3))
    generator = torch.Generator().manual_seed(3)
    first, second = (fast(model, **options, seed=generator) for _ in range(2))
    assert not torch.equal(first, second) and torch.equal(first, fast(model, **options, seed=generator.manual_seed(3)))
    assert torch.equal(before, torch.get_rng_state())


def test_sampling_repeats_under_manual_seed(device):
    model, results = tiny_model("gpt2", device), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(fast(model, **inputs_for(model), **SAMPLING).tolist())
    assert results[0] == results[1] != results[2]


def test_identical_rows_differ_under_the_calls_seed_but_not_under_their_own():
    model = tiny_model("gpt2")
    options = {"input_ids": torch.tensor([[9, 10]] * 2), **SAMPLING, "num_return_sequences": 2}
    assert len({tuple(row) for row in fast(model, **options, seed=1).tolist()}) == 4
    rows = fast(model, **options, per_row=[{"seed": 1}] * 2).tolist()
    assert rows[:2] == rows[2:] and rows[0] != rows[1]


def test_a_row_with_a_temperature_of_0_is_greedy():
    model = tiny_model("gpt2")
    options = {"input_ids": torch.tensor([[9, 10]] * 2), "max_new_tokens": 10, "min_new_tokens": 10}
    rows = fast(model, **options, do_sample=True, seed=0, per_row=[{"temperature": 0}, {"temperature": 5.0}])
    assert rows[0].tolist() == fast(model, **options)[0].tolist() != rows[1].tolist()


def test_a_huge_number_works_or_is_named():
    model = tiny_model("gpt2", vocab_size=300)
    common = {**SAMPLING, "tokenizer": tokenizer_of("byte_level"), "return_dict_in_generate": True}
    common |= {"input_ids": torch.tensor([[9, 10]] * 2), "dry_multiplier": 1.0, "repetition_penalty": 1.1}
    names = [
        name
        for name, option in (OPTIONS | ROW_OPTIONS).items()
        if option.values.is_valid(2) and name != "max_new_tokens"
    ]
    for name, value in itertools.product(names, [2**63 - 1, 10**30, 10**400, 1e300]):
        for options in [{name: value}] * (name in OPTIONS) + [{"per_row": [{name: value}, {}]}] * (name in ROW_OPTIONS):
            try:
                assert fast(model, **common | options).generated_lengths.tolist() == [10, 10]
            except ValueError as error:
                assert name in str(error)


ROWS = [
    {"seed": 1, "temperature": 2.0, "top_k": 5, "max_new_tokens": 14},
    {"do_sample": False, "repetition_penalty": 3.0, "max_new_tokens": 3},
    {"seed": 2, "top_k": 0, "top_p": 0.7, "presence_penalty": 1.5},
    {"seed": 3, "min_p": 0.3, "frequency_penalty": 1.0, "stop_strings": ["!", "#", "$", "%", "&", "(", ")"]},
    {"seed": 4, "top_k": 200},
    {"do_sample": False},
]


@pytest.mark.parametrize(("family", "forced"), [("llama", None), ("bart", 1)])
def test_a_row_gets_the_same_alone_and_anywhere_in_a_batch(device, either_path, family, forced):
    model = tiny_model(family, device, vocab_size=300)
    options = dict(
        do_sample=True, top_k=20, max_new_tokens=8, forced_eos_token_id=forced, tokenizer=tokenizer_of("byte_level")
    )
    inputs = inputs_for(model, [5] * len(ROWS))

    def results(order, **extra):
        batch = {key: value[order] for key, value in inputs.items()}
        output = fast(model, **batch, **{**options, **extra}, output_logprobs="processed", return_dict_in_generate=True)
        return list(
            zip(output.texts, output.finish_reasons, output.generated_lengths.tolist(), strict=True)
        ), output.logprobs

    for order in ([0, 1, 2, 3, 4, 5], [4, 2, 5, 0, 3, 1]):
        together, logprobs = results(order, per_row=[ROWS[row] for row in order])
        for place, row in enumerate(order):
            # Alone, all but the seed are the call's ordinary options.
            overrides = {name: value for name, value in ROWS[row].items() if name != "seed"}
            (alone,), alone_logprobs = results([row], **overrides, per_row=[{"seed": ROWS[row].get("seed")}])
            assert together[place] == alone
            assert_close(logprobs[place, : alone[2]], alone_logprobs[0])


def test_one_row_may_sample_in_a_greedy_call():
    model = tiny_model("gpt2")
    options = {**inputs_for(model), "max_new_tokens": 10}
    output = fast(model, **options, per_row=[{}, {"do_sample": True, "temperature": 5.0}, None])
    assert (output == model.generate(**options)).all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("level", [True, "processors"])
def test_presence_and_frequency_count_generated_tokens_only(device, level):
    model = tiny_model("gpt2", device)
    options = dict(presence_penalty=-0.5, frequency_penalty=-1.25, max_new_tokens=8, eos_token_id=None, **EVERYTHING)
    with hf_fastgen.install(level):
        output = model.generate(**inputs_for(model), **options)
    counts = torch.nn.functional.one_hot(output.sequences[:, 7:-1], 48).sum(1)
    assert counts.max() > 1
    assert_close(output.scores[-1], output.logits[-1] + 0.5 * (counts > 0) + 1.25 * counts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_row": [{}] * 2}, "2 entries, but the batch has 3 prompts: row 2"),
        ({"per_row": [{}, {"temprature": 1.0}, {}]}, "Row 1 of `per_row` has the unknown key 'temprature'"),
        ({"per_row": [{}, {}, {"top_p": 2}]}, r"per_row\[2\]\['top_p'\].*from 0 to 1, but is 2"),
        ({"per_row": [{}, 5, {}]}, "Row 1 of `per_row` has to be a dict"),
        ({"per_row": {"seed": 1}}, "`per_row` has to be a list"),
        ({"per_row": [{}] * 3, "num_beams": 2}, "`per_row`.*beam search"),
        ({"per_row": [{"stop_strings": "a"}] * 3}, "tokenizer="),
        ({"per_row": [{"max_new_tokens": 9}] * 3, "cache_implementation": "static"}, "static cache"),
        ({"seed": 1.5}, "`seed` has to be an integer"),
        ({"seed": 1, "fastgen": False}, "`seed`.*`fastgen` is False"),
        ({"presence_penalty": 1, "fastgen": False}, "`presence_penalty`.*`fastgen` is False"),
        ({"seed": 1, "fastgen": "processors"}, "`seed`.*'processors'"),
        ({"seed": 1, "synced_gpus": True}, "`seed`.*synced_gpus"),
        ({"seed": 1, "custom_generate": lambda model, input_ids, **rest: input_ids}, "`seed`.*custom_generate"),
        ({"seed": 1, "custom_generate": "some/folder"}, "`seed`.*custom_generate"),
        ({"output_logprobs": "raw"}, "return_dict_in_generate"),
        ({"output_logprobs": True}, '"raw" or "processed"'),
        ({"beam_finish": "all"}, "`beam_finish`.*`num_beams` is 1"),
        ({"beam_merge": "text", "num_beams": 2}, "tokenizer="),
        ({"beam_scorer": dict, "num_beams": 2}, "subclass of FastBeamScorer"),
    ],
)
def test_an_option_that_cannot_work_is_an_error(options, message):
    model = tiny_model("gpt2")
    with hf_fastgen.install(), pytest.raises(ValueError, match=message):
        model.generate(**inputs_for(model), max_new_tokens=2, **options)


def test_stop_scope_refuses_a_criterion_that_it_cannot_change():
    model, criterion = tiny_model("gpt2"), StopStringCriteria(tokenizer_of("byte_level"), "a")
    with pytest.raises(ValueError, match="prompt_length=7"):
        fast(model, **inputs_for(model), stop_scope="generated", stopping_criteria=[criterion])


def test_a_checkpoints_stray_entries_stay_dead():
    model = tiny_model("gpt2")
    model.generation_config = GenerationConfig(presence_penalty=2.0, seed="abc", pad_token_id=PAD, max_new_tokens=12)
    expected = model.generate(**inputs_for(model))
    for extra in ({}, {"seed": 1}, {"fastgen": True}, {"generation_config": FastGenerationConfig(max_new_tokens=12)}):
        assert torch.equal(fast(model, **inputs_for(model), **extra), expected)
    assert not torch.equal(fast(model, **inputs_for(model), presence_penalty=2.0), expected)


def test_options_are_saved_and_objects_left_out_with_a_warning(tmp_path):
    config = FastGenerationConfig(seed=torch.Generator(), stop_scope="generated", presence_penalty=0.5)
    with pytest.warns(UserWarning, match="not saved: seed"):
        config.save_pretrained(tmp_path)
    assert "seed" not in json.loads((tmp_path / "generation_config.json").read_text())
    loaded = FastGenerationConfig.from_pretrained(tmp_path)
    assert (loaded.seed, loaded.stop_scope, loaded.presence_penalty) == (None, "generated", 0.5)
    with pytest.raises(ValueError, match="`per_row` belongs to one batch"):
        FastGenerationConfig(per_row=[{}])


@pytest.mark.parametrize("place", ["model", "call"])
@pytest.mark.parametrize("seed", [4, torch.Generator()], ids=["integer", "generator"])
def test_a_seed_in_a_config_reaches_through_the_pipeline(place, seed):
    model = tiny_model("gpt2", vocab_size=300)
    config = FastGenerationConfig(**SAMPLING, seed=seed, pad_token_id=PAD)
    if place == "model":
        model.generation_config = config
    generator = pipeline("text-generation", model, tokenizer=tokenizer_of("byte_level"))
    options = {"generation_config": config} if place == "call" else {"max_new_tokens": 10}
    before = torch.get_rng_state()
    assert (generator("the", **options) == generator("the", **options)) == isinstance(seed, int)
    assert torch.equal(before, torch.get_rng_state())


def test_a_seed_reaches_through_whispers_generate():
    model = tiny_model("whisper")
    options = {**inputs_for(model), "temperature": 1.0, "max_new_tokens": 8}
    assert torch.equal(fast(model, **options, seed=1), fast(model, **options, seed=1))
    generator = torch.Generator()
    assert not torch.equal(fast(model, **options, seed=generator), fast(model, **options, seed=generator))


def test_a_rows_logit_bias_is_stocks_sequence_bias_for_that_row(device, either_path):
    model = tiny_model("llama", device)
    inputs, biases = inputs_for(model, [5] * 4), [{1: 100}, {"7": 4.5, 0: 2, 9: -100}, None, {}]
    options = dict(max_new_tokens=8, repetition_penalty=1.5, **EVERYTHING)
    output = fast(model, **inputs, **options, per_row=[{"logit_bias": bias} for bias in biases])
    for row, bias in enumerate(biases):
        stock = {(int(token),): float(value) for token, value in (bias or {}).items()} or None
        alone = model.generate(inputs["input_ids"][row : row + 1], **options, sequence_bias=stock)
        assert output.generated_lengths[row] == len(alone.scores)
        assert_close(torch.stack(output.scores, 1)[row, : len(alone.scores)], torch.cat(alone.scores))


@pytest.mark.parametrize("bias", [[1], {"the": 1}, {-1: 1}, {5: 101}, {5: float("nan")}, {5: "1"}, {48: 1}, {2**70: 1}])
def test_a_bad_logit_bias_is_named(bias):
    with pytest.raises(ValueError, match="logit_bias"):
        fast(tiny_model("gpt2"), input_ids=torch.tensor([[9]]), max_new_tokens=1, per_row=[{"logit_bias": bias}])
