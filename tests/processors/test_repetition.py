import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_fastgen import FastNoRepeatNGramLogitsProcessor, FastRepetitionPenaltyLogitsProcessor
from tests.processors.compare import assert_equal_to_stock, steps

sizes = st.integers(1, 5)


@given(st.sampled_from([0.5, 1.3]), st.none() | st.integers(0, 10), steps(lengths=st.integers(0, 9)))
def test_repetition_penalty(device, penalty, ignored, step):
    assert_equal_to_stock("RepetitionPenaltyLogitsProcessor", (penalty, ignored), step, device)


@given(sizes, steps())
def test_no_repeated_ngram(device, size, step):
    assert_equal_to_stock("NoRepeatNGramLogitsProcessor", (size,), step, device)


@given(sizes, st.sampled_from([1, 2, 4]).flatmap(lambda inputs: steps(st.just(inputs))), steps(st.just(4)))
def test_no_ngram_of_the_encoder(device, size, source, step):
    assert_equal_to_stock("EncoderNoRepeatNGramLogitsProcessor", (size, source[0].to(device)), step, device)


def test_ids_beyond_the_scores_are_ignored():
    ids, scores = torch.tensor([[9, 2, 9]]), torch.ones(1, 3)
    assert FastRepetitionPenaltyLogitsProcessor(2.0)(ids, scores).tolist() == [[1, 1, 0.5]]
    assert FastNoRepeatNGramLogitsProcessor(1)(ids, scores).tolist() == [[1, 1, -torch.inf]]
