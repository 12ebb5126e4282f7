"""Compares one architecture with stock."""

import copy
import re
from dataclasses import dataclass, field

import torch
from transformers import FillMaskPipeline, GenerationConfig

import hf_fastgen
from hf_fastgen.planning import plan
from tests.fill_mask.test_pipeline import TEXTS, assert_same
from tests.support.models import ragged_ids
from tests.support.tokenizers import tokenizer_of
from tests.sweep.tiny import candidates

# A fifth of the vocabulary, so that rows end at different steps.
_EOS_IDS = [1, *range(48, 72)]
_SEARCHES = {
    "greedy": {"output_logits": True},
    "no cache": {"output_logits": True, "use_cache": False},
    "beams": {"num_beams": 3, "num_return_sequences": 2, "output_scores": True},
}


@dataclass
class Outcome:
    compared: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    stock_errors: list[str] = field(default_factory=list)
    speed: str | None = None  # "fast", "partly fast" or "stock"
    reason: str = ""


def _generation(model, device, options):
    """Stock's answer as a function that checks ours, and then explains the call."""
    model.generation_config = GenerationConfig(pad_token_id=0, eos_token_id=_EOS_IDS, decoder_start_token_id=2)
    inputs = {name: value[[0, 1, 2, 1, 3]] for name, value in ragged_ids(model, (9, 4, 7, 2)).items()}
    options = {**inputs, **options, "max_new_tokens": 10, "return_dict_in_generate": True, "do_sample": False}

    def run():
        torch.manual_seed(0)
        return copy.deepcopy(model).generate(**options)  # dynamic RoPE remembers earlier calls

    expected = run()
    new = expected.sequences[:, -len(expected.get("logits") or expected.scores) :]
    is_end = torch.isin(new, torch.tensor(_EOS_IDS, device=device)).long()
    is_live = is_end.cumsum(1) - is_end == 0

    def numbers(output):
        return output.sequences_scores if "scores" in output else torch.stack(output.logits, 1)[is_live]

    if numbers(expected).isnan().any():
        raise FloatingPointError("Stock's logits hold NaN.")

    def check():
        with hf_fastgen.install():
            output = run()
            assert output.sequences.tolist() == expected.sequences.tolist(), "other tokens"
            scale = max(numbers(expected).nan_to_num(neginf=0).abs().max().item(), 1)
            torch.testing.assert_close(numbers(output), numbers(expected), atol=1e-4 * scale, rtol=0)
            return hf_fastgen.explain(model, **options)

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
        return hf_fastgen.explain(fast)

    return check


def _speed(explanation):
    closed = explanation.stock
    if plan.LOOP in closed:
        return "stock", closed[plan.LOOP]
    paths = plan.DROPPING, plan.SHARING, "head at the masks"
    reason = next((closed[path] for path in paths if path in closed), "")
    return "partly fast" if reason else "fast", re.sub(
        r"^the model type \S+|^\w+For\w+|^\w+Model\b", "the type", reason
    )


def compare(kind, model_type, device="cpu"):
    outcome = Outcome()
    for variant in ("plain", "window", "rope"):
        for build in candidates(kind, model_type, variant):
            checks = {}
            for name in ["fill-mask"] if kind == "masked" else _SEARCHES:
                try:
                    model = build().to(device)
                    is_masked = kind == "masked"
                    checks[name] = (
                        _fill_mask(model, device) if is_masked else _generation(model, device, _SEARCHES[name])
                    )
                except Exception as error:
                    outcome.stock_errors.append(f"{variant}, {name}: {error!r:.200}")
            for name, check in checks.items():
                outcome.compared.append(f"{variant}, {name}")
                try:
                    speed = _speed(check())
                except Exception as error:
                    outcome.faults.append(f"{variant}, {name}: {error!r:.300}")
                else:
                    if outcome.speed is None:
                        outcome.speed, outcome.reason = speed
            if checks:
                break
    return outcome
