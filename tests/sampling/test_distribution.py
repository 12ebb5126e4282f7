import pytest
import torch
from scipy.stats import chisquare

from hf_fastgen.controls.sampling import sampler as chooser
from hf_fastgen.controls.sampling.draw import draw, draw_among
from tests.support.cases import pairwise
from tests.support.compare import EVERYTHING, assert_close, fast
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to

SAMPLES = 6000


def fits(tokens, probabilities):
    """A goodness-of-fit test. Rare tokens are pooled, and one of probability 0 fails outright."""
    counts = tokens.cpu().bincount(minlength=len(probabilities)).double()
    expected = probabilities.cpu().double() / probabilities.cpu().double().sum() * len(tokens)
    if counts[expected == 0].any():
        return False
    is_common = expected >= 10
    observed, expected = (torch.cat([row[is_common], row[~is_common].sum()[None]]) for row in (counts, expected))
    # With a single possible token the test has no degree of freedom.
    return expected.count_nonzero() == 1 or chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pairwise
@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize(
    ("options", "wrong"),
    [
        ({"top_k": 8}, {"top_k": 9}),
        ({"top_k": 20, "top_p": 0.8, "temperature": 1.5, "repetition_penalty": 1.4}, {"top_p": 0.85}),
        ({"top_k": 0, "top_p": 0.6}, {"top_p": 0.65}),
        ({"top_k": 0, "temperature": 0.7}, {"temperature": 0.8}),
        ({"top_k": 30, "min_p": 0.4}, {"min_p": 0.2}),
        ({"top_k": 30, "typical_p": 0.5, "epsilon_cutoff": 0.001, "eta_cutoff": 0.001}, {"typical_p": 0.6}),
    ],
    ids=str,
)
def test_draws_follow_stocks_probabilities(device, options, wrong, seed):
    model = tiny_model("gpt2", device, vocab_size=700)
    options = {**inputs_for(model, (5,)), **options, "do_sample": True, "max_new_tokens": 1}
    with calls_to(chooser, "draw_among") as narrowed:
        tokens = fast(model, **options, num_return_sequences=SAMPLES, seed=seed)[:, -1]
    assert bool(narrowed) == bool(options["top_k"])
    exact, other = (model.generate(**{**options, **change}, **EVERYTHING).scores[0] for change in ({}, wrong))
    assert fits(tokens, exact[0].softmax(0)) and not fits(tokens, other[0].softmax(0))
    assert_close(fast(model, **options, **EVERYTHING).scores[0], exact)


def test_seeded_steps_are_independent(device):
    model = tiny_model("gpt2", device)

    def four_tokens(input_ids, scores):
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.arange(4, 8, device=device), 0)

    options = dict(do_sample=True, num_return_sequences=20, max_new_tokens=300, logits_processor=[four_tokens], seed=0)
    tokens = fast(model, **inputs_for(model, (2,)), **options)[:, 2:] - 4
    for later, earlier in (
        (tokens[:, 1:], tokens[:, :-1]),
        (tokens[:, 128:], tokens[:, :-128]),
        (tokens[1:], tokens[:-1]),
    ):
        assert fits((4 * later + earlier).flatten(), torch.ones(16))


def test_ties_at_the_top_k_cut_are_kept():
    model = tiny_model("gpt2")

    def tied(input_ids, scores):
        return torch.zeros_like(scores).index_fill(1, torch.arange(10, 16), 1)

    options = dict(do_sample=True, top_k=3, num_return_sequences=200, max_new_tokens=1, logits_processor=[tied])
    assert set(fast(model, **inputs_for(model, (2,)), **options)[:, -1].tolist()) == set(range(10, 16))


def test_a_token_of_probability_zero_is_never_drawn(device):
    probabilities = torch.rand(2000, 1000, device=device) * (torch.rand(2000, 1000, device=device) < 0.01)
    probabilities[:, 500] = 1e-30
    uniforms = torch.tensor([0, 1 - 2**-24, 1, 0.5], device=device)[torch.randint(4, (2000, 2))]
    assert (probabilities.gather(1, draw(probabilities, uniforms)) > 0).all()
    every_token = torch.arange(1000, device=device).expand(2000, -1)
    assert (probabilities.gather(1, draw_among(probabilities, every_token, uniforms)) > 0).all()


def test_narrow_and_wide_draws_agree():
    tokens = torch.rand(500, 3000).topk(40).indices.sort().values
    probabilities, uniforms = torch.randint(9, (500, 40)).float(), torch.rand(500, 2)
    wide = torch.zeros(500, 3000).scatter(1, tokens, probabilities)
    assert torch.equal(tokens.gather(1, draw_among(probabilities, tokens, uniforms)), draw(wide, uniforms))
