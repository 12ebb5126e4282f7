import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_fastgen
from hf_fastgen.controls.processors.dry import DRYLogitsProcessor
from hf_fastgen.text.token_text import TokenText
from tests.support.compare import EVERYTHING, assert_close, fast
from tests.support.models import inputs_for, tiny_model
from tests.support.tokenizers import tokenizer_of

TOKENIZER = tokenizer_of("byte_level")
TEXT = TokenText(TOKENIZER)
FEW = [0, *TOKENIZER.convert_tokens_to_ids(["a", "b", "ab", ":"])]


def reference(ids, scores, multiplier, base=1.75, allowed=2, breakers=("\n", ":", '"', "*")):
    texts, limit = [b"".join(map(TEXT.__getitem__, ids[:end])) for end in range(len(ids) + 1)], len(ids)
    for end in range(1, len(ids) + 1):
        inside = (texts[end][:stop] for stop in range(len(texts[end - 1]) + 1, len(texts[end]) + 1))
        if any(text.endswith(tuple(map(str.encode, breakers))) for text in inside):
            limit = len(ids) - end
    scores = scores.clone()
    for token in set(ids):
        repeats = [n for n in range(allowed, limit + 1) for at in range(n, len(ids))
                   if ids[at - n : at + 1] == [*ids[-n:], token]]  # fmt: skip
        if repeats and not any(breaker.encode() in TEXT[token] for breaker in breakers):
            scores[token] -= multiplier * base ** (max(repeats) - allowed)
    return scores


@given(
    block=st.lists(st.sampled_from(FEW), min_size=1, max_size=4),
    others=st.lists(st.sampled_from(FEW), max_size=12),
    base=st.sampled_from([1, 1.75]),
    allowed=st.integers(1, 3),
    breakers=st.sampled_from([(), (":",), ("ba",), ("aab", ":", "d>b")]),
)
def test_equals_a_plain_reference(device, either_path, block, others, base, allowed, breakers):
    rows = [block * 2 + others + block, others + block * 3, block * 3 + others]
    scores = torch.randn(3, len(TOKENIZER))
    given = scores.to(device, copy=True)
    result = DRYLogitsProcessor(0.8, TOKENIZER, base, allowed, breakers)(torch.tensor(rows, device=device), given)
    expected = [reference(ids, row, 0.8, base, allowed, breakers) for ids, row in zip(rows, scores, strict=True)]
    assert_close(result.cpu(), torch.stack(expected))
    assert torch.equal(given.cpu(), scores)


def test_the_worked_example_of_three_repeats():
    a, b, c, y = range(4)
    ids = torch.tensor([[a, b, c, c, b, c, y, a, b, c]])
    result = DRYLogitsProcessor(1.0, base=2.0, allowed_length=1, sequence_breakers=[])(ids, torch.zeros(1, 4))
    assert result.tolist() == [[0, -1, -4, -2]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_long_repeat_has_a_finite_penalty(either_path, dtype):
    result = DRYLogitsProcessor(2.0, TOKENIZER)(torch.full((1, 900), FEW[1]), torch.zeros(1, 300, dtype=dtype))
    assert result.isfinite().all() and result[0, FEW[1]] < -1e4 and result.count_nonzero() == 1


@pytest.mark.parametrize("level", [True, "processors"])
@pytest.mark.parametrize("scope", ["all", "generated"])
def test_a_call_passes_over_padding_and_follows_the_scope(either_path, level, scope):
    model = tiny_model("gpt2", vocab_size=len(TOKENIZER))
    inputs, bias = inputs_for(model, (9, 2)), [[[token], 30.0] for token in FEW[:3]]
    inputs["input_ids"][0, -4:] = torch.tensor(FEW[1:3] * 2)
    options = dict(dry_multiplier=0.8, sequence_bias=bias, max_new_tokens=12, tokenizer=TOKENIZER, **EVERYTHING)
    with hf_fastgen.install(level):
        output = model.generate(**inputs, **options, repetition_scope=scope)
    for row, padding in enumerate((0, 7) if scope == "all" else (9, 9)):
        for step, (scores, logits) in enumerate(zip(output.scores, output.logits, strict=True)):
            biased = logits[row].index_add(0, torch.tensor(FEW[:3]), torch.full((3,), 30.0))
            assert_close(scores[row], reference(output.sequences[row, padding : 9 + step].tolist(), biased, 0.8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`dry_multiplier`.*Pass `tokenizer=`"),
        ({"dry_base": 0.5}, "`dry_base` has to be"),
        ({"dry_allowed_length": 257}, "`dry_allowed_length` has to be"),
        ({"dry_sequence_breakers": [3]}, "entry of `dry_sequence_breakers`"),
        ({"dry_sequence_breakers": ["a" * 1001]}, "`dry_sequence_breakers`.*limit"),
    ],
)
def test_a_bad_value_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fast(tiny_model("gpt2"), input_ids=torch.tensor([[5]]), dry_multiplier=0.8, **options)
