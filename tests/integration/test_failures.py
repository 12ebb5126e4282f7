"""In a lazy input, a bad item costs no other item its result, and its error names it alone."""

import functools
import re
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import hf_fastgen
from hf_fastgen.tasks.fill_mask import task_runner as job_runner
from hf_fastgen.tasks.fill_mask.reader import Reader
from hf_fastgen.tasks.text_generation import batcher as scheduler
from tests.fill_mask.test_pipeline import TEXTS, assert_same, pipelines
from tests.integration.test_lists import BASE, PROMPTS, generator_of
from tests.support.compare import lazy_generators
from tests.support.spies import calls_to, list_batches

UNREADABLE = "an entry that the dataset cannot load"
OPTIONS = {**BASE, "max_new_tokens": 2}


class Entries(torch.utils.data.Dataset):
    def __init__(self, entries):
        self.entries = entries

    def __len__(self):
        return len(self.entries)

    def __getitem__(self, index):
        if self.entries[index] == UNREADABLE:
            raise KeyError("text")
        return self.entries[index]


def outcomes(results):
    """Each result, or the positions that its error names."""
    reading, found = iter(results), []
    while True:
        try:
            found.append(next(reading))
        except StopIteration:
            return found
        except Exception as error:
            found.append(set(map(int, re.findall(r"(?:prompt|text|input) at position (\d+)", str(error)))))


def with_bad_items(good, bad):
    return st.lists(st.one_of(st.sampled_from(good), st.sampled_from(bad)), min_size=2, max_size=9)


@functools.cache
def generating():
    """`<new>` has no embedding, so it fails inside a batch. The long prompt runs out of positions."""
    size = len(generator_of().tokenizer)
    generator = generator_of(n_positions=32)
    generator.model.resize_token_embeddings(size, mean_resizing=False)
    generator.tokenizer.add_tokens(["<new>"])
    return generator, {prompt: generator(prompt, **OPTIONS) for prompt in PROMPTS}


@functools.cache
def filling():
    stock, fast = pipelines()
    fast.tokenizer.add_tokens(["<new>"])
    return fast, {text: stock(text) for text in TEXTS}


@lazy_generators
@settings(max_examples=25)
@given(
    with_bad_items(PROMPTS, [None, 7, UNREADABLE, "q" * 40, "the <new> cat"]),
    st.sampled_from([3, 256]),
    st.sampled_from([("dataset", None), ("dataset", 1), ("generator", "auto")]),
)
@example([*PROMPTS, "q" * 40], 256, ("dataset", None))
def test_text_generation(items, window, way):
    (generator, answers), (kind, batch_size) = generating(), way
    items = items if kind == "dataset" else [None if item == UNREADABLE else item for item in items]
    inputs = Entries(items) if kind == "dataset" else (item for item in items)
    with hf_fastgen.install(), mock.patch.object(scheduler, "_LAZY_WINDOW", window):
        found = outcomes(generator(inputs, **OPTIONS, batch_size=batch_size))
    assert found == [answers.get(item, {place}) for place, item in enumerate(items)]


@lazy_generators
@settings(max_examples=40)
@given(
    with_bad_items(TEXTS, [None, 7, UNREADABLE, "no mask", "the <new> <mask>"]),
    st.sampled_from([3, 128]),
    st.sampled_from([None, 2]),
    st.booleans(),
)
def test_fill_mask(items, window, batch_size, is_dataset):
    fast, answers = filling()
    inputs = Entries(items) if is_dataset else (item for item in items)
    with mock.patch.object(job_runner, "_DATASET_WINDOW", window):
        found = outcomes(fast(inputs, batch_size=batch_size))
    for place, (item, outcome) in enumerate(zip(items, found, strict=True)):
        if item in answers:
            assert_same(outcome, answers[item])
        else:
            assert outcome == {place}


def test_the_others_still_share_batches():
    generator, _ = generating()
    with hf_fastgen.install(), list_batches() as runs:
        outcomes(generator(Entries([*PROMPTS, None, "q" * 40, *PROMPTS]), **OPTIONS))
    assert list(map(len, runs)) == [16, 1]
    with calls_to(Reader, "run") as runs:
        assert len(outcomes(filling()[0](Entries([*TEXTS, None, *TEXTS])))) == 11 and len(runs) == 1


@pytest.mark.parametrize("entry", [{"regex": "("}, {"top_p": 2}, "top_p"], ids=str)
@pytest.mark.parametrize(("place", "batch_size"), [(0, None), (2, None), (2, 1)])
def test_a_bad_entry_of_per_row_fails_alone(entry, place, batch_size):
    (generator, answers), prompts = generating(), PROMPTS[:4]
    options = dict(OPTIONS, per_row=[entry if row == place else None for row in range(4)], batch_size=batch_size)
    hf_fastgen.install()
    found = outcomes(generator(Entries(prompts), **options))
    assert found == [{place} if row == place else answers[prompt] for row, prompt in enumerate(prompts)]
    with pytest.raises(ValueError, match=f"^The prompt at position {place}"):
        generator(prompts, **options)


@lazy_generators
def test_a_second_loop_over_a_generators_results_goes_on():
    hf_fastgen.install()
    for (pipe, answers), options in ((generating(), {**OPTIONS, "batch_size": "auto"}), (filling(), {"batch_size": 4})):
        item = next(iter(answers))
        results = pipe((entry for entry in (item, None, item, item)), **options)
        with pytest.raises((TypeError, ValueError), match="position 1"):
            for _ in results:
                pass
        assert sum(1 for _ in results) == 2


def test_workers_go_on_after_a_bad_item():
    hf_fastgen.install()
    for (pipe, answers), options in ((generating(), OPTIONS), (filling(), {})):
        item = next(iter(answers))
        found = outcomes(pipe(Entries([item, None, UNREADABLE, item]), **options, num_workers=1))
        assert found[1:3] == [{1}, {2}] and [type(outcome) for outcome in found] == [list, set, set, list]


def test_a_list_stops_at_its_first_error():
    fast, _ = filling()
    with calls_to(Reader, "run") as runs, pytest.raises(RuntimeError, match="`top_k`"):
        fast(TEXTS[:1] * 16, top_k=10**6)
    assert len(runs) == 5  # 16 texts, then 8, 4, 2 and 1
