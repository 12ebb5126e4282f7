"""Times the variants of a workload against each other."""

import functools
import gc
import inspect
import math
import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from hf_fastgen.kernels import matmul, onednn
from hf_fastgen.planning.report import Report, observe

NO_MATMUL, NO_DRAFTS = "no fast_matmul", "no speculate"
_SHORTEST_RUN = 0.1  # seconds; quicker calls are repeated within a run
_NEEDS_NO_WARMING = 4  # seconds; a longer first call counts as a run


def by_make(amd: float, other: float) -> float:
    """Stock's matrix product is slow on AMD, so more is within reach there."""
    return amd if onednn.cpu_make() == "AMD" else other


def tokens_fed(call: Callable[[], Any]) -> tuple[int, int]:
    """Through the decoder, by us and by stock."""
    with observe((reports := []).append):
        call()
    return sum(report.tokens_fed for report in reports), sum(report.stock_tokens for report in reports)


@dataclass(frozen=True)
class Target:
    """A bound on the ratio of two variants' times, or of their peak memory."""

    over: str = "stock"
    under: str = "fast"
    at_least: float | None = None
    at_most: float | None = None
    memory: bool = False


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


def _seconds(call: Callable[[], Any], repeats: int, device: torch.device) -> tuple[float, Any]:
    gc.collect()
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        answer = call()
    synchronize()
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
        call()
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
        if package == "transformers" or function in ("forward", "attend") or frame.f_globals is vars(matmul):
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


def _with_switches(workload: Workload, reports: list[Report], device: torch.device) -> Workload:
    """Adds our side with each speed option off, where that changes anything."""
    fast, variants, targets = workload.variants["fast"], dict(workload.variants), list(workload.targets)
    if "speed" in inspect.signature(fast).parameters:
        if device.type == "cpu":
            variants[NO_MATMUL] = functools.partial(fast, fast_matmul=False)
        if any(report.fallback_reasons.get("speculate", "") is None for report in reports):
            variants[NO_DRAFTS] = functools.partial(fast, speculate=False)
            targets.append(Target(NO_DRAFTS, at_least=0.98))
    return replace(workload, variants=variants, targets=targets)


def measure(
    workload: Workload,
    runs: int,
    device: torch.device,
    tick: Callable[[], Any],
    budget: float = math.inf,
    profiles: bool = False,
) -> dict[str, Any]:
    """Each side's first call gives the answers to check. Runs then alternate, for `budget` seconds a variant."""
    with observe((reports := []).append):
        first = {name: _seconds(workload.variants[name], 1, device) for name in ("fast", "stock")}
    if not workload.agree(first["stock"][1], first["fast"][1]):
        return {"error": "The answers differ from stock's, so no time is reported."}
    workload = _with_switches(workload, reports, device)
    times: dict[str, list[float]] = {}
    for name, call in workload.variants.items():
        seconds = (first.get(name) or _seconds(call, 1, device))[0]
        times[name] = [seconds] if seconds > _NEEDS_NO_WARMING else []
    for run in range(runs):
        for name, own in list(times.items())[:: -1 if run % 2 else 1]:
            if len(own) <= run and sum(own) < budget:
                call = workload.variants[name]
                seconds = own[-1] if own else _seconds(call, 1, device)[0]
                repeats = max(1, round(_SHORTEST_RUN / seconds))
                own.append(_seconds(call, repeats, device)[0] if own or repeats > 1 else seconds)
        tick()
    variants: dict[str, dict[str, Any]] = {
        name: {"median_s": statistics.median(own), "min_s": min(own), "max_s": max(own), "runs": len(own)}
        for name, own in times.items()
    }
    if profiles or any(target.memory for target in workload.targets):
        for name in ("stock", "fast"):
            variants[name]["peak_bytes"] = peak_bytes(workload.variants[name], device)
    targets = [result for target in workload.targets if (result := _judge(target, variants))]
    figures = list(workload.figures)
    if reports:
        figures.append(Figure("tokens fed", sum(report.tokens_fed for report in reports)))
        figures.append(Figure("tokens that stock feeds", sum(report.stock_tokens for report in reports)))
    if profiles and device.type == "cpu":
        share = _own_share(workload.variants["fast"], math.ceil(1 / variants["fast"]["median_s"]))
        figures.append(Figure("% of the call in hf_fastgen", 100 * share))
    return {"variants": variants, "targets": targets, "figures": list(map(vars, figures))}


def _judge(target: Target, variants: dict[str, dict]) -> dict[str, Any] | None:
    key = "peak_bytes" if target.memory else "median_s"
    over, under = (variants.get(name, {}).get(key) for name in (target.over, target.under))
    if over is None or not under:
        return None
    ratio = over / under
    is_met = ratio >= target.at_least if target.at_most is None else ratio <= target.at_most  # type: ignore[operator]
    return {**vars(target), "ratio": ratio, "met": is_met}
