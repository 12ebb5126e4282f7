"""Runs a random call through our loops and through stock's, and compares the two."""

import contextlib
import copy
import math
import random
from unittest import mock

import torch
from transformers import DynamicCache

import hf_fastgen
from hf_fastgen.controls.sampling.faults import DecodingError
from hf_fastgen.planning.reasons.model import unusual_layers
from hf_fastgen.utils import compat, device
from hf_fastgen.utils.compat import CACHE
from tests.fuzz.cases import case
from tests.support.compare import EVERYTHING, assert_close, cache_layers, fast
from tests.support.forcing import cheap_passes, early_recordings, guesses, small_products, stacking_vendor

_JUNK = -1e6  # stock scores missing hypotheses near -1e9, before the length penalty


def _stock(model, options, new, draws=None):
    """New options take our processors in stock's loop. `draws` [rows, steps] stand in for stock's own."""
    with contextlib.ExitStack() as stack:
        if own := options.get("logits_processor"):  # or stock's `logits` would hold its edits
            options = {**options, "logits_processor": [lambda ids, scores: own[0](ids, scores.clone())]}
        if draws is not None:
            stack.enter_context(mock.patch.object(torch, "multinomial", side_effect=draws.split(1, 1)))
        new = {**new, "fastgen": "processors" if new else False}
        vars(model).pop("_cache", None)
        return model.generate(**options, **new, **EVERYTHING)


def _compare_rows(output, expected):
    assert output.sequences.tolist() == expected.sequences.tolist()
    is_live = torch.arange(len(expected.scores)) < output.generated_lengths[:, None]
    for key in ("scores", "logits"):
        assert_close(*(torch.stack(one[key], 1)[is_live] for one in (output, expected)))
    drawn = torch.stack(output.scores, 1).gather(2, output.sequences[:, -is_live.shape[1] :, None])[..., 0]
    assert drawn[is_live].gt(-torch.inf).all()
    if compat.CACHE in expected:
        is_whole = is_live[:, max(is_live.shape[1] - 2, 0)]
        for ours, theirs in zip(cache_layers(output), cache_layers(expected), strict=True):
            if getattr(theirs, "keys", None) is not None and theirs.keys.dim() == 4:
                # The padding's entries may be 0. The second turn reads the rest.
                is_kept = ours.keys.any(3, keepdim=True)
                assert_close(ours.keys[is_whole], (theirs.keys * is_kept)[is_whole])


def _compare_second_turn(model, options, output, expected):
    """Each goes on from its own cache, with the padding after a row's end masked."""
    is_live = torch.arange(len(expected.scores)) < output.generated_lengths[:, None]
    is_live |= model.config.model_type == "lfm2"  # its rows stay, and its state has taken in that padding
    mask = options["attention_mask"].repeat_interleave(options.get("num_return_sequences", 1), 0)
    ids = torch.nn.functional.pad(expected.sequences, (0, 2), value=11)
    turn = {"input_ids": ids, "attention_mask": torch.cat([mask, is_live, torch.ones_like(ids[:, :2])], 1)}
    turn.update(max_new_tokens=2, min_new_tokens=2, **EVERYTHING)
    ours = fast(model, **turn, **{compat.CACHE: output[compat.CACHE]})
    assert_close(ours.logits, model.generate(**turn, fastgen=False, **{compat.CACHE: expected[compat.CACHE]}).logits)


def _has_ties(expected):
    scores = expected.sequences_scores
    return bool((scores < _JUNK).any()) or len(scores.unique()) < len(expected.sequences.unique(dim=0))


def _all_tie(expected):
    """`remove_invalid_values` makes a row of bans finite. More than 2k tokens then tie, and any 2k may be kept."""
    return bool((torch.stack(expected.scores).amax(2) < _JUNK).any())


def _compare_beams(output, expected):
    is_real = expected.sequences_scores > _JUNK
    assert_close(output.sequences_scores[is_real], expected.sequences_scores[is_real])
    assert (output.sequences_scores[~is_real] < _JUNK).all()
    if not _has_ties(expected):
        assert output.sequences.tolist() == expected.sequences.tolist()
        assert torch.equal(output.beam_indices.long(), expected.beam_indices.long())


def _compare_alone(model, options, new, pick):
    """A row with its own options and seed gets in a batch what it gets alone."""
    rows = [
        {"seed": row, "max_new_tokens": pick.randint(1, math.ceil(options["max_new_tokens"]))}
        | pick.choice([{}, {"do_sample": False}, {"top_k": 0}, {"temperature": 0.7, "top_p": 0.8}, {"top_k": 3}])
        | pick.choice([{}, {"repetition_penalty": 1.3}, {"presence_penalty": 1.0}])
        for row in range(len(options["attention_mask"]))
    ]
    by_position = ("logits_processor", "prefix_allowed_tokens_fn", "cache_implementation")
    by_position += ("encoder_repetition_penalty",)  # transformers 4 applies it to the wrong samples
    options = {name: value for name, value in options.items() if name not in by_position}
    options.update(new, return_dict_in_generate=True)
    row, samples = pick.randrange(len(rows)), options.get("num_return_sequences", 1)
    own = {name: value[row : row + 1] for name, value in options.items() if isinstance(value, torch.Tensor)}
    alone = fast(model, **options | own, per_row=rows[row : row + 1]).sequences
    together = fast(model, **options, per_row=rows).sequences[row * samples : (row + 1) * samples]
    assert together[:, : alone.shape[1]].tolist() == alone.tolist()


def compare(seed):
    """Returns whether there was an answer to compare. Where we raise, stock has to fail or to have no token either."""
    (model, options, new), pick = case(seed), random.Random(-seed)
    paths = pick.choice([({"cpu"}, set()), (set(), set()), (set(), {"cpu"})])
    with mock.patch.multiple(device, HOST_TYPES=paths[0], LATE_TYPES=paths[1]), contextlib.ExitStack() as stack:
        stack.enter_context(cheap_passes() if pick.random() < 0.7 else contextlib.nullcontext())
        stack.enter_context(small_products() if seed % 2 else contextlib.nullcontext())
        # The calls below then find each other's prompts and replies.
        speed = {
            "prefix_cache": pick.choice([None, None, "1MB", 30_000]),
            "speculate": pick.choice([None, True, False]),
            "replay": pick.choice([None, None, False, "graphs"]),
            "exact": pick.choice([None, False]),
        }
        stack.enter_context(early_recordings() if pick.random() < 0.3 else contextlib.nullcontext())
        stack.enter_context(hf_fastgen.install(**speed))
        try:
            torch.manual_seed(seed)
            vars(model).pop("_cache", None)
            output = fast(model, **options, **new, **EVERYTHING)
        except Exception as error:
            if not _stock_fails_too(model, options, new, error):
                raise
            return False
        draws = output.sequences[:, -len(output.scores) :] if options["do_sample"] else None
        try:
            expected = _stock(model, options, new, draws)
        except (ValueError, TypeError, IndexError, RuntimeError, AttributeError):
            return False
        (_compare_beams if options["num_beams"] > 1 else _compare_rows)(output, expected)
        has_turns = not model.config.is_encoder_decoder and "input_ids" in options and options["num_beams"] == 1
        if has_turns and compat.CACHE in expected and "cache_implementation" not in options:
            _compare_second_turn(model, options, output, expected)
        stack.enter_context(guesses(expected.sequences, pick.choice([0, 0.6, 1]), pick.choice([2, 4, 16])))
        torch.manual_seed(seed)
        plain = fast(model, **options, **new)  # with no outputs to fill, it takes further shortcuts
        has_ties = _has_ties(expected) if options["num_beams"] > 1 else options["do_sample"] and _all_tie(expected)
        assert torch.equal(plain, output.sequences) or has_ties
        torch.manual_seed(seed)
        lean = fast(model, **options, **new, return_dict_in_generate=True)
        assert torch.equal(lean.sequences, output.sequences) or has_ties
        if options["do_sample"]:
            with contextlib.suppress(DecodingError):  # other draws may lead where every token is banned
                _compare_alone(model, options, new, pick)
    return True


def _stock_fails_too(model, options, new, error):
    try:
        expected = _stock(model, options, new)
    except Exception:
        return True
    has_token = torch.stack(expected.scores).amax(2).isfinite().all()
    is_junk = options["num_beams"] > 1 and _all_tie(expected) and (expected.sequences_scores < _JUNK).any()
    return isinstance(error, DecodingError) and (not has_token or is_junk)


def _takes_a_cache(model, options, expected):
    cache = expected.get(CACHE)
    is_plain = type(cache) is DynamicCache and not unusual_layers(cache) and not model.config.is_encoder_decoder
    return is_plain and not options.get("cache_implementation")


def compare_half(seed):
    """One row of the same call in half precision, under default settings, has stock's very logits."""
    (model, options, _), pick = case(seed), random.Random(-seed)
    model = copy.deepcopy(model).to(pick.choice([torch.bfloat16, torch.float16]))
    if "input_ids" not in options:
        return False
    options = {name: value[:1] if isinstance(value, torch.Tensor) else value for name, value in options.items()}
    options.update(num_beams=1, num_return_sequences=1, do_sample=False, max_new_tokens=24)
    length = int(options["attention_mask"].sum())
    if not model.config.is_encoder_decoder:
        options.update({name: options[name][:, -length:] for name in ("input_ids", "attention_mask")})
    try:
        with hf_fastgen.install():  # or `fastgen=False` is an unknown keyword
            expected = _stock(model, options, {})
    except (ValueError, TypeError, IndexError, RuntimeError, AttributeError):
        return False
    if not torch.stack(expected.scores).amax(2).isfinite().all():
        return False
    drafts = guesses(expected.sequences, 0.8, pick.choice([2, 4, 16]))
    product = pick.choice([contextlib.nullcontext, stacking_vendor])()
    has_own_cache = pick.random() < 0.4 and _takes_a_cache(model, options, expected)
    if has_own_cache:
        options[CACHE] = DynamicCache(config=model.config)
    with small_products(), early_recordings(), drafts, product:
        vars(model).pop("_cache", None)
        output = fast(model, **options, **EVERYTHING)
    assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits))
    if has_own_cache:
        pairs = zip(options[CACHE].layers, expected[CACHE].layers, strict=True)
        assert all(torch.equal(ours.values, theirs.values) for ours, theirs in pairs)
    return True
