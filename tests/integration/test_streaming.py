import functools
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_fastgen import stream
from hf_fastgen.integration import plugin
from tests.support.compare import fast, rows_fed
from tests.support.models import inputs_for, tiny_model
from tests.support.scripted import scripted
from tests.support.tokenizers import FAMILIES, tokenizer_of

texts = st.lists(st.sampled_from(["a", "b", "ab", " ", " the", "é", "世", "<mask>"]), min_size=1, max_size=6).map(
    "".join
)
shared_tokenizer = functools.cache(tokenizer_of)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@given(st.lists(texts, min_size=1, max_size=3), st.lists(texts, max_size=2), st.sampled_from(["all", "generated"]))
def test_pieces_add_up_to_texts(family, continuations, stop_strings, scope):
    model, options = scripted(shared_tokenizer(family), "the a", continuations)
    options.update(stop_strings=[*stop_strings, "ba"], stop_scope=scope)
    joined = [""] * len(continuations)
    for row, piece in stream(model, **options):
        assert piece
        joined[row] += piece
    assert joined == fast(model, **options).texts
    assert not any("ba" in text for text in joined)


def test_holds_back_half_a_character_and_what_may_become_a_stop_string(device):
    model, options = scripted(tokenizer_of("byte_level"), "Q:", ["q🙂xyqxyzq", "qx"], device)
    pieces = list(stream(model, **options, stop_strings="xyz"))
    assert pieces == [(0, "q"), (1, "q"), (1, "x"), (0, "🙂"), (0, "xyq")]
    assert not plugin.is_attached()


def test_an_error_reaches_the_reader_after_the_text_before_it():
    model, options = scripted(tokenizer_of("byte_level"), "Q", ["xyz"])
    options["logits_processor"].append(lambda ids, scores: scores if ids.shape[1] < 3 else 1 / 0)
    pieces = stream(model, **options)
    assert [next(pieces), next(pieces)] == [(0, "x"), (0, "y")]
    with pytest.raises(ZeroDivisionError):
        next(pieces)


def test_closing_stops_the_generation():
    model, options = scripted(tokenizer_of("byte_level"), "Q", ["x" * 60])
    threads = threading.active_count()
    with rows_fed(model) as steps:
        pieces = stream(model, **options)
        next(pieces)
        pieces.close()
    assert len(steps) < 12 and threading.active_count() == threads


def test_keeps_the_readers_autocast():
    model, options = scripted(tokenizer_of("byte_level"), "Q", ["x"])
    dtypes = []
    model.register_forward_hook(lambda module, args, output: dtypes.append(output.logits.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        assert list(stream(model, **options)) == [(0, "x")]
    assert set(dtypes) == {torch.bfloat16}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "`stream`.*beam search"),
        ({"fastgen": False}, "`stream`.*False"),
        ({"tokenizer": None}, "tokenizer="),
    ],
)
def test_conflicts(options, message):
    model = tiny_model("gpt2")
    with pytest.raises(ValueError, match=message):
        list(stream(model, **inputs_for(model), **{"tokenizer": tokenizer_of("byte_level"), **options}))
