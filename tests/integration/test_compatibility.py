"""What works without hf_fastgen works with it."""

import warnings

import pytest
import torch
import transformers
from transformers import GenerationConfig, MaxLengthCriteria

import hf_fastgen
from hf_fastgen.planning import plan
from hf_fastgen.utils import compat
from tests.support.compare import EOS_IDS, EVERYTHING, assert_close, fast, paths
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import rows_fed
from tests.support.tokenizers import tokenizer_of


@pytest.mark.checkpoint
def test_a_second_turn_on_a_returned_cache():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    inputs = tokenizer(["Monday, Tuesday, Wednesday,", "One, two, three,"], padding=True, return_tensors="pt")
    options = dict(eos_token_id=tokenizer.encode(" Friday"), pad_token_id=50256, max_new_tokens=8, **EVERYTHING)
    with rows_fed(model) as sizes:
        first_turns = [fast(model, **inputs, **options)]
    first_turns.append(model.generate(**inputs, **options))
    ids = torch.nn.functional.pad(first_turns[1].sequences, (0, 1), value=11)
    turn = dict(options, input_ids=ids, attention_mask=(ids != 50256).long(), max_new_tokens=1)
    assert sizes[-1] == 1
    assert_close(*(model.generate(**turn, **{compat.CACHE: first[compat.CACHE]}).logits for first in first_turns))


def test_the_callers_length_criterion_is_the_limit(device):
    model = tiny_model("mistral", device, sliding_window=12, eos_token_id=None)
    options = dict(inputs_for(model, (5,)), do_sample=True, top_k=1, num_return_sequences=2, max_new_tokens=3)
    options.update(stopping_criteria=[MaxLengthCriteria(30)], return_dict_in_generate=True)
    output = fast(model, **options)
    assert torch.equal(output.sequences, model.generate(**options).sequences) and output.sequences.shape[1] == 30
    assert output.finish_reasons == ["length"] * 2
    options["stopping_criteria"].append(lambda ids, scores: ids.new_full((2,), ids.shape[1]) == 20)
    assert fast(model, **options).finish_reasons == ["criteria"] * 2


@pytest.mark.parametrize(
    ("limit", "tokens"), [({"max_new_tokens": 4.5}, 5), ({"max_length": 9.5}, 3), ({"max_new_tokens": 0.5}, 1)]
)
def test_a_limit_may_be_a_fraction(limit, tokens):
    model = tiny_model("gpt2", eos_token_id=None)
    output = fast(model, **inputs_for(model), **limit, return_dict_in_generate=True)
    assert torch.equal(output.sequences, model.generate(**inputs_for(model), **limit))
    assert output.generated_lengths.tolist() == [tokens] * 3 and output.finish_reasons == ["length"] * 3


def test_a_limit_may_be_infinite():
    model = tiny_model("llama")
    options = dict(inputs_for(model), max_length=float("inf"), tokenizer=tokenizer_of("byte_level"))
    options["stop_strings"] = list("#$%&'()*+,")
    assert torch.equal(fast(model, **options), model.generate(**{**options, "tokenizer": options["tokenizer"]}))
    with pytest.raises(ValueError, match="finite `max_length`"):
        fast(model, **options, num_beams=2)


@pytest.mark.parametrize("family", ["bart", "t5"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=str)
def test_an_input_that_is_all_padding(device, family, options):
    model = tiny_model(family, device)
    options = dict(inputs_for(model), **options, max_new_tokens=8)
    options["attention_mask"][1] = 0
    assert torch.equal(fast(model, **options), model.generate(**options))


@pytest.mark.parametrize("extra", [{"temperature": 1e-8, "do_sample": True}, {"repetition_penalty": 1e12}], ids=str)
def test_very_low_beam_scores_are_no_bans(extra):
    model = tiny_model("gpt2", vocab_size=8, eos_token_id=None)
    options = dict(input_ids=torch.arange(8)[None], attention_mask=torch.ones(1, 8), num_beams=3, max_new_tokens=30)
    output = fast(model, **options, **extra, **EVERYTHING)
    assert output.finish_reasons == ["length"] and -torch.inf < output.sequences_scores < -1e6


@pytest.mark.slow
def test_continuous_batching():
    model = tiny_model("llama")
    config = GenerationConfig(max_new_tokens=4, eos_token_id=1, pad_token_id=0, repetition_penalty=1.3)
    settings = {"continuous_batching_config": transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64)}

    def run():
        outputs = model.generate_batch([[5, 6, 7], [8, 9]], generation_config=config, progress_bar=False, **settings)
        return sorted(output.generated_tokens for output in outputs.values())

    expected = run()
    with hf_fastgen.install():
        assert run() == expected and all(expected)
        with pytest.raises(ValueError, match="`seed`.*continuous batching"):
            model.generate(**inputs_for(model), cache_implementation="paged", seed=1)


def test_the_wrapped_builders_take_their_defaults():
    model, config = tiny_model("llama"), GenerationConfig(do_sample=True, top_k=3, num_beams=1, max_length=5)
    model._prepare_special_tokens(config)
    expected = model._get_logits_processor(config), model._get_stopping_criteria(config, [])
    with hf_fastgen.install():
        built = model._get_logits_processor(config), model._get_stopping_criteria(config, [])
    assert list(map(type, built[0])) == list(map(type, expected[0])) and len(built[1]) == len(expected[1])


COMPILED = {
    "FastTopPLogitsWarper": (0.9,),
    "FastTypicalLogitsWarper": (0.9,),
    "FastTopKLogitsWarper": (50,),
    "FastMinPLogitsWarper": (0.1,),
    "FastNoBadWordsLogitsProcessor": ([[3], [7, 8], [6, 7, 9]],),
    "FastSequenceBiasLogitsProcessor": ([[[3], 1.0], [[7, 8], 2.0]],),
    "FastSuppressTokensLogitsProcessor": ([3, 4],),
    "FastSuppressTokensAtBeginLogitsProcessor": ([3, 4], 3),
    "FastMinLengthLogitsProcessor": (9, 1),
    "FastMinNewTokensLengthLogitsProcessor": (2, 9, 1),
    "FastRepetitionPenaltyLogitsProcessor": (1.3,),
    "FastNoRepeatNGramLogitsProcessor": (2,),
    "FastEncoderNoRepeatNGramLogitsProcessor": (2, torch.tensor([[7, 8], [5, 9]])),
    "FastEosTokenCriteria": (7,),
    "FastStopStringCriteria": (tokenizer_of("byte_level"), ["#$"]),
}


def test_every_twin_of_a_stock_class_is_compiled():
    twins = {name for name in hf_fastgen.__all__ if name.startswith("Fast") and "Logits" in name or "Criteria" in name}
    assert twins - set(COMPILED) <= {name for name in twins if not name.startswith("Fast")}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPILED)
def test_a_class_compiles_to_one_graph(name):
    ids, scores = torch.tensor([[5, 6, 7], [5, 9, 5]]), torch.randn(2, 50_257) * 4
    torch.compiler.reset()
    compiled = torch.compile(getattr(hf_fastgen, name)(*COMPILED[name]), backend="eager", fullgraph=True)
    assert torch.equal(compiled(ids, scores), getattr(hf_fastgen, name)(*COMPILED[name])(ids, scores))


def test_explain_leaves_the_model_as_it_is():
    model = tiny_model("llama")
    options = dict(inputs_for(model), cache_implementation="static", max_new_tokens=3)
    for _ in range(2):  # with no static cache on the model, and with a warm one
        before = dict(vars(model))
        paths(model, **options), paths(model, **{**options, "max_new_tokens": 30})
        assert vars(model) == before
        assert torch.equal(fast(model, **options), model.generate(**options))


def test_a_deprecation_warning_names_the_caller():
    model, found = tiny_model("llama"), []
    for level in (None, True):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            level and hf_fastgen.install()
            output = model.generate(**inputs_for(model), past_key_values=transformers.DynamicCache(), max_new_tokens=1)
        found.append(([(one.filename, one.lineno) for one in caught if one.category is FutureWarning], output.tolist()))
    assert found[0] == found[1] and (compat.CACHE == "past_key_values" or found[1][0][0][0] == __file__)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_quantized_cache(beams):
    model = tiny_model("llama")
    options = dict(
        inputs_for(model, (8, 5, 8, 3)), eos_token_id=EOS_IDS, max_new_tokens=8, cache_implementation="quantized"
    )
    options.update(cache_config={"backend": "hqq", "nbits": 8, "q_group_size": 8}, num_beams=beams)

    def outcome(generate):
        try:
            return generate(**options | {"cache_config": dict(options["cache_config"])}).tolist()
        except (NotImplementedError, IndexError) as error:  # some versions cannot reorder one
            assert beams > 1
            return str(error)

    assert outcome(lambda **given: fast(model, **given)) == outcome(model.generate)
    assert "Quantized" in paths(model, **options).stock[plan.DROPPING]
