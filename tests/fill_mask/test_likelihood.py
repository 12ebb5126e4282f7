import pytest
import torch
from datasets import Dataset
from tokenizers.processors import TemplateProcessing
from transformers import pipeline

from hf_fastgen import FastFillMaskPipeline
from tests.fill_mask import reference
from tests.fill_mask.test_pipeline import pipelines
from tests.support.spies import fed_to
from tests.support.tokenizers import tokenizer_of

TEXTS = ["the cat sat", "bananas stopping, dogs ran to the ends", "a", "the cat " * 70]


@pytest.mark.parametrize("family", ["wordpiece", "byte_level", "sentencepiece"])
@pytest.mark.parametrize("method", ["word-l2r", "original"])
def test_equals_one_pass_for_each_token(device, family, method):
    _, fast = pipelines(device=device, family=family)
    fast.tokenizer.backend_tokenizer.post_processor = TemplateProcessing("</s> $A </s>", special_tokens=[("</s>", 1)])
    texts = TEXTS if family == "wordpiece" else TEXTS[:3]
    scores = fast.pseudo_log_likelihood(texts, method)
    assert scores.dtype == torch.float32 and scores.is_cpu
    assert scores.tolist() == pytest.approx(
        [reference.pseudo_log_likelihood(fast, text, method) for text in texts], abs=1e-3
    )


def test_the_methods_differ_on_words_of_several_tokens_and_the_head_runs_once_for_each_token():
    _, fast = pipelines()
    with fed_to(fast.model.cls.predictions.transform.dense, lambda states: states.shape[:-1].numel()) as sizes:
        by_words = fast.pseudo_log_likelihood(TEXTS[:2])
    assert sizes == [sum(map(len, fast.tokenizer(TEXTS[:2]).input_ids))]
    assert torch.isclose(by_words, fast.pseudo_log_likelihood(TEXTS[:2], "original")).tolist() == [True, False]


def test_inputs_of_every_kind():
    _, fast = pipelines()
    texts = [*TEXTS[:3], ""]
    expected, table = fast.pseudo_log_likelihood(texts), Dataset.from_dict({"text": texts})
    for inputs in (tuple(texts), iter(texts), table["text"], table):
        torch.testing.assert_close(fast.pseudo_log_likelihood(inputs, batch_size=3), expected)
    torch.testing.assert_close(fast.pseudo_log_likelihood(texts[0]), expected[:1])
    assert expected[-1] == 0 and fast.pseudo_log_likelihood([]).shape == (0,) and fast.pseudo_log_likelihood("") == 0


def test_a_long_text_is_scored_in_windows():
    _, fast = pipelines(max_position_embeddings=5)
    ids = fast.tokenizer("the cat sat on the mat and ran").input_ids
    masked = ([*ids[:place], fast.tokenizer.mask_token_id, *ids[place + 1 :]] for place in range(8))
    windows = zip(masked, [0, 0, 0, 1, 2, 3, 3, 3], strict=True)
    log_probs = [
        reference.log_probs_at(fast, row[start : start + 5], at - start) for at, (row, start) in enumerate(windows)
    ]
    expected = torch.stack(log_probs)[range(8), ids].sum()
    torch.testing.assert_close(fast.pseudo_log_likelihood("the cat sat on the mat and ran")[0], expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["the cat", "l2r"], "`method`.*'l2r'"),
        ([["the cat", None]], "position 1 is no string"),
        ([["the cat", "the <mask>"]], "position 1 has a <mask>"),
        ([5], "`texts`.*5"),
    ],
)
def test_bad_input_is_named_before_any_work(arguments, message):
    _, fast = pipelines()
    with fed_to(fast.model.get_input_embeddings()) as passes, pytest.raises((TypeError, ValueError), match=message):
        fast.pseudo_log_likelihood(*arguments)
    assert not passes


def test_a_slow_tokenizer_marks_no_words():
    _, fast = pipelines(vocab_size=300)
    fast.tokenizer = tokenizer_of("byt5")
    fast.tokenizer.add_special_tokens({"mask_token": "<mask>"})
    assert fast.pseudo_log_likelihood("ab", "original") < 0
    with pytest.raises(ValueError, match='ByT5Tokenizer.*`method="original"`'):
        fast.pseudo_log_likelihood("ab")


@pytest.mark.checkpoint
def test_a_real_model():
    fast = pipeline("fill-mask", "distilbert/distilbert-base-uncased", pipeline_class=FastFillMaskPipeline)
    texts = ["The traveler lost the souvenir.", "The traveler lose the souvenir."]
    scores = fast.pseudo_log_likelihood(texts).tolist()
    assert scores == pytest.approx(
        [reference.pseudo_log_likelihood(fast, text, "word-l2r") for text in texts], abs=1e-3
    )
    assert scores[0] > scores[1]
