"""Soaks shared passes: every finished call has to equal its lone run, nothing may hang, and memory has to stay flat."""

import argparse
import resource
import time

import torch
import transformers

from tests.soak.calls import rounds

parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
parser.add_argument("--minutes", type=float, default=10)
parser.add_argument("--threads", type=int, default=32)
arguments = parser.parse_args()
torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
end, peaks = time.monotonic() + 60 * arguments.minutes, []
for outcomes in rounds(arguments.threads, cases=200, calls=20):
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    print(dict(outcomes), "peak memory", peaks[-1], flush=True)
    if time.monotonic() > end:
        break
if peaks[-1] > 1.05 * peaks[len(peaks) // 2]:
    raise SystemExit("Memory grew by over 5% in the second half.")
