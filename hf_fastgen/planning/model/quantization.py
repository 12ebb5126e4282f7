"""The quantized layers that are known code: those that quantize only their weights.

The others round their inputs to a few levels. Often the rows of a batch share the scale. Even where they do not, the
last bit of a sum decides between two levels, so a pass of another shape can give another answer.
"""

import types
from collections.abc import Iterable
from typing import Any

import torch

from hf_fastgen.utils.quantized import (
    BITSANDBYTES,
    COMPRESSED,
    HQQ,
    QUANTO,
    TORCHAO,
    library_named,
    library_of,
    parameters_of,
    quantizer_of,
)
from hf_fastgen.utils.reason import Reason

# The classes and functions that the tests run. In each, a token's output depends on that token's input alone.
_KNOWN = {
    TORCHAO: {"Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor"},
    BITSANDBYTES: {"Linear4bit", "Params4bit"},
    QUANTO: {"QLinear", "QModuleMixin", "AbsmaxOptimizer", "MaxOptimizer", "WeightQBytesTensor", "WeightQBitsTensor"},
    HQQ: {"HQQLinear"},
    # In the first pass, its hook unpacks the weights, and gives each layer a `forward` that moves inputs to its device.
    COMPRESSED: {"quantized_forward", "ct_decompress_hook", "compressed_tensors.offload.module.forward"},
}
# Attributes of a layer, a weight or a scheme that are None unless activations are quantized.
_ACTIVATIONS = {"act_quant_kwargs", "activation_quantization", "act_mapping_type", "row_scale", "activation_qtype"}
_ACTIVATIONS |= {"input_activations", "output_activations"}
# Classes, and `forward` functions, that always quantize activations.
_ALWAYS_ACTIVATIONS = {"Linear8bitLt", "CompressedTensorsFP8Linear", "forward_aten_int8"}
_WEIGHTS_ONLY = "Use a scheme that quantizes only the weights."
_TESTED_SCHEME = "Use one of the schemes that docs/quantized.md lists."


def is_known_quantizer(code: type | types.FunctionType | types.BuiltinFunctionType) -> bool:
    if isinstance(code, types.FunctionType):  # `functools.wraps` changes neither the globals nor the code's name
        module, name = code.__globals__.get("__name__"), code.__code__.co_name
        names = {name, f"{module}.{name}", code.__qualname__.partition(".")[0]}
    else:
        module, names = code.__module__, {code.__name__}
    library = library_named(str(module))
    return library is not None and not names.isdisjoint(_KNOWN[library])


def _backend_of(layer: torch.nn.Module) -> str:
    """The name of the layer's `forward`. HQQ sets its backend by making one of its methods the class's `forward`."""
    return getattr(type(layer).forward, "__name__", "")


def _quantizes_activations(part: object) -> bool:
    state = getattr(part, "__dict__", {})
    is_narrow = getattr(state.get("activation_dtype"), "itemsize", 2) < 2
    return is_narrow or any(state.get(name) is not None for name in _ACTIVATIONS)


def unknown_scheme(layer: torch.nn.Module) -> Reason | None:
    """Finds an unknown way in which this module itself is quantized. The caller puts its name before the text."""
    scheme = vars(layer).get("quantization_scheme")
    if not (library := quantizer_of(layer) or library_of(scheme)):
        return None
    parts = [layer, scheme, *parameters_of(layer)]
    backend = _backend_of(layer)
    if _ALWAYS_ACTIVATIONS & {type(layer).__name__, backend} or any(map(_quantizes_activations, parts)):
        return Reason(f"quantizes activations with {library}, so rows may influence each other", _WEIGHTS_ONLY)
    if library == HQQ and backend.endswith("_compile"):
        return Reason("is compiled by HQQ, and each new shape would compile it again", "Use `HQQBackend.PYTORCH`.")
    for part in parts:
        if part is not scheme and library_of(part) and not is_known_quantizer(type(part)):
            return Reason(f"uses the {type(part).__name__} of {library}, which is not known code", _TESTED_SCHEME)
    return None


def narrower_type(layers: Iterable[torch.nn.Module]) -> torch.dtype | None:
    """The half type in which bitsandbytes computes, whatever the type of the model around it."""
    for layer in layers:
        state = vars(layer)
        if "compute_dtype" in state and quantizer_of(layer) == BITSANDBYTES:
            if state.get("support_avx512bf16_for_cpu") and layer.weight.is_cpu:
                return torch.bfloat16
            if (dtype := state["compute_dtype"]) is not None and dtype.itemsize < 4:
                return dtype
    return None


def unrecordable(layers: Iterable[torch.nn.Module]) -> Reason | None:
    for layer in layers:
        if library_of(layer) == HQQ and "aten" in _backend_of(layer):
            return Reason("the kernels of HQQ's ATEN backend cannot be recorded", "Use `HQQBackend.PYTORCH`.")
        parameters: Any = layer._parameters
        if library_of(parameters) == COMPRESSED and str(parameters.offload_device) != str(parameters.onload_device):
            return Reason(
                f"{COMPRESSED} moves offloaded weights in each pass", "Load the model without offloading, if it fits."
            )
    return None


def uncaptured_kernels(layers: Iterable[torch.nn.Module]) -> Reason | None:
    """A kernel on the default stream would escape a CUDA graph, with no error."""
    weight_types = (vars(layer).get("weight_qtype") for layer in layers if library_of(layer) == QUANTO)
    if any(qtype is not None and qtype.bits < 8 for qtype in weight_types):
        return Reason(f"{QUANTO} runs its kernels for 2 and 4 bits on the default stream", "Use `replay=True`.")
    return None
