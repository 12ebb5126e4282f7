"""`--compare`: times stock beside hf_fastgen on one model, and checks the answers."""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

import hf_fastgen
from hf_fastgen.cli.loading import Refusal, device_named
from hf_fastgen.cli.workloads import fill_mask_workloads, generation_workloads
from hf_fastgen.planning import plan
from hf_fastgen.planning.model.facts import ModelFacts


def _auto_class(config: transformers.PretrainedConfig) -> Any:
    is_masked = any(name.endswith("ForMaskedLM") for name in config.architectures or ())
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM


def _load(name: str, device: str | None, dtype: str | None) -> tuple[PreTrainedModel, Any, bool]:
    try:
        target = device_named(device)
    except Refusal as error:
        raise SystemExit(str(error)) from None
    try:
        auto = _auto_class(AutoConfig.from_pretrained(name, trust_remote_code=False))
        options = {"dtype": getattr(torch, dtype)} if dtype else {}
        model = auto.from_pretrained(name, trust_remote_code=False, **options)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {name!r} as a language model: {str(error).strip().splitlines()[0]}") from None
    return model.to(target), tokenizer, auto is transformers.AutoModelForMaskedLM


def _timed(work: Callable[[], list], is_fast: bool, exact: bool | None) -> tuple[list, float]:
    """Returns the answers and the seconds. The answers are lists on the host, so the device has finished."""
    with hf_fastgen.install(exact=exact) if is_fast else contextlib.nullcontext():
        start = time.perf_counter()
        return work(), time.perf_counter() - start


def _case_in_half_precision(model: PreTrainedModel, exact: bool | None) -> str:
    """Which product, if any, lets a greedy call take drafts and batches on this machine."""
    ids = torch.ones(1, 1, dtype=torch.long, device=model.device)
    with hf_fastgen.install(exact=exact):
        explanation = hf_fastgen.explain(model, ids, do_sample=False, num_beams=1, max_new_tokens=8)
    if plan.ROUNDING in explanation.fast:
        return "Calls may round otherwise than in stock."
    if plan.DRAFTS not in explanation.fast:
        reason = explanation.stock.get(plan.DRAFTS) or explanation.stock[plan.LOOP]
        return f"Greedy calls keep stock's bits, and take no drafts: {reason}."
    product = "torch's own" if plan.STACKING in explanation.fast else "our"
    attention = "Our" if plan.ATTENTION in explanation.fast else "torch's"
    case = f"Greedy calls keep stock's bits, and take drafts and batches through {product} product."
    return f"{case} {attention} attention serves them."


def compare(
    name: str,
    device: str | None = None,
    dtype: str | None = None,
    runs: int = 3,
    max_new_tokens: int = 16,
    exact: bool | None = None,
) -> int:
    """Returns the exit code, which is 1 if an answer differs in float32."""
    transformers.logging.set_verbosity_error()
    model, tokenizer, is_masked = _load(name, device, dtype)
    is_half = bool(ModelFacts(model).half_precision)
    print(f"{name} in {str(model.dtype).removeprefix('torch.')} on {model.device}", end=", ")
    print(f"hf_fastgen {hf_fastgen.__version__}, transformers {transformers.__version__}, torch {torch.__version__}\n")
    if is_half and not is_masked:
        print(f"{_case_in_half_precision(model, exact)}\n")
    print(f"{'Job':<44}{'Stock':>9}{'hf_fastgen':>12}{'Speed-up':>10}  Answers", flush=True)
    if is_masked:
        jobs = fill_mask_workloads(model, tokenizer)
    else:
        jobs = generation_workloads(model, tokenizer, max_new_tokens)
    differences = 0
    for title, work in jobs.items():
        expected, _ = _timed(work, False, exact)  # these two runs also warm up
        found, _ = _timed(work, True, exact)
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for is_fast in [False, True] * runs:
            seconds[is_fast].append(_timed(work, is_fast, exact)[1])
        stock, fast = statistics.median(seconds[False]), statistics.median(seconds[True])
        unequal = sum(ours != theirs for ours, theirs in zip(found, expected, strict=True))
        verdict = f"{unequal} of {len(expected)} differ" if unequal else "same"
        print(f"{title:<44}{stock:>7.2f} s{fast:>10.2f} s{stock / fast:>9.1f}x  {verdict}", flush=True)
        differences += unequal
    if differences and is_half:
        print("\nIn half precision, close tokens swap with the shape of a batch. `--dtype float32` checks exactly.")
    elif differences:
        print("\nAn answer differs. Unless two tokens were tied, that is a fault in hf_fastgen: please report it.")
    return int(differences > 0 and not is_half)
