import pytest

from tests.fuzz import call_formats
from tests.fuzz.tools import compare


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 6])
def test_random_tools_give_valid_calls_in_any_loop_and_batch(first):
    assert sum(map(compare, range(first, first + 6))) > 1


@pytest.mark.slow
def test_random_templates_carry_their_calls():
    assert sum(map(call_formats.compare, range(3))) > 1
