"""Times the variants of a workload against each other."""

import gc
import math
import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

_SHORTEST_RUN = 0.1  # seconds; quicker calls are repeated within a run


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
    variants: dict[str, Callable[[], Any]]  # "stock", "fast" and any others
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


def _peak_bytes(call: Callable[[], Any], device: torch.device) -> int | None:
    """The most tensor memory that the call holds at once, beyond what was held before it. mps keeps no such count."""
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
    """By the innermost function that is ours, transformers' or a layer's. Stock computes what `attend` does, too."""
    while frame:
        package, function = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name
        if package == "transformers" or function in ("forward", "attend"):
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
        is_ours = _is_ours(frame)
        now = time.perf_counter()
        seconds[is_ours] += now - last  # a signal waits for the running op, so samples differ in weight
        last = now

    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    try:
        for _ in range(repeats):
            call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return seconds[True] / sum(seconds.values())


def measure(
    workload: Workload, runs: int, device: torch.device, tick: Callable[[], Any], is_whole_call: bool
) -> dict[str, Any]:
    """One untimed call of each variant gives the answers to check. Timed runs then alternate."""
    first = {name: _seconds(call, 1, device) for name, call in workload.variants.items()}
    if not workload.agree(first["stock"][1], first["fast"][1]):
        return {"error": "The answers differ from stock's, so no time is reported."}
    warm = {
        name: seconds if seconds > 2 else _seconds(workload.variants[name], 1, device)[0]
        for name, (seconds, _) in first.items()
    }
    times: dict[str, list[float]] = {name: [] for name in first}
    for run in range(runs):
        for name in list(times)[:: -1 if run % 2 else 1]:
            repeats = max(1, round(_SHORTEST_RUN / warm[name]))
            times[name].append(_seconds(workload.variants[name], repeats, device)[0])
        tick()
    variants = {
        name: {
            "median_s": statistics.median(seconds),
            "min_s": min(seconds),
            "max_s": max(seconds),
            "first_s": first[name][0],
            "peak_bytes": _peak_bytes(workload.variants[name], device) if name in ("stock", "fast") else None,
        }
        for name, seconds in times.items()
    }
    targets = [result for target in workload.targets if (result := _judge(target, variants))]
    figures = list(workload.figures)
    if is_whole_call and device.type == "cpu":
        share = _own_share(workload.variants["fast"], math.ceil(1 / warm["fast"]))
        figures.append(Figure("% of the call in hf_fastgen", 100 * share, at_most=5))
    return {"variants": variants, "targets": targets, "figures": list(map(vars, figures))}


def _judge(target: Target, variants: dict[str, dict]) -> dict[str, Any] | None:
    key = "peak_bytes" if target.memory else "median_s"
    over, under = (variants.get(name, {}).get(key) for name in (target.over, target.under))
    if over is None or not under:
        return None
    ratio = over / under
    is_met = ratio >= target.at_least if target.at_most is None else ratio <= target.at_most  # type: ignore[operator]
    return {**vars(target), "ratio": ratio, "met": is_met}
