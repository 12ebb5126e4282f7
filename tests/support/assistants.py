"""Assistants for tiny models, which are all of one size."""

import contextlib
import copy
from unittest import mock

import torch

from hf_fastgen.engine.drafts import assistant
from hf_fastgen.planning.reasons import assistants


def noisy_copy(model, noise):
    """It agrees with the model always at 0, mostly at 0.05, and by chance at 2."""
    twin, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weight in twin.parameters():
        weight.data += (noise * weight.float().std().cpu() * torch.randn(weight.shape, generator=generator)).to(weight)
    return twin


def priced_at(share):
    """Any assistant's step costs so much of the model's."""
    return mock.patch.object(assistants, "step_cost", lambda *_: share)


@contextlib.contextmanager
def free_assistants(share=0.001):
    """An assistant drafts from the first step on, and goes on whatever it loses."""
    with priced_at(share), mock.patch.multiple(assistant, ALLOWANCE=100, LEAST_GAIN=0.1):
        yield
