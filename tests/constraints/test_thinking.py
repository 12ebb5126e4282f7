import copy
import functools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_fastgen
from hf_fastgen import FastGenerationConfig
from hf_fastgen.controls.constraints.thinking import ThinkingBudgetLogitsProcessor
from hf_fastgen.text.token_text import TokenText
from tests.constraints.matching import TEMPLATE, Wants
from tests.support.cases import each_value, pairwise
from tests.support.compare import fast
from tests.support.models import EOS, tiny_model
from tests.support.tokenizers import tokenizer_of

HOT = dict(do_sample=True, temperature=3.0, top_k=0, seed=0)


@functools.cache
def setting(has_tag_tokens):
    tokenizer = tokenizer_of("byte_level")
    tokenizer.add_tokens(["<think>", "</think>"] if has_tag_tokens else [">the"])
    tokenizer.padding_side = "left"
    return tokenizer, tiny_model("llama", vocab_size=len(tokenizer) + 2)


def run(prompts, has_tag_tokens=False, **options):
    tokenizer, model = setting(has_tag_tokens)
    inputs = {**tokenizer(prompts, padding=True, return_tensors="pt"), "tokenizer": tokenizer, "max_new_tokens": 40}
    return fast(model, **inputs | options, return_dict_in_generate=True)


def forced_token(tokenizer, ids, prompt_length, budget):
    spent = None  # outside a thought
    for end in range(1, len(ids) + 1):
        before, text = tokenizer.decode(ids[: end - 1]), tokenizer.decode(ids[:end])
        if text.count("</think>") > before.count("</think>"):
            spent = None
        elif spent is not None:
            spent += end > prompt_length
        elif text.count("<think>") > before.count("<think>"):
            spent = 0
    if spent is None or spent < budget:
        return None
    tag = tokenizer.encode("</think>")
    return tag[max(count for count in range(len(tag)) if ids[len(ids) - count :] == tag[:count])]


def second_tags(tokenizer, ids, prompt_length):
    """For each token, whether it would finish a tag after a generated thought has ended."""
    texts = TokenText(tokenizer).of_all_tokens()
    prompt, text = (b"".join(texts[token] for token in part) for part in (ids[:prompt_length], ids))
    is_over = text.count(b"</think>") > prompt.count(b"</think>")

    def tags_in(text):
        return text.count(b"<think>") + text.count(b"</think>")

    return [is_over and tags_in(text + piece) > tags_in(text) for piece in texts]


@pairwise
@pytest.mark.parametrize("has_tag_tokens", [False, True])
@given(
    parts=st.lists(st.sampled_from(["<think>", "</think>", "</th", "ink", ">the", "<th", " cat"]), max_size=6),
    prompt_length=st.integers(0, 9),
    budget=st.integers(0, 4),
)
def test_equals_a_plain_reference(device, either_path, has_tag_tokens, parts, prompt_length, budget):
    tokenizer = setting(has_tag_tokens)[0]
    ids = [token for part in parts for token in tokenizer.encode(part)]
    processor = ThinkingBudgetLogitsProcessor(budget, tokenizer, prompt_length)
    scores = torch.randn(1, len(tokenizer), device=device)
    for end in range(prompt_length, len(ids) + 1):
        result = processor(torch.tensor([ids[:end]], dtype=torch.long, device=device), scores)
        if (token := forced_token(tokenizer, ids[:end], prompt_length, budget)) is None:
            banned = second_tags(tokenizer, ids[:end], prompt_length)
            assert torch.equal(result, scores.masked_fill(torch.tensor([banned], device=device), -torch.inf))
        else:
            assert result[0].isfinite().nonzero().tolist() == [[token]]


@pytest.mark.parametrize("mode", [{}, HOT, {"num_beams": 3}, {"no_repeat_ngram_size": 1}], ids=str)
@pytest.mark.parametrize("has_tag_tokens", [False, True])
def test_the_tag_is_forced_after_the_budget(either_path, has_tag_tokens, mode):
    tag = setting(has_tag_tokens)[0].encode("</think>")
    texts = TokenText(setting(has_tag_tokens)[0]).of_all_tokens()
    halves = [token for token, text in enumerate(texts) if not text.isascii()]
    options = dict(suppress_tokens=[EOS, tag[0], *halves], max_new_tokens=5 + len(tag), **mode)
    output = run(["Q: <think>\n", "<think></think> A:"], has_tag_tokens, thinking_budget=5, **options)
    assert output.sequences[0, -len(tag) :].tolist() == tag and "</think>" not in output.texts[1]


ANSWERS = [({"regex": "(cat|dog)<think>[0-9]"}, r"(cat|dog)<think>\d"), ({"choices": ["cat", "cat dog"]}, "cat( dog)?")]


@pairwise
@pytest.mark.parametrize(("form", "pattern"), ANSWERS, ids=["regex", "choices"])
@pytest.mark.parametrize("mode", [{**HOT, "num_return_sequences": 8}, {"num_beams": 3}], ids=["sampling", "beams"])
@pytest.mark.parametrize("has_tag_tokens", [False, True])
def test_an_answer_begins_after_the_thought(either_path, has_tag_tokens, mode, form, pattern):
    tokenizer = setting(has_tag_tokens)[0]
    # The model would like to end the row inside its thought, and to run on past the tag.
    tempting = [[[EOS], 20.0], [tokenizer.encode(">the")[-1:], 20.0]]

    def texts(prompt, opening_bias):
        bias = [*tempting, [tokenizer.encode("<think>")[:1], opening_bias]]
        output = run([prompt], has_tag_tokens, thinking_budget=3, sequence_bias=bias, **form, **mode)
        assert set(output.finish_reasons) == {"eos"}
        return output.texts

    assert all(re.fullmatch(f"(?s).*</think>{pattern}", text) for text in texts("Q: <think>", 0.0))
    assert all(re.fullmatch(f"(?s)<think>.*</think>{pattern}", text) for text in texts("Q:", 60.0))
    assert all(re.fullmatch(pattern, text) for text in texts("Q: <think></think>", -60.0))


def test_a_token_may_not_run_from_the_tag_into_the_answer(either_path):
    tokenizer = setting(False)[0]
    options = dict(thinking_tags=["<think>", "</think>"], regex="cat", sequence_bias=[[tokenizer.encode(">the"), 60.0]])
    options["sequence_bias"].append([tokenizer.encode(">"), 30.0])
    assert run(["<think>a</think"], **options).texts == [">cat"]


def test_rows_have_their_own_budgets_and_answers(either_path):
    rows = [
        {"thinking_budget": 0, "choices": ["cat"]},
        {"thinking_budget": 6, "regex": "[0-9]{2}"},
        {"thinking_budget": 2},
        {"choices": ["dog", "mat"]},
        {"regex": "x{3}"},
        {},
    ]
    together = run(["Q: <think>"] * len(rows), per_row=rows).texts
    assert together == [run(["Q: <think>"], **row).texts[0] for row in rows]
    assert together[0] == "</think>cat" and together[4] == "xxx"


@pytest.mark.parametrize("has_tag_tokens", [False, True])
def test_only_a_tag_in_the_replys_own_turn_opens_a_thought(either_path, has_tag_tokens):
    tokenizer = copy.deepcopy(setting(has_tag_tokens)[0])
    tokenizer.chat_template = TEMPLATE
    asked = ["[user] What is <think>?\n[assistant] ", f"What is <think>?{tokenizer.eos_token}A: "]
    prompts = [*asked, *(f"{prompt}<think>" for prompt in asked)]
    options = dict(thinking_budget=0, choices=["cat"], suppress_tokens=tokenizer.encode("<think>")[:1] * has_tag_tokens)
    wants = [Wants(tokenizer, "cat")]
    output = run(prompts, has_tag_tokens, tokenizer=tokenizer, logits_processor=wants, **options)
    assert output.texts == ["cat", "cat", "</think>cat", "</think>cat"]


@each_value
@pytest.mark.parametrize("has_tag_tokens", [False, True])
def test_stop_strings_apply_to_the_answer(either_path, has_tag_tokens):
    tokenizer, model = setting(has_tag_tokens)
    text = "One.\nTwo.</think>Three.\nFour."

    def options(**more):
        return dict(stop_strings=["\n", ">T"], logits_processor=[Wants(tokenizer, tokenizer.encode(text))], **more)

    for more in (
        {"thinking_budget": 40},
        {"thinking_tags": ["<think>", "</think>"]},
        {"thinking_budget": 40, "num_beams": 2},
    ):
        output = run(["Q <think>", "Q"], has_tag_tokens, **options(**more))
        assert output.texts == ["One.\nTwo.</think>Three.", "One."] and set(output.finish_reasons) == {"stop_string"}
    output = run(["Q <think>"] * 2, has_tag_tokens, **options(per_row=[{"thinking_budget": 40}, {}]))
    assert output.texts == ["One.\nTwo.</think>Three.", "One."]
    inputs = {**tokenizer("Q <think>", return_tensors="pt"), "tokenizer": tokenizer, "max_new_tokens": 40}
    pieces = hf_fastgen.stream(model, **inputs, **options(thinking_budget=40))
    assert "".join(piece for _, piece in pieces) == output.texts[0]


@pytest.mark.parametrize(
    ("form", "answer"), [({"regex": "<b>|<"}, "<b>"), ({"grammar": 'start: "<t>"'}, "<t>"), ({"choices": ["<3"]}, "<3")]
)
def test_an_answer_may_begin_like_the_tag(either_path, form, answer):
    tokenizer = setting(False)[0]
    letters = [token for letter in "<think" for token in tokenizer.encode(letter)]
    merged = [*letters, *tokenizer.encode(f">the</think>{answer}")]  # its first tag ends inside a token
    for wish in (tokenizer.encode(answer), merged):
        output = run(["Q:"], **form, thinking_budget=9, logits_processor=[Wants(tokenizer, wish)])
        assert output.texts == [tokenizer.decode(wish)] and output.finish_reasons == ["eos"]
    output = run(["Q:"], **form, thinking_budget=0, logits_processor=[Wants(tokenizer, "<th")])
    assert output.texts[0].startswith("<think>") and "</think><" in output.texts[0]


def opening_tokenizer(has_tag_tokens):
    tokenizer = copy.deepcopy(setting(has_tag_tokens)[0])
    tokenizer.chat_template = TEMPLATE.replace("[assistant] {%", "[assistant] <think>{%")
    return tokenizer


FORMS = [
    ({"json_schema": {"const": 12}}, r"\s{0,2}12"),
    ({"regex": "cat"}, "cat"),
    ({"grammar": 'start: "cat"'}, "cat"),
    ({"choices": ["cat"]}, "cat"),
]


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}, {"fastgen": "processors"}], ids=str)
@pytest.mark.parametrize("has_tag_tokens", [False, True])
def test_a_thought_that_the_template_opens_is_closed_before_the_answer(has_tag_tokens, mode):
    tokenizer, model = opening_tokenizer(has_tag_tokens), setting(has_tag_tokens)[1]
    prompts = ["[user] a\n[assistant] <think>", "[user] <think>\n[assistant] <think></think> "]
    inputs = {**tokenizer(prompts, padding=True, return_tensors="pt"), "tokenizer": tokenizer, "max_new_tokens": 20}
    for form, pattern in FORMS:
        with hf_fastgen.install():
            ids = model.generate(**inputs, **form, **mode)[:, inputs["input_ids"].shape[1] :]
        opened, closed = tokenizer.batch_decode(ids, skip_special_tokens=True)
        assert re.fullmatch(f"</think>{pattern}", opened) and closed in ("12", "cat")


def test_each_row_closes_the_templates_thought_only_if_it_has_to():
    options = dict(tokenizer=opening_tokenizer(True), max_new_tokens=12)
    rows = [{"choices": ["cat"]}, {"regex": "a<\\/think>b"}, {"regex": "a", "thinking_budget": 3}, {}]
    chosen, own, thinking, free = run(["[user] a\n[assistant] <think>"] * 4, True, per_row=rows, **options).texts
    assert (chosen, own) == ("</think>cat", "a</think>b") and re.fullmatch("(?s).+</think>a", thinking)
    assert [free] == run(["[user] a\n[assistant] <think>"], True, **options).texts
    with pytest.raises(ValueError, match="`choices` takes 2 new tokens"):
        run(["[assistant] <think>"], True, **options | {"max_new_tokens": 1}, choices=["a"])


def test_white_space_may_part_a_thought_from_json():
    wish = "hm</think>\n\n[1]"
    options = dict(json_schema={"type": "array"}, logits_processor=[Wants(setting(True)[0], wish)])
    assert run(["<think>"], True, thinking_budget=9, **options).texts == [wish]


@pytest.mark.parametrize("form", [{}, {"regex": "(?s).*"}], ids=["free", "regex"])
@pytest.mark.parametrize("has_tag_tokens", [False, True])
def test_a_row_with_a_budget_has_one_thought(either_path, has_tag_tokens, form):
    tokenizer = setting(has_tag_tokens)[0]
    for rest in ("a</think>b", "a<think>b c d</think>e"):
        wants = [Wants(tokenizer, tokenizer.encode(f"a</think>{rest}"))]
        (text,) = run(["<think>"], has_tag_tokens, thinking_budget=1, logits_processor=wants, **form).texts
        assert text.startswith("a</think>a") and text.count("</think>") == 1 and "<think>" not in text


def test_a_character_is_finished_before_the_tag(either_path):
    tokenizer = setting(True)[0]
    for budget in (1, 2, 3, 4):
        wants = [Wants(tokenizer, "😀😀")]
        output = run(["<think>"], True, thinking_budget=budget, regex="a", logits_processor=wants)
        assert output.texts == ["😀</think>a"]


def test_other_tags_are_saved_and_streamed(tmp_path):
    tokenizer, model = setting(False)
    options = dict(thinking_budget=0, thinking_tags=("[", "]]"), choices=["cat"], eos_token_id=EOS, max_new_tokens=9)
    FastGenerationConfig(**options).save_pretrained(tmp_path)
    inputs = {
        **tokenizer("a [", return_tensors="pt"),
        "generation_config": FastGenerationConfig.from_pretrained(tmp_path),
    }
    assert "".join(text for _, text in hf_fastgen.stream(model, **inputs, tokenizer=tokenizer)) == "]]cat"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thinking_budget": -1}, "`thinking_budget` has to be"),
        ({"thinking_budget": 10**30}, "`thinking_budget` has to be"),
        ({"thinking_tags": "<think>"}, "`thinking_tags` has to be"),
        ({"thinking_tags": ["|", "|"]}, "`thinking_tags` has to be"),
        ({"tokenizer": None}, "`thinking_budget`.*`tokenizer=`"),
        ({"tokenizer": tokenizer_of("sentencepiece")}, "cannot write the tag '<think>'"),
    ],
)
def test_a_bad_value_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        run(["a"], **{"thinking_budget": 3, **options})
