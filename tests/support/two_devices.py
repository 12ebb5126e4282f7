"""Finds a mix of devices in code that reads its tensors, and so cannot run on a fake device.

The CPU plays both parts. A tensor that the checked code makes without naming a tensor's device counts as the host's.
"""

import contextlib
import sys
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_MARK = "_is_on_host"


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _marked(result, is_on_host=True):
    for tensor in _tensors(result):
        setattr(tensor, _MARK, is_on_host)
    return result


class _Host(str):
    """Stands for the `device` of a host tensor."""

    type = "cpu"


class _TwoDevices(TorchFunctionMode):
    def __init__(self, package):
        super().__init__()
        self.package = package

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result, given = func(*args, **kwargs), _tensors((args, kwargs))
        is_checked = sys._getframe(1).f_globals["__name__"].startswith(self.package)
        on_host = [getattr(tensor, _MARK, False) for tensor in given]
        if isinstance(result, torch.device):
            return _Host("cpu") if is_checked and on_host[0] else result
        named = [*(args[1:] if name == "to" else ()), kwargs.get("device"), "cpu" if name == "cpu" else None]
        if target := next((one for one in named if isinstance(one, str | torch.device)), None):
            return _marked(result.detach() if given else result, is_checked and isinstance(target, str))
        if not given:
            return _marked(result, is_checked)
        assert not (is_checked and name == "numpy" and not on_host[0]), "`numpy` of a tensor on the device"
        # PyTorch takes scalars and indices from the host.
        counted = given[:1] if name in ("__getitem__", "__setitem__") and not on_host[0] else given
        sides = {
            getattr(tensor, _MARK, False) for tensor in counted if tensor.dim() or not getattr(tensor, _MARK, False)
        }
        assert len(sides) < 2, f"`{name}` mixes devices"
        return _marked(result, all(on_host))


@contextlib.contextmanager
def two_devices(package="hf_fastgen."):
    from_numpy = torch.from_numpy
    with mock.patch.object(torch, "from_numpy", lambda array: _marked(from_numpy(array))), _TwoDevices(package):
        yield
