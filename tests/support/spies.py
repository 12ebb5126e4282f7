import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from hf_fastgen.engine.engine import Engine
from hf_fastgen.planning.reasons import replay
from hf_fastgen.runtime.replay.recorder import Recorder
from hf_fastgen.runtime.replay.replayer import Replayer
from hf_fastgen.tasks.text_generation.batches import PromptBatch


@contextlib.contextmanager
def calls_to(owner, name="__call__"):
    """Lets a function run, and yields the list of each call's positional arguments."""
    calls, original = [], getattr(owner, name)

    def spy(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    spy.__wrapped__ = original  # `LogitsProcessorList` reads the signature
    with mock.patch.object(owner, name, spy):
        yield calls


@contextlib.contextmanager
def _noting(owner, name, measure):
    """Yields the list of what `measure` makes of each call's positional arguments."""
    notes, original = [], getattr(owner, name)

    def spy(*args, **kwargs):
        notes.append(measure(*args))
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, spy):
        yield notes


def list_batches():
    """The places of the prompts in each `generate` call that a pipeline's list makes."""
    return _noting(PromptBatch, "generate", lambda batch, params: batch.places)


def jobs_per_pass():
    """The number of one scheduler's jobs in each pass after the prompts."""
    return _noting(Engine, "run", lambda engine, member, passes: len(passes))


class _Products(TorchFunctionMode):
    def __init__(self, weight, record):
        super().__init__()
        self.weight, self.record, self.is_paused = weight, record, False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if not self.is_paused and len(args) > 1 and any(arg is self.weight for arg in args[1:3]):
            self.record(args[1] if func is torch.addmm else args[0])
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _watching(weight, record):
    """A replayed pass runs none of the model's Python, so it is noted by the shape of its tokens."""
    mode = _Products(weight, record)

    def unseen(function):
        def paused(*args):
            with mock.patch.object(mode, "is_paused", True):
                return function(*args)

        return paused

    run = unseen(Replayer._run)

    def spy(replayer, executable, steps):
        results = run(replayer, executable, steps)
        if executable.is_checked and any(tensor is weight for tensor in replayer._snapshot.tensors):
            record(torch.empty(len(results) * len(results[0]), results[0].shape[1], 1))
        return results

    with (
        mode,
        mock.patch.object(Recorder, "record", unseen(Recorder.record)),  # the step then runs again
        mock.patch.object(Replayer, "_run", spy),
        mock.patch.object(replay, "HARMLESS_MODES", {*replay.HARMLESS_MODES, _Products}),
    ):
        yield


@contextlib.contextmanager
def fed_to(layer, measure=lambda tensor: tensor):
    """A measure of each input of a linear layer or an embedding. A hook would close the paths that it should watch."""
    seen = []
    with _Products(layer.weight, lambda tensor: seen.append(measure(tensor))):
        yield seen


@contextlib.contextmanager
def _passes_through(layer, measure):
    """Of the decoder, where replay stays open. The head may share its weight with the embedding, which takes ids."""
    seen = []
    with _watching(layer.weight, lambda tensor: seen.extend([measure(tensor)] * tensor.is_floating_point())):
        yield seen


def _first_linear(module):
    stack = next(child for child in module.modules() if isinstance(child, torch.nn.ModuleList))
    return next(child for child in stack.modules() if isinstance(child, torch.nn.Linear | Conv1D))


def rows_fed(model):
    """The rows of each pass of a model, or of an encoder."""
    head = model.get_output_embeddings()
    if head is None:
        return fed_to(_first_linear(model), len)
    return _passes_through(head, len)


def tokens_fed(model):
    """The tokens of each pass through the first layer of a model's decoder, or of an encoder."""
    stack = model.get_decoder() if model.config.is_encoder_decoder and model.can_generate() else model
    watch = _passes_through if model.can_generate() else fed_to
    return watch(_first_linear(stack), lambda states: states.shape[:-1].numel())


@contextlib.contextmanager
def replays():
    """The tokens of each pass that a checked recording has served."""
    served, original = [], Replayer._run

    def spy(replayer, executable, steps):
        result = original(replayer, executable, steps)
        served.extend([sum(step.tokens for step in steps)] * executable.is_checked)
        return result

    with mock.patch.object(Replayer, "_run", spy):
        yield served
