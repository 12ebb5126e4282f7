"""Compares random combinations of options with stock, for as long as you like."""

import argparse
import itertools
import time
import traceback
import warnings
from collections import Counter

import torch
import transformers

from tests.fuzz import call_formats, controls, drafts, quantized, scoring, tools
from tests.fuzz.changes import compare_changed
from tests.fuzz.compare import compare, compare_half
from tests.fuzz.sharing import compare_shared

_IN_TURN = controls.compare, compare_half, compare_shared, tools.compare, drafts.compare, scoring.compare
_IN_TURN += compare_changed, call_formats.compare, *quantized.CHECKS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--minutes", type=float, default=60, help="default: 60. With 0, one case is run")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    end, counts = time.monotonic() + 60 * arguments.minutes, Counter()
    for seed in itertools.count(arguments.seed):
        try:
            for check in (compare, _IN_TURN[seed % len(_IN_TURN)]):
                counts["equal" if check(seed) else "not served by stock"] += 1
        except Exception:
            counts["faults"] += 1
            print(f"Seed {seed}: {traceback.format_exc(-2)}", flush=True)
        if time.monotonic() > end:
            break
    print(f"Seeds {arguments.seed} to {seed}: {dict(counts)}")
    raise SystemExit(counts["faults"] > 0)


if __name__ == "__main__":
    main()
