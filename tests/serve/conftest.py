import pytest

from tests.serve.helpers import parts, serving


@pytest.fixture(scope="module")
def served(device):
    with serving(*parts(device=device)) as running:
        yield running


@pytest.fixture(scope="module")
def thinker(device):
    with serving(*parts(style="thinking", device=device)) as running:
        yield running
