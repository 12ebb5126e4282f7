"""Compares every text architecture of the installed transformers with stock."""

import argparse
import contextlib
import io
import multiprocessing
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from tqdm import tqdm

from tests.sweep.compare import compare
from tests.sweep.tiny import KINDS

_TITLES = {"causal": "Causal", "seq2seq": "Sequence-to-sequence", "masked": "Masked"}
_SPEEDS = ["fast", "partly fast", "stock", "not built"]
_INTRODUCTION = """`python -m tests.sweep --table docs/architectures.md` writes this page, here for transformers {}. It
builds a tiny random model of each architecture, and compares greedy search with and without a cache, beam search and
fill-mask with stock. The batches are ragged, and cross a sliding window and a dynamic RoPE threshold where the
architecture has one. All {} that could be built gave stock's answers.

"Fast" takes every path. "Partly fast" runs our loop or our batches without the path that the reason
[closes](decoding.md#when-a-path-is-closed). "Stock" runs transformers' loop with our processors. "Not built" is
untested: the sweep cannot shrink its config, or stock cannot run it on text alone. A checkpoint's own config may close
more paths, which `explain` shows."""


def _compare_quietly(architecture):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with contextlib.redirect_stdout(io.StringIO()):
        return compare(*architecture)


def _table(outcomes):
    text = _INTRODUCTION.format(transformers.__version__, sum(bool(one.compared) for one in outcomes.values()))
    lines = ["# Architectures", *(f"\n{textwrap.fill(paragraph, 120)}" for paragraph in text.split("\n\n"))]
    for kind, title in _TITLES.items():
        groups = defaultdict(list)
        for (own_kind, model_type), outcome in sorted(outcomes.items()):
            if own_kind == kind:
                groups[_SPEEDS.index(outcome.speed or "not built"), outcome.reason].append(model_type)
        lines += [f"\n## {title}\n", "| Path | Reason | Model types |", "|---|---|---|"]
        lines += [f"| {_SPEEDS[at]} | {why} | {', '.join(names)} |" for (at, why), names in sorted(groups.items())]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("model_types", nargs="*", help="default: all")
    parser.add_argument("--table", type=Path, metavar="FILE", help="write the table of paths here")
    arguments = parser.parse_args()
    architectures = [(kind, name) for kind, (_, names) in KINDS.items() for name in names]
    if unknown := set(arguments.model_types) - {name for _, name in architectures}:
        parser.error(f"transformers has no text model of the type {', '.join(sorted(unknown))}")
    architectures = [one for one in architectures if one[1] in arguments.model_types or not arguments.model_types]
    torch.set_num_threads(1)
    with multiprocessing.Pool(maxtasksperchild=8) as pool:
        found = tqdm(pool.imap(_compare_quietly, architectures), total=len(architectures), disable=None)
        outcomes = dict(zip(architectures, found, strict=True))
    for (kind, model_type), outcome in outcomes.items():
        for line in outcome.faults or ([] if outcome.compared else outcome.stock_errors[:1]):
            print("DIFFERS" if outcome.faults else "not built", kind, model_type, line)
    compared, faulty = (sum(bool(getattr(one, key)) for one in outcomes.values()) for key in ("compared", "faults"))
    print(f"{compared} of {len(outcomes)} architectures compared, {faulty} differ")
    if faulty:
        raise SystemExit(1)
    if arguments.table:
        arguments.table.write_text(_table(outcomes), encoding="utf-8")


if __name__ == "__main__":
    main()
