import gc
import itertools
import logging
import platform

import pytest
import torch
from hypothesis import HealthCheck, settings

import hf_fastgen
from hf_fastgen.api import patches
from hf_fastgen.planning.reasons import sharing
from hf_fastgen.runtime.kernels import attention_checks, checks, matmul, vendor
from hf_fastgen.runtime.kernels.library import library
from hf_fastgen.tasks.text_generation.batcher import Batcher
from hf_fastgen.utils import device as device_paths
from tests.support.cases import PATHS

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the models are tiny, and tox runs several suites at once


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests that need no download run")
    parser.addoption(
        "--quick", action="store_true", help="two cases of each test that is not slow and needs no download"
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        left_out = {item for item in items if any(map(item.get_closest_marker, ("slow", "checkpoint")))}
        for _, cases in itertools.groupby([item for item in items if item not in left_out], lambda item: item.function):
            left_out.update(list(cases)[1:-1])
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def pytest_sessionstart():
    gc.disable()  # the imports of the collection leave next to no garbage


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and transformers
    gc.enable()


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(params=PATHS)
def either_path(request, monkeypatch):
    """Runs a test with the CPU's shortcuts, and again as an accelerator would."""
    if request.param == "accelerator":
        monkeypatch.setattr(device_paths, "HOST_TYPES", set())
    return request.param


@pytest.fixture
def our_order(monkeypatch, device):
    """torch sums half precision in our product's order, so the paths that need that are open on any x86 CPU.

    With bfloat16 instructions it would go through oneDNN, which has another.
    """
    if device.type != "cpu" or platform.machine() not in ("x86_64", "AMD64") or library() is None:
        pytest.skip("our product has torch's order only on an x86 CPU, with the C kernels")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


@pytest.fixture
def other_order(monkeypatch):
    """No product keeps a row's bits in a wider pass, as on a GPU."""
    monkeypatch.setattr(matmul, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(checks, "torchs_order", lambda *_: None)
    monkeypatch.setattr(attention_checks, "torchs_orders", lambda _: None)
    monkeypatch.setattr(vendor, "keeps_row_bits", lambda *_: False)


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    """On a larger machine, torch's one thread would turn `share_passes` off."""
    monkeypatch.setattr(sharing, "usable_cores", lambda: 2)


@pytest.fixture(autouse=True)
def pristine_transformers():
    torch.manual_seed(0)
    yield
    patches.State.is_permanent = False
    hf_fastgen.uninstall()


@pytest.fixture(autouse=True)
def batches_hide_no_fault_of_ours(monkeypatch):
    """A batch that fails runs again in halves, and would give the right answers in the end."""
    after_error = Batcher._after_error

    def checked(batcher, error, *rest):
        if isinstance(error, AttributeError | NameError | AssertionError):
            raise error
        return after_error(batcher, error, *rest)

    monkeypatch.setattr(Batcher, "_after_error", checked)


@pytest.fixture
def logged_warnings():
    """The messages that reach transformers' logger, which does not propagate to pytest's."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    yield messages
    logging.getLogger("transformers").removeHandler(handler)
