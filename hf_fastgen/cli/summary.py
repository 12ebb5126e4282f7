"""What a program's calls saved, and what stood in their way."""

import os
from collections import Counter

from hf_fastgen.planning.report import Report, closed_by_reason
from hf_fastgen.utils.reason import Paths, Reason

_REASONS_SHOWN, _REASONS_KEPT = 3, 1000
_NO_ADVICE = "Nothing in the call: it follows from the model or the job."
# Read on import, which here comes before the program's first line.
_EARLY = "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT", "TRANSFORMERS_OFFLINE", "OMP_NUM_THREADS"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class Summary:
    def __init__(self) -> None:
        self._calls = self._fast_calls = self._tokens_fed = self._stock_tokens = 0
        self._counts: Counter[Reason] = Counter()  # of the calls that gave each reason
        self._paths: dict[Reason, dict[str, None]] = {}  # that it closed
        self._environment = {name: os.environ.get(name) for name in _EARLY}

    def add_call(self, report: Report) -> None:
        self._calls += 1
        self._fast_calls += bool(report.stock_tokens)
        self._tokens_fed += report.tokens_fed
        self._stock_tokens += report.stock_tokens
        self.add_paths(report.paths)

    def add_paths(self, paths: Paths) -> None:
        for reason, closed in closed_by_reason(paths).items():
            self._add_reason(reason, closed, 1)

    def merge(self, other: "Summary") -> None:
        """Adds that of another process."""
        self._calls += other._calls
        self._fast_calls += other._fast_calls
        self._tokens_fed += other._tokens_fed
        self._stock_tokens += other._stock_tokens
        for reason, count in other._counts.items():
            self._add_reason(reason, list(other._paths[reason]), count)

    def _add_reason(self, reason: Reason, closed: list[str], count: int) -> None:
        if reason in self._counts or len(self._counts) < _REASONS_KEPT:
            self._counts[reason] += count
            self._paths.setdefault(reason, {}).update(dict.fromkeys(closed))

    def __str__(self) -> str:
        lines = [f"hf_fastgen: {_counted(self._calls, 'generate call')}, {self._fast_calls:,} on its loops."]
        if (saved := self._stock_tokens - self._tokens_fed) >= 0 and self._stock_tokens:
            share = saved / self._stock_tokens
            lines.append(
                f"  Not computed: {saved:,} of the {self._stock_tokens:,} tokens that stock feeds ({share:.0%})."
            )
        elif saved:
            lines.append(
                f"  Computed: {self._tokens_fed:,} tokens with drafts, where stock feeds {self._stock_tokens:,}."
            )
        for reason, count in self._counts.most_common(_REASONS_SHOWN):
            lines.append(f"  Closed in {_counted(count, 'call')}: {', '.join(self._paths[reason])}")
            lines += [f"    Why: {reason}.", f"    To change: {reason.advice or _NO_ADVICE}"]
        if late := [name for name, value in self._environment.items() if os.environ.get(name) != value]:
            lines.append(f"  The program set {', '.join(late)} after the imports. Export that before the command.")
        return "\n".join(lines)
