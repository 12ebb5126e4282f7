"""Times the variants of a workload against each other."""

import functools
import gc
import inspect
import math
import signal
import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from bench.tally import Tally, counting
from hf_fastgen.runtime.kernels import attention_checks, checks, matmul, onednn
from hf_fastgen.runtime.replay.store import forget_recordings

NO_MATMUL, NO_DRAFTS, NO_REPLAY = "no fast_matmul", "no speculate", "no replay"
INEXACT, FLOAT32, GRAPHS, OTHER_ORDER = "exact=False", "float32", "graphs", "other order"
_SHORTEST_RUN = 0.1  # seconds; quicker calls are repeated within a run
_NEEDS_NO_WARMING = 3  # seconds; a longer call that had nothing to record counts as a run
_MOST_WARM_UPS = 12


def by_make(amd: float, other: float) -> float:
    """Stock's matrix product is slow on AMD, so more is within reach there."""
    return amd if onednn.cpu_make() == "AMD" else other


@dataclass(frozen=True)
class Target:
    """A bound on the ratio of two variants' times, or of their peak memory."""

    over: str = "stock"
    under: str = "fast"
    at_least: float | None = None
    at_most: float | None = None
    memory: bool = False
    precision: Literal["float32", "half", "any"] = "float32"  # of the models for which it was set


@dataclass(frozen=True)
class Figure:
    """A quantity that a workload measures itself, and its bound."""

    name: str
    value: float
    at_most: float | None = None


@dataclass
class Workload:
    variants: dict[str, Callable[[], Any]]  # "stock", "fast" and any others. "fast" may take the speed options
    agree: Callable[[Any, Any], bool]  # on stock's answer and ours
    targets: list[Target] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    count: Callable[[Tally, Any], list[Figure]] | None = None  # more figures, from a warm call of ours and its answer
    checks: dict[str, Callable[[Any, Any], bool]] = field(default_factory=dict)  # `agree` for other variants
    keeps_recordings: bool = True


@dataclass(frozen=True)
class Timed:
    """What a variant returns if only a part of its call counts."""

    answer: Any
    seconds: float


@dataclass(frozen=True)
class _Call:
    seconds: float
    answer: Any
    tally: Tally


def _seconds(call: Callable[[], Any], repeats: int, device: torch.device) -> tuple[float, Any]:
    gc.collect()
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        answer = call()
    synchronize()
    if isinstance(answer, Timed):
        return answer.seconds, answer.answer
    return (time.perf_counter() - start) / repeats, answer


def peak_bytes(call: Callable[[], Any], device: torch.device) -> int | None:
    """The most tensor memory that the call adds at once. mps keeps no such count."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        return None
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        torch.autograd._enable_record_function(False)  # an event for each op would be slow over thousands of steps
        try:
            call()
        finally:
            torch.autograd._enable_record_function(True)
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for change in sorted(changes, key=lambda event: event.start_ns()):
        held += change.nbytes()
        peak = max(peak, held)
    return peak


def _is_ours(frame: Any) -> bool:
    """By the innermost function that is ours, transformers' or a layer's. Stock too computes attention and products."""
    while frame:
        package, function = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name
        if (
            package == "transformers"
            or function in ("forward", "attend", "attend_natively")
            or frame.f_globals is vars(matmul)
        ):
            return False
        if package == "hf_fastgen":
            return True
        frame = frame.f_back
    return False


def _own_share(call: Callable[[], Any], repeats: int) -> float:
    """The part of the time in which hf_fastgen's code runs."""
    seconds, last = {True: 0.0, False: 0.0}, time.perf_counter()

    def sample(_: int, frame: Any) -> None:
        nonlocal last
        is_fastgen = _is_ours(frame)
        now = time.perf_counter()
        seconds[is_fastgen] += now - last  # a signal waits for the running op, so samples differ in weight
        last = now

    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    try:
        for _ in range(repeats):
            call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return seconds[True] / sum(seconds.values())


def _in_other_order(call: Callable[[], Any]) -> Any:
    """As on a CPU where our C code never has torch's bits. Other settings keep its recordings apart."""
    settings = checks.settings
    with (
        mock.patch.multiple(checks, torchs_order=lambda *_: None, settings=lambda: (*settings(), OTHER_ORDER)),
        mock.patch.object(attention_checks, "torchs_orders", lambda _: None),
    ):
        return call()


def is_default(speed: dict[str, Any]) -> bool:
    """Whether our side is running as "fast", and not as one of the variants that are made from it."""
    return not speed and OTHER_ORDER not in checks.settings()


def _with_switches(workload: Workload, tally: Tally, device: torch.device, is_half: bool) -> Workload:
    """Adds our side with each speed option off, where that changes anything."""
    fast, variants, targets = workload.variants["fast"], dict(workload.variants), list(workload.targets)
    if "speed" in inspect.signature(fast).parameters:
        if device.type == "cpu":
            variants[NO_MATMUL] = functools.partial(fast, fast_matmul=False)
        if device.type == "cpu" and is_half:
            variants[OTHER_ORDER] = functools.partial(_in_other_order, fast)
        if tally.took("speculate"):
            variants[NO_DRAFTS] = functools.partial(fast, speculate=False)
            targets.append(Target(NO_DRAFTS, at_least=0.98))
        if tally.passes:
            variants[NO_REPLAY] = functools.partial(fast, replay=False)
    return replace(workload, variants=variants, targets=targets)


def _call(call: Callable[[], Any], device: torch.device) -> _Call:
    with counting() as tally:
        return _Call(*_seconds(call, 1, device), tally)


def _warm_up(call: Callable[[], Any], first: _Call, device: torch.device, budget: float) -> _Call:
    """The last call. They go on until one has nothing to record, or the time is spent."""
    last, spent = first, first.seconds
    for _ in range(_MOST_WARM_UPS):
        if last.tally.is_settled or spent + last.seconds > budget:
            break
        last = _call(call, device)
        spent += last.seconds
    return last


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return torch.equal(one, other) if isinstance(one, torch.Tensor) else one == other


def _agrees(agree: Callable[[Any, Any], bool], stock: _Call, first: _Call, last: _Call) -> bool:
    """A call that recordings served is checked too."""
    is_new = last.tally.replayed and not _is_same(first.answer, last.answer)
    return agree(stock.answer, first.answer) and (not is_new or agree(stock.answer, last.answer))


def _run(call: Callable[[], Any], times: list[float], device: torch.device) -> float:
    seconds = times[-1] if times else _seconds(call, 1, device)[0]
    repeats = max(1, round(_SHORTEST_RUN / seconds))
    return _seconds(call, repeats, device)[0] if times or repeats > 1 else seconds


def _summary(times: list[float], first: _Call, tally: Tally) -> dict[str, Any]:
    summary = {"median_s": statistics.median(times), "min_s": min(times), "max_s": max(times), "runs": len(times)}
    if tally.reports:
        summary["first_s"] = first.seconds
    if tally.passes:
        summary["replayed"] = tally.replayed / tally.passes
    return summary


def _counts(workload: Workload, call: _Call) -> list[Figure]:
    figures = workload.count(call.tally, call.answer) if workload.count else []
    if reports := call.tally.reports:
        figures.append(Figure("tokens fed", call.tally.tokens_fed))
        figures.append(Figure("tokens that stock feeds", sum(report.stock_tokens for report in reports)))
    return figures


def measure(
    workload: Workload,
    runs: int,
    device: torch.device,
    tick: Callable[[], Any],
    budget: float = math.inf,
    profiles: bool = False,
    only: Collection[str] | None = None,
    is_half: bool = False,
) -> dict[str, Any]:
    """Each variant's first calls warm it up and give the answers to check. Runs then alternate.

    A variant has `budget` seconds to warm up and as many for its runs, but gets one call for each.
    """
    if not workload.variants:
        return {"targets": [], "figures": list(map(vars, workload.figures))}
    forget_recordings()
    first = {name: _call(workload.variants[name], device) for name in ("fast", "stock")}
    workload = _with_switches(workload, first["fast"].tally, device, is_half)
    calls = {name: call for name, call in workload.variants.items() if name in first or only is None or name in only}
    agreements, last = {"fast": workload.agree, OTHER_ORDER: workload.agree, **workload.checks}, {}
    times: dict[str, list[float]] = {}
    for name, call in calls.items():
        first[name] = first.get(name) or _call(call, device)
        last[name] = warm = _warm_up(call, first[name], device, budget if workload.keeps_recordings else 0)
        if name in agreements and not _agrees(agreements[name], first["stock"], first[name], warm):
            return {"error": f"The answers differ from stock's in the variant {name!r}, so no time is reported."}
        # Our very first call also checks the kernels, once for the process.
        is_run = warm.seconds > _NEEDS_NO_WARMING and warm.tally.is_settled and warm is not first["fast"]
        times[name] = [warm.seconds] if is_run else []
    tallies = {name: call.tally for name, call in last.items()}  # of each variant's latest run
    for run in range(runs):
        for name, own in list(times.items())[:: -1 if run % 2 else 1]:
            if not own or (len(own) <= run and (len(own) + 1) * max(statistics.mean(own), _SHORTEST_RUN) <= budget):
                with counting() as tallies[name]:
                    own.append(_run(calls[name], own, device))
        tick()
    variants = {name: _summary(own, first[name], tallies[name]) for name, own in times.items()}
    targets = [one for one in workload.targets if one.precision in ("any", "half" if is_half else "float32")]
    if profiles or (only is None and any(target.memory for target in targets)):
        for name in ("stock", "fast"):
            variants[name]["peak_bytes"] = peak_bytes(calls[name], device)
    figures = workload.figures + _counts(workload, last["fast"])
    if profiles and device.type == "cpu":
        share = _own_share(calls["fast"], math.ceil(1 / variants["fast"]["median_s"]))
        figures.append(Figure("% of the call in hf_fastgen", 100 * share))
    verdicts = [verdict for target in targets if (verdict := _judge(target, variants))]
    return {"variants": variants, "targets": verdicts, "figures": list(map(vars, figures))}


def _judge(target: Target, variants: dict[str, dict]) -> dict[str, Any] | None:
    key = "peak_bytes" if target.memory else "median_s"
    over, under = (variants.get(name, {}).get(key) for name in (target.over, target.under))
    if over is None or not under:
        return None
    ratio = over / under
    is_met = ratio >= target.at_least if target.at_most is None else ratio <= target.at_most  # type: ignore[operator]
    return {**vars(target), "ratio": ratio, "met": is_met}
