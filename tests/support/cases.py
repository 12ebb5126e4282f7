"""Decorators that thin out the product of a test's `parametrize` marks, with `either_path` as one more axis."""

import inspect
import itertools
from collections import Counter

import pytest

PATHS = ["host", "accelerator"]
_PARAM = type(pytest.param())


def each_value(test):
    """For axes that do not interact: each value of each axis runs once at least."""
    return _thinned(test, has_pairs=False)


def pairwise(test):
    """Any two values meet in some case. The cases that `each_value` would leave out are slow."""
    return _thinned(test, has_pairs=True)


def slow(*values):
    """Further values of one parameter, which `--quick` and the older versions of transformers leave out."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def covering(sizes):
    """Tuples of indices: those that hold each value of each axis, and further ones that complete all pairs."""
    cases = list(itertools.product(*map(range, sizes)))
    values = {case: set(enumerate(case)) for case in cases}
    pairs = {case: set(itertools.combinations(enumerate(case), 2)) for case in cases}
    seen, uses, first, further = set(), Counter(), [], []

    def merit(case):
        return len(values[case] - seen), len(pairs[case] - seen), -sum(uses[value] for value in values[case])

    while True:
        best = max(cases, key=merit)
        if values[best] | pairs[best] <= seen:
            return first, further
        (further if values[best] <= seen else first).append(best)
        seen |= values[best] | pairs[best]
        uses.update(values[best])


def _axis(names, values, ids=None):
    """The names, and a `pytest.param` with an id for each value."""
    names, params = [names] if isinstance(names, str) else list(names), []
    for index, value in enumerate(values):
        param = value if isinstance(value, _PARAM) else pytest.param(*([value] if len(names) == 1 else value))
        label = ids[index] if isinstance(ids, list) else "-".join(str((ids or str)(one)) for one in param.values)
        params.append(pytest.param(*param.values, marks=param.marks, id=label))
    return names, params


def _thinned(test, has_pairs):
    axes = [_axis(*mark.args, **mark.kwargs) for mark in test.pytestmark if mark.name == "parametrize"]
    test.pytestmark = [mark for mark in test.pytestmark if mark.name != "parametrize"]
    indirect = ["either_path"] if "either_path" in inspect.signature(test).parameters else []
    axes += [_axis(name, PATHS) for name in indirect]

    def case_at(indices, *marks):
        chosen = [params[index] for (_, params), index in zip(axes, indices, strict=True)]
        return pytest.param(
            *(value for param in chosen for value in param.values),
            marks=[*marks, *(mark for param in chosen for mark in param.marks)],
            id="-".join(param.id for param in chosen),
        )

    first, further = covering([len(params) for _, params in axes])
    cases = [*map(case_at, first), *(case_at(indices, pytest.mark.slow) for indices in further if has_pairs)]
    return pytest.mark.parametrize([name for names, _ in axes for name in names], cases, indirect=indirect)(test)
