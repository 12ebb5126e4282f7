"""A random model and call, from a seed."""

import functools
import random

import torch
from transformers import MaxLengthCriteria

from tests.support.models import inputs_for, left_padded, random_ids, tiny_model
from tests.support.tokenizers import tokenizer_of

VOCABULARY = 300
_MODELS = [
    *[(family, ()) for family in ("gpt2", "llama", "opt", "bloom", "t5", "bart")],
    ("mistral", (("sliding_window", 6),)),
    ("lfm2", ()),
    ("gpt2", (("vocab_size", 50_257),)),
    ("llama", (("attn_implementation", "eager"),)),
]
_WORDS = ["the", "cat", "a", "e", "an", "st", "the end", "B", "."]


@functools.cache
def model_of(family, overrides):
    """In double precision, so that rounding decides no choice. Eager attention gives NaN there."""
    model = tiny_model(family, **{"vocab_size": VOCABULARY, **dict(overrides)})
    return model if model.config._attn_implementation == "eager" else model.double()


@functools.cache
def _tokenizer():
    return tokenizer_of("byte_level")


def _inputs(model, pick):
    distinct = inputs_for(model, [pick.randint(1, 9) for _ in range(pick.randint(1, 5))], pick.randrange(2**30))
    count = len(distinct["input_ids"])
    if not model.config.is_encoder_decoder and pick.random() < 0.4:  # a tree of very uneven prompts
        prompts = [[]]
        for _ in range(count + 2):
            prompts.append(pick.choice(prompts) + random_ids(pick.choice([1, 2, 5, 20]), pick.randrange(9)))
        distinct = left_padded(prompts[-count:])
    rows = pick.choices(range(count), k=pick.randint(1, 7)) if pick.random() < 0.4 else list(range(count))
    inputs = {name: value[rows] for name, value in distinct.items()}
    if pick.random() < 0.1:
        inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
    if model.config.is_encoder_decoder and pick.random() < 0.2:
        width = pick.randint(1, 3)
        inputs["decoder_input_ids"] = torch.tensor([pick.choices(range(4, 40), k=width) for _ in rows])
    return inputs


def _some(pick, share, **choices):
    return {name: pick.choice(values) for name, values in choices.items() if pick.random() < share}


def _row_by_parity(ids, scores):
    """Somebody else's processor, which needs stock's rows and works in place."""
    scores[1::2, 30:130] += 1.5
    return scores


def case(seed):
    """The model, the options that stock has too, and the new ones that also work in stock's loop."""
    pick = random.Random(seed)
    model = model_of(*pick.choice(_MODELS))

    def tokens(most):
        return pick.sample(range(4, VOCABULARY), pick.randint(1, most))

    beams, is_sampled = pick.choice([(1, False), (1, False), (1, True), (1, True), (2, False), (3, False), (5, False)])
    eos = [1, *tokens(pick.choice([1, 2, 8, 50]))]
    options = {**_inputs(model, pick), "num_beams": beams, "do_sample": is_sampled, "eos_token_id": eos}
    options |= {"max_new_tokens": pick.choice([1, 2, 5, 12, 30]), "pad_token_id": pick.choice([0, 0, 1, 3])}
    options |= _some(
        pick,
        0.12,
        min_new_tokens=[1, 4],
        min_length=[3, 12],
        repetition_penalty=[0.6, 1.4],
        no_repeat_ngram_size=[1, 2, 3],
        bad_words_ids=[[tokens(3) for _ in range(pick.choice([1, 300]))]],
        sequence_bias=[[[tokens(2), pick.uniform(-4, 4)] for _ in range(40)]],
        suppress_tokens=[tokens(200)],
        begin_suppress_tokens=[tokens(200)],
        forced_bos_token_id=[17],
        forced_eos_token_id=[1],
        renormalize_logits=[True],
        remove_invalid_values=[True],
        use_cache=[False],
        stop_strings=[pick.sample(_WORDS, 3)],
        logits_processor=[[_row_by_parity]],
        stopping_criteria=[[lambda ids, scores: ids[:, -1] % 7 == 0]],
        prefix_allowed_tokens_fn=[lambda row, ids: list(range(1 + (row + len(ids)) % 3, VOCABULARY, 3))],
    )
    options |= _some(pick, 0.04, exponential_decay_length_penalty=[(2, 1.3)], cache_implementation=["static"])
    if beams == 1 and "cache_implementation" not in options:
        own_limit = [MaxLengthCriteria(pick.choice([3, 11, 14.5, 25])), *options.get("stopping_criteria", ())]
        options |= _some(pick, 0.12, stopping_criteria=[own_limit], max_new_tokens=[0.5, 4.5, 7.0])
    if "input_ids" in options:
        options |= _some(pick, 0.08, encoder_no_repeat_ngram_size=[1, 2], encoder_repetition_penalty=[1.5])
    if beams > 1:
        options |= _some(
            pick,
            0.5,
            length_penalty=[-1.0, 0.0, 0.6, 2.0],
            early_stopping=[True, "never"],
            num_return_sequences=[2, beams],
        )
    if is_sampled:
        options |= _some(
            pick, 0.35, temperature=[0.5, 1.7], top_k=[0, 1, 7], top_p=[0.3, 0.9], num_return_sequences=[2, 11]
        )
        options |= _some(pick, 0.1, min_p=[0.1], typical_p=[0.6], epsilon_cutoff=[0.01], eta_cutoff=[0.02])
    if is_sampled and model.config.vocab_size > VOCABULARY:  # so wide a row has a top-p of its own
        options |= {"top_k": 0, "top_p": 0.9, "num_return_sequences": 1}
    new = _some(
        pick,
        0.06,
        bad_words=[pick.sample(_WORDS, 4)],
        presence_penalty=[-1.0, 2.0],
        frequency_penalty=[-0.5, 1.0],
        repetition_scope=["generated"],
        repetition_window=[1, 4],
        stop_scope=["generated"],
    )
    if model.config.vocab_size > VOCABULARY:
        options["max_new_tokens"] = min(options["max_new_tokens"], 5)
    if "stop_strings" in options or "bad_words" in new:
        options["tokenizer"] = _tokenizer()
    return model, options, new
