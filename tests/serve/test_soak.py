import gc

import pytest

from hf_fastgen.engine.job import Job
from hf_fastgen.serve.ticket import Ticket
from tests.serve.helpers import parts, serving, until
from tests.serve.soak import Client, soak


@pytest.mark.slow
def test_a_short_soak_leaves_nothing_behind():
    def alive():
        gc.collect()
        return sum(type(one) in (Job, Ticket) for one in gc.get_objects())

    before = alive()
    with serving(*parts()) as served:
        assert list(soak(served.port, clients=4, seconds=0).values()) == [4] * len(Client.ACTS)
        until(lambda: not served.worker.requests and alive() <= before)
