"""Checks code for cuda and mps with neither at hand, by running it on a fake device and watching its ops."""

import contextlib
import functools
import re
import sys
from pathlib import Path

import torch
import torchgen
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_fastgen.utils.bounded_cache import BoundedCache

# Fake cuda and mps do not work on a CPU build, and plain meta tensors let some mixes of devices pass.
FAKE = torch.device("meta")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
_UNRELIABLE_ON_MPS = {"isin", "multinomial", "exponential_"}
# These have a kernel for mps in torch 2.13, and none in 2.6, which is the oldest that we accept. By the two versions'
# `native_functions.yaml`, without special functions, linear algebra, ops on images and backward passes.
_LATE_ON_MPS = """_assert_async _cummax_helper _cummin_helper _embedding_bag _embedding_bag_forward_only _logcumsumexp
    _sample_dirichlet _standard_gamma _to_sparse _unique angle cauchy erfc gcd geometric hardshrink index_copy
    index_reduce kthvalue lcm log_normal nanmedian native_dropout nonzero_static round.decimals rsub.Tensor sinc
    unique_dim vdot"""


@functools.cache
def _declarations():
    text = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
    return {block.partition("(")[0]: re.sub("#.*", "", block) for block in text.split("\n- func: ")[1:]}


def runs_on_mps(name):
    block = _declarations().get(name, "")
    if {name, name.partition(".")[0].rstrip("_")} & set(_LATE_ON_MPS.split()):
        return False
    if re.search(r"\bMPS\b|Composite(Ex|Im)plicitAutograd(NonFunctional)?[:,]", block):
        return True
    if delegate := re.search(r"structured_delegate: (\S+)", block):
        return runs_on_mps(delegate[1])
    # With no table, an op is composite. One that is not declared is generated from one that is.
    return "dispatch:" not in block


class Watch(TorchDispatchMode):
    """Records the ops on tensors of one device type."""

    def __init__(self, device_type):
        super().__init__()
        self.device_type = device_type
        self.ops, self.reads, self.float64, self.transfers = [], [], [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        there = [tensor for tensor in given + made if tensor.device.type == self.device_type]
        name = func.name().removeprefix("aten::")
        if there and func.namespace == "aten":
            self.ops.append(name)
            self.float64 += [name] * any(tensor.dtype == torch.float64 for tensor in there)
            is_copy = name in ("_to_copy", "copy_") and len(there) < len(given + made)
            self.transfers += is_copy or name == "lift_fresh"
            takes_mask = any(tensor.dtype == torch.bool for tensor in given[1:])
            is_dynamic = torch.Tag.dynamic_output_shape in func.tags and (name != "index.Tensor" or takes_mask)
            if is_dynamic or torch.Tag.data_dependent_output in func.tags:
                self.reads.append(name)
        return result


class _Conversions(TorchFunctionMode):
    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name in ("tolist", "numpy", "cpu") and args[0].device.type == self.watch.device_type:
            self.watch.reads.append(name)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def watching(device_type):
    # Not `inference_mode`, which hides some reads.
    with torch.no_grad(), Watch(device_type) as watch, _Conversions(watch):
        yield watch


def caches():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("hf_fastgen.")]
    return {value for module in modules for value in vars(module).values() if isinstance(value, BoundedCache)}


def _forget():
    for cache in caches():
        cache.clear()


def _run(build, rows, entries, dtype):
    _forget()
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            ids = torch.zeros(rows, 12, dtype=torch.long, device=FAKE)
            scores = torch.zeros(rows, 60_000, dtype=dtype, device=FAKE)
            with watching(FAKE.type) as construction:
                step = build(entries, ids)
                step(ids, scores)  # tables move to the device at the first step
            with watching(FAKE.type) as later:
                assert step(ids, scores).device == FAKE, "result on the host"
    finally:
        _forget()
    return construction, later


def check(build, dtype=torch.float32):
    """`build(entries, input_ids)` makes a processor or criterion. A mix of devices or a host read raises by itself."""
    most = 50_000 if dtype == torch.float32 else 1_000  # a list's tables take long to build, and are alike in all types
    few, more_rows, many = _run(build, 2, 10, dtype), _run(build, 9, 10, dtype), _run(build, 2, most, dtype)
    for construction, step in (few, many):
        for watch in (construction, step):
            assert not watch.reads, f"host reads: {watch.reads}"
            assert not watch.float64, f"float64: {watch.float64}"
            missing = {op for op in watch.ops if not runs_on_mps(op) or op.partition(".")[0] in _UNRELIABLE_ON_MPS}
            assert not missing, f"not on mps: {missing}"
        assert step.transfers == 0, "transfers in a step"
        assert construction.transfers <= 16, "transfers grow with the list"
    assert len(more_rows[1].ops) == len(few[1].ops), "a loop over rows"
    assert len(many[1].ops) < 400, "a loop over entries"
