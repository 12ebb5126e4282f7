"""Draws a run's speed-ups."""

from pathlib import Path
from typing import Any

# Each variant's label, color, and place within a workload's row. No workload has both peers.
_BARS = {
    "fast": ("hf_fastgen", "#0b62a4", -0.2),
    "CTranslate2": ("CTranslate2", "#e08a00", 0.2),
    "llama.cpp": ("llama.cpp", "#6a9a3a", 0.2),
}


def _baseline(times: dict[str, float]) -> float:
    """The quickest way to run stock."""
    return min(seconds for variant, seconds in times.items() if variant.startswith("stock"))


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    times = {
        name: {variant: figures["median_s"] for variant, figures in result["variants"].items()}
        for name, result in results["workloads"].items()
        if "variants" in result
    }
    figure = Figure((7, 1 + 0.36 * len(times)), layout="constrained")
    axes = figure.subplots()
    for variant, (label, color, offset) in _BARS.items():
        ratios = {
            row + offset: _baseline(own) / own[variant] for row, own in enumerate(times.values()) if variant in own
        }
        if ratios:
            bars = axes.barh(list(ratios), list(ratios.values()), 0.4, label=label, color=color)
            axes.bar_label(bars, fmt="%.1f×", padding=3, fontsize=8)
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(times)), list(times))
    axes.invert_yaxis()
    axes.set_xlabel(f"Times as fast as transformers {results['transformers']}, on {results['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)
