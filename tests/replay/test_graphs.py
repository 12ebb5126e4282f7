"""`replay="graphs"`. With `--device cuda` the graphs are real, and on a CPU they are emulated."""

import contextlib
import gc
import itertools
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hf_fastgen
from hf_fastgen.planning.reasons import replay
from hf_fastgen.runtime.cache import native_attention
from hf_fastgen.runtime.replay import executable
from hf_fastgen.runtime.replay import graphs as capturing
from tests.replay.common import replayed
from tests.support.cases import pairwise
from tests.support.compare import paths
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to


class EmulatedGraph(TorchDispatchMode):
    """As a real one, it keeps the addresses of its tensors, and a capture leaves their values as they were.

    It also needs its stream's workspace, which is freed with any graph that was captured there.
    """

    stream, workspaces = None, {}

    @classmethod
    @contextlib.contextmanager
    def on_stream(cls, stream):
        cls.stream = stream
        yield

    def reset(self):
        self.workspaces.pop(self.stream, None)

    def capture_begin(self, pool, capture_error_mode):
        self.stream = type(self).stream
        self.workspace = self.workspaces.setdefault(self.stream, object())
        self.ops, self.overwritten = [], []
        self.__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in op.tags
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        self.overwritten += [
            (tensor, tensor.clone()) for tensor in given if op._schema.is_mutable and all(tensor.stride())
        ]
        result = op(*args, **(kwargs or {}))
        self.ops.append((op, args, kwargs or {}, result))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, old in reversed(self.overwritten):
            tensor.copy_(old)

    def replay(self):
        assert self.workspaces.get(self.stream) is self.workspace
        for op, args, kwargs, result in self.ops:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                old.copy_(new)


@pytest.fixture
def graphs(device):
    """Yields the class of graphs."""
    gc.collect()  # which frees earlier tests' streams
    if device.type == "cuda":
        yield torch.cuda.CUDAGraph
        return
    pool = itertools.cycle([mock.Mock() for _ in range(32)])  # as torch's
    streams = {name: mock.Mock() for name in ("current_stream", "graph_pool_handle")}
    streams |= {"Stream": lambda *_, **__: next(pool), "stream": EmulatedGraph.on_stream}
    with (
        mock.patch.multiple(torch.cuda, CUDAGraph=EmulatedGraph, **streams),
        mock.patch.object(replay, "GRAPH_TYPES", {device.type}),
        mock.patch.object(executable, "library", lambda: None),  # a GPU has none of the C kernels
        mock.patch.object(native_attention, "library", lambda: None),
    ):
        yield EmulatedGraph


@pairwise
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("lengths", "beams"), [((9,), 1), ((9, 4), 2)], ids=["one row", "beams"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bart"])
def test_graphs_have_the_bits_of_eager_steps(device, graphs, family, lengths, beams, dtype):
    model = tiny_model(family, device).to(dtype)
    with calls_to(graphs, "replay") as launches:
        served, reason = replayed(model, "graphs", **inputs_for(model, lengths), num_beams=beams, speculate=False)
    assert reason is None and len(launches) >= 2 * len(served) > 0


def test_a_step_launches_one_graph_between_two_attention_calls(device, graphs):
    model = tiny_model("llama", device, num_hidden_layers=8)
    options = dict(inputs_for(model, (9,)), speculate=False)
    with calls_to(graphs, "replay") as launches, calls_to(graphs, "capture_begin") as captures:
        replayed(model, "graphs", **options)
        assert captures
        launches.clear(), captures.clear()
        model.model.layers[3].mlp.up_proj.weight.data.mul_(2)
        served, _ = replayed(model, "graphs", **options)
    assert not captures and len(served) == 8 and len(launches) == (8 + 2) * (8 + 1)  # the check takes 2


@pytest.mark.parametrize("broken", ["replay", "capture_begin"])
def test_a_graph_that_fails_or_misses_work_never_serves(device, graphs, broken):
    model = tiny_model("llama", device)
    fault = mock.Mock(side_effect=RuntimeError("no capture") if broken == "capture_begin" else None)
    with mock.patch.object(graphs, broken, fault):
        served, reason = replayed(model, "graphs", **inputs_for(model, (9,)), speculate=False)
    assert not served and ("other logits" if broken == "replay" else "no capture") in str(reason)


def test_graphs_outlive_others_that_are_freed(device, graphs):
    model = tiny_model("llama", device)
    options = dict(inputs_for(model, (9,)), speculate=False)
    with calls_to(graphs, "replay") as launches:
        replayed(model, "graphs", **options)
        for _ in range(40):  # which takes torch's pool of streams round once
            capturing.graphs_on(device)([lambda _: torch.ones(1, device=device)] * 3)([])
        launches.clear()
        assert replayed(model, "graphs", **options)[0] and launches


def test_beyond_the_bound_on_streams_a_recording_runs_without_graphs(device, graphs):
    model, others = tiny_model("llama", device), list(iter(lambda: capturing.graphs_on(device), None))
    with calls_to(graphs, "replay") as launches:
        assert replayed(model, "graphs", **inputs_for(model, (9,)), speculate=False)[0]
    assert len(others) == 16 and not launches


def test_without_cuda_it_steps_aside_unless_the_call_asks():
    model = tiny_model("llama")
    inputs = inputs_for(model, (9,))
    assert replayed(model, "graphs", **inputs, speculate=False)[0]
    with pytest.raises(ValueError, match="graphs.*CUDA device"):
        paths(model, **inputs, replay="graphs")
    with hf_fastgen.install(replay="graphs"):
        assert "CUDA device" in hf_fastgen.explain(model, **inputs).stock["CUDA graphs"]
