"""Changes something between two calls, again and again, and compares each call with stock."""

import contextlib
import random

import torch

import hf_fastgen
from tests.support.changes import FOREIGN, KNOWN, assert_close
from tests.support.forcing import early_recordings, small_products
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import replays

_CALLS = [((9,), {}), ((9,), {"speculate": False}), ((7, 4), {}), ((5, 5), {"num_beams": 2})]


def compare_changed(seed):
    """Returns whether any step was replayed."""
    pick = random.Random(seed)
    model = tiny_model("llama", attn_implementation=pick.choice(["sdpa", "sdpa", "eager"]))
    cache = pick.choice([None, None, "1MB"])
    # A prefix cache sees functions, but not the numbers that they read.
    unseen = ("class attribute", "global number", "closure") if cache else ()
    known = [change for name, change in KNOWN.items() if name not in unseen]
    with (
        hf_fastgen.install(prefix_cache=cache),
        early_recordings(),
        small_products(),
        replays() as served,
        contextlib.ExitStack() as patches,
    ):
        for _ in range(8):
            lengths, options = pick.choice(_CALLS)
            options = dict(options, **inputs_for(model, lengths), max_new_tokens=8, min_new_tokens=8)
            options.update(return_dict_in_generate=True, output_logits=True)
            logits = model.generate(**options).logits
            options.pop("speculate", None)
            assert_close(torch.stack(logits), torch.stack(model.generate(**options, fastgen=False).logits))
            if pick.random() < 0.5:
                patches.close()
            change = pick.choice(known if pick.random() < 0.8 else list(FOREIGN.values()))
            change(model, pick.uniform(0.5, 1.1), patches)
    return bool(served)
