import json

import pytest
import torch
from bench.context import DEFAULT_TEXT
from hypothesis import given
from hypothesis import strategies as st

import hf_fastgen
from hf_fastgen.controls.stopping.loops import LoopCriteria
from tests.support.cases import pairwise
from tests.support.compare import fast
from tests.support.models import tiny_model
from tests.support.tokenizers import tokenizer_of

tokens = st.lists(st.integers(0, 2), max_size=7)


def is_loop(ids, repeats, least, longest):
    for period in range(1, longest + 1):
        span = max(repeats * period, least)
        if span <= len(ids) and all(ids[-span:][place] == ids[-span:][place % period] for place in range(span)):
            return True
    return False


@given(start=tokens, block=tokens, prompt=st.integers(0, 5), repeats=st.integers(2, 4), least=st.integers(1, 9))
def test_equals_a_plain_reference(device, either_path, start, block, prompt, repeats, least):
    ids, criterion = start + block * 5, LoopCriteria(prompt, repeats, least, 5, [True, False])
    for end in range(len(ids) + 1):
        stops = criterion(torch.tensor([ids[:end]] * 2, dtype=torch.long, device=device), None)
        assert stops.tolist() == [is_loop(ids[prompt:end], repeats, least, 5), False]


TEXTS = {
    "table": "| a " * 12 + "|\n" + "|---" * 12 + "|\n" + "".join(f"| {n} " + "| 0 " * 11 + "|\n" for n in range(12)),
    "list": "".join(f"{number}. Buy more milk.\n" for number in range(60)),
    "records": json.dumps([{"id": number, "done": False} for number in range(40)]),
    "prose": DEFAULT_TEXT.read_text(encoding="utf-8")[:2000],
}


@pytest.mark.parametrize("kind", TEXTS)
def test_regular_text_is_no_loop(kind):
    ids, criterion = tokenizer_of("byte_level").encode(TEXTS[kind]), LoopCriteria()
    assert not any(criterion.ends(0, [], ids[:end]) for end in range(len(ids) + 1))
    assert criterion.ends(0, [], ids[:200] * 4)


@pairwise
@pytest.mark.parametrize("more", [{}, {"num_beams": 2}, {"per_row": [{}, {"stop_on_loop": False}]}], ids=str)
def test_a_looping_row_ends_with_its_reason_and_the_prompt_does_not_count(either_path, more):
    model, ids = tiny_model("gpt2"), torch.full((2, 120), 7)
    options = dict(
        input_ids=ids,
        sequence_bias=[[[n], -50.0] for n in range(1, 48) if n != 7],
        max_new_tokens=104,
        stop_on_loop=True,
        length_penalty=0,
        suppress_tokens=[0],
    )
    output = fast(model, **options, **more, return_dict_in_generate=True)
    expected = [("loop", 100), ("length", 104) if "per_row" in more else ("loop", 100)]
    assert list(zip(output.finish_reasons, output.generated_lengths.tolist(), strict=True)) == expected
    with hf_fastgen.install("processors"):
        assert model.generate(**options).shape == (2, 220)
