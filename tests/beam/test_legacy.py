import importlib
import random

import pytest
import torch
import transformers

from hf_fastgen.engine.beam.legacy import BeamSearchScorer
from tests.beam.reference import group_search


def random_search(kind, seed):
    draw = random.Random(seed)
    table = torch.randn(12, 16, 16, 16, generator=torch.Generator().manual_seed(seed)).mul(2).log_softmax(3)
    groups, inputs = draw.randint(1, 3), draw.randint(1, 3)
    beams = groups * draw.randint(1 + (groups == 1), 3)
    rules = draw.choice([1.0, 0.0, 2.0, -1.0]), draw.choice([True, False, "never"])
    scorer = kind(inputs, beams, "cpu", *rules, draw.randint(1, beams), groups, max_length=12)
    prompts, eos = torch.arange(2 * inputs).view(-1, 2) + 4, draw.choice([[1], [2, 1, 3], None])
    return group_search(scorer, lambda ids: table[len(ids), ids[-2], ids[-1]], prompts, 12, eos, 0, 0.7, seed % 2)


@pytest.mark.skipif(not transformers.__version__.startswith("4."), reason="transformers 5 has no such class")
def test_equals_the_class_of_transformers_4():
    stock = importlib.import_module("transformers.generation.beam_search").BeamSearchScorer
    for seed in range(150):
        (result, trace), (expected, expected_trace) = random_search(BeamSearchScorer, seed), random_search(stock, seed)
        torch.testing.assert_close([result, *trace], [dict(expected), *expected_trace], msg=f"seed {seed}: {{}}".format)


def test_a_search_by_hand():
    scorer, ids = BeamSearchScorer(1, 2, "cpu", num_beam_hyps_to_keep=2), torch.tensor([[7], [7]])
    scores, tokens = torch.tensor([[-1.0, -2, -3, -4]]), torch.tensor([[4, 1, 5, 6]])
    step = scorer.process(ids, scores, tokens, torch.zeros_like(tokens), 0, 1, decoder_prompt_len=1)
    assert step["next_beam_tokens"].tolist() == [4, 5] and not scorer.is_done
    result = scorer.finalize(torch.tensor([[7, 4], [7, 5]]), *step.values(), 9, 0, 1, decoder_prompt_len=1)
    assert result["sequences"].tolist() == [[7, 4, 1], [7, 1, 0]] and result["sequence_scores"].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 1}, "`num_beams` is 1"),
        ({"num_beam_groups": 3}, r"multiple of `num_beam_groups` \(3\)"),
        ({"num_beam_hyps_to_keep": 5}, r"`num_beam_hyps_to_keep` \(5\)"),
        ({"do_early_stopping": "never"}, "needs `max_length`"),
        ({"batch_size": 0}, "`batch_size`"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        BeamSearchScorer(**{"batch_size": 1, "num_beams": 4, "device": "cpu", **options})
