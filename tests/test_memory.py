"""With a large vocabulary, the logits bound a batch."""

import contextlib

import pytest
from transformers import pipeline

import hf_fastgen
from hf_fastgen.batch.generation import Generation
from hf_fastgen.planning.model import facts
from tests.batch.helpers import answers
from tests.fill_mask.test_pipeline import assert_same, pipelines
from tests.support.models import tiny_model
from tests.support.spies import fed_to, list_batches
from tests.support.tokenizers import tokenizer_of

SIZE, ROWS = 320, 8
TEXTS = [f"{number} the cat" for number in range(20)]


@pytest.fixture(autouse=True)
def few_logits(monkeypatch):
    monkeypatch.setattr(facts, "_LEAST_LOGITS", ROWS * SIZE)
    monkeypatch.setattr(facts, "_MOST_LOGITS", ROWS * SIZE)


@contextlib.contextmanager
def bounded_logits(model):
    """The head gets several rows at once, but no more than the bound."""
    with fed_to(model.get_output_embeddings()) as inputs:
        yield
    rows = [states.shape[:-1].numel() for states in inputs if states.is_floating_point()]  # a tied embedding gets ids
    assert ROWS / 2 <= max(rows) <= ROWS


def test_the_bound_grows_with_the_weights(monkeypatch):
    monkeypatch.undo()
    small, large = tiny_model("llama"), tiny_model("llama")
    large.lm_head.weight.data = large.lm_head.weight.data[0, :1].expand(2**26)
    assert facts.ModelFacts(small).most_logits == 2**22
    assert facts.ModelFacts(large).most_logits == pytest.approx(2**23, rel=0.01)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 4}, {"do_sample": True, "top_k": 1, "num_return_sequences": 2}], ids=str
)
def test_a_pipelines_list(options):
    model, options = tiny_model("llama", vocab_size=SIZE), {"max_new_tokens": 2, "do_sample": False, **options}
    generator = pipeline("text-generation", model, tokenizer=tokenizer_of("byte_level"), device="cpu")
    expected = generator(TEXTS, **options)
    with hf_fastgen.install(), bounded_logits(model):
        assert generator(TEXTS, **options) == expected


def test_the_batch_runner():
    model = tiny_model("llama", vocab_size=SIZE)
    task = Generation(model, tokenizer_of("byte_level"), "tiny", {"max_tokens": 2})
    with list_batches() as batches:  # the model runs in another thread, where `fed_to` sees nothing
        assert all(result.body for result in answers(task, [{"prompt": text} for text in TEXTS]))
    assert list(map(len, batches)) == [8, 8, 4]


def test_score():
    model = tiny_model("llama", vocab_size=SIZE)
    with bounded_logits(model):
        hf_fastgen.score(model, TEXTS, [" sat on"] * len(TEXTS), tokenizer_of("byte_level"))


@pytest.mark.parametrize(
    ("model_type", "overrides"), [("bert", {}), ("bart", {"decoder_layers": 1, "decoder_attention_heads": 4})], ids=str
)
def test_fill_mask(model_type, overrides):
    """BART's head cannot run apart, so each of its tokens gets logits."""
    (stock, fast), texts = pipelines(model_type, vocab_size=SIZE, **overrides), ["<mask> cat <mask>"] * 20
    expected = stock(texts)
    with bounded_logits(fast.model):
        assert_same(fast(texts), expected)
