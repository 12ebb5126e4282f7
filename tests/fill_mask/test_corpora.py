import io
import sys
import tracemalloc
from collections import deque

import pytest
import torch
from transformers import FillMaskPipeline, pipeline
from transformers.pipelines.pt_utils import KeyDataset
from transformers.utils import logging

from hf_fastgen import FastFillMaskPipeline
from hf_fastgen.tasks.fill_mask.reader import Reader
from tests.fill_mask.test_pipeline import TEXTS, assert_same, pipelines
from tests.support.spies import calls_to

WORDS = ["the", "cat", "sat", "on", "the", "mat", "and", "the", "dog", "ran", "to", "the", "end"] * 4


def long_text(*places):
    return " ".join("<mask>" if place in places else word for place, word in enumerate(WORDS))


@pytest.mark.parametrize(("model_type", "size"), [("bert", 15), ("roberta", 14), ("distilbert", 15), ("convbert", 15)])
@pytest.mark.parametrize("place", [0, 20, 51])
def test_a_long_text_is_cut_around_its_mask(device, logged_warnings, model_type, size, place):
    stock, fast = pipelines(model_type, device, max_position_embeddings=15, embedding_size=32)
    fast.tokenizer.model_max_length = size
    logged_warnings.clear()
    text, start = long_text(place), min(max((2 * place + 1 - size) // 2, 0), len(WORDS) - size)
    first, _ = fast([text, text], targets=["cat", "dog"])
    assert len(logged_warnings) == 1 and f"has 52 tokens, but the model takes {size}" in logged_warnings[0]
    expected = stock(" ".join(text.split()[start : start + size]), targets=["cat", "dog"])
    assert_same(first, [{**one, "sequence": text.replace("<mask>", one["token_str"])} for one in expected])


def test_masks_far_apart_get_a_window_each():
    _, fast = pipelines(max_position_embeddings=15)
    text = long_text(3, 45)
    for answer, place in zip(fast(text, top_k=1), (3, 45), strict=True):
        assert answer[0]["score"] == pytest.approx(fast(long_text(place), top_k=1)[0]["score"], abs=1e-5)
    (joint,) = fast(text, targets="the dog", whole_targets=True, joint=True)
    assert joint["sequence"] == text.replace("<mask>", "the dog")
    with pytest.raises(ValueError, match="16 tokens does not fit the model's 15"):
        fast.score(long_text(3), "cat " * 16)


def test_a_model_without_a_table_of_positions_sees_all_as_in_stock():
    stock, fast = pipelines("deberta-v2", max_position_embeddings=15, position_biased_input=False)
    assert_same(fast(long_text(20)), stock(long_text(20)))


@pytest.mark.checkpoint
def test_a_window_keeps_the_framing_tokens():
    fast = pipeline("fill-mask", "distilbert/distilbert-base-uncased", pipeline_class=FastFillMaskPipeline)
    seen = []
    fast.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.extend(ids[0].tolist()))
    text = "it rained all day. " * 200 + "paris is the [MASK] of france. " + "we went home. " * 200
    (answer,) = fast(text, top_k=1)
    assert answer["sequence"] == text.replace("[MASK]", "capital").strip()
    assert [(len(ids), ids[0], ids[-1]) for ids in seen] == [(512, 101, 102)]


def test_a_column_is_lazy_and_batched():
    datasets = pytest.importorskip("datasets")
    stock, fast = pipelines()
    corpus, expected = datasets.Dataset.from_dict({"text": TEXTS * 60}), stock(TEXTS) * 60
    with calls_to(FillMaskPipeline, "preprocess") as read:
        answers = fast(corpus["text"])
        assert len(answers) == 300 and next(iter(answers)) and len(read) == 128
    assert_same(list(answers), expected)
    assert_same([answers[-1], *answers[3:6]], [expected[-1], *expected[3:6]])
    assert_same(list(fast(KeyDataset(corpus, "text"))), expected)
    with calls_to(type(fast.model.base_model), "forward") as passes:
        list(answers)
    assert len(passes) < 15
    single = corpus.filter(lambda row: row["text"].count("<mask>") == 1)["text"]
    torch.testing.assert_close(fast.score(single, "cat"), fast.score(list(single), "cat"))


def test_dataset_map_finds_its_cache(tmp_path):
    datasets = pytest.importorskip("datasets")
    stock, fast = pipelines()
    texts = [TEXTS[0], TEXTS[1], TEXTS[3]]
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(tmp_path)

    def mapped(words):
        def fill(batch):
            return {"best": [one[0]["token_str"] for one in fast(batch["text"], targets=words, squeeze=False)]}

        with calls_to(Reader, "run") as runs:
            best = datasets.load_from_disk(tmp_path).map(fill, batched=True, batch_size=2)["best"]
        return list(best), len(runs)

    expected = [one[0]["token_str"] for one in stock(texts, targets=["cat", "dog"])]
    assert [mapped(["cat", "dog"]), mapped(["cat", "dog"])] == [(expected, 2), (expected, 0)]
    assert mapped(["mat"]) == (["mat"] * 3, 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["generator", "dataset"])
def test_memory_stays_flat_as_the_corpus_grows(kind):
    _, fast = pipelines()

    def peak(count):
        rows = [{"text": TEXTS[1]}] * count
        inputs = KeyDataset(rows, "text") if kind == "dataset" else (row["text"] for row in rows)
        tracemalloc.start()
        deque(fast(inputs, batch_size=32, top_k=1), maxlen=0)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(256)
    # Python's free lists fill up at first. Keeping a text or an answer would take 500 bytes or more.
    assert peak(2560) - peak(256) < 100 * 2304


@pytest.mark.parametrize(
    ("count", "is_terminal", "is_on", "is_shown"),
    [(100, True, True, True), (99, True, True, False), (100, False, True, False), (100, True, False, False)],
)
def test_progress_bar(monkeypatch, count, is_terminal, is_on, is_shown):
    _, fast = pipelines()
    screen = type("Screen", (io.StringIO,), {"isatty": lambda _: is_terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(logging, "_tqdm_active", is_on)
    fast(TEXTS[:1] * count)
    assert (f"/{count}" in screen.getvalue()) == is_shown


def test_a_tuple_is_a_list():
    stock, fast = pipelines()
    assert_same(fast(tuple(TEXTS)), stock(TEXTS))
