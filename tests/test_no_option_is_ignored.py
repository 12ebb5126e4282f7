"""Each option has its effect, raises or warns, by whichever way it is given."""

import functools
import warnings
from unittest import mock

import pytest
import torch
from transformers import pipeline

import hf_fastgen
from hf_fastgen.options.declarations import GRAMMARS, OPTIONS, ROW_OPTIONS
from hf_fastgen.planning import plan
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.planning.report import observe
from tests.support.cases import each_value, pairwise
from tests.support.compare import paths
from tests.support.models import inputs_for, tiny_model
from tests.support.tokenizers import tokenizer_of
from tests.support.tools import TOOLS, each_call, template_of, tool_of

TOKENIZER, PROMPT = tokenizer_of("byte_level"), "the cat sat"
TOKENIZER.chat_template = template_of(each_call("<f>{{ f.name }}{{ f.arguments | tojson }}"))
# A few tokens, so that the text repeats itself and spells some words in two ways.
LIKELY = ["a", "b", "ab", "A", "Ġthe", "</s>"]
BASE = dict(max_new_tokens=16, do_sample=False, suppress_tokens=[0, 2, 3])
BASE["sequence_bias"] = [[[token], 12.0 if token > 1 else 8.0] for token in TOKENIZER.convert_tokens_to_ids(LIKELY)]
PROMPT_START = TOKENIZER.encode(PROMPT)[0]
LONG = {"min_new_tokens": 16}
SAMPLED = {**LONG, "do_sample": True, "temperature": 2.0, "seed": 0}
BEAMS = {"num_beams": 4, "num_return_sequences": 4, "eos_token_id": TOKENIZER.convert_tokens_to_ids(["</s>", "a"])}
# Without the biases, sums fall with the length. Of so many EOS ids, each beam has one near its best token.
MANY_ENDS = {**BEAMS, "eos_token_id": list(range(1, 300, 9)), "sequence_bias": [[[4], 0.0]], "early_stopping": "never"}
REPEATING = {**LONG, "sequence_bias": [[TOKENIZER.encode("a"), 30.0]]}
DRY = {**REPEATING, "dry_multiplier": 1.0}
XTC = {**SAMPLED, "xtc_probability": 1.0}
THINKING = {**LONG, "thinking_tags": ["cat", "!"]}
CALLING = {**LONG, "tools": TOOLS[2:], "tool_choice": "required"}


class Shortest(hf_fastgen.FastBeamScorer):
    def penalized(self, log_probs, lengths):
        return -log_probs


# Each option's value, and the options with which it has an effect.
CASES = {
    "bad_words": (["a", "b", "ab", "the"], LONG),
    "bad_words_match": ("substring", {**SAMPLED, "bad_words": "b"}),
    "bad_words_ignore_case": (False, {**SAMPLED, "bad_words": ["A", "B"], "bad_words_match": "substring"}),
    "choices": (["dog", "mat"], {}),
    "presence_penalty": (2.0, LONG),
    "frequency_penalty": (2.0, LONG),
    "repetition_scope": ("generated", {**LONG, "no_repeat_ngram_size": 1, "sequence_bias": [[[PROMPT_START], 30.0]]}),
    "repetition_window": (1, {**LONG, "no_repeat_ngram_size": 1}),
    "stop_scope": ("generated", {**LONG, "stop_strings": ["ta", "tb", "tA", "t "]}),
    "seed": (1, SAMPLED),
    "per_row": ([{"max_new_tokens": 2}], LONG),
    "output_logprobs": ("raw", {}),
    "beam_scorer": (Shortest, BEAMS),
    "brevity_penalty": ("t5", {**MANY_ENDS, "length_penalty": 1.0}),
    "beam_merge": ("text", {"num_beams": 150, "num_return_sequences": 150, "max_new_tokens": 3}),
    "beam_finish": ("all", {**MANY_ENDS, "length_penalty": 0.0}),
    "json_schema": ({"type": "boolean"}, {}),
    "regex": ("[0-9]{3}", {}),
    "grammar": ('root ::= "dog" | "mat"', {}),
    "tools": ([tool_of("go")], CALLING),
    "tool_choice": ("auto", CALLING),
    "parallel_tool_calls": (False, CALLING),
    "thinking_budget": (2, THINKING),
    "thinking_tags": (["cat", "!"], {**LONG, "thinking_budget": 2}),
    "stop_on_loop": (True, {**REPEATING, "max_new_tokens": 110}),
    "top_n_sigma": (0.1, SAMPLED),
    "xtc_probability": (1.0, SAMPLED),
    "xtc_threshold": (0.01, XTC),
    "dry_multiplier": (1.0, REPEATING),
    "dry_base": (9.0, DRY),
    "dry_allowed_length": (9, DRY),
    "dry_sequence_breakers": (["a"], DRY),
    "skip_special_tokens": (False, {"sequence_bias": [[[1], 30.0]]}),
    "force_words": (["dog"], {"num_beams": 4}),
    "top_logprobs": (2, {}),
    "prompt_logprobs": (True, {}),
}
# These change the work, and not the answer.
SPEED_CASES = {
    "share_passes": False,
    "fast_matmul": False,
    "speculate": False,
    "replay": False,
    "prefix_cache": hf_fastgen.PrefixCache("1MB"),
}
ROW_CASES = {
    "do_sample": (True, {**LONG, "seed": 0, "temperature": 3.0}),
    "temperature": (0.01, SAMPLED),
    "top_k": (1, SAMPLED),
    "top_p": (0.1, SAMPLED),
    "min_p": (1.0, SAMPLED),
    "repetition_penalty": (9.0, LONG),
    "presence_penalty": (2.0, LONG),
    "frequency_penalty": (2.0, LONG),
    "logit_bias": ({9: 100}, LONG),
    "max_new_tokens": (2, LONG),
    "stop_strings": (["a", "b", "A", "e"], LONG),
    "seed": (1, SAMPLED),
}
ROW_CASES |= {name: CASES[name] for name in ROW_OPTIONS if name not in ROW_CASES}
# These act on what the text holds, so they have nothing to do alone, and nothing to warn of.
NEED_THEIR_TEXT = {"thinking_budget", "stop_on_loop", "dry_multiplier", "skip_special_tokens"}
ALL_CASES = {name: ({name: value}, context) for name, (value, context) in CASES.items()}
ALL_CASES |= {f"row {name}": ({"per_row": [{name: value}]}, context) for name, (value, context) in ROW_CASES.items()}


@functools.cache
def generator():
    return pipeline("text-generation", tiny_model("gpt2", vocab_size=len(TOKENIZER)), tokenizer=TOKENIZER)


def by_generate(**options):
    inputs = TOKENIZER(PROMPT, return_tensors="pt")
    output = generator().model.generate(**inputs, **options, tokenizer=TOKENIZER, return_dict_in_generate=True)
    return [value.tolist() if isinstance(value, torch.Tensor) else value for value in vars(output._record).values()
            if isinstance(value, torch.Tensor)], output.texts  # fmt: skip


def by_pipeline(**options):
    return generator()(PROMPT, **options, tokenizer=TOKENIZER)


def by_stream(**options):
    inputs = TOKENIZER(PROMPT, return_tensors="pt")
    pieces = hf_fastgen.stream(generator().model, **inputs, **options, tokenizer=TOKENIZER)
    return [(*piece, piece.raw_text, piece.logprobs) for piece in pieces]


def test_every_option_has_a_case():
    assert {*CASES, *SPEED_CASES, "exact"} == set(OPTIONS) and set(ROW_CASES) == set(ROW_OPTIONS)


def assert_effect_error_or_warning(case, way, is_alone):
    (option, context), name = ALL_CASES[case], case.removeprefix("row ")
    has_context = not is_alone or name in ("choices", "tools", *GRAMMARS, *NEED_THEIR_TEXT)
    context = {**BASE, **(context if has_context else LONG)}
    if is_alone and name == "do_sample":
        context |= {"seed": 0, "temperature": 3.0}
    hf_fastgen.install()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            answer = way(**context | option)
        except ValueError as error:
            assert f"`{name}`" in str(error) if way is not by_stream else "Cannot use" in str(error)
            assert is_alone or way is by_stream
            return
    if unused := [warning for warning in caught if f"`{name}`" in str(warning.message)]:
        assert is_alone and (way is by_stream or unused[0].filename == __file__)
    else:
        assert answer != way(**context)


@pairwise
@pytest.mark.parametrize("way", [by_generate, by_pipeline, by_stream], ids=lambda way: way.__name__)
@pytest.mark.parametrize("case", ALL_CASES)
def test_an_option_in_use_has_its_effect(case, way):
    assert_effect_error_or_warning(case, way, is_alone=False)


@each_value
@pytest.mark.slow
@pytest.mark.parametrize("way", [by_generate, by_pipeline, by_stream], ids=lambda way: way.__name__)
@pytest.mark.parametrize("case", ALL_CASES)
def test_an_option_alone_has_its_effect_raises_or_warns(case, way):
    assert_effect_error_or_warning(case, way, is_alone=True)


@pytest.mark.parametrize("way", [by_generate, by_pipeline, by_stream], ids=lambda way: way.__name__)
@pytest.mark.parametrize("name", SPEED_CASES)
def test_a_speed_option_switches_its_path(name, way):
    reports = []
    with hf_fastgen.install(fast_matmul=True), observe(reports.append):
        way(**BASE)
        way(**BASE, **{name: SPEED_CASES[name]})
    is_taken = [report.paths.get(name, "off") is None for report in reports]
    assert is_taken == [not SPEED_CASES[name], bool(SPEED_CASES[name])]


@pytest.mark.parametrize("way", [by_generate, by_pipeline, by_stream], ids=lambda way: way.__name__)
def test_exact_false_opens_drafts_in_half_precision(way):
    with (
        hf_fastgen.install(),
        observe((reports := []).append),
        mock.patch.object(ModelFacts, "half_precision", "float16"),
    ):
        way(**BASE, replay=False)
        way(**BASE, replay=False, exact=False)
    assert [report.paths[plan.DRAFTS] is None for report in reports] == [False, True]


OFF = {name: option.off for name, option in OPTIONS.items() if option.off is not None}


@pytest.mark.parametrize(
    "call", [{"fastgen": "processors"}, {"fastgen": False}, {"prefill_chunk_size": 4}, {}], ids=str
)
def test_an_option_that_is_turned_off_conflicts_with_nothing(call):
    model = tiny_model("llama")
    options = dict(inputs_for(model, (5,)), max_new_tokens=3)
    expected = model.generate(**options)
    assert {"share_passes": False, "skip_special_tokens": True, "presence_penalty": 0}.items() <= OFF.items()
    with hf_fastgen.install(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has no effect")
        assert torch.equal(model.generate(**options, **OFF, **call), expected)


@pytest.mark.parametrize("option", [{"repetition_window": 1}, {"repetition_scope": "generated"}], ids=str)
@pytest.mark.parametrize("dry", [{"dry_multiplier": 9.0}, {"per_row": [{"dry_multiplier": 9.0}]}], ids=str)
def test_the_scope_of_repetitions_applies_to_dry_without_a_warning(option, dry):
    def answer(**more):
        inputs = TOKENIZER("a" * 9, return_tensors="pt")
        biased = dict(max_new_tokens=4, sequence_bias=[[TOKENIZER.encode("a"), 30.0]], tokenizer=TOKENIZER)
        return generator().model.generate(**inputs, **biased, **dry, **more).tolist()

    with hf_fastgen.install(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has no effect")
        assert answer(**option) != answer()


def test_explain_reports_what_the_call_will_do():
    model = tiny_model("llama")
    different = paths(model, **inputs_for(model, (5, 5)))
    assert plan.DROPPING in different.fast and {plan.SHARED_CACHE, plan.PROMPT_ONCE} <= set(different.stock)
    assert {plan.SHARED_CACHE, plan.PROMPT_ONCE} <= set(paths(model, **inputs_for(model, (5, 5)), num_beams=2).fast)
    assert plan.DROPPING in paths(model, **inputs_for(model, (5,))).stock
