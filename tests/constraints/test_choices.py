import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_fastgen
from hf_fastgen import ChoicesLogitsProcessor
from tests.support.cases import pairwise
from tests.support.compare import assert_close, fast
from tests.support.models import EOS, PAD, VOCABULARY, inputs_for, tiny_model
from tests.support.tokenizers import FAMILIES, tokenizer_of

CHOICES = [[5], [5, 6], [5, 6, 7], [8, 9, 10, 11], [9], [12, 5]]
SEARCHES = {
    "greedy": {},
    "sampling": {"do_sample": True, "temperature": 3.0, "num_return_sequences": 4},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "beam sampling": {"num_beams": 2, "do_sample": True},
    "stock's loop": {"fastgen": "processors", "do_sample": True},
}


def generated(model, inputs, sequences):
    start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return [[token for token in row if token not in (PAD, EOS)] for row in sequences[:, start:].tolist()]


@given(
    choices=st.lists(st.lists(st.integers(2, 5), min_size=1, max_size=3), min_size=1, max_size=12),
    rows=st.integers(0, 4).flatmap(
        lambda length: st.lists(st.lists(st.integers(1, 5), min_size=length, max_size=length), min_size=1, max_size=6)
    ),
)
def test_keeps_the_tokens_that_continue_a_choice(choices, rows, either_path, device):
    scores = torch.randn(len(rows), 9, device=device)
    expected = torch.full_like(scores, -torch.inf)
    for row, ids in enumerate(rows):
        tokens = [choice[len(ids)] for choice in choices if choice[: len(ids)] == ids and choice != ids]
        expected[row, tokens] = scores[row, tokens]
        if ids in choices or not tokens:
            others = [token for token in range(9) if token not in tokens]
            expected[row, EOS] = scores[row, others].logsumexp(0) if tokens else 0
    ids, given_scores = torch.tensor([[7, 7, *row] for row in rows], device=device), scores.clone()
    result = ChoicesLogitsProcessor(choices, 2, EOS)(ids, scores)
    torch.testing.assert_close(result, expected)
    assert torch.equal(result[:, EOS + 1 :], expected[:, EOS + 1 :])
    assert torch.equal(scores, given_scores)


@pairwise
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("family", ["gpt2", "t5", "bart"])
def test_every_row_is_a_choice(family, search, either_path, device):
    model = tiny_model(family, device)
    inputs = inputs_for(model)
    with hf_fastgen.install():
        sequences = model.generate(**inputs, **SEARCHES[search], choices=CHOICES, max_new_tokens=6)
    assert all(row in CHOICES for row in generated(model, inputs, sequences))


def log_probability(model, prompt, choice):
    longer = list({other[len(choice)] for other in CHOICES if other[: len(choice)] == choice != other})
    with torch.no_grad():
        steps = model(torch.tensor([prompt + choice], device=model.device)).logits[0, len(prompt) - 1 :].log_softmax(1)
    return (steps[range(len(choice)), choice].sum() + (1 - steps[-1, longer].exp().sum()).log()).item()


@pytest.mark.parametrize("surplus", [0, 3])
@pytest.mark.parametrize("seed", range(4))
def test_enough_beams_rank_the_choices_exactly(seed, surplus, either_path, device):
    model = tiny_model("llama", device)
    inputs, beams = inputs_for(model, seed=seed), len(CHOICES) + surplus
    options = dict(num_beams=beams, num_return_sequences=beams, return_dict_in_generate=True, output_scores=True)
    output = fast(model, **inputs, **options, choices=CHOICES, max_new_tokens=5)
    rows = generated(model, inputs, output.sequences)
    for index, ids in enumerate(inputs["input_ids"]):
        ranking = sorted((log_probability(model, ids[ids != PAD].tolist(), choice), choice) for choice in CHOICES)[::-1]
        own = slice(index * beams, (index + 1) * beams)
        assert rows[own] == [choice for _, choice in ranking] + [[]] * surplus
        scores = [score for score, _ in ranking] + [-torch.inf] * surplus
        assert_close(output.sequences_scores[own].cpu(), torch.tensor(scores))
        assert output.finish_reasons[own] == ["eos"] * len(CHOICES) + ["empty"] * surplus


def test_a_banned_eos_stays_banned_where_a_longer_choice_goes_on(either_path, device):
    scores = torch.zeros(1, 9, device=device).index_fill(1, torch.tensor([EOS], device=device), -torch.inf)
    result = ChoicesLogitsProcessor([[5], [5, 6]], 0, EOS)(torch.tensor([[5]], device=device), scores)
    assert result.isfinite().nonzero().tolist() == [[0, 6]]


@pytest.mark.checkpoint
@pytest.mark.slow
def test_a_choice_that_begins_another_is_not_at_a_loss():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name).float(), AutoTokenizer.from_pretrained(name)
    options = dict(tokenizer("The capital of France is", return_tensors="pt"), tokenizer=tokenizer, max_new_tokens=5)
    options.update(choices=["Paris", "Lyon", "Paris Hilton"], return_dict_in_generate=True)
    assert [fast(model, **options, num_beams=beams).texts for beams in (1, 3)] == [["Paris"]] * 2


def test_only_the_call_sets_a_length_penalty():
    model = tiny_model("llama")
    options = dict(**inputs_for(model, (4,)), num_beams=2, choices=[[8, 9, 10]], max_new_tokens=5)
    options.update(return_dict_in_generate=True, output_scores=True)
    plain = fast(model, **options).sequences_scores
    assert_close(fast(model, **options, length_penalty=1.0).sequences_scores, plain / 4)
    model.generation_config.length_penalty = 2.0
    assert_close(fast(model, **options).sequences_scores, plain)


def test_several_eos_ids_give_each_choice_once():
    model = tiny_model("gpt2")
    inputs = inputs_for(model, (4,))
    options = dict(num_beams=4, num_return_sequences=4, eos_token_id=[EOS, 20], return_dict_in_generate=True)
    output = fast(model, **inputs, **options, choices=[[5], [5, 6, EOS], [5]], max_new_tokens=4)
    assert output.finish_reasons == ["eos", "eos", "empty", "empty"]


@pytest.mark.parametrize("family", FAMILIES)
def test_strings_come_out_as_given(family, either_path):
    tokenizer = tokenizer_of(family)
    model = tiny_model("gpt2", vocab_size=len(tokenizer))
    inputs = tokenizer(["the dog", "A:"], padding=True, padding_side="left", return_tensors="pt")
    choices = ["cat", " the cat\r\n", "the", "", "café", "cat"]
    options = dict(num_beams=4, num_return_sequences=4, max_new_tokens=9, return_dict_in_generate=True)
    texts = fast(model, **inputs, **options, tokenizer=tokenizer, choices=choices).texts
    assert sorted(texts[:4]) == sorted(texts[4:]) == ["café", "cat", "the", "the cat"]


def test_each_prompt_decides_on_its_leading_space(either_path):
    tokenizer = tokenizer_of("byte_level")
    model = tiny_model("gpt2", vocab_size=len(tokenizer))
    inputs = tokenizer(["A:", "A:\n", "A: ", "A: (", "世界"], padding=True, padding_side="left", return_tensors="pt")
    for choice, expected in {"cat": [" cat", "cat", "cat", "cat", "cat"], "世界": ["世界"] * 5}.items():
        sequences = fast(model, **inputs, tokenizer=tokenizer, max_new_tokens=9, choices=choice)
        assert tokenizer.batch_decode(generated(model, inputs, sequences)) == expected


def test_a_choice_follows_a_forced_bos():
    model = tiny_model("bart")
    sequences = fast(model, **inputs_for(model), choices=[[8, 9]], forced_bos_token_id=3, max_new_tokens=6)
    assert sequences.tolist() == [[2, 3, 8, 9, EOS]] * 3


@pytest.mark.parametrize(
    "ban",
    [
        {"bad_words_ids": [[6, 7]]},
        {"suppress_tokens": [7]},
        {"begin_suppress_tokens": [5]},
        {"sequence_bias": [[[7], -torch.inf]]},
        {"min_new_tokens": 4},
    ],
    ids=lambda ban: next(iter(ban)),
)
def test_greedy_search_does_not_enter_a_banned_choice(ban):
    model = tiny_model("gpt2")
    inputs = inputs_for(model)
    options = dict(
        **inputs, max_new_tokens=6, logits_processor=[lambda ids, s: s + 99 * (torch.arange(VOCABULARY) == 5)]
    )
    choices = [[5, 6, 7], [8, 9, 10, 11]]
    assert generated(model, inputs, fast(model, **options, choices=choices)) == [choices[0]] * 3
    assert generated(model, inputs, fast(model, **options, **ban, choices=choices)) == [choices[1]] * 3
    with pytest.raises(ValueError, match=f"Every one of the `choices` is banned.*{next(iter(ban))}"):
        fast(model, **options, **ban, choices=choices[:1])


def test_bad_words_rule_choices_out():
    tokenizer = tokenizer_of("byte_level")
    model = tiny_model("gpt2", vocab_size=len(tokenizer))
    options = dict(**inputs_for(model), tokenizer=tokenizer, max_new_tokens=9, return_dict_in_generate=True)
    texts = fast(model, **options, do_sample=True, choices=["the cat", "a cat", "dog"], bad_words="CAT").texts
    assert texts == ["dog"] * 3
    with pytest.raises(ValueError, match="banned.*`bad_words`"):
        fast(model, **options, choices=["the cat"], bad_words="CAT")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"choices": []}, "`choices` is empty"),
        ({"choices": [[], []]}, "`choices` is empty"),
        ({"choices": [" "], "tokenizer": "wordpiece"}, "`choices` is empty"),
        ({"choices": ["cat"]}, "`choices`.*`tokenizer"),
        ({"choices": ["кот"], "tokenizer": "wordpiece"}, "cannot write the choice 'кот'"),
        ({"choices": [[5], 6]}, "entry 1"),
        ({"choices": [[5, -1]]}, "`choices`"),
        ({"choices": [[5, EOS, 6]]}, "EOS token before its end"),
        ({"choices": [[VOCABULARY]]}, "vocabulary size is 48"),
        ({"choices": [[5] * 5]}, "takes 5 new tokens.*`max_new_tokens`"),
        ({"choices": [[5]], "eos_token_id": None}, "`eos_token_id`"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    if "tokenizer" in options:
        options = {**options, "tokenizer": tokenizer_of(options["tokenizer"])}
    model = tiny_model("gpt2", eos_token_id=options.get("eos_token_id", EOS))
    with pytest.raises(ValueError, match=message):
        fast(model, **inputs_for(model), **options, max_new_tokens=4)


def test_tensors_and_edited_lists():
    ids, scores = torch.tensor([[7]]), torch.zeros(1, 9)
    choices = [[5, 6]]
    for same in (choices, torch.tensor(choices), torch.tensor(choices).numpy(), [(5, 6)]):
        assert ChoicesLogitsProcessor(same, 1, EOS)(ids, scores).isfinite().nonzero().tolist() == [[0, 5]]
    choices[0][0] = 4
    assert ChoicesLogitsProcessor(choices, 1, EOS)(ids, scores).isfinite().nonzero().tolist() == [[0, 4]]
