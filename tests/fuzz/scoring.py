"""A slow reference for `score`, and a fuzz against it."""

import contextlib
import copy
import functools
import random
from unittest import mock

import torch

import hf_fastgen
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.tasks.scoring import causal, seq2seq
from hf_fastgen.utils import device
from tests.support.forcing import cheap_passes
from tests.support.models import VOCABULARY, tiny_model

_FAMILIES = {
    **{family: {} for family in ("gpt2", "llama", "opt", "bloom", "lfm2", "qwen3_moe", "t5", "bart")},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 6, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
}


@torch.no_grad()
def logits_of(model, context, continuation):
    """[continuation, vocabulary], from one plain pass."""
    if model.config.is_encoder_decoder:
        ids = {"input_ids": context, "decoder_input_ids": [seq2seq.start_token(model), *continuation[:-1]]}
    else:
        ids = {"input_ids": context + continuation[:-1]}
    inputs = {name: torch.tensor([row], device=model.device) for name, row in ids.items()}
    mask = torch.ones_like(inputs["input_ids"])
    return model(**inputs, attention_mask=mask, use_cache=False).logits[0, -len(continuation) :].float().cpu()


def assert_right(scores, model, contexts, continuations, atol=2e-4):
    assert scores.token_ids == list(continuations) and len(scores.logprobs) == len(scores.is_greedy) == len(contexts)
    for index, (context, continuation) in enumerate(zip(contexts, continuations, strict=True)):
        logprobs = logits_of(model, context, continuation).log_softmax(1)
        expected = logprobs[range(len(continuation)), continuation]
        torch.testing.assert_close(scores.token_logprobs[index], expected, atol=atol, rtol=1e-4)
        torch.testing.assert_close(scores.logprobs[index], scores.token_logprobs[index].sum())
        best = logprobs.topk(2).values
        if (best[:, 0] - best[:, 1]).min() > 2 * atol:
            assert scores.is_greedy[index] == (logprobs.argmax(1).tolist() == continuation)


def random_pairs(pick, count=None, vocabulary=VOCABULARY):
    """They share headers, contexts and the starts of continuations. Some are equal, or cut one text elsewhere."""

    def tokens(fewest, most):
        return [pick.randrange(pick.choice([8, vocabulary, vocabulary])) for _ in range(pick.randint(fewest, most))]

    headers, pairs = [[], tokens(1, 30), tokens(1, 8)], []
    for _ in range(count or pick.randint(1, 6)):
        context, stem = pick.choice(headers) + tokens(1, 14), tokens(0, 3)
        pairs += [
            (context, pick.choice([[], stem]) + tokens(1, pick.choice([1, 9]))) for _ in range(pick.randint(1, 4))
        ]
        if pick.random() < 0.4:
            whole = sum(pick.choice(pairs), [])
            cut = pick.randint(1, len(whole) - 1)
            pairs += [(whole[:cut], whole[cut:]), pick.choice(pairs)]
    pick.shuffle(pairs)
    return [list(side) for side in zip(*pairs, strict=True)]


@contextlib.contextmanager
def small_limits(group_tokens=40, places=3, keys=100, vocabulary=VOCABULARY):
    """Tiny lists take several groups, passes and pieces of the head."""
    with (
        mock.patch.multiple(causal, _GROUP_TOKENS=group_tokens, _MOST_KEYS=keys, _STATE_TOKENS=4),
        mock.patch.object(seq2seq, "_MOST_KEYS", keys),
        mock.patch.object(ModelFacts, "most_logits", places * vocabulary),
    ):
        yield


@functools.cache
def _model(family, attention):
    return tiny_model(family, **_FAMILIES[family], **({"attn_implementation": attention} if attention else {}))


def compare(seed):
    pick = random.Random(seed)
    model = _model(pick.choice(list(_FAMILIES)), pick.choice([None, None, "eager"]))
    if pick.random() < 0.2:  # a hook closes every path, and a wrapper that of the head
        model = copy.deepcopy(model)
        if pick.random() < 0.5:
            model.register_forward_hook(lambda *_: None)
        else:
            model.forward = model.forward
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(device, "HOST_TYPES", pick.choice([{"cpu"}, set()])))
        stack.enter_context(hf_fastgen.install(prefix_cache=pick.choice([None, None, "1MB", "20kB"])))
        if pick.random() < 0.5:
            stack.enter_context(cheap_passes())
        if pick.random() < 0.6:
            stack.enter_context(small_limits(pick.choice([1, 15, 60]), pick.choice([1, 7]), pick.choice([1, 150])))
        contexts, continuations = random_pairs(pick)
        some = pick.randint(1, len(contexts))
        calls = [(contexts[:some], continuations[:some]), (contexts, continuations)]
        results = [hf_fastgen.score(model, *pairs) for pairs in calls]
    for scores, pairs in zip(results, calls, strict=True):
        assert_right(scores, model, *pairs, atol=1e-3)
    return True
