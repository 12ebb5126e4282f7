import gc
import hashlib
import logging

import pytest
import torch
from hypothesis import HealthCheck, settings

import hf_fastgen
from hf_fastgen.integration import plugin
from hf_fastgen.utils import device as device_paths

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the models are tiny, and tox runs several suites at once


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests that need no download run")
    parser.addoption("--most-cases", type=int, help="of each parametrized test: a sample, the same on every run")
    parser.addoption("--quick", action="store_true", help="no download, nothing slow, and two cases of each test")


def _is_whole(item, is_quick):
    return not is_quick and item.get_closest_marker("whole")


@pytest.hookimpl(trylast=True)  # after `-m` and `-k`
def pytest_collection_modifyitems(config, items):
    is_quick = config.getoption("--quick")
    most, cases = config.getoption("--most-cases") or (2 if is_quick else None), {}
    for item in sorted(items, key=lambda item: hashlib.sha1(item.nodeid.encode()).digest()):
        if not (is_quick and any(map(item.get_closest_marker, ("slow", "checkpoint")))):
            cases.setdefault((item.path, item.originalname), []).append(item)
    kept = {item for own in cases.values() for item in own[: None if _is_whole(own[0], is_quick) else most]}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and transformers


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(params=["host", "accelerator"])
def either_path(request, monkeypatch):
    """Runs a test with the CPU's shortcuts, and again as an accelerator would."""
    if request.param == "accelerator":
        monkeypatch.setattr(device_paths, "HOST_TYPES", set())
    return request.param


@pytest.fixture(autouse=True)
def pristine_transformers():
    torch.manual_seed(0)
    yield
    plugin._State.is_permanent = False
    hf_fastgen.uninstall()


@pytest.fixture
def logged_warnings():
    """The messages that reach transformers' logger, which does not propagate to pytest's."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    yield messages
    logging.getLogger("transformers").removeHandler(handler)
