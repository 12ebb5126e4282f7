"""Scores each pair in a pass of its own, without padding or a cache, which is right for any model."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from hf_fastgen.tasks.scoring.pairs import Pair
from hf_fastgen.tasks.scoring.scorer import Scorer
from hf_fastgen.tasks.scoring.seq2seq import decoder_ids, start_token


def score_one_by_one(scorer: Scorer, pairs: list[Pair]) -> Iterator[int]:
    """Yields the number of pairs that are newly done."""
    model = scorer.call.model
    flags = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    # The shortest pairs run first, since dynamic RoPE remembers a long row.
    for pair in sorted(pairs, key=lambda pair: len(pair.context) + len(pair.continuation)):
        inputs: dict[str, Any] = {"input_ids": pair.input_ids()}
        if model.config.is_encoder_decoder:
            inputs = {"input_ids": pair.context, "decoder_input_ids": decoder_ids(pair, start_token(model))}
        inputs["attention_mask"] = np.ones_like(inputs["input_ids"])  # or some models take a pad id for padding
        inputs = {name: scorer.upload(np.array([ids])) for name, ids in inputs.items()}
        count = len(pair.continuation)
        scorer.run({**inputs, **flags}, [scorer.targets(pair, 0, 0, count, count)])
        scorer.read()
        yield 1
