"""The thinned products of `tests/support/cases.py` hold what they promise."""

import itertools

import pytest

from tests.support.cases import covering, each_value, pairwise, slow

pytestmark = pytest.mark.any_version


@pytest.mark.parametrize("sizes", [(3,), (4, 2), (2, 2, 2, 2, 2), (6, 3, 2), (2, 5, 5, 2)], ids=str)
def test_each_value_and_each_pair_is_covered(sizes):
    first, further = covering(sizes)
    assert len(first) == max(sizes)
    assert [set(column) for column in zip(*first, strict=True)] == [set(range(size)) for size in sizes]
    for one, other in itertools.combinations(range(len(sizes)), 2):
        assert len({(case[one], case[other]) for case in first + further}) == sizes[one] * sizes[other]


@pytest.mark.parametrize(("thin", "further"), [(each_value, []), (pairwise, ["a-accelerator", "b-host"])])
def test_the_paths_are_an_axis_and_marks_are_kept(thin, further):
    @thin
    @pytest.mark.checkpoint
    @pytest.mark.parametrize("letter", ["a", *slow("b")])
    def example(either_path, letter): ...

    kept, merged = example.pytestmark
    names, cases = merged.args
    assert kept.name == "checkpoint" and names == ["letter", "either_path"]
    assert [case.id for case in cases] == ["a-host", "b-accelerator", *further]
    assert [case.id for case in cases if not case.marks] == ["a-host"]
