"""Compares `score` with plain passes, on a tiny model of every architecture: `python -m tests.sweep.scoring`."""

import contextlib
import random
import warnings
from collections import Counter

import transformers

import hf_fastgen
from hf_fastgen.tasks.scoring import head
from hf_fastgen.tasks.scoring.plan import BATCHING, HEAD
from tests.fuzz.scoring import assert_right, logits_of, random_pairs, small_limits
from tests.support.forcing import cheap_passes
from tests.support.spies import calls_to
from tests.sweep.tiny import KINDS, VOCABULARY, candidates

# The first ids stand for images and the like.
_PAIRS = [[[token + 8 for token in ids] for ids in side] for side in random_pairs(random.Random(3), 3, 100)]


def _model(kind, model_type, variant):
    """None if stock cannot run it."""
    for build in candidates(kind, model_type, variant):
        with contextlib.suppress(Exception):
            model = build()
            if model.config.is_encoder_decoder:
                model.config.decoder_start_token_id = 2
            logits_of(model, _PAIRS[0][0], _PAIRS[1][0])
            return model
    return None


def compare(kind, model_type):
    """The paths that `score` took, or None if there is no model."""
    paths = None
    for variant in ("plain", "window"):
        if (model := _model(kind, model_type, variant)) is None:
            break
        paths = set(hf_fastgen.explain(hf_fastgen.score, model, *_PAIRS).fast)
        limits = small_limits(40, 5, 400, VOCABULARY)
        with cheap_passes(), limits, calls_to(head._RunOnce) as bodies, calls_to(head._HeadAt) as heads:
            scores = hf_fastgen.score(model, *_PAIRS)
        assert_right(scores, model, *_PAIRS, atol=1e-3)
        assert bool(heads) == (HEAD in paths) and len(bodies) >= len(heads), "`forward` goes around a stand-in"
    return paths


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts = Counter()
    for kind in ("causal", "seq2seq", "image-text"):
        for model_type in KINDS[kind][1]:
            try:
                paths = compare(kind, model_type)
                counts["not built" if paths is None else "fast" if BATCHING in paths else "plain"] += 1
            except Exception as error:
                counts["refused" if "`score` needs" in str(error) else "faults"] += 1
                print(f"{kind} {model_type}: {error!r:.300}", flush=True)
    print(dict(counts))
    raise SystemExit(counts["faults"] > 0)


if __name__ == "__main__":
    main()
