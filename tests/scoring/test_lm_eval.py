"""`hf-fastgen` against lm-eval's `hf`, on tiny models."""

import pytest

import hf_fastgen
from hf_fastgen.api import patches
from hf_fastgen.planning.report import observe
from tests.scoring.test_pairs import with_bos
from tests.support.models import tiny_model
from tests.support.tokenizers import tokenizer_of

pytest.importorskip("lm_eval")
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model

from hf_fastgen.lm_eval import FastHFLM

CONTEXTS = ["", "the cat sat on the mat and the", "the cat sat on the mat and the ", "Q: café\n\n", "<mask>stop", "ab"]
PAIRS = [(context, ending) for context in CONTEXTS for ending in (" dog ran", " end", "ab banana 世界")]


def requests(kind, arguments):
    return [Instance(kind, {}, one, index) for index, one in enumerate(arguments)]


def both(family, tokenizer, **options):
    model = tiny_model(family, vocab_size=320)
    assert get_model("hf-fastgen") is FastHFLM
    return [get_model(name)(model, tokenizer=tokenizer, batch_size=4, **options) for name in ("hf", "hf-fastgen")]


def has_token_across(tokenizer, context, ending):
    before = tokenizer.encode(context.rstrip())
    return tokenizer.encode(context + ending)[: len(before)] != before


def assert_same(found, expected):
    assert [flag for _, flag in found] == [flag for _, flag in expected]
    assert [value for value, _ in found] == pytest.approx([value for value, _ in expected], abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("has_bos", [False, True])
@pytest.mark.parametrize("vocabulary", ["byte_level", "byte_fallback"])
def test_score_splits_texts_as_lm_eval_does_unless_that_loses_text(family, has_bos, vocabulary):
    tokenizer = (with_bos if has_bos else tokenizer_of)(vocabulary)
    # Its cache reads the wrong positions for two requests that cut the same tokens at different places.
    stock, ours = both(family, tokenizer, logits_cache=False)
    expected = stock.loglikelihood(requests("loglikelihood", PAIRS))
    assert_same(ours.loglikelihood(requests("loglikelihood", PAIRS)), expected)
    scores = hf_fastgen.score(stock.model, *zip(*PAIRS, strict=True), tokenizer)
    found = list(zip(scores.logprobs.tolist(), scores.is_greedy.tolist(), strict=True))
    kept = [index for index, pair in enumerate(PAIRS) if family == "t5" or not has_token_across(tokenizer, *pair)]
    assert len(kept) >= len(PAIRS) - 2
    assert_same([found[index] for index in kept], [expected[index] for index in kept])


@pytest.mark.parametrize(("family", "is_ours"), [("gpt2", True), ("t5", True), ("bart", True), ("mbart", False)])
def test_every_kind_of_request_with_truncation(family, is_ours):
    stock, ours = both(family, tokenizer_of("byte_level"), max_length=12)
    asked, texts = requests("loglikelihood", PAIRS), requests("loglikelihood_rolling", [(" the dog ran" * 9,), ("a",)])
    with observe((reports := []).append):
        assert_same(ours.loglikelihood(asked), stock.loglikelihood(asked))
    assert [bool(report.tokens_fed) for report in reports] == [is_ours]
    assert ours.loglikelihood_rolling(texts) == pytest.approx(stock.loglikelihood_rolling(texts), abs=1e-3)
    prompts = requests("generate_until", [(text, {"until": ["."], "max_gen_toks": 4}) for text in CONTEXTS[1:3]])
    with observe((reports := []).append):
        assert ours.generate_until(prompts) == stock.generate_until(prompts)
    assert [bool(report.tokens_fed) for report in reports] == [True] and not patches.is_attached()


def test_a_hook_sees_the_batches_of_hf(caplog):
    (stock, ours), seen = both("llama", tokenizer_of("byte_level")), []
    stock.model.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].tolist()))
    asked = requests("loglikelihood", PAIRS)
    assert ours.loglikelihood(asked) == stock.loglikelihood(asked)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :] and "has a forward hook" in caplog.text


def test_answers_reach_lm_evals_cache(monkeypatch):
    (_, ours), stored = both("llama", tokenizer_of("byte_level")), []
    monkeypatch.setattr(ours.cache_hook, "add_partial", lambda _, *entry: stored.append(entry))
    answers = ours.loglikelihood(requests("loglikelihood", PAIRS))
    assert stored == list(zip(PAIRS, answers, strict=True))
