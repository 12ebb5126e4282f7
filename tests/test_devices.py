import importlib
import inspect
import pkgutil
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from transformers import LogitsProcessor, StoppingCriteria

import hf_fastgen as fast
from hf_fastgen.controls.constraints.constraint import Constraint
from hf_fastgen.options.per_row import Form
from hf_fastgen.runtime.runner.buckets import LengthBucket
from tests.support.device_checks import DTYPES, check, runs_on_mps, watching
from tests.support.tokenizers import tokenizer_of
from tests.support.two_devices import two_devices


def sequences(count):
    return [[index, *range(index % 5)] for index in range(count)]


BUILDERS = {
    "FastNoBadWordsLogitsProcessor": lambda n, ids: (sequences(n), [1]),
    "FastSequenceBiasLogitsProcessor": lambda n, ids: ([[sequence, 1.0] for sequence in sequences(n)],),
    "FastSuppressTokensLogitsProcessor": lambda n, ids: (range(n), ids.device),
    "FastSuppressTokensAtBeginLogitsProcessor": lambda n, ids: (range(n), ids.shape[1], ids.device),
    "FastMinLengthLogitsProcessor": lambda n, ids: (99, list(range(n)), ids.device),
    "FastMinNewTokensLengthLogitsProcessor": lambda n, ids: (2, 99, list(range(n)), ids.device),
    "FastRepetitionPenaltyLogitsProcessor": lambda n, ids: (1.2,),
    "FastNoRepeatNGramLogitsProcessor": lambda n, ids: (3,),
    "FastEncoderNoRepeatNGramLogitsProcessor": lambda n, ids: (3, ids.new_zeros(len(ids), n)),
    "FastTopKLogitsWarper": lambda n, ids: (n,),
    "FastTopPLogitsWarper": lambda n, ids: (0.9, -torch.inf, n),
    "FastMinPLogitsWarper": lambda n, ids: (0.1, -torch.inf, n),
    "FastTypicalLogitsWarper": lambda n, ids: (0.9, -torch.inf, n),
    "BadWordsLogitsProcessor": lambda n, ids: ([f"thé {index}" for index in range(n)], tokenizer_of("byte_level")),
    "ChoicesLogitsProcessor": lambda n, ids: (list(map(str, range(n))), 10, 1, tokenizer_of("byte_level")),
    "OccurrencePenaltyLogitsProcessor": lambda n, ids: (0.5, 0.5),
    "ScopedRepetitionPenaltyLogitsProcessor": lambda n, ids: (1.2, 1, n, ids[:, :5]),
    "ScopedNoRepeatNGramLogitsProcessor": lambda n, ids: (3, 1, n, ids[:, :5]),
    "FastEosTokenCriteria": lambda n, ids: (list(range(n)),),
    "FastStopStringCriteria": lambda n, ids: (tokenizer_of("byte_level"), [f"end {index}" for index in range(n)]),
}


def column(ids, value):
    return ids.new_full((len(ids), 1), value)


class AnyAnswer(Constraint):
    eos_ids = (1,)

    def constrain(self, input_ids, scores, starts):
        return scores


def row_choices(count, ids):
    return [(list(map(str, range(count))), None), (["a"], False)], column(ids, 1), 10, 1, tokenizer_of("byte_level")


def by_part(ids):
    indices = [torch.arange(len(ids), device=ids.device)] * 2
    parts = [LengthBucket([], index, ids[index], ids.shape[1]) for index in indices]
    return parts, [fast.FastNoRepeatNGramLogitsProcessor(2)] * 2


BUILDERS |= {
    "ByBucket": lambda n, ids: by_part(ids),
    "RowForcedEos": lambda n, ids: (column(ids, 13), torch.arange(n, device=ids.device)),
    "RowLogitBias": lambda n, ids: ([dict.fromkeys(range(n), 1.0)] * len(ids), ids.device),
    "RowMaxLength": lambda n, ids: (column(ids, 13)[:, 0],),
    "RowStopStrings": lambda n, ids: (tokenizer_of("byte_level"), [(f"end {row}",) for row in range(len(ids))], 3),
    "RowTopK": lambda n, ids: (column(ids, n), n),
    "RowChoices": row_choices,
    "TopNSigmaLogitsWarper": lambda n, ids: (column(ids, 1), n),
    "XTCLogitsWarper": lambda n, ids: (0.5, 0.1, n),
    "DRYLogitsProcessor": lambda n, ids: (
        0.8,
        tokenizer_of("byte_level"),
        1.75,
        2,
        ["\n", "the end"],
        1,
        n,
        ids[:, :5],
    ),
    "ThinkingBudgetLogitsProcessor": lambda n, ids: (
        *(n, tokenizer_of("byte_level"), 10, ("<think>", "</think>")),
        [AnyAnswer()],
    ),
    "LoopCriteria": lambda n, ids: (1, 2, 4, 9, [True] * len(ids)),
}
# The first is abstract.
ON_THE_HOST = {"Constraint", "GrammarLogitsProcessor", "RowGrammars", "ToolCallLogitsProcessor"}
FOUND = pkgutil.walk_packages(fast.__path__, "hf_fastgen.")
LEFT_OUT = "_kernels", "__main__", "lm_eval"
MODULES = [importlib.import_module(found.name) for found in FOUND if not found.name.endswith(LEFT_OUT)]
CLASSES = {
    name: kind
    for module in MODULES
    for name, kind in inspect.getmembers(module, inspect.isclass)
    if kind.__module__.startswith("hf_fastgen") and issubclass(kind, LogitsProcessor | StoppingCriteria)
}


def test_every_processor_and_criterion_is_checked():
    assert set(CLASSES) == set(BUILDERS) | ON_THE_HOST


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", BUILDERS)
def test_is_fit_for_accelerators(name, dtype):
    keywords = {"prompt_length": 5} if name == "OccurrencePenaltyLogitsProcessor" else {}
    check(lambda entries, ids: CLASSES[name](*BUILDERS[name](entries, ids), **keywords), dtype)


@pytest.mark.slow
def test_choices_that_begin_later_are_fit_for_accelerators():
    check(lambda n, ids: partial(CLASSES["RowChoices"](*row_choices(n, ids)).constrain, starts=column(ids, 11)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_grammar_reads_the_device_once_and_mixes_no_devices(dtype):
    tokenizer, ids = tokenizer_of("byte_level"), torch.full((3, 4), 70)
    scores, numbers = torch.zeros(3, 320, dtype=dtype), torch.tensor([[0], [-1], [0]])
    for processor in (
        CLASSES["GrammarLogitsProcessor"](tokenizer, 4, regex="a+"),
        CLASSES["RowGrammars"]([Form("regex", "a+")], numbers, tokenizer, 4, 1),
    ):
        with two_devices():
            assert processor(ids, scores).dtype == dtype
        with watching("cpu") as watch:
            processor(ids, scores)
        assert watch.reads == ["tolist"] and not watch.float64 and all(map(runs_on_mps, watch.ops))


def transfer_each(entries, ids):
    for index in range(min(entries, 50)):
        torch.tensor([index]).to(ids.device)
    return lambda ids, scores: scores


def stepping(step):
    return lambda entries, ids: step


UNREADABLE = (DataDependentOutputException, DynamicOutputShapeException, AssertionError)
FAULTS = {
    "host tensor": (stepping(lambda ids, scores: scores + torch.zeros(60_000)), RuntimeError, "device"),
    "host result": (stepping(lambda ids, scores: torch.zeros(2)), AssertionError, "on the host"),
    "item": (stepping(lambda ids, scores: scores + ids.max().item()), UNREADABLE, "local_scalar"),
    "tolist": (stepping(lambda ids, scores: scores + len(ids.tolist())), UNREADABLE, "local_scalar|tolist"),
    "cpu": (stepping(lambda ids, scores: scores + len(ids.cpu())), AssertionError, "host reads"),
    "mask index": (stepping(lambda ids, scores: scores[scores > 0]), UNREADABLE, "nonzero|index"),
    "float64": (stepping(lambda ids, scores: scores.double().float()), AssertionError, "float64"),
    "take": (stepping(lambda ids, scores: scores.take(ids)), AssertionError, "not on mps"),
    "index_copy": (stepping(lambda ids, s: s.index_copy(0, ids[:, 0], s)), AssertionError, "not on mps"),
    "isin": (stepping(lambda ids, scores: torch.isin(ids, ids)), AssertionError, "not on mps"),
    "row loop": (stepping(lambda ids, scores: torch.stack([row + 1 for row in scores])), AssertionError, "over rows"),
    "step transfer": (stepping(lambda ids, scores: torch.ones(2).to(ids.device)), AssertionError, "in a step"),
    "entry loop": (lambda n, ids: lambda ids, scores: sum([scores] * min(n, 500)), AssertionError, "over entries"),
    "transfer per entry": (transfer_each, AssertionError, "grow with the list"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    build, error, message = FAULTS[fault]
    with pytest.raises(error, match=message):
        check(build)


def test_reads_of_real_tensors_are_counted():
    tensor = torch.ones(3)
    with watching("cpu") as watch:
        assert tensor.sum().item() == len(tensor.tolist()) == len(tensor.nonzero())
    assert len(watch.reads) == 3
