import copy
import itertools
import random

import pytest
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode

import hf_fastgen
from hf_fastgen import FastBeamScorer, FastGenerationConfig
from hf_fastgen.engine.beam import forced_words
from hf_fastgen.engine.beam.forced_words import ForcedWords
from hf_fastgen.engine.beam.forcing import ForcingScorer
from hf_fastgen.engine.beam.legacy import BeamSearchScorer
from tests.beam.recorded import GROUP_SEEDS, WORD_SEEDS, model_of, random_call, recorded
from tests.beam.reference import group_search, holds
from tests.support.compare import EVERYTHING, assert_close, fast, paths
from tests.support.device_checks import FAKE, runs_on_mps, watching
from tests.support.models import EOS, inputs_for, tiny_model
from tests.support.spies import rows_fed
from tests.support.tokenizers import FAMILIES, tokenizer_of

GROUPS = dict(num_beams=4, num_beam_groups=2, diversity_penalty=1.0)
WORDS = dict(num_beams=4, force_words_ids=[[20, 21], [[22], [23, 24]]])
MODES = pytest.mark.parametrize("mode", [GROUPS, WORDS], ids=["groups", "words"])


def generated(output):
    start = output.sequences.shape[1] - output.beam_indices.shape[1]
    rows = zip(output.sequences.tolist(), output.generated_lengths.tolist(), strict=True)
    return [ids[start : start + length] for ids, length in rows]


@pytest.mark.slow
def test_groups_equal_those_of_transformers_4_55(either_path):
    for seed in GROUP_SEEDS[either_path == "host" :: 2]:
        family, options = random_call(seed, "groups")
        output, expected = fast(model_of(family), **options, **EVERYTHING), recorded()[seed]
        assert output.sequences.tolist() == fast(model_of(family), **options).tolist() == expected["sequences"], seed
        assert output.sequences_scores.tolist() == pytest.approx(expected["scores"], rel=1e-4, abs=1e-4), seed


@pytest.mark.slow
def test_forced_words_score_better_than_in_transformers_4_55():
    gains = []
    for seed in WORD_SEEDS:
        family, options = random_call(seed, "words")
        output, theirs = fast(model_of(family), **options, **EVERYTHING), recorded()[seed]
        assert all(holds(tokens, options["force_words_ids"]) for tokens in generated(output)), seed
        gains += (output.sequences_scores - torch.tensor(theirs["scores"])).tolist()
    assert sum(gain > 1e-3 for gain in gains) > 3 * sum(gain < -1e-3 for gain in gains)


@pytest.mark.parametrize("seed", range(12))
def test_fuzz_of_groups_against_a_plain_loop(seed):
    draw, model = random.Random(seed), model_of("gpt2")
    groups, size, penalty, eos = draw.randint(2, 3), draw.randint(1, 2), draw.choice([0.5, 2]), [1, *range(5, 5 + seed)]
    prompts, beams, pad = torch.tensor([draw.choices(range(20, 48), k=3) for _ in range(2)]), groups * size, seed % 2
    rules = dict(length_penalty=draw.choice([1.0, 0.0, 2.0]), early_stopping=draw.choice([True, False, "never"]))
    scorer = BeamSearchScorer(2, beams, "cpu", *rules.values(), beams, groups, max_length=9)
    log_probs_of = torch.no_grad()(lambda ids: model(ids[None]).logits[0, -1].log_softmax(0))
    expected, _ = group_search(scorer, log_probs_of, prompts, 9, eos, pad, penalty)
    options = dict(num_beams=beams, num_return_sequences=beams, num_beam_groups=groups, diversity_penalty=penalty)
    output = fast(
        model, inputs=prompts, **options, **rules, **EVERYTHING, max_length=9, eos_token_id=eos, pad_token_id=pad
    )
    assert_close(output.sequences_scores, expected["sequence_scores"])
    assert sorted(output.sequences.tolist()) == sorted(expected["sequences"].tolist())


def overlapping_words(draw, tokens):
    def phrase():
        return draw.choices(tokens, k=draw.randint(1, 3))

    return [[phrase() for _ in range(draw.randint(1, 3))] for _ in range(draw.randint(1, 3))]


@pytest.mark.parametrize("seed", range(200, 230))
def test_fuzz_of_forced_words(seed):
    draw, (family, options) = random.Random(seed), random_call(seed, "words")
    words = overlapping_words(draw, [30, 31, 32])
    least = ForcedWords.of(words, None, None).least_tokens + ("forced_eos_token_id" in options)
    options.update(force_words_ids=words, max_new_tokens=least + draw.choice([0, 1, 5]), min_new_tokens=0)
    options.update(num_return_sequences=options["num_beams"], beam_finish=draw.choice(["top_k", "all"]))
    output = fast(model_of(family), **options, **EVERYTHING, output_logprobs="processed")
    hypotheses, is_found = generated(output), output.sequences_scores.isfinite()
    assert [reason != "empty" for reason in output.finish_reasons] == is_found.tolist()
    assert all(holds(tokens, words) for tokens in itertools.compress(hypotheses, is_found))
    assert options["no_repeat_ngram_size"] or is_found[:: options["num_beams"]].all()
    scores = output.logprobs.sum(1) / output.generated_lengths.float() ** options["length_penalty"]
    assert_close(output.sequences_scores[is_found], scores[is_found])
    found = [(row // options["num_beams"], *tokens) for row, tokens in enumerate(hypotheses) if tokens]
    assert len(set(found)) == len(found)


def forcing_scorer(words, *args, **kwargs):
    scorer = ForcingScorer(*args, **kwargs)
    scorer.force(words, reserved=0)
    return scorer


@pytest.mark.parametrize("seed", range(10))
def test_a_wide_search_finds_the_best_hypothesis_with_the_words(seed):
    words = overlapping_words(random.Random(seed), [1, 2])[:1] + [[[3]]]
    table = torch.randn(6, 4, 4, generator=torch.Generator().manual_seed(seed)).log_softmax(2)
    scorer = forcing_scorer(ForcedWords.of(words, None, None), 400, 6, 0, length_penalty=0)
    state = scorer.start(torch.tensor([[1]]))
    while not scorer.done(state):
        state = scorer.step(state, table[state.length][state.tokens])
    rows = [[*row, 0][:5] for length in range(6) for row in itertools.product([1, 2, 3], repeat=length)]
    totals = [table[range(1, len(row) + 1), [1, *row[:-1]], row].sum().item() for row in rows if holds(row, words)]
    assert scorer.finish(state).scores[0, 0].item() == pytest.approx(max(totals), abs=1e-5)


def test_forcing_is_fit_for_accelerators():
    words = ForcedWords.of(None, ["cat", ["dog ran", "stop"]], tokenizer_of("byte_level"))
    with FakeTensorMode(allow_non_fake_inputs=True):
        scorer, log_probs = forcing_scorer(words, 3, 12, [1, 2]), torch.zeros(6, 300, device=FAKE)
        state = scorer.step(scorer.start(torch.zeros(2, 3, dtype=torch.long, device=FAKE)), log_probs)
        with watching(FAKE.type) as watch:
            scorer.step(state, log_probs)
    forced_words._AUTOMATA.clear()
    forced_words._JOINING.clear()
    assert not (watch.reads or watch.float64 or watch.transfers) and all(map(runs_on_mps, watch.ops))


@pytest.mark.parametrize("family", FAMILIES)
def test_strings_appear_as_whole_words(device, family):
    tokenizer = tokenizer_of(family)
    model = tiny_model("llama", device, vocab_size=len(tokenizer))
    options = dict(inputs_for(model), num_beams=4, num_return_sequences=2, max_new_tokens=14, tokenizer=tokenizer)
    output = fast(model, **options, force_words=[" cat\n", "", ("the dog", "bananas")], return_dict_in_generate=True)
    for text in output.texts:
        words = "".join(character if character.isalnum() and character < "\u2000" else " " for character in f"{text} ")
        assert " cat " in words and (" the dog " in words or " bananas " in words)


def test_a_banned_word_gives_empty_hypotheses():
    model = tiny_model("t5")
    options = dict(inputs_for(model), **WORDS, suppress_tokens=[21], max_new_tokens=6, **EVERYTHING)
    assert fast(model, **options, output_logprobs="raw", top_logprobs=2).finish_reasons == ["empty"] * 3


def test_a_stop_string_ends_only_a_hypothesis_with_the_words():
    model = tiny_model("llama")
    options = dict(inputs_for(model), **WORDS, num_return_sequences=4, max_new_tokens=12, return_dict_in_generate=True)
    output = fast(model, **options, stopping_criteria=[lambda ids, _: ids[:, -1] > 35])
    assert "criteria" in output.finish_reasons
    assert all(holds(tokens, WORDS["force_words_ids"]) for tokens in generated(output))


@MODES
@pytest.mark.parametrize("family", ["llama", "whisper"])
def test_the_prompt_is_computed_once_and_explain_names_the_mode(device, mode, family):
    model = tiny_model(family, device)
    common = dict(
        inputs_for(model), num_beams=4, max_new_tokens=8, num_return_sequences=1 if family == "whisper" else 4
    )
    options = {**common, **mode}
    with rows_fed(model) as sizes:
        output = fast(model, **options)
    assert sizes[0] == 3 and not torch.equal(output, fast(model, **common))
    assert {"beam groups" if mode is GROUPS else "forced words", "shared cache"} <= set(paths(model, **options).fast)


@MODES
def test_padded_decoder_prefixes_are_searched_as_if_alone(mode):
    model = tiny_model("bart")
    options, inputs = dict(mode, max_new_tokens=6, no_repeat_ngram_size=2, min_new_tokens=6), inputs_for(model, (5, 5))
    prefixes = torch.tensor([[2, 9, 10], [0, 0, 2]])
    together = fast(
        model, **inputs, **options, decoder_input_ids=prefixes, decoder_attention_mask=(prefixes > 0).long()
    )
    for row, prefix in enumerate(prefixes):
        alone = fast(
            model, input_ids=inputs["input_ids"][row, None], **options, decoder_input_ids=prefix[None, prefix > 0]
        )
        assert torch.equal(together[row, -6:], alone[0, -6:])


@MODES
def test_a_subclass_is_searched_with(mode):
    class Raised(FastBeamScorer):
        def penalized(self, log_probs, lengths):
            return super().penalized(log_probs, lengths) + 100

    model = tiny_model("gpt2")
    options = dict(inputs_for(model), **mode, max_new_tokens=6, **EVERYTHING)
    assert_close(
        fast(model, **options, beam_scorer=Raised).sequences_scores - 100, fast(model, **options).sequences_scores
    )


def test_a_processor_sees_one_group_at_a_time():
    model, shapes = tiny_model("gpt2"), []
    watcher = [lambda ids, scores: shapes.append(tuple(ids.shape)) or scores]
    fast(model, **inputs_for(model), **GROUPS, max_new_tokens=2, logits_processor=watcher)
    assert shapes == [(6, 7), (6, 7), (6, 8), (6, 8)]


@pytest.mark.parametrize("mode", [GROUPS, WORDS, {"num_beams": 4, "force_words": ["cat", ["dog", "mat"]]}], ids=str)
def test_saved_configs_and_pipelines(tmp_path, mode):
    tokenizer = tokenizer_of("byte_level")
    model = tiny_model("gpt2", vocab_size=len(tokenizer))
    options = dict(mode, max_new_tokens=8, do_sample=False, num_return_sequences=2)
    inputs = dict(tokenizer("the end", return_tensors="pt"), tokenizer=tokenizer)
    expected = fast(model, **inputs, **options)
    with hf_fastgen.install():
        pipe = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu", **options)
        for _ in range(2):
            results = pipe("the end", return_tensors=True)
            assert [result["generated_token_ids"] for result in results] == expected.tolist()
    FastGenerationConfig(**options, eos_token_id=EOS, pad_token_id=0).save_pretrained(tmp_path)
    model.generation_config = FastGenerationConfig.from_pretrained(tmp_path)
    before = copy.deepcopy(model.generation_config.to_dict())
    assert torch.equal(model.generate(**inputs), expected) and model.generation_config.to_dict() == before


@MODES
@pytest.mark.parametrize("level", [False, "processors"])
def test_lower_levels_leave_the_mode_to_stock(mode, level):
    model = tiny_model("gpt2")
    with hf_fastgen.install(), pytest.raises(ValueError, match="trust_remote_code"):
        model.generate(**inputs_for(model), **mode, max_new_tokens=5, fastgen=level)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({**GROUPS, "do_sample": True}, "`num_beam_groups`.*sampling"),
        ({**GROUPS, "num_beams": 5}, "5 beams do not divide into 2 groups"),
        ({**GROUPS, "diversity_penalty": 0.0}, "`diversity_penalty` has to be a number above 0"),
        ({**GROUPS, "num_beam_groups": 2.5}, "`num_beam_groups` has to be an integer"),
        ({**GROUPS, "guidance_scale": 2.0}, "`guidance_scale`"),
        ({**GROUPS, "beam_merge": "text"}, "`beam_merge`"),
        ({**GROUPS, "low_memory": True}, "`num_beam_groups`.*`low_memory`"),
        ({**GROUPS, "synced_gpus": True}, "`num_beam_groups`.*`synced_gpus`"),
        ({**WORDS, "synced_gpus": True}, "`force_words_ids`.*`synced_gpus`"),
        ({**WORDS, **GROUPS}, "`force_words_ids`.*`num_beam_groups`"),
        ({**WORDS, "num_beams": 1}, "`force_words_ids`.*`num_beams` is 1"),
        ({**WORDS, "max_new_tokens": 2}, "take 3 new tokens, but the call allows 2"),
        ({**WORDS, "force_words_ids": [5, 6]}, "`force_words_ids`.*entry 0 is 5"),
        ({**WORDS, "force_words_ids": [[5], []]}, "`force_words_ids`.*entry 1"),
        ({**WORDS, "force_words_ids": [[-1]]}, "`force_words_ids`.*-1"),
        ({**WORDS, "force_words_ids": [[48]]}, "token 48.*48 tokens"),
        ({"num_beams": 2, "force_words": ["cat"]}, "`force_words`.*`tokenizer=`"),
        ({"num_beams": 2, "force_words": ["cat", 5]}, "`force_words`.*entry 1 is 5"),
        ({"num_beams": 2, "force_words": ["Ω"], "tokenizer": tokenizer_of("wordpiece")}, "cannot write 'Ω'"),
    ],
)
def test_conflicts_and_bad_values_are_named(options, message):
    model = tiny_model("gpt2")
    with hf_fastgen.install(), pytest.raises(ValueError, match=message):
        model.generate(**inputs_for(model), **{"max_new_tokens": 5, **options})


def test_a_penalty_without_groups_warns():
    model = tiny_model("gpt2")
    with pytest.warns(UserWarning, match="`diversity_penalty` has no effect"):
        fast(model, **inputs_for(model), num_beams=2, diversity_penalty=1.0, max_new_tokens=2)


@pytest.mark.checkpoint
def test_forced_words_on_a_real_model():
    name = "google-t5/t5-small"
    model, tokenizer = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    inputs = tokenizer("translate English to German: How old are you?", return_tensors="pt")
    options = dict(inputs, num_beams=5, max_new_tokens=20, tokenizer=tokenizer, return_dict_in_generate=True)
    assert fast(model, **options).texts == ["Wie alt sind Sie?"]
    assert fast(model, **options, force_words=["du"]).texts[0].endswith(" du?")
