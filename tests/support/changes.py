"""Ways in which people change a tiny Llama or its code. Each takes the model, a factor and an `ExitStack`."""

import functools
import types
from unittest import mock

import torch
from torch.nn import functional
from transformers import masking_utils
from transformers.integrations import sdpa_attention
from transformers.models.llama import modeling_llama as llama


def assert_close(logits, expected):
    """Without its norms a model has large logits, and errors to match."""
    torch.testing.assert_close(logits, expected, atol=1e-3 * float(expected.abs().max()), rtol=0)


def scaled(owner, name):
    """Wraps a function, as people do who study quantization or steering."""

    def change(model, factor, stack):
        function = getattr(owner, name)
        wrapper = functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) * factor)
        stack.enter_context(mock.patch.object(owner, name, wrapper))

    return change


def replaced(owner, name, value_of):
    return lambda model, factor, stack: stack.enter_context(mock.patch.object(owner, name, value_of(factor)))


def as_if_in(file, function):
    """The same function, which now passes for that file's own. Only a comparison of results can tell it apart."""
    return types.FunctionType(function.__code__, vars(file), closure=function.__closure__)


def new_activation(model, factor, stack):
    mlp = model.model.layers[0].mlp
    vars(mlp)["act_fn"] = None  # so that the next one is likely to get the address of the last
    vars(mlp)["act_fn"] = functools.partial(functional.leaky_relu, negative_slope=factor)


def edited_activation(model, factor, stack):
    mlp = model.model.layers[1].mlp
    vars(mlp).setdefault("act_fn", functools.partial(functional.leaky_relu)).keywords["negative_slope"] = factor


def new_parameter(model, factor, stack):
    layer = model.model.layers[0].mlp.up_proj
    data, layer.weight = layer.weight.data.mul_(factor), None
    layer.weight = torch.nn.Parameter(data)


def swapped_parameter(model, factor, stack):
    weight = model.model.layers[0].mlp.down_proj.weight
    torch.utils.swap_tensors(weight, torch.nn.Parameter(weight.data * factor))


def class_attribute(model, factor, stack):
    """A property comes before the instance's own value."""
    epsilon = property(lambda self: abs(factor))
    stack.enter_context(mock.patch.object(llama.LlamaRMSNorm, "variance_epsilon", epsilon, create=True))


def global_number(model, factor, stack):
    stack.enter_context(mock.patch.object(llama, "FACTOR", factor, create=True))
    stack.enter_context(mock.patch.object(llama, "rotate_half", _READS_A_GLOBAL))


def closure(model, factor, stack):
    _cell[0] = factor
    stack.enter_context(mock.patch.object(llama, "rotate_half", _READS_A_CLOSURE))


def _reader_of(cell):
    return lambda x: x * cell[0]


_cell = [1.0]
_READS_A_CLOSURE = as_if_in(llama, _reader_of(_cell))
_READS_A_GLOBAL = as_if_in(llama, lambda x: x * FACTOR)  # noqa: F821

# After these, only known code runs, so replay goes on.
KNOWN = {
    "another forward": replaced(llama.LlamaRMSNorm, "forward", lambda _: torch.nn.Identity.forward),
    "another op": replaced(llama, "rotate_half", lambda factor: functools.partial(torch.mul, other=factor)),
    "new activation": new_activation,
    "edited activation": edited_activation,
    "new parameter": new_parameter,
    "swapped parameter": swapped_parameter,
    "class attribute": class_attribute,
    "global number": global_number,
    "closure": closure,
    "shared memory": lambda model, factor, stack: model.share_memory(),
}
# These put the user's own code into a pass.
FOREIGN = {
    "F.softmax": scaled(functional, "softmax"),
    "F.linear": scaled(functional, "linear"),
    "F.embedding": scaled(functional, "embedding"),
    "torch.rsqrt": scaled(torch, "rsqrt"),
    "Tensor.mean": scaled(torch.Tensor, "mean"),
    "Tensor.__neg__": scaled(torch.Tensor, "__neg__"),
    "rotate_half": scaled(llama, "rotate_half"),
    "repeat_kv": scaled(sdpa_attention, "repeat_kv"),
    "a mock": replaced(llama, "rotate_half", lambda factor: mock.Mock(side_effect=lambda x: x * factor)),
    "mask": replaced(masking_utils, "causal_mask_function", lambda _: lambda row, head, query, key: key <= query),
}
