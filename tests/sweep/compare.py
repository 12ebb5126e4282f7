"""Compares one architecture with stock, and finds the traits with which it gives stock's answers."""

import contextlib
import copy
from dataclasses import dataclass, field
from unittest import mock

import torch
from transformers import FillMaskPipeline, GenerationConfig

import hf_fastgen
from hf_fastgen.api import hooks
from hf_fastgen.engine import pass_queue
from hf_fastgen.planning import plan
from hf_fastgen.planning import splitting as prefill
from hf_fastgen.planning.model import tested
from hf_fastgen.planning.model.tested import DIRECT, POOL_ATTENTION, POOLED, REPLAY, ROWS, UNPADDED
from hf_fastgen.runtime.cache import attention
from hf_fastgen.runtime.cache.layers import PooledLayer
from hf_fastgen.runtime.cache.shared import SharedCache
from hf_fastgen.runtime.replay.store import forget_recordings
from tests.fill_mask.test_pipeline import TEXTS, assert_same
from tests.support.forcing import cheap_passes, early_recordings, guesses, small_products
from tests.support.models import inputs_for, ragged_ids
from tests.support.spies import calls_to, replays
from tests.support.threads import shared, together
from tests.support.tokenizers import tokenizer_of
from tests.sweep.tiny import candidates

# A fifth of the vocabulary, so that rows end at different steps.
_EOS_IDS = [1, *range(48, 72)]
_SEARCHES = {
    "greedy": {"output_logits": True},
    "one row": {"output_logits": True, "min_new_tokens": 6, "max_new_tokens": 6},
    "beams": {"num_beams": 3, "num_return_sequences": 2, "output_scores": True, "max_new_tokens": 6},
    "no cache": {"output_logits": True, "use_cache": False, "max_new_tokens": 3},
}
_LADDER = [{ROWS, POOLED, DIRECT, UNPADDED}, {ROWS, POOLED, DIRECT}, {ROWS, POOLED}, {ROWS}, set()]


@dataclass
class Outcome:
    name: str = ""  # of the model's class
    compared: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    stock_errors: list[str] = field(default_factory=list)
    traits: set[str] = field(default_factory=set)
    fast: set[str] = field(default_factory=set)  # the paths that the plain variant took
    closed: dict[str, str] = field(default_factory=dict)  # and why not the others


def _inputs(model, search):
    """Very uneven rows. Two are equal, and three have a prefix in common."""
    is_speech = model.config.is_encoder_decoder and model.config.model_type == "whisper"
    inputs = (inputs_for if is_speech else ragged_ids)(model, (13, 4, 10, 2))
    if not is_speech:
        start = 0 if model.config.is_encoder_decoder else 3
        inputs["input_ids"][2, start : start + 7] = inputs["input_ids"][0, :7]
    return {name: value[[0] if search == "one row" else [0, 1, 2, 0, 3]] for name, value in inputs.items()}


def _generation(model, variant, search):
    """Runs stock. Returns a function that checks our answers against that, and yields each call's paths."""
    model.generation_config = GenerationConfig(pad_token_id=0, eos_token_id=_EOS_IDS, decoder_start_token_id=2)
    options = {**_inputs(model, search), "max_new_tokens": 8, "do_sample": False, **_SEARCHES[search]}

    def run(**more):
        torch.manual_seed(0)
        fresh = copy.deepcopy(model) if variant == "rope" else model  # dynamic RoPE remembers earlier calls
        return fresh.generate(**{**options, "return_dict_in_generate": True, **more})

    expected = run()
    # Whisper cuts its start tokens from a plain tensor.
    is_cut = search == "greedy" and "input_features" in options
    plain = run(return_dict_in_generate=False, output_logits=False) if is_cut else expected.sequences
    new = expected.sequences[:, -len(expected.get("logits") or expected.scores) :]
    is_end = torch.isin(new, torch.tensor(_EOS_IDS, device=new.device)).long()
    is_live = is_end.cumsum(1) - is_end == 0

    def numbers(output):
        return output.sequences_scores if "scores" in output else torch.stack(output.logits, 1)[is_live]

    if numbers(expected).isnan().any():
        raise FloatingPointError("Stock's logits hold NaN.")

    def agree(**more):
        with calls_to(hooks.report, "publish") as reports:
            output = run(**more)
        tokens = plain if isinstance(output, torch.Tensor) else expected.sequences
        assert getattr(output, "sequences", output).tolist() == tokens.tolist(), "other tokens"
        if not isinstance(output, torch.Tensor):
            scale = max(numbers(expected).nan_to_num(neginf=0).abs().max().item(), 1)
            torch.testing.assert_close(numbers(output), numbers(expected), atol=1e-4 * scale, rtol=0)
        if not reports:
            return {plan.LOOP: "the model has a `generate` of its own"}
        return {path: reason for path, reason in reports[-1][0].paths.items() if path != plan.REPLAY}

    def check_replay():
        """The path counts as taken only if a recording has served, which needs a row that goes on for some steps."""
        if REPLAY not in tested.traits_of(model):
            return {plan.REPLAY: "it is not known to replay"}
        forget_recordings()
        with hf_fastgen.install(replay=False, speculate=False):
            eager = run()
        published = calls_to(hooks.report, "publish")
        with hf_fastgen.install(speculate=False), early_recordings(), replays() as served, published as reports:
            output = run()
        assert torch.equal(numbers(output), numbers(eager)), "a replay has other bits"
        reason = reports[-1][0].paths.get(plan.REPLAY, "") if reports else ""
        if reason is None and not served:
            reason = "no recording serves a later step" if search == "one row" else ""
        return {plan.REPLAY: reason} if reason != "" else {}

    def check_joined_rows():
        """Beside a call with other lengths."""
        joining = hf_fastgen.install(share_passes=True, fast_matmul=False, speculate=False)
        with joining, shared(0.05), calls_to(pass_queue._Queue, "retry_alone") as retries:
            short = {**options, **{name: options[name][2:, -10:] for name in ("input_ids", "attention_mask")}}
            if plan.SHARED_PASSES not in hf_fastgen.explain(model, **short).fast:
                return
            calls = [{**call, "return_dict_in_generate": True, "min_new_tokens": 8} for call in (options, short)]
            lone = [model.generate(**call) for call in calls]
            for output, alone in zip(together(model, calls), lone, strict=True):
                assert not isinstance(output, Exception), output
                scale = max(torch.stack(alone.logits).abs().max().item(), 1)
                torch.testing.assert_close(output.logits, alone.logits, atol=1e-4 * scale, rtol=0)
        assert not retries, "joined passes fail"

    def check():
        drafts = guesses(expected.sequences, 0.7)
        with hf_fastgen.install(), cheap_passes(), small_products(), drafts, early_recordings():
            yield agree()
        if search != "no cache":
            yield check_replay()
        if search == "greedy" and variant != "rope" and not model.config.is_encoder_decoder:
            check_joined_rows()
        if search == "greedy":  # with stock's first pass, and no cache to return
            with hf_fastgen.install(speculate=False), mock.patch.object(prefill, "pass_cost", lambda _: 999):
                yield agree(return_dict_in_generate=False, output_logits=False)
        if search == "one row":
            with hf_fastgen.install(speculate=False, prefix_cache="1GB"):
                with contextlib.suppress(Exception):  # where stock fails on it too
                    model.generate(options["input_ids"][:, :8], max_new_tokens=1)
                yield agree()

    return check


def _fill_mask(model, device):
    tokenizer = tokenizer_of("wordpiece")
    texts = [f"the dog ran {text}" for text in TEXTS] + ["the cat ran the <mask> sat"]
    torch.manual_seed(0)
    expected = FillMaskPipeline(copy.deepcopy(model), tokenizer, device=device)(texts)

    def check():
        fast = hf_fastgen.FastFillMaskPipeline(model, tokenizer, device=device)
        torch.manual_seed(0)
        assert_same(fast(texts), expected)
        explanation = hf_fastgen.explain(fast)
        yield {**dict.fromkeys(explanation.fast), **explanation.stock}

    return check


def _checks(kind, model_type, device, outcome):
    checks = {}
    for variant in ("plain", "window", "rope", "other"):
        searches = {"plain": _SEARCHES, "rope": ["greedy"]}.get(variant, ["greedy", "one row", "beams"])
        for build in candidates(kind, model_type, variant):
            before, model = len(checks), None
            for search in ["fill-mask"] if kind == "masked" else searches:
                try:
                    model = model or build().to(device)
                    check = _fill_mask(model, device) if kind == "masked" else _generation(model, variant, search)
                    checks[f"{variant}, {search}"], outcome.name = check, type(model).__name__
                except Exception as error:
                    outcome.stock_errors.append(f"{variant}, {search}: {error!r:.200}")
                    if model is None:
                        break
            if len(checks) > before:
                break
        if not checks:
            break
    return checks


def _run(checks, outcome, traits=None):
    """With `traits` in place of the table's, it stops at the first fault."""
    outcome.faults, outcome.fast, outcome.closed = [], set(), {}
    forced = contextlib.nullcontext() if traits is None else mock.patch.object(tested, "traits_of", lambda _: traits)
    with (
        forced,
        calls_to(attention, "attend") as folds,
        calls_to(SharedCache, "prepare") as passes,
        calls_to(PooledLayer, "make_stores") as stores,
    ):
        for name, check in checks.items():
            try:
                for reasons in check():
                    if name.startswith("plain") and "no cache" not in name:
                        outcome.fast |= {path for path, reason in reasons.items() if reason is None}
                        outcome.closed = {path: str(why) for path, why in reasons.items() if why} | outcome.closed
            except Exception as error:
                outcome.faults.append(f"{name}: {error!r:.300}")
                if traits is not None:
                    return False
    if plan.SHARED_CACHE in outcome.fast and not stores:
        outcome.fast.remove(plan.SHARED_CACHE)
        outcome.closed[plan.SHARED_CACHE] = "it keeps no keys and values"
    outcome.closed = {path: reason for path, reason in outcome.closed.items() if path not in outcome.fast}
    # A trait counts only if what rests on it has run.
    ran = {
        ROWS: plan.PROMPT_ONCE in outcome.fast,
        POOLED: passes,
        POOL_ATTENTION: folds,
        UNPADDED: plan.UNPADDED in outcome.fast,
        REPLAY: plan.REPLAY in outcome.fast,
    }
    ran[DIRECT] = outcome.fast & {plan.DRAFTS, plan.PREFIX_CACHE}
    outcome.traits = {trait for trait, has_run in ran.items() if has_run}
    return not outcome.faults


def compare(kind, model_type, device="cpu", measures=False):
    """With `measures`, it goes by the most traits that give stock's answers, and not by the table."""
    outcome = Outcome()
    checks = _checks(kind, model_type, device, outcome)
    outcome.compared = list(checks)
    if not measures or kind == "masked":
        _run(checks, outcome)
    elif checks:
        traits = next((traits for traits in _LADDER if _run(checks, outcome, traits)), set())
        for extra, needed in ((POOL_ATTENTION, POOLED), (REPLAY, DIRECT)):
            trial = copy.copy(outcome)
            if needed in outcome.traits and _run(checks, trial, traits | {extra}):
                outcome, traits = trial, traits | {extra}
        outcome.traits &= traits
    return outcome
