import itertools
import math

import numpy as np
import pytest
import torch
from transformers import AddedToken, pipeline
from transformers.pipelines import PipelineException

from hf_fastgen import FastFillMaskPipeline
from tests.fill_mask.reference import around_masks, chained, log_probs_at, tokens_in_place, whole_score
from tests.fill_mask.test_pipeline import TESTED, assert_same, encoded_shapes, pipelines
from tests.support.cases import pairwise

FAMILIES = ["wordpiece", "byte_level", "sentencepiece"]
TEXTS = ["the <mask> sat", "<mask> ran to the end", "the cat sat on the <mask>.", "the dog,<mask> ran"]
WORDS = ["cat", "dog", "the cat", "the dog", "the dog ran", "stopping", "badab", "mat"]
SINGLE = ["cat", "the", "cat", "and"]


def passes(fast, *args, **kwargs):
    return sum(rows for rows, _ in encoded_shapes(fast, *args, **kwargs))


def expected_scores(fast, texts, words):
    return torch.tensor([[whole_score(fast, text, word)[0] for word in words] for text in texts])


@pairwise
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("by_mean", [False, True])
@pytest.mark.parametrize("top_k", [2, 20])
def test_whole_targets_equal_one_pass_per_token(device, family, by_mean, top_k):
    _, fast = pipelines(device=device, family=family)
    answers = fast(TEXTS, targets=WORDS, whole_targets=True, length_normalize=by_mean, top_k=top_k)
    for text, answer in zip(TEXTS, answers, strict=True):
        scored = [(*whole_score(fast, text, word), word) for word in WORDS]
        scored.sort(key=lambda one: -one[0] / (len(one[1]) if by_mean else 1))
        assert [(one["tokens"], one["token_str"]) for one in answer] == [one[1:] for one in scored[:top_k]]
        for one, (log_score, tokens, word) in zip(answer, scored, strict=False):
            assert one["log_score"] == pytest.approx(log_score, abs=1e-4) and one["token"] == tokens[0]
            assert one["score"] == pytest.approx(math.exp(log_score), rel=1e-3)
            assert one["sequence"].replace(" ", "") == text.replace("<mask>", word).replace(" ", "")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_target_inside_a_word_leaves_the_text_its_tokens(family):
    _, fast = pipelines(family=family)
    (answer,) = fast("the stop<mask>", targets="s", whole_targets=True)
    assert fast.tokenizer.convert_ids_to_tokens(answer["tokens"]) == ["##s" if family == "wordpiece" else "s"]
    assert answer["sequence"] == "the stops"
    left, right = around_masks(fast.tokenizer, "the stop<mask>")
    assert answer["log_score"] == pytest.approx(chained(fast, left, answer["tokens"], right), abs=1e-4)


@pytest.mark.parametrize("swallows", [False, True])
@pytest.mark.parametrize("gap", ["\n", "\n\n", "\t", "  ", " \n", "\n ", "\u00a0"], ids=ascii)
@pytest.mark.parametrize("before", ["the end:", ""])
def test_the_white_space_before_a_mask_is_that_of_the_filled_text(before, gap, swallows):
    _, fast = pipelines(family="byte_level")
    fast.tokenizer.add_tokens([AddedToken("<mask>", lstrip=swallows, special=True)], special_tokens=True)
    text = f"{before}{gap}<mask> sat"
    (answer,) = fast(text, targets="the", whole_targets=True)
    assert answer["sequence"] == text.replace("<mask>", "the")
    ids, tokens, right = fast.tokenizer.encode(answer["sequence"]), answer["tokens"], fast.tokenizer.encode(" sat")
    expected = chained(fast, ids[: -len(tokens + right)], tokens, right)
    assert [answer["log_score"], fast.score(text, "the").item()] == pytest.approx([expected] * 2, abs=1e-4)


def test_lines_of_a_file_work_like_clean_words():
    _, fast = pipelines(family="byte_level")
    raw, clean = (
        [(one["tokens"], one["score"]) for one in fast(TEXTS[0], targets=words, whole_targets=True)]
        for words in (np.array(["\ufeffcat\r\n", " cat", "the dog\n"]), ["cat", "the dog"])
    )
    assert raw == clean


def test_lengths_and_prefixes_share_passes():
    _, fast = pipelines()
    words = ["cat", "dog", "mat", "the cat", "the dog", "the mat", "on cat"]
    assert passes(fast, TEXTS[0], targets=words, whole_targets=True, top_k=7) == 4  # 1 mask, 2 masks, "the", "on"


@pytest.mark.parametrize("by_mean", [False, True])
def test_targets_that_cannot_win_are_skipped(by_mean):
    _, fast = pipelines(initializer_range=1.0)
    single = ["the", "cat", "sat", "on", "mat", "and", "dog", "ran", "to", "end"]
    words = [" ".join(some) for length in (1, 2, 3) for some in itertools.product(single, repeat=length)]
    options = dict(targets=words, whole_targets=True, length_normalize=by_mean)
    best, everything = (fast(TEXTS[0], top_k=top_k, **options) for top_k in (3, len(words)))
    assert [one["token_str"] for one in best] == [one["token_str"] for one in everything[:3]]
    assert passes(fast, TEXTS[0], top_k=len(words), **options) == 123
    assert passes(fast, TEXTS[0], top_k=3, **options) < (123 if by_mean else 30)


def test_each_of_several_masks_is_scored_with_the_others_in_place():
    _, fast = pipelines()
    left, middle, right = around_masks(fast.tokenizer, "the <mask> sat <mask> end")
    first, second = (one for (one,) in fast("the <mask> sat <mask> end", targets="on the", whole_targets=True))
    assert first["log_score"] == pytest.approx(chained(fast, left, first["tokens"], [*middle, 3, *right]), abs=1e-4)
    assert second["log_score"] == pytest.approx(chained(fast, [*left, 3, *middle], first["tokens"], right), abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_joint_equals_a_plain_beam_search(device, family):
    _, fast = pipelines(device=device, family=family)
    text = "the <mask> sat <mask> <mask>"
    ids = fast.tokenizer(text).input_ids
    places = [place for place, token in enumerate(ids) if token == 3]
    beams = [(0.0, ids)]
    for place in places:
        grown = [
            (score + value, [*filled[:place], token, *filled[place + 1 :]])
            for score, filled in beams
            for token, value in enumerate(log_probs_at(fast, filled, place).tolist())
            if token > 3
        ]
        beams = sorted(grown, reverse=True)[:6]
    answer = fast(text, joint=True, top_k=4, num_beams=6)
    assert [one["tokens"] for one in answer] == [[filled[place] for place in places] for _, filled in beams[:4]]
    assert [one["log_score"] for one in answer] == pytest.approx([score for score, _ in beams[:4]], abs=1e-4)
    assert [one["sequence"] for one in answer] == [fast.tokenizer.decode(filled) for _, filled in beams[:4]]
    assert passes(fast, text, joint=True, num_beams=6) == 13


@pytest.mark.parametrize("family", FAMILIES)
def test_joint_with_whole_targets_ranks_every_pair(family):
    _, fast = pipelines(family=family)
    text, words = "the <mask> sat on <mask>", ["cat", "the dog", "badab"]
    left, middle, right = around_masks(fast.tokenizer, text)
    tokens = {word: tokens_in_place(fast.tokenizer, "the ", word) for word in words}
    scores = {
        (first, second): chained(fast, left, tokens[first], [*middle, 3, *right])
        + chained(fast, left + tokens[first] + middle, tokens[second], right)
        for first, second in itertools.product(words, repeat=2)
    }
    answer = fast(text, targets=words, whole_targets=True, joint=True, top_k=50)
    assert [tuple(one["token_strs"]) for one in answer] == sorted(scores, key=scores.get, reverse=True)
    assert {tuple(one["token_strs"]): one["log_score"] for one in answer} == pytest.approx(scores, abs=1e-4)
    assert all(one["sequence"] == "the {} sat on {}".format(*one["token_strs"]) for one in answer)


def test_joint_keeps_to_the_targets_of_each_text():
    _, fast = pipelines()
    first, second = fast(["<mask> sat <mask>", "the <mask>"], targets=[["cat", "dog"], ["end"]], joint=True)
    assert {one["sequence"] for one in first} == {f"{a} sat {b}" for a in ("cat", "dog") for b in ("cat", "dog")}
    assert [one["sequence"] for one in second] == ["the end"]


@pytest.mark.parametrize("whole", [False, True])
def test_targets_per_text_are_batched(device, whole):
    stock, fast = pipelines(device=device)
    lists = [["cat", "dog"], ("mat",), "the", ["end", "cat", "end"]]
    for text, words, answer in zip(TEXTS, lists, fast(TEXTS, targets=lists, whole_targets=whole), strict=True):
        expected = stock(text, targets=words)
        assert_same([{key: one[key] for key in expected[0]} for one in answer], expected)
    assert len(encoded_shapes(fast, TEXTS, targets=lists, whole_targets=whole)) == 1


def test_options_may_be_given_when_the_pipeline_is_built():
    _, fast = pipelines()
    built = FastFillMaskPipeline(fast.model, fast.tokenizer, device="cpu", targets=WORDS, whole_targets=True)
    assert built(TEXTS) == fast(TEXTS, targets=WORDS, whole_targets=True)
    assert built(TEXTS, whole_targets=False) == fast(TEXTS, targets=WORDS)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("words", [[*WORDS, "cat"], SINGLE], ids=["any length", "single"])
def test_score(device, family, words):
    _, fast = pipelines(device=device, family=family)
    expected = expected_scores(fast, TEXTS, words)
    torch.testing.assert_close(fast.score(TEXTS, words), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(fast.score(TEXTS, words, "targets"), expected.log_softmax(1), atol=1e-4, rtol=0)
    torch.testing.assert_close(fast.score(TEXTS[0], words), expected[:1], atol=1e-4, rtol=0)
    torch.testing.assert_close(fast.score(iter(TEXTS), words), expected, atol=1e-4, rtol=0)
    first, second = fast.score(TEXTS[:2], [words[:1], words[1:]])
    torch.testing.assert_close([first, second], [expected[0, :1], expected[1, 1:]], atol=1e-4, rtol=0)
    assert fast.score([], words).shape == (0, len(words))


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "overrides"), [*TESTED, ("roformer", {"embedding_size": 32}), ("esm", {})])
def test_relative_scores_compute_only_the_targets_rows(device, model_type, overrides):
    _, fast = pipelines(model_type, device, **overrides)
    with torch.no_grad():
        for name, parameter in fast.model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.2)
    with torch.profiler.profile(record_shapes=True) as profile:
        scores = fast.score(TEXTS, SINGLE, normalize="targets")
    torch.testing.assert_close(scores, expected_scores(fast, TEXTS, SINGLE).log_softmax(1), atol=1e-4, rtol=0)
    outputs = {event.input_shapes[1][0] for event in profile.events() if event.name == "aten::linear"}
    has_linear_head = model_type != "esm" and overrides.get("legacy", True)  # ESM adds a bias after its output layer
    assert (3 in outputs and len(fast.tokenizer) not in outputs) == has_linear_head


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"targets": ["cat", " "]}, ValueError, r"' ' \(entry 1\) is empty"),
        ({"targets": ["cat", None]}, TypeError, "entry 1 is None"),
        ({"targets": ["cat", "Ω"]}, ValueError, r"'Ω' \(entry 1\) is unknown"),
        ({"targets": [["cat"], ["dog", ""]]}, ValueError, r"entry 1 for the text at position 1\) is empty"),
        ({"targets": [["cat"], ["Ω"]]}, ValueError, r"entry 0 for the text at position 1\) is unknown"),
        ({"targets": [["cat"], []]}, ValueError, r"`targets\[1\]` is empty"),
        ({"targets": [["cat"]] * 3}, ValueError, "has 3 for 2 texts"),
        ({"texts": ["a <mask>"] * 5000 + ["a"]}, PipelineException, "position 5000: 'a'"),
        ({"texts": ["a <mask>", 7]}, (ValueError, TypeError), "position 1 is no string, but 7"),
    ],
)
@pytest.mark.parametrize("way", ["whole_targets", "joint", "score"])
def test_faults_are_named_before_any_work(way, options, error, message):
    _, fast = pipelines()
    fast.model.base_model.register_forward_pre_hook(lambda *_: pytest.fail("The model ran."))
    texts, words = options.get("texts", TEXTS[:2]), options.get("targets", ["cat"])
    with pytest.raises(error, match=message):
        fast.score(texts, words) if way == "score" else fast(texts, targets=words, **{way: True})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fast: fast(TEXTS, whole_targets=True), "needs `targets`"),
        (lambda fast: fast(TEXTS, targets="cat", length_normalize=True), "needs `whole_targets=True`"),
        (lambda fast: fast(TEXTS, num_beams=2), "needs `joint=True`"),
        (lambda fast: fast(TEXTS, joint="yes"), "`joint`.*True or False"),
        (lambda fast: fast(TEXTS, joint=True, top_k=0), "`top_k`.*above 0"),
        (lambda fast: fast.score(TEXTS, "cat", normalize=True), "`normalize`"),
        (lambda fast: fast.score([*TEXTS, "<mask> <mask>"], "cat"), "position 4 has 2"),
        (lambda fast: list(fast(iter(TEXTS), targets=[["cat"]])), "has 1 for [24] texts"),
        (lambda fast: list(fast(iter(TEXTS), targets=[["cat"]] * 5)), "has 5 for 4 texts"),
    ],
)
def test_calls_that_make_no_sense_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call(pipelines()[1])


@pytest.mark.checkpoint
def test_roberta_scores_the_word_that_was_meant():
    fast = pipeline("fill-mask", model="FacebookAI/roberta-base", pipeline_class=FastFillMaskPipeline)
    text, words = "She poured a cup of <mask>.", ["green paint", "green tea", "tea"]
    answer = fast(text, targets=words, whole_targets=True)
    assert [one["sequence"] for one in answer] == [f"She poured a cup of {word}." for word in reversed(words)]
    assert answer[0]["score"] == pytest.approx(0.40, abs=0.01)
    *left, paris, end = fast.tokenizer.encode("Capital of France:\nParis")
    score = fast.score("Capital of France:\n<mask>", "Paris").item()
    assert score == pytest.approx(chained(fast, left, [paris], [end]), abs=1e-4)
    torch.testing.assert_close(fast.score(text, words), expected_scores(fast, [text], words), atol=1e-4, rtol=0)
