import pytest

from hf_fastgen.runtime.kernels import attention_checks, checks, onednn, product
from tests.support.spies import calls_to


@pytest.fixture(autouse=True)
def fresh_verdicts(monkeypatch):
    """A verdict on a stand-in for the product must not outlive its test."""
    monkeypatch.setattr(checks, "_verdicts", checks.BoundedCache(4096))
    monkeypatch.setattr(attention_checks, "_verdicts", checks.BoundedCache(1024))
    monkeypatch.setattr(checks, "_differs_on_rows", set())


@pytest.fixture
def ours():
    """The arguments of each product that a layer gives to our kernel. The self-check's are not among them."""
    with calls_to(product, "linear") as calls:
        yield calls


@pytest.fixture
def onednns():
    onednn.rule()  # which tries the op once
    with calls_to(onednn, "linear") as calls:
        yield calls
