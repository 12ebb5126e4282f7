import itertools
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from hf_fastgen import FastBeamScorer, PrefixMerger
from hf_fastgen.engine.beam import merging
from tests.support.device_checks import DTYPES, FAKE, runs_on_mps, watching
from tests.support.tokenizers import FAMILIES, tokenizer_of
from tests.test_docs import examples

EOS = 0


def search(scorer, table, prefixes, starts=None):
    """The model is a table of log-probabilities: position, last token, next token."""
    state = scorer.start(prefixes, starts)
    while not scorer.done(state):
        previous, state = state, scorer.step(state, table[state.length][state.tokens])
        grown = previous.live_sequences.take_along_dim(state.parents[:, :, None], 1)[:, :, : previous.length]
        assert torch.equal(state.live_sequences[:, :, : state.length], torch.cat([grown, state.tokens[:, :, None]], 2))
    return scorer.finish(state)


def every_hypothesis(table, prefix, max_length):
    for length in range(1, max_length - len(prefix) + 1):
        for tokens in itertools.product(range(3), repeat=length):
            if EOS not in tokens[:-1] and (tokens[-1] == EOS or len(prefix) + length == max_length):
                row = [*prefix, *tokens]
                yield (
                    tokens,
                    sum(table[place, row[place - 1], row[place]].item() for place in range(len(prefix), len(row))),
                )


@given(
    st.integers(0, 999),
    st.sampled_from([-1.0, 0.0, 0.7, 2.0]),
    st.sampled_from(["hf", "t5"]),
    st.sampled_from(["top_k", "all"]),
)
def test_equals_exhaustive_search_with_unequal_prefixes(device, seed, alpha, brevity, finish):
    table = torch.randn(5, 3, 3, generator=torch.Generator().manual_seed(seed)).log_softmax(2).to(device)
    options = dict(length_penalty=alpha, brevity_penalty=brevity, beam_finish=finish, early_stopping="never")
    prefixes, starts = [[1, 9, 9], [2, EOS, 1], [1, 2, 9]], [1, 3, 2]
    result = search(FastBeamScorer(32, 5, EOS, **options), table, torch.tensor(prefixes, device=device), starts)
    for row, start in enumerate(starts):
        expected = {
            tokens: total / (len(tokens) if brevity == "hf" else (5 + len(tokens)) / 6) ** alpha
            for tokens, total in every_hypothesis(table, prefixes[row][:start], 5)
        }
        beams = zip(
            *(part[row].tolist() for part in (result.sequences, result.generated_lengths, result.scores)), strict=True
        )
        found = {tuple(ids[start : start + length]): score for ids, length, score in beams if score > -math.inf}
        assert found == pytest.approx(expected, abs=1e-4)
        assert list(found.values()) == sorted(found.values(), reverse=True)
        assert (result.sequences[row, :, :start].cpu() == torch.tensor(prefixes[row][:start])).all()


@pytest.mark.parametrize(("finish", "best"), [("top_k", [1, 1, 1]), ("all", [1, EOS, -1])])
def test_beam_finish(finish, best):
    # EOS ranks second at the first step, and nothing later is as likely.
    table = torch.tensor([[0.3, 0.4, 0.15, 0.15], [0.2, 0.4, 0.2, 0.2]]).log()[[0, 0, 1], None].expand(3, 4, 4)
    result = search(FastBeamScorer(1, 3, EOS, length_penalty=0, beam_finish=finish), table, torch.tensor([[1]]))
    assert result.sequences[0, 0].tolist() == best


def test_the_manuals_override_counts_a_forced_prefix():
    names = {"FastBeamScorer": FastBeamScorer}
    exec(
        next(code for code in examples(Path(__file__).parents[2] / "docs/beam-search.md") if "CountsPrefix" in code),
        names,
    )
    table, prefixes, starts = torch.randn(5, 3, 3).log_softmax(2), [[1, 9, 9], [2, 1, 1]], [1, 3]
    scorer = names["CountsPrefix"](32, 5, EOS, brevity_penalty="t5", early_stopping="never")
    for prefix, start, scores in zip(
        prefixes, starts, search(scorer, table, torch.tensor(prefixes), starts).scores, strict=True
    ):
        found = every_hypothesis(table, prefix[:start], 5)
        expected = sorted((total / ((5 + start - 1 + len(tokens)) / 6) for tokens, total in found), reverse=True)
        assert scores[: len(expected)].tolist() == pytest.approx(expected, abs=1e-4)


def test_a_ban_is_judged_against_the_best_candidate():
    scorer = FastBeamScorer(3, 5)
    log_probs = torch.tensor([[-1, -2, -2e9], [-4e9, -4.5e9, -6e9]]).repeat_interleave(3, 0)
    state = scorer.step(scorer.start(torch.ones(2, 1).long()), log_probs)
    assert state.live_scores.isfinite().tolist() == [[True, True, False]] * 2


class SameHalf(PrefixMerger):
    def initial_state(self, sequences):
        return sequences.new_zeros(sequences.shape[:2])

    def update(self, state, tokens):
        return tokens // 2

    def equivalent(self, state):
        return state[:, :, None] == state[:, None]


def test_equivalent_beams_merge_into_the_best_and_their_probabilities_add(device):
    log_probs = torch.tensor([[0.4, 0.3, 0.2, 0.1]], device=device).log()
    halves = SameHalf().equivalent(torch.tensor([[0, 0, 1, 1]], device=device))
    assert merging.merged(log_probs, log_probs, halves).exp()[0].tolist() == pytest.approx([0.7, 0, 0.3, 0])
    scorer = FastBeamScorer(4, 9, beam_merge=SameHalf())
    state = scorer.step(scorer.start(torch.tensor([[1]], device=device)), log_probs.expand(4, 4))
    assert state.live_scores.exp()[0].tolist() == pytest.approx([0.7, 0.3, 0, 0]) and state.tokens[0, :2].tolist() == [
        0,
        2,
    ]


def test_texts_that_finish_at_different_steps_merge_before_the_length_penalty():
    tokenizer = tokenizer_of("sentencepiece")
    a, b, ab = tokenizer.convert_tokens_to_ids(["a", "b", "ab"])
    table = torch.zeros(len(tokenizer), len(tokenizer))
    table[5, a], table[5, ab], table[5, b], table[a, b], table[:, 1] = 0.3, 0.5, 0.2, 1, 1
    table[[5, a], 1] = 0
    scorer = FastBeamScorer(3, 9, 1, beam_merge=merging.TextMerger(tokenizer, torch.device("cpu")))
    result = search(scorer, table.log().expand(9, -1, -1), torch.tensor([[5]]))
    assert result.sequences[0, :, 1:3].tolist() == [[ab, 1], [b, 1], [-1, -1]]
    assert result.scores[0].tolist() == pytest.approx([math.log(0.8) / 2, math.log(0.2) / 2, -math.inf])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("has_text", [True, False], ids=["after text", "after a special token"])
def test_the_text_merger_agrees_with_decoding(family, has_text):
    tokenizer = tokenizer_of(family)
    pieces = [
        0,
        3,
        *(index for token, index in tokenizer.get_vocab().items() if set(token) <= set("ab▁Ġ#") and token != "#"),
    ]
    rows = torch.tensor(sorted(pieces))[torch.randint(len(pieces), (1, 300, 3))]
    merger = merging.TextMerger(tokenizer, torch.device("cpu"))
    prompts = torch.full((1, 300, 1), tokenizer.encode("the")[0] if has_text else EOS)
    state = merger.initial_state(prompts)
    for step in range(3):
        state = merger.update(state, rows[:, :, step])
    texts = tokenizer.batch_decode(torch.cat([prompts, rows], 2)[0], skip_special_tokens=True)
    assert merger.equivalent(state)[0].tolist() == [[one == other for other in texts] for one in texts]


@pytest.mark.parametrize(
    ("prefixes", "starts", "message"),
    [
        (torch.ones(2, 7), None, "7 tokens, but the maximum length is 5"),
        (torch.ones(2, 3), [1, 2, 3], r"each of 2 inputs, but has the shape \[3\]"),
        (torch.ones(2, 3), [1, 4], "Row 1 starts at position 4, but `prefixes` has 3 columns"),
        (torch.ones(3), None, r"shape \[inputs, width\]"),
    ],
)
def test_bad_prefixes(prefixes, starts, message):
    with pytest.raises(ValueError, match=message):
        FastBeamScorer(2, 5).start(prefixes.long(), starts)


def test_log_probs_of_the_wrong_shape():
    scorer = FastBeamScorer(2, 5)
    with pytest.raises(ValueError, match=r"\[3, 9\], but there are 3 inputs with 2 beams"):
        scorer.step(scorer.start(torch.ones(3, 1).long()), torch.zeros(3, 9))


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"beam_finish": "all", "early_stopping": True}], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_is_fit_for_accelerators(options, dtype):
    tokenizer = tokenizer_of("byte_level")
    merging._TABLES.clear()
    with FakeTensorMode(allow_non_fake_inputs=True):
        scorer = FastBeamScorer(3, 9, [1, 2], beam_merge=merging.TextMerger(tokenizer, FAKE), **options)
        state = scorer.start(torch.zeros(2, 3, dtype=torch.long, device=FAKE), [1, 3])
        with watching(FAKE.type) as watch:
            for _ in range(3):
                state = scorer.step(state, torch.zeros(6, 300, dtype=dtype, device=FAKE))
            assert scorer.done(state).device == scorer.finish(state).scores.device == FAKE
    merging._TABLES.clear()
    assert not (watch.reads or watch.float64 or watch.transfers) and all(map(runs_on_mps, watch.ops))
