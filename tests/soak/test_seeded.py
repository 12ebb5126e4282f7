import contextlib

import pytest

from tests.soak.calls import rounds


@pytest.mark.slow
def test_every_finished_call_equals_its_lone_run():
    with contextlib.closing(rounds(threads=12, cases=25, calls=8)) as soak:
        outcomes = next(soak)
    assert outcomes["equal"] > 50 and outcomes["failed"] and outcomes["cancelled"]
    assert outcomes["steps in them"] > outcomes["passes"]
