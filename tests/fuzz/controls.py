"""Random values of the controls, and a fuzz of them: our loop against stock's with our processors."""

import random
import warnings
from unittest import mock

import torch

import hf_fastgen
from hf_fastgen.controls.sampling.faults import DecodingError
from hf_fastgen.utils import device
from tests.constraints.schemas import random_schema
from tests.support.compare import EVERYTHING, assert_close, fast
from tests.support.models import inputs_for, tiny_model
from tests.support.tokenizers import tokenizer_of

_TOKENIZER = tokenizer_of("byte_level")
_MODELS = [tiny_model(family, vocab_size=300).double() for family in ("gpt2", "llama", "t5", "bart")]


def _form(pick):
    return pick.choice(
        [
            {"regex": pick.choice([r"[a-z]{2,9}\d?", "(the|cat| )+", ".*", "é|世界"])},
            {"json_schema": random_schema(pick)},
            {"grammar": 'start: "(" start ")" | /[a-e]+/'},
            {"choices": pick.sample(["a", "the", "the cat", "b", "end"], 3)},
        ]
    )


def more_options(pick):
    """New options for a model of 300 tokens or more. They all need the byte-level tokenizer, which the caller passes.

    Those for sampling only warn in other calls.
    """
    options = _form(pick) if pick.random() < 0.3 else {}
    if pick.random() < 0.25:  # short tags, which a random model writes by itself
        options |= {"thinking_budget": pick.choice([0, 2, 6]), "thinking_tags": pick.choice([("a", "b"), ("!", "?)")])}
    if pick.random() < 0.25:
        options |= {"dry_multiplier": pick.choice([0.8, 5.0]), "dry_allowed_length": pick.randint(1, 2)}
        options |= pick.choice([{}, {"dry_base": 3.0}, {"dry_sequence_breakers": ["a", "he c"]}])
    if pick.random() < 0.2:
        options["top_n_sigma"] = pick.choice([0.5, 2.0])
    if pick.random() < 0.2:
        options |= {"xtc_probability": pick.choice([0.5, 1.0]), "xtc_threshold": pick.choice([0.02, 0.1])}
    if pick.random() < 0.1:
        options["stop_on_loop"] = True
    return options


def _call(pick):
    model = pick.choice(_MODELS)
    beams, is_sampled = pick.choice([(1, False), (1, True), (1, True), (3, False)])
    options = inputs_for(model, [pick.randint(1, 9) for _ in range(pick.randint(1, 5))], pick.randrange(2**30))
    options |= dict(num_beams=beams, do_sample=is_sampled, tokenizer=_TOKENIZER, max_new_tokens=pick.choice([8, 25]))
    if is_sampled:
        options |= {"top_k": pick.choice([0, 20]), "num_return_sequences": pick.choice([1, 3]), "temperature": 1.5}
    for name, value in dict(repetition_penalty=1.3, forced_eos_token_id=1, bad_words=["at", "x"]).items():
        if pick.random() < 0.15:
            options[name] = value
    return model, options


def _compare_with_stocks_loop(model, options):
    output = fast(model, **options, **EVERYTHING)
    draws = output.sequences[:, -len(output.scores) :].split(1, 1)
    with hf_fastgen.install("processors"), mock.patch.object(torch, "multinomial", side_effect=draws):
        expected = model.generate(**options, **EVERYTHING)
    if options["num_beams"] > 1:
        assert_close(output.sequences_scores, expected.sequences_scores)
        return
    assert output.sequences.tolist() == expected.sequences.tolist()
    is_live = torch.arange(len(expected.scores)) < output.generated_lengths[:, None]
    assert_close(*(torch.stack(one.scores, 1)[is_live] for one in (output, expected)))


def _compare_rows_alone(model, options, pick):
    """A row with its own controls gets in a batch what a call with these gives it alone."""
    rows = [more_options(pick) for _ in options["input_ids"]]
    for row in rows:
        row.pop("dry_sequence_breakers", None)
        row.pop("thinking_tags", None)
    options = {**options, "thinking_tags": ("a", "b"), "return_dict_in_generate": True}
    together = fast(model, **options, per_row=[{**row, "seed": seed} for seed, row in enumerate(rows)]).texts
    samples = len(together) // len(rows)
    for place, row in enumerate(rows):
        own = {name: options[name][place : place + 1] for name in ("input_ids", "attention_mask")}
        alone = fast(model, **options | own | row, per_row=[{"seed": place}]).texts
        assert together[place * samples : (place + 1) * samples] == alone


def compare(seed):
    """Returns whether there was an answer to compare. Bans may leave a constrained row no token."""
    pick = random.Random(seed)
    model, options = _call(pick)
    torch.manual_seed(seed)
    with mock.patch.object(device, "HOST_TYPES", pick.choice([{"cpu"}, set()])), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*has no effect")
        try:
            _compare_with_stocks_loop(model, options | more_options(pick))
            if options["num_beams"] == 1:
                _compare_rows_alone(model, options, pick)
        except DecodingError:
            if "bad_words" not in options:
                raise
            return False
    return True
