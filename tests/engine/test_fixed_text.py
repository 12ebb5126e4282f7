"""Text that a grammar or a list of choices fixes becomes a draft."""

import itertools
import json
import tracemalloc
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import hf_fastgen
from hf_fastgen.controls.constraints.choices.processor import ChoicesLogitsProcessor
from hf_fastgen.controls.constraints.grammar.processor import GrammarLogitsProcessor
from hf_fastgen.engine.drafts.lookahead import ChoicesLookahead, GrammarLookahead
from hf_fastgen.engine.drafts.ngrams import NgramIndex
from hf_fastgen.engine.drafts.proposer import Draft
from tests.support.compare import fast
from tests.support.models import EOS, inputs_for, tiny_model
from tests.support.spies import tokens_fed
from tests.support.tokenizers import tokenizer_of

TOKENIZER = tokenizer_of("byte_level")


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


ARGUMENTS = _object(location={"type": "string"}, unit={"enum": ["celsius", "fahrenheit"]})
CALL = _object(name={"const": "get_current_weather"}, arguments=ARGUMENTS)
PARIS = {"name": "get_current_weather", "arguments": {"location": "Paris", "unit": "celsius"}}
SENTENCE = "the cat sat on the mat and the dog ran to the end"


@pytest.fixture(autouse=True)
def no_ngrams(request, monkeypatch):
    if not request.node.get_closest_marker("checkpoint"):
        monkeypatch.setattr(NgramIndex, "draft", lambda *_: Draft([], []))


def encoded(text, tokenizer=TOKENIZER):
    return tokenizer.encode(text, add_special_tokens=False)


def passes_for(replies, tokenizer=TOKENIZER, family="llama", **options):
    """Of a model that would like to give these tokens."""
    model = tiny_model(family, vocab_size=len(tokenizer))
    inputs = inputs_for(model, (7, 4, 6)[: len(replies)])
    start = 1 if model.config.is_encoder_decoder else 7

    def wishing(input_ids, scores):
        for row, reply in enumerate(replies):
            scores[row, [*reply, EOS][min(input_ids.shape[1] - start, len(reply))]] += 1000
        return scores

    with tokens_fed(model) as fed:
        output = fast(model, **inputs, **options, tokenizer=tokenizer, logits_processor=[wishing], max_new_tokens=150)
    assert [row[start : start + len(reply)] for row, reply in zip(output.tolist(), replies, strict=True)] == replies
    return len(fed)


@pytest.mark.parametrize(
    "form",
    [
        {"regex": SENTENCE + r"\d?"},
        {"grammar": f'start: "{SENTENCE}" /[0-9]/?'},
        {"grammar": f'root ::= "{SENTENCE}"'},
        {"per_row": [{"regex": SENTENCE}]},
    ],
    ids=list,
)
def test_fixed_text_takes_a_pass_or_two(form):
    assert passes_for([encoded(SENTENCE)], **form) <= 4 < len(encoded(SENTENCE)) / 3


@pytest.mark.parametrize("family", ["byte_fallback", "sentencepiece"])
def test_with_a_tokenizer_that_opens_a_text_with_a_space(family):
    tokenizer = tokenizer_of(family)
    assert passes_for([encoded(SENTENCE, tokenizer)], tokenizer, "t5", regex=SENTENCE) <= 4


def test_a_choice_is_drafted_once_it_is_the_only_one():
    choices = [list(range(10, 22)), [10, 11, 30, 31], [40]]
    assert passes_for(choices[:1], choices=choices) <= 5
    assert passes_for([encoded(" " + SENTENCE)], choices=[SENTENCE, "a dog"]) <= 4


def test_a_draft_reads_only_its_own_way_through_many_choices():
    """A scan would need a flag for each of the trie's 80,000 nodes."""
    choices = [[first, second, 7, 8 + second] for first, second in itertools.product(range(10, 174), repeat=2)]
    processor = ChoicesLogitsProcessor(choices, 1, EOS)
    tracemalloc.start()
    try:
        lookahead = ChoicesLookahead(processor, 0)
        assert lookahead.fixed([], 4) == lookahead.fixed([20], 4) == [] and lookahead.fixed([20, 30], 4) == [7, 38]
        assert lookahead.allowed([20, 30, 7, 39]) == 3 and lookahead.allowed([9]) == lookahead.allowed([174]) == 0
        assert lookahead.take(173) and lookahead.fixed([173], 1) == [7] and not lookahead.take(7)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20_000


@pytest.mark.parametrize(
    ("layout", "most"),
    [({}, 18), ({"separators": (",", ":")}, 20), ({"indent": 1}, 30)],
    ids=["spaced", "compact", "indented"],
)
def test_optional_white_space_is_guessed(layout, most):
    schema = {**CALL, "x-guidance": {"whitespace_flexible": True}} if "indent" in layout else CALL
    reply = encoded(json.dumps(PARIS, **layout))
    assert passes_for([reply], json_schema=schema) <= most < len(reply) / 2.5


def test_the_models_own_tokenization_is_kept_and_learnt():
    letters = [token for letter in " banana" for token in encoded(letter)]
    reply = [*encoded("x"), *letters] * 8
    assert len(letters) > len(encoded(" banana")) and passes_for([reply], regex="(x banana){8}") < len(reply) / 4


def test_each_row_has_its_own_grammar(either_path):
    texts = SENTENCE, "7" + SENTENCE[::-1], SENTENCE
    per_row = [{"regex": SENTENCE}, {"regex": r"\d" + SENTENCE[::-1]}, {"choices": [encoded(SENTENCE), [9]]}]
    with mock.patch("hf_fastgen.planning.planner._CALLBACKS", ()):  # an accelerator would step aside for `wishing`
        assert passes_for(list(map(encoded, texts)), per_row=per_row) < len(encoded(texts[1])) / 3


def test_the_answer_after_a_thought():
    thought = encoded("!hm?")
    options = dict(regex=SENTENCE, thinking_tags=("!", "?"))
    assert passes_for([thought + encoded(SENTENCE)], **options) <= len(thought) + 3


def test_special_tokens_are_drafted_with_the_text_between_them():
    grammar = 'start: <[3]> "the cat" <[2]> <[3]> " sat" /[0-9]/'
    lookahead = GrammarLookahead(GrammarLogitsProcessor(TOKENIZER, 0, grammar=grammar), 0, [])
    tokens = [3, *encoded("the cat"), 2, 3, *encoded(" sat")]
    assert lookahead.fixed([], 16) == tokens and lookahead.fixed(tokens[:2], 2) == tokens[2:4]
    assert lookahead.allowed([3, 2]) == 1 and lookahead.take(3) and lookahead.fixed([], 16) == tokens[1:]
    assert not lookahead.take(3)


@pytest.mark.parametrize("grammar", ['start: "é世" start', "start: /(é世){100000}/"])
def test_a_text_with_no_end_is_read_only_as_far_as_a_draft_goes(grammar):
    lookahead = GrammarLookahead(GrammarLogitsProcessor(TOKENIZER, 0, grammar=grammar), 0, [])
    assert lookahead.fixed([], 8) == encoded("é世" * 8)[:8]


def test_no_banned_guess_is_fed():
    model, banned = tiny_model("llama", vocab_size=len(TOKENIZER)), encoded("A")
    options = dict(inputs_for(model, (5,)), regex="[0-9]{12}", tokenizer=TOKENIZER, max_new_tokens=20)
    sure_and_wrong = mock.patch.object(NgramIndex, "draft", lambda _, __, most: Draft(banned * most, [1.0] * most))
    with sure_and_wrong, tokens_fed(model) as fed:
        fast(model, **options)
    assert set(fed[1:]) == {1}


@pytest.mark.slow
@pytest.mark.checkpoint
@pytest.mark.parametrize(("dtype", "most"), [({"dtype": torch.float32}, 12), ({}, 20)], ids=["float32", "as loaded"])
def test_a_real_model_writes_a_tool_call_in_few_passes(our_order, dtype, most):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, **dtype), AutoTokenizer.from_pretrained(name)
    tools = 'Call the tool get_current_weather(location, unit). Reply in JSON, with its "name" and its "arguments".'
    chat = [{"role": "system", "content": tools}, {"role": "user", "content": "How warm is it in Paris, in celsius?"}]
    generator = pipeline("text-generation", model, tokenizer=tokenizer)
    options = dict(json_schema=CALL, do_sample=False, max_new_tokens=60, return_tensors=True)
    with hf_fastgen.install():
        expected = generator(chat, **options, speculate=False)
        with tokens_fed(model) as fed:
            assert generator(chat, **options) == expected
    reply = expected[0]["generated_token_ids"][fed[0] :]
    assert len(reply) >= 29 and len(fed) <= most
