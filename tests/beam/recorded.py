"""Cases for the beam modes of transformers 4.55.4. Under that version, `python -m tests.beam.recorded` records them."""

import functools
import json
import random
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support.models import VOCABULARY, tiny_model

DATA = Path(__file__).with_name("transformers-4.55.4.jsonl")
GROUP_SEEDS, WORD_SEEDS = range(60), range(100, 130)


@functools.cache
def model_of(family):
    """Its weights depend on their names alone, since versions initialize differently."""
    model = tiny_model(family)
    for name, parameter in model.named_parameters():
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.3, parameter.shape)
        is_scale = parameter.dim() == 1 and name.endswith("weight")
        parameter.data.copy_(torch.from_numpy(values) + is_scale)
    return model


def no_multiples_of_three(row, ids):
    return [token for token in range(VOCABULARY) if token < 3 or (token + row + len(ids)) % 3]


_CHOICES = {
    "early_stopping": [False, True, "never"],
    "length_penalty": [1.0, 1.0, 0.0, 2.0, -0.5],
    "max_new_tokens": [9, 10, 14],
    "eos_token_id": [1, 1, [1, 5, 6, 7]],
    "pad_token_id": [0, 1],
    "sequence_bias": [None, [[[1], 2.0]], [[[1], 4.0]]],
    "repetition_penalty": [1.0, 1.0, 1.7],
    "no_repeat_ngram_size": [0, 0, 2],
    "min_new_tokens": [None, None, 3],
    "forced_eos_token_id": [None, None, None, 1],
}


def random_call(seed, mode):
    """A model's family and the arguments of `generate`, for the mode "groups" or "words"."""
    draw = random.Random(seed)
    family, lengths = (
        draw.choice(["gpt2", "llama", "t5", "bart"]),
        [draw.randint(2, 5) for _ in range(draw.randint(1, 3))],
    )
    rows = [[draw.randrange(8, 30) for _ in range(length)] for length in lengths]
    gaps = [[0] * (max(lengths) - length) for length in lengths]
    ids = torch.tensor(
        [row + gap if family in ("t5", "bart") else gap + row for row, gap in zip(rows, gaps, strict=True)]
    )
    options = {name: draw.choice(values) for name, values in _CHOICES.items()}
    options.update(input_ids=ids, attention_mask=(ids > 0).long())
    if not ids[:, 0].all():
        options["repetition_penalty"] = None  # versions differ on whether it counts left padding
    if mode == "groups":
        groups, size = draw.randint(2, 4), draw.randint(1, 3)
        options.update(num_beams=groups * size, num_beam_groups=groups, diversity_penalty=draw.choice([0.3, 1.0, 5.0]))
        options.update(num_return_sequences=draw.choice([1, groups * size]), renormalize_logits=draw.random() < 0.2)
        options.update(prefix_allowed_tokens_fn=no_multiples_of_three if draw.random() < 0.2 else None)
    else:
        tokens = iter(draw.sample(range(30, VOCABULARY), 18))

        def phrase():
            return [next(tokens) for _ in range(draw.randint(1, 3))]

        words = [phrase() if draw.random() < 0.6 else [phrase(), phrase()] for _ in range(draw.randint(1, 2))]
        options.update(num_beams=draw.randint(3, 8), force_words_ids=words)
    return family, {name: value for name, value in options.items() if value is not None}


@functools.cache
def recorded():
    return {case["seed"]: case for case in map(json.loads, DATA.read_text().splitlines())}


if __name__ == "__main__":
    assert transformers.__version__ == "4.55.4"
    with DATA.open("w") as file:
        for seed in [*GROUP_SEEDS, *WORD_SEEDS]:
            family, options = random_call(seed, "groups" if seed in GROUP_SEEDS else "words")
            output = model_of(family).generate(**options, return_dict_in_generate=True, output_scores=True)
            scores = [round(score, 5) for score in output.sequences_scores.tolist()]
            case = {"seed": seed, "sequences": output.sequences.tolist(), "scores": scores}
            print(json.dumps(case, separators=(",", ":")), file=file)
