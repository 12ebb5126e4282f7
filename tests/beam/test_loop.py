import traceback

import pytest
import torch
import transformers
from scipy.stats import chi2_contingency

import hf_fastgen
from hf_fastgen import FastBeamScorer
from hf_fastgen.engine.beam.loop import BeamLoop
from hf_fastgen.planning import plan
from hf_fastgen.runtime.cache.shared import SharedCache
from hf_fastgen.utils import device as device_paths
from tests.support.cases import each_value, pairwise, slow
from tests.support.compare import (
    EOS_IDS,
    EVERYTHING,
    assert_close,
    assert_same_layout,
    cache_layers,
    fast,
    not_on_5_0,
    paths,
    rows_fed,
)
from tests.support.device_checks import watching
from tests.support.models import EOS, FAMILIES, PAD, inputs_for, tiny_model
from tests.support.spies import calls_to
from tests.support.tokenizers import tokenizer_of

LENGTHS = (7, 4, 6, 2)
SHARING = ["bart", "gemma3_text", "gpt2", "llama", "marian", "mixtral", "opt", "qwen2_moe", "t5"]
SHARING += slow("gemma", "gpt_neox", "granite", "m2m_100", "mbart", "mistral", "mt5", "olmo2", "pegasus", "phi")
SHARING += slow("phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3", "starcoder2")


def assert_same_search(model, **options):
    options = {**inputs_for(model, LENGTHS), "max_new_tokens": 12, "num_beams": 3, **EVERYTHING, **options}
    expected, output = model.generate(**options), fast(model, **options)
    plain = {name: value for name, value in options.items() if name not in EVERYTHING}
    assert torch.equal(fast(model, **plain), expected.sequences)  # as users call it, which takes other shortcuts
    assert_same_layout(output, expected)
    assert_close(output.sequences_scores, expected.sequences_scores)
    assert_close(output.beam_indices, expected.beam_indices)
    transitions = (model.compute_transition_scores(o.sequences, o.scores, o.beam_indices) for o in (output, expected))
    assert_close(*transitions)
    for ours, theirs in zip(output.scores, expected.scores, strict=True):
        is_open = (ours != 0).any(1)
        assert_close(ours[is_open], theirs[is_open])
    return output, expected


@pairwise
@pytest.mark.parametrize("family", FAMILIES[:4])
@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize("length_penalty", [2.0, 1.0, 0.0, -1.0])
def test_equals_stock(device, family, early_stopping, length_penalty):
    options = dict(early_stopping=early_stopping, length_penalty=length_penalty, num_return_sequences=2)
    assert_same_search(tiny_model(family, device), **options, eos_token_id=EOS_IDS)


@each_value
@pytest.mark.parametrize("family", SHARING)
def test_a_common_model_shares_its_cache(device, either_path, family):
    model = tiny_model(family, device)
    if family == "t5" and device.type != "mps":
        model.double()  # its large weights take stock's own float32 scores 4e-4 from these
    with calls_to(SharedCache, "prepare") as shared_steps, rows_fed(model) as sizes:
        assert_same_search(model, eos_token_id=EOS_IDS, early_stopping=True, no_repeat_ngram_size=2)
    assert 4 in sizes  # the prompts alone
    assert shared_steps or (family == "qwen2_moe" and transformers.__version__.startswith("4."))


def test_whisper(device):
    model = tiny_model("whisper", device)
    options = {**inputs_for(model), "max_new_tokens": 10, "num_beams": 3, "sequence_bias": [[[EOS], 2.0]], **EVERYTHING}
    with calls_to(SharedCache, "prepare") as shared_steps:
        output, expected = fast(model, **options), model.generate(**options)
    assert shared_steps and torch.equal(output.sequences, expected.sequences)
    assert_close(output.sequences_scores, expected.sequences_scores)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("bart", {"attn_implementation": "eager"}), ("mistral", {"sliding_window": 5}), ("bloom", {})],
)
def test_other_kinds_of_attention_share_too(device, family, overrides):
    model = tiny_model(family, device, **overrides)
    assert plan.SHARED_CACHE in paths(model, **inputs_for(model), num_beams=3).fast
    with rows_fed(model) as sizes:
        assert_same_search(model, eos_token_id=EOS_IDS)
    assert 4 in sizes


def test_finished_inputs_leave_the_batch(device, either_path):
    model = tiny_model("llama", device)
    options = dict(
        inputs_for(model, (3,) * 8), num_beams=2, eos_token_id=EOS_IDS, early_stopping=True, max_new_tokens=40
    )
    with rows_fed(model) as sizes:
        output = fast(model, **options)
    assert sizes[:2] == [8, 16] and sizes[-1] <= 4 and torch.equal(output, model.generate(**options))


@pytest.mark.slow
def test_dead_branches_are_reclaimed(device):
    model = tiny_model("llama", device)
    with calls_to(SharedCache, "prepare") as steps:
        assert_same_search(model, num_beams=4, max_new_tokens=200, eos_token_id=None, repetition_penalty=1.1)
    assert steps[-1][0]._tables[None].size < 450  # of 807 written


@pytest.mark.parametrize("family", ["llama", "bart"])
def test_the_returned_cache_is_stocks(device, family):
    model = tiny_model(family, device)
    output, expected = assert_same_search(
        model, **inputs_for(model, (5,)), eos_token_id=EOS_IDS, early_stopping=True, max_new_tokens=60
    )
    for ours, theirs in zip(cache_layers(output), cache_layers(expected), strict=True):
        assert_close((ours.keys, ours.values), (theirs.keys, theirs.values))


@pytest.mark.parametrize("options", [{"use_cache": False}, {"pad_token_id": 3}, {"forced_eos_token_id": 1}], ids=str)
def test_other_options_equal_stock(device, options):
    assert_same_search(tiny_model("bart", device), **options, eos_token_id=EOS_IDS)


def test_stop_strings(device, either_path):
    options = dict(tokenizer=tokenizer_of("byte_level"), stop_strings=list("#$%&'()*"), num_return_sequences=3)
    output, _ = assert_same_search(tiny_model("llama", device), **options)
    assert "stop_string" in output.finish_reasons and not any("#" in text for text in output.texts)


def test_other_peoples_code_sees_what_stock_shows_it():
    model, logs = tiny_model("gpt2"), []
    for generate in (lambda **options: fast(model, **options), model.generate):
        logs.append([])

        def processor(input_ids, scores):
            logs[-1].append((input_ids.tolist(), scores.shape))
            return scores

        def criterion(input_ids, scores):
            logs[-1].append((input_ids.tolist(), scores))
            return input_ids[:, -1] < 0

        generate(
            **inputs_for(model),
            num_beams=2,
            max_new_tokens=5,
            logits_processor=[processor],
            stopping_criteria=[criterion],
        )
    assert logs[0] == logs[1]


def test_too_few_hypotheses_are_padding_and_a_constraint_sees_only_what_it_allowed(device):
    model = tiny_model("gpt2", device)
    trie = {(): [10, 11], (10,): [EOS], (11,): [12], (11, 12): [EOS]}

    def allowed(row, ids):
        generated = tuple(ids[3:].tolist())
        return [EOS] if EOS in generated else trie[generated]

    options = dict(inputs_for(model, (3,)), num_beams=4, num_return_sequences=4, prefix_allowed_tokens_fn=allowed)
    output = fast(
        model, **options, **EVERYTHING, max_new_tokens=6, pad_token_id=2, tokenizer=tokenizer_of("byte_level")
    )
    assert sorted(output.sequences[:, 3:].tolist()) == [[2, 2, 2], [2, 2, 2], [10, EOS, 2], [11, 12, EOS]]
    assert output.finish_reasons == ["eos", "eos", "empty", "empty"] and output.texts[2:] == [None, None]
    assert output.sequences_scores[2:].tolist() == [-torch.inf] * 2 and output.generated_lengths[2:].tolist() == [0, 0]


@not_on_5_0("stock pads it too")
def test_a_stopped_beam_is_padded_even_without_eos():
    model = tiny_model("gpt2", eos_token_id=None)
    options = dict(inputs_for(model), num_beams=2, max_new_tokens=9, stopping_criteria=[lambda ids, _: ids[:, -1] < 20])
    expected = model.generate(**options)
    assert (expected == -1).any() and torch.equal(fast(model, **options), expected.masked_fill(expected == -1, PAD))


def test_beam_sampling_equals_stock_in_distribution(device):
    model = tiny_model("gpt2", device)
    options = dict(
        input_ids=torch.tensor([[9, 10]] * 1500, device=device), num_beams=2, do_sample=True, top_k=6, max_new_tokens=2
    )
    options.update(temperature=3.0)

    def p_value(*outputs):
        codes = [(output[:, 2] * 48 + output[:, 3]).cpu().bincount(minlength=48**2) for output in outputs]
        table = torch.stack(codes)
        return chi2_contingency(table[:, table.sum(0) >= 20]).pvalue

    output = fast(model, **options)
    assert (
        p_value(output, model.generate(**options))
        > 1e-3
        > p_value(output, model.generate(**{**options, "temperature": 1.0}))
    )


def test_a_subclass_is_searched_with():
    class LongestFirst(FastBeamScorer):
        def penalized(self, log_probs, lengths):
            return log_probs + 100 * lengths

    model = tiny_model("gpt2")
    options = dict(
        inputs_for(model), num_beams=3, eos_token_id=EOS_IDS, max_new_tokens=6, early_stopping="never", **EVERYTHING
    )
    output = fast(model, **options, beam_scorer=LongestFirst)
    assert output.generated_lengths.tolist() == [6] * 3 and (output.sequences_scores > 500).all()


def test_brevity_penalty_and_live_beams(device):
    model = tiny_model("t5", device)
    options = dict(
        inputs_for(model), num_beams=3, eos_token_id=EOS_IDS, max_new_tokens=6, length_penalty=0.6, **EVERYTHING
    )
    output = fast(model, **options, brevity_penalty="t5", beam_finish="all", output_logprobs="raw")
    assert_close(output.sequences_scores, output.logprobs.sum(1) / ((5 + output.generated_lengths) / 6) ** 0.6)
    assert output.live_scores.shape == output.live_sequences.shape[:2] == (3, 3)
    for row in range(3):
        live = output.live_sequences[row, 0]
        live = live[: int((live != EOS).sum())]  # EOS pads here
        logits = model(
            **{key: value[row, None] for key, value in inputs_for(model).items()}, decoder_input_ids=live[None, :-1]
        ).logits
        assert_close(output.live_scores[row, 0], logits[0].log_softmax(1).gather(1, live[1:, None]).sum())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_as_close_as_stocks(device, dtype):
    model = tiny_model("llama", device)
    options = dict(inputs_for(model, (9,) * 16), num_beams=2, max_new_tokens=6, **EVERYTHING)
    options["prefix_allowed_tokens_fn"] = lambda row, ids: [10 + len(ids)]
    exact = torch.stack(model.generate(**options).logits)
    model.to(dtype)
    ours, stocks = (
        (torch.stack(o.logits) - exact).abs().mean() for o in (fast(model, **options), model.generate(**options))
    )
    assert ours <= 1.05 * stocks


def test_uninstalling_during_a_call_does_not_break_it():
    model = tiny_model("llama")
    options = dict(inputs_for(model), num_beams=3, max_new_tokens=5)
    expected = model.generate(**options)
    assert torch.equal(
        fast(model, **options, logits_processor=[lambda ids, scores: hf_fastgen.uninstall() or scores]), expected
    )


@pytest.mark.checkpoint
def test_merging_by_text_on_a_real_model():
    name = "google-t5/t5-small"
    model, tokenizer = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    options = dict(tokenizer("translate English to Romanian: I am tired.", return_tensors="pt"))
    options.update(num_beams=12, num_return_sequences=12, max_new_tokens=20, return_dict_in_generate=True)
    plain = fast(model, **options, tokenizer=tokenizer)
    assert torch.equal(plain.sequences, model.generate(**options).sequences) and len(set(plain.texts)) == 11
    assert len(set(fast(model, **options, tokenizer=tokenizer, beam_merge="text").texts)) == 12


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_shortlist_gives_stocks_beams(device, either_path, family):
    model = tiny_model(family, device)
    options = dict(inputs_for(model, (7, 4, 6, 3)), num_beams=3, num_return_sequences=3, eos_token_id=[1, 5, 6])
    options.update(max_new_tokens=20, min_new_tokens=2, no_repeat_ngram_size=2, early_stopping=True)
    with calls_to(BeamLoop, "_shortlist") as shortlists:
        assert torch.equal(fast(model, **options), model.generate(**options))
    assert shortlists


@pairwise
@pytest.mark.parametrize("kind", [None, "raw", "processed"])
@pytest.mark.parametrize(
    "mode", [{}, {"num_beam_groups": 2, "diversity_penalty": 1.0}, {"force_words_ids": [[20]]}], ids=str
)
def test_logprobs_follow_each_hypothesis(device, either_path, kind, mode):
    model = tiny_model("llama", device)
    options = dict(inputs_for(model, LENGTHS), num_beams=4, num_return_sequences=3, max_new_tokens=12, **mode)
    options.update(sequence_bias=[[[EOS], 4.0]], early_stopping=True, return_dict_in_generate=True)
    output = fast(model, **options, top_logprobs=3, output_logprobs=kind)
    whole = fast(model, **{**options, **EVERYTHING})
    steps = torch.stack(whole.scores) if kind == "processed" else torch.stack(whole.logits).log_softmax(2)
    rows = whole.beam_indices.long()
    expected, is_live = steps[torch.arange(rows.shape[1]), rows], (rows >= 0)[:, :, None]
    assert not is_live.all() and torch.equal(output.sequences, whole.sequences)
    assert_close(output.top_logprobs, expected.topk(3).values * is_live)
    assert torch.equal(output.top_token_ids, expected.topk(3).indices * is_live)
    if kind:
        assert_close(output.logprobs, (expected.gather(2, whole.sequences[:, 7:, None]) * is_live)[:, :, 0])


def launches_in_a_step(generate, **options):
    """Ops other than views, without those of a pass of the model and of its cache."""
    model, counts = tiny_model("gpt2"), []
    for steps in (4, 8):
        with watching("cpu") as watch:
            watch.ops = _OutsideTheModel()
            generate(model, **inputs_for(model), **options, num_beams=4, max_new_tokens=steps)
        counts.append(len(watch.ops))
    return (counts[1] - counts[0]) / 4


class _OutsideTheModel(list):
    def append(self, name):
        packet, _, overload = name.partition(".")
        frames = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
        is_models = frames & {
            "logits",
            "reorder",
            "filter",
            "forward",
            "reorder_cache",
            "prepare_inputs_for_generation",
        }
        is_models = is_models or "_update_model_kwargs_for_generation" in frames
        if not (is_models or getattr(getattr(torch.ops.aten, packet), overload or "default").is_view):
            super().append(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"early_stopping": True, "eos_token_id": [1, 3]}, {"early_stopping": "never"}], ids=str
)
def test_a_step_launches_no_more_than_stocks(monkeypatch, options):
    monkeypatch.setattr(device_paths, "HOST_TYPES", set())
    ours, stocks = (
        launches_in_a_step(generate, **options) for generate in (fast, transformers.GenerationMixin.generate)
    )
    assert 20 < ours <= stocks
