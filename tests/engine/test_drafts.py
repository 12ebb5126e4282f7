import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import hf_fastgen
from hf_fastgen.engine.drafts.costs import draft_costs
from hf_fastgen.engine.drafts.ngrams import NgramIndex
from hf_fastgen.planning import plan
from hf_fastgen.utils import device as device_paths
from tests.support.cases import each_value, pairwise
from tests.support.compare import EOS_IDS, EVERYTHING, assert_close, assert_same_layout, cache_layers, fast, paths
from tests.support.device_checks import watching
from tests.support.forcing import guesses
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to, tokens_fed

MODELS = [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 5}), ("bloom", {}), ("t5", {}), ("bart", {})]
LONG = dict(max_new_tokens=48, min_new_tokens=48)


@pairwise
@pytest.mark.parametrize(("lengths", "share_right"), [((9,), 0.7), ((9, 3, 30), 0.7), ((9, 3, 30), 1)], ids=str)
@pytest.mark.parametrize(("family", "overrides"), MODELS, ids=str)
def test_drafts_change_no_token_and_leave_none_in_the_cache(
    device, either_path, family, overrides, lengths, share_right
):
    model = tiny_model(family, device, **overrides)
    options = dict(inputs_for(model, lengths), max_new_tokens=48, min_new_tokens=20, eos_token_id=EOS_IDS, **EVERYTHING)
    expected = model.generate(**options)
    with guesses(expected.sequences, share_right), tokens_fed(model) as fed:
        output = fast(model, **options)
    assert_same_layout(output, expected)
    assert max(fed[-10:]) > len(lengths) and (share_right < 1 or len(fed) < len(expected.scores))
    longest = int(output.generated_lengths.argmax())
    assert_close(torch.stack(output.logits)[:, longest], torch.stack(expected.logits)[:, longest])
    for ours, theirs in zip(cache_layers(output)[:2], cache_layers(expected), strict=False):
        assert_close(ours.values[longest, :, -4:], theirs.values[longest, :, -4:])


def test_each_row_accepts_its_own_number():
    model = tiny_model("llama")
    options = dict(inputs_for(model, (9, 8, 7, 6)), **LONG)
    expected = model.generate(**options)
    with guesses(expected, 0.6), tokens_fed(model) as fed:
        assert torch.equal(fast(model, **options), expected)
    assert len(fed) < 34  # rows in step would all be right once in eight passes


@pytest.mark.parametrize("seed", [{"seed": 3}, {}], ids=["seed", "global stream"])
def test_samples_and_the_callers_code_are_as_without_drafts(seed):
    model, seen = tiny_model("llama"), []

    def processor(input_ids, scores):
        seen.append((input_ids.tolist(), scores.shape))
        return scores

    def run(**more):
        torch.manual_seed(0)
        options = dict(do_sample=True, temperature=0.5, num_return_sequences=2, logits_processor=[processor])
        return fast(model, **inputs_for(model, (9, 4)), **options, **seed, **LONG, **more)

    expected = run(speculate=False)
    with guesses(expected, 0.8), tokens_fed(model) as fed:
        assert torch.equal(run(), expected)
    assert seen[:48] == seen[48:] and max(fed[1:]) > 4


@pytest.mark.parametrize("family", ["gpt2", "opt", "bart"])
def test_no_draft_runs_past_the_models_positions(family):
    model = tiny_model(family, max_position_embeddings=24)
    options = dict(inputs_for(model, (9,)), max_length=200, eos_token_id=None)
    options["stopping_criteria"] = [lambda ids, scores: torch.full((1,), ids.shape[1] == 25)]
    expected = model.generate(**options)
    with guesses(expected, 1, width=12):
        assert torch.equal(fast(model, **options), expected)


def test_wrong_guesses_stop_being_fed():
    model = tiny_model("llama")
    with tokens_fed(model) as fed:
        fast(
            model,
            **inputs_for(model, (200,)),
            do_sample=True,
            temperature=99.0,
            seed=0,
            max_new_tokens=200,
            min_new_tokens=200,
        )
    assert sum(fed[50:]) < 1.15 * len(fed[50:])


def test_the_longest_and_then_the_latest_match_wins():
    guesser = NgramIndex(is_sampled=False)
    guesser.read([1, 2, 3, 4, 5, 9, 3, 6, 3, 7])
    assert (
        guesser.draft([1, 2, 3], 2)[0] == [4, 5] and guesser.draft([8, 3], 1)[0] == [7] and not guesser.draft([8], 4)[0]
    )


@pytest.mark.parametrize(
    ("dtype", "options", "reason"),
    [
        (torch.bfloat16, {"replay": False}, "half precision"),
        (torch.float32, {"num_beams": 2}, "beam search"),
        (torch.float32, {"cache_implementation": "static"}, "StaticCache"),
    ],
)
def test_it_steps_aside_unless_the_call_asks(dtype, options, reason):
    model = tiny_model("llama").to(dtype)
    options = dict(inputs_for(model, (5,)), **options, max_new_tokens=4)
    assert reason in paths(model, **options).stock[plan.DRAFTS]
    if dtype == torch.bfloat16:
        assert plan.DRAFTS in paths(model, **options, speculate=True).fast
    else:
        with pytest.raises(ValueError, match=f"Cannot use `speculate`.*{reason}"):
            fast(model, **options, speculate=True)


def test_prompt_lookup_runs_on_our_drafts_with_our_options():
    model = tiny_model("llama")
    options = dict(inputs_for(model, (9, 5)), **LONG, presence_penalty=0.1)
    expected = fast(model, **options, speculate=False)
    with guesses(expected, 1, width=16), tokens_fed(model) as fed:
        assert torch.equal(fast(model, **options, prompt_lookup_num_tokens=2), expected)
    assert max(fed[1:]) == 2 * 3


@pytest.mark.checkpoint
def test_a_real_model_copies_in_few_passes():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    text = "The committee met on Tuesday to weigh a plan for new ferry routes across the northern bay."
    generator, prompt = pipeline("text-generation", model, tokenizer=tokenizer), f"{text}\n{text}\nThe committee"
    expected = generator(prompt, do_sample=False, max_new_tokens=16)
    with hf_fastgen.install(), tokens_fed(model) as fed:
        assert generator(prompt, do_sample=False, max_new_tokens=16) == expected
    assert len(fed) <= 8


@pytest.mark.parametrize("speed", [{}, {"prefix_cache": "1MB"}], ids=list)
def test_a_criterion_may_edit_the_last_token(speed):
    def editing(input_ids, scores):
        input_ids[:, -1] = input_ids[:, -1].where(input_ids[:, -1] % 3 > 0, 7)
        return torch.zeros(len(input_ids), dtype=torch.bool)

    model = tiny_model("llama")
    options = dict(inputs_for(model, (9,)), **LONG, stopping_criteria=[editing])
    expected = model.generate(**options)
    with hf_fastgen.install(**speed), guesses(expected, 0.8), tokens_fed(model) as fed:
        assert torch.equal(model.generate(**options), expected) and max(fed[1:]) > 1
        again = model.generate(expected, max_new_tokens=4)
    assert torch.equal(again, model.generate(expected, max_new_tokens=4))


def test_no_draft_holds_an_id_that_only_the_source_has():
    overrides = dict(vocab_size=200, decoder_vocab_size=100, share_encoder_decoder_embeddings=False)
    model = tiny_model("marian", **overrides, tie_word_embeddings=False)
    ids = torch.tensor([[one for token in range(4, 100) for one in (token, 150)]])
    expected = model.generate(ids, max_new_tokens=12)
    with calls_to(NgramIndex, "draft") as drafts:
        assert torch.equal(fast(model, inputs=ids, max_new_tokens=12), expected) and drafts


@each_value
@pytest.mark.parametrize("sampled", [{}, {"do_sample": True, "temperature": 0.3, "repetition_penalty": 1.1}], ids=list)
@pytest.mark.parametrize("lengths", [(9,), (9, 3, 5)], ids=str)
def test_an_accelerator_is_read_once_a_pass(monkeypatch, lengths, sampled):
    monkeypatch.setattr(device_paths, "HOST_TYPES", set())
    model = tiny_model("llama")
    options = dict(inputs_for(model, lengths), **LONG, **sampled, output_logprobs="raw", **EVERYTHING)
    torch.manual_seed(0)
    expected = fast(model, **options, speculate=False)
    torch.manual_seed(0)
    with guesses(expected.sequences, 0.9), tokens_fed(model) as fed, watching("cpu") as watch:
        output = fast(model, **options)
    assert torch.equal(output.sequences, expected.sequences)
    assert_close((output.logprobs, output.scores), (expected.logprobs, expected.scores))
    assert len(fed) < 40 and len(fed) <= watch.reads.count("tolist") <= len(fed) + 2  # two set the call up


def test_a_wide_pass_through_experts_is_priced_by_its_tokens():
    dense, experts = (draft_costs(tiny_model(name), torch.device("cuda"), False) for name in ("llama", "qwen3_moe"))
    assert dense(8) < 1.5 and experts(8) > 6
