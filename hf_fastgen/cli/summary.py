"""What a program's calls saved, and what stood in their way."""

import os
from collections import Counter

from hf_fastgen.planning.report import Report, closed_by_reason
from hf_fastgen.utils.reason import Paths, Reason

_REASONS_SHOWN, _REASONS_KEPT = 3, 1000
_NO_ADVICE = "Nothing in the call: it follows from the model or the job."
# Libraries read these variables when they are imported, which here comes before the program's first line.
_EARLY = "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT", "TRANSFORMERS_OFFLINE", "OMP_NUM_THREADS"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Summary:
    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._counts: Counter[Reason] = Counter()  # how many calls gave each reason
        self._paths: dict[Reason, dict[str, None]] = {}  # the paths that each reason closed, in order
        self._environment = {name: os.environ.get(name) for name in _EARLY}

    def add_call(self, report: Report) -> None:
        self._totals.update(calls=1, fast_calls=int(report.stock_tokens > 0))
        self._totals.update(tokens_fed=report.tokens_fed, stock_tokens=report.stock_tokens)
        self.add_paths(report.paths)

    def add_paths(self, paths: Paths) -> None:
        for reason, closed in closed_by_reason(paths).items():
            self._add_reason(reason, closed, 1)

    def merge(self, other: "Summary") -> None:
        """Adds the summary of another process."""
        self._totals += other._totals
        for reason, count in other._counts.items():
            self._add_reason(reason, list(other._paths[reason]), count)

    def _add_reason(self, reason: Reason, closed: list[str], count: int) -> None:
        if reason in self._counts or len(self._counts) < _REASONS_KEPT:
            self._counts[reason] += count
            self._paths.setdefault(reason, {}).update(dict.fromkeys(closed))

    def __str__(self) -> str:
        calls = _counted(self._totals["calls"], "generate call")
        lines = [f"hf_fastgen: {calls}, {self._totals['fast_calls']:,} on its loops."]
        fed, stock = self._totals["tokens_fed"], self._totals["stock_tokens"]
        saved = stock - fed
        if saved >= 0 and stock:
            lines.append(f"  Not computed: {saved:,} of the {stock:,} tokens that stock feeds ({saved / stock:.0%}).")
        elif saved:
            lines.append(f"  Computed: {fed:,} tokens with drafts, where stock feeds {stock:,}.")
        for reason, count in self._counts.most_common(_REASONS_SHOWN):
            lines.append(f"  Closed in {_counted(count, 'call')}: {', '.join(self._paths[reason])}")
            lines += [f"    Why: {reason}.", f"    To change: {reason.advice or _NO_ADVICE}"]
        if late := [name for name, value in self._environment.items() if os.environ.get(name) != value]:
            lines.append(f"  The program set {', '.join(late)} after the imports. Export that before the command.")
        return "\n".join(lines)
