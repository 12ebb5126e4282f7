"""Runs random calls on one model at the same time, and compares each with its lone run."""

import itertools
import random

import torch

import hf_fastgen
from tests.fuzz.cases import case
from tests.support.forcing import early_recordings
from tests.support.threads import shared, together


def compare_shared(seed):
    """Returns whether any pass was shared."""
    model, pick, calls, expected = case(seed)[0], random.Random(-seed), [], []
    speed = dict(share_passes=pick.choice([None, True, True, True]), replay=pick.choice([None, False]))
    with hf_fastgen.install(**speed), early_recordings(), shared(0.02) as groups:
        for other, options, new in map(case, itertools.count(1000 * seed)):
            if other is not model or "cache_implementation" in options:  # that cache stays on the model
                continue
            call = {**options, **new, "max_new_tokens": 16, **({"seed": seed} if options["do_sample"] else {})}
            try:
                expected.append(model.generate(**call))
            except (ValueError, TypeError, IndexError, RuntimeError):
                continue
            calls.append(call)
            if len(calls) == 3:
                break
        outputs = together(model, calls)
    assert all(map(torch.equal, outputs, expected))
    return max(groups, default=0) > 1
