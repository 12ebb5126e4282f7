import contextlib
import gc
import itertools
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hf_fastgen
from hf_fastgen.api import patches
from hf_fastgen.planning import call
from hf_fastgen.runtime.cache.layers import PooledLayer
from tests.support.compare import EOS_IDS, fast
from tests.support.forcing import cheap_passes, small_products
from tests.support.models import inputs_for, left_padded, random_ids, tiny_model
from tests.support.spies import calls_to, tokens_fed
from tests.support.tokenizers import tokenizer_of

CALLS = [
    dict(bad_words_ids=[[20], [21, 22]], no_repeat_ngram_size=2),
    dict(num_beams=3, stop_strings=["a", "e"]),
    dict(do_sample=True, seed=1, top_p=0.8, num_return_sequences=3, bad_words=["the", "a"]),
    dict(do_sample=True, per_row=[{"seed": 2}, {"do_sample": False}, {"seed": 3, "max_new_tokens": 2}]),
    dict(num_beams=2, choices=["the cat", "the dog", "end"]),
    dict(num_beams=4, beam_merge="text", length_penalty=0.0),
    dict(json_schema={"type": "array", "items": {"type": "integer"}}, dry_multiplier=1.0, stop_on_loop=True),
    dict(do_sample=True, seed=4, top_n_sigma=2.0, xtc_probability=0.5, thinking_budget=2, thinking_tags=("a", "b")),
    dict(num_beams=4, num_beam_groups=2, diversity_penalty=1.0),
    dict(num_beams=3, force_words=["the"]),
    dict(fastgen=False, num_beams=2),
    dict(fastgen="processors", repetition_penalty=1.5, frequency_penalty=1.0),
]


def setting(family="llama", device="cpu"):
    model = tiny_model(family, device, vocab_size=300)
    inputs = left_padded([random_ids(20, 0) + random_ids(length, length) for length in (1, 7, 4)], device)
    return model, dict(inputs, eos_token_id=EOS_IDS, max_new_tokens=8, tokenizer=tokenizer_of("byte_level"))


@contextlib.contextmanager
def all_paths(prefix_cache):
    with (
        cheap_passes(),
        small_products(),
        hf_fastgen.install(prefix_cache=prefix_cache, speculate=True, fast_matmul=True),
    ):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bart"])
def test_threads_that_share_a_model_and_a_prefix_cache_give_their_solo_answers(device, family):
    (model, common), start = setting(family, device), threading.Barrier(len(CALLS))

    def run(options):
        common_ones = {**common, "tokenizer": None} if options.get("fastgen") is False else common
        return model.generate(**{k: v for k, v in common_ones.items() if v is not None}, **options).tolist()

    def run_often(options):
        start.wait()
        return [run(options) for _ in range(3)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with all_paths(cache := hf_fastgen.PrefixCache(40_000)), ThreadPoolExecutor(len(CALLS)) as pool:
            answers = list(pool.map(run_often, CALLS))
    finally:
        sys.setswitchinterval(interval)
    with hf_fastgen.install(speculate=False, fast_matmul=False):
        assert answers == [[run(options)] * 3 for options in CALLS]
    assert bool(cache.nbytes) == (family == "llama")


def interrupted(run, error, after):
    """Raises `error` as that many of hf_fastgen's functions have been entered. Returns whether `run` got so far."""
    entered = itertools.count()

    def trace(frame, event, argument):
        # A generator may be closed where an error is ignored.
        is_generator = frame.f_code.co_flags & 0x20
        if frame.f_globals.get("__name__", "").startswith("hf_fastgen") and not is_generator and next(entered) == after:
            raise error

    sys.settrace(trace)
    try:
        run()
    except error:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "error"),
    list(zip(CALLS[:10], [KeyboardInterrupt, MemoryError] * 5, strict=True)),
    ids=lambda value: ",".join(value) if isinstance(value, dict) else None,
)
def test_an_interruption_anywhere_leaves_the_next_call_right(options, error):
    model, common = setting()
    expected = fast(model, **common, **options)
    with all_paths(cache := hf_fastgen.PrefixCache(40_000)):
        # Each call begins at another place, so that together they are dense in the code that all of them run first.
        for after in itertools.accumulate(itertools.count(1 + 2 * CALLS.index(options), 21)):
            if after % 4 < 2:
                cache.clear()
            if not interrupted(lambda: model.generate(**common, **options), error, after):
                break
            assert not patches.State.users and call.CURRENT.get() is None
            assert torch.equal(model.generate(**common, **options), expected)
    assert after > 100


def work_and_memory(model, rows, length, tokens):
    """Counted, not timed: the tokens fed, the most slots in a layer, and Python's calls."""
    prompts = [random_ids(length // 2, 0) + random_ids(length // 2 - row % 5, row + 1) for row in range(rows)]
    options = dict(left_padded(prompts), max_new_tokens=tokens, min_new_tokens=tokens, dry_multiplier=1.0)
    options.update(tokenizer=tokenizer_of("byte_level"), bad_words=["the"], stop_strings="the end", top_logprobs=2)
    calls = itertools.count()
    with all_paths("1GB"), calls_to(PooledLayer, "set_stores") as stores, tokens_fed(model) as fed:
        sys.setprofile(lambda frame, event, _: event == "call" and next(calls))
        try:
            model.generate(**options, return_dict_in_generate=True)
        finally:
            sys.setprofile(None)
    return sum(fed), max(count * size for _, count, size, _ in stores), next(calls)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(40, 60, 6), (4, 600, 6), (4, 60, 60)], ids=["rows", "prompt", "reply"])
def test_ten_times_the_job_takes_no_more_than_twelve_times_the_work(shape):
    model, _ = setting()
    work_and_memory(model, 2, 20, 2)  # tables are compiled once
    for small, large in zip(work_and_memory(model, 4, 60, 6), work_and_memory(model, *shape), strict=True):
        assert 0 < large <= 12 * small


@pytest.mark.slow
def test_ever_new_lists_leave_memory_flat():
    model, common = setting()
    common.update(max_new_tokens=1, **inputs_for(model, (3,)))

    def held_after(numbers):
        for number in numbers:
            lists = [
                {"bad_words": [f"word {number}", "cat"]},
                {"bad_words_ids": [[number % 300, number // 300, 20]], "sequence_bias": [[[21], number + 0.5]]},
                {"choices": [[20 + number % 250], [20 + number // 250]]},
            ]
            model.generate(**common, **lists[number % 3], stop_strings=f"stop {number}")
        sys._clear_type_cache()  # it holds on to thousands of attribute names
        gc.collect()
        tensors = sum(type(one) is torch.Tensor for one in gc.get_objects())
        return tracemalloc.get_traced_memory()[0], tensors

    with hf_fastgen.install():
        held_after(range(600))
        tracemalloc.start()
        try:
            memory, tensors = zip(*(held_after(range(first, first + 150)) for first in (600, 750, 900)), strict=True)
        finally:
            tracemalloc.stop()
    # A leak shows in both stretches, and a table that Python resizes in one. A compiled list takes thousands of bytes.
    assert tensors[2] <= tensors[0] and min(memory[1] - memory[0], memory[2] - memory[1]) < 20_000
