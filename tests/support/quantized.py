"""Tiny models, quantized by the real libraries and loaded as users load them."""

import functools
import tempfile

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from hf_fastgen.utils import compat
from tests.support.models import tiny_model

# The libraries' kernels want sizes that are multiples of their groups.
SIZES = dict(hidden_size=128, intermediate_size=128, head_dim=32, initializer_range=0.15, attention_bias=True)


def _loaded(model, auto=AutoModelForCausalLM, **options):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return auto.from_pretrained(folder, dtype=model.dtype, device_map="cpu", **options)


def torchao(name, embeddings=False, **settings):
    def load(model, **options):
        library = pytest.importorskip("torchao.quantization")
        scheme = getattr(library, name)(**settings)
        if embeddings:
            scheme = library.FqnToConfig(dict.fromkeys(["model.embed_tokens", "model.layers.1.mlp.up_proj"], scheme))
        config = transformers.TorchAoConfig(scheme, include_input_output_embeddings=embeddings)
        return _loaded(model, quantization_config=config, **options)

    return load


def bitsandbytes(**settings):
    def load(model, **options):
        pytest.importorskip("bitsandbytes")
        config = transformers.BitsAndBytesConfig(**{"bnb_4bit_compute_dtype": model.dtype, **settings})
        model = _loaded(model, quantization_config=config, **options)
        for layer in model.modules():  # on some CPUs, it would compute in bfloat16 whatever the model's type
            if model.dtype == torch.float32 and hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        return model

    return load


def quanto(weights):
    def load(model, **options):
        pytest.importorskip("optimum.quanto")
        return _loaded(model, quantization_config=transformers.QuantoConfig(weights), **options)

    return load


def quanto_with_activations(model):
    """transformers refuses to load these."""
    library = pytest.importorskip("optimum.quanto")
    library.quantize(model, weights="qint8", activations="qint8", exclude="lm_head")
    library.freeze(model)
    return model.eval()


def hqq(bits):
    def load(model):
        library = pytest.importorskip("hqq.core.quantize")
        if compat.installed_version().startswith("4.") and model.dtype == torch.float32:
            with tempfile.TemporaryDirectory() as folder:
                model.save_pretrained(folder)
                config = transformers.HqqConfig(nbits=bits, group_size=64)
                return AutoModelForCausalLM.from_pretrained(folder, dtype=model.dtype, quantization_config=config)
        # transformers 5 has no loader for HQQ, and that of 4 ignores `dtype`. Users put the layers in themselves.
        for name, layer in list(model.model.named_modules()):
            if type(layer) is torch.nn.Linear:
                config = library.BaseQuantizeConfig(nbits=bits, group_size=64)
                model.model.set_submodule(name, library.HQQLinear(layer, config, True, model.dtype, "cpu"))
        return model.eval()

    return load


def compressed(preset):
    """Writes a checkpoint as llm-compressor does, with scales from each group's largest value."""

    def load(model):
        library = pytest.importorskip("compressed_tensors")
        config = library.quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
        library.quantization.apply_quantization_config(model, config)
        for layer in model.modules():
            if scheme := getattr(layer, "quantization_scheme", None):
                groups = layer.weight.data.view(*layer.weight_scale.shape, -1)
                layer.weight_scale.data = groups.abs().amax(-1) / (2 ** (scheme.weights.num_bits - 1) - 1)
        compressor = library.ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            compressor.update_config(folder)
            return AutoModelForCausalLM.from_pretrained(folder, dtype=model.dtype)

    return load


WEIGHT_ONLY = {
    "torchao int8": torchao("Int8WeightOnlyConfig"),
    "torchao float8": torchao("Float8WeightOnlyConfig"),
    "torchao int4 with embeddings": torchao("IntxWeightOnlyConfig", embeddings=True, weight_dtype=torch.int4),
    "bitsandbytes nf4": bitsandbytes(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "bitsandbytes fp4": bitsandbytes(load_in_4bit=True),
    "optimum-quanto int8": quanto("int8"),
    "optimum-quanto int4": quanto("int4"),
    "optimum-quanto float8": quanto("float8"),
    "HQQ 4": hqq(4),
    "HQQ 3": hqq(3),
    "compressed-tensors W4A16": compressed("W4A16"),
    "compressed-tensors W8A16": compressed("W8A16"),
}
WITH_ACTIVATIONS = {
    "torchao int8 activations": torchao("Int8DynamicActivationInt8WeightConfig"),
    "torchao int4 activations": torchao("Int8DynamicActivationIntxWeightConfig"),
    "bitsandbytes int8": bitsandbytes(load_in_8bit=True),
    "optimum-quanto activations": quanto_with_activations,
    "compressed-tensors W8A8": compressed("W8A8"),
}


def quantized(scheme, dtype=torch.float32, **overrides):
    """Skips the test if the library is absent. A scheme's name begins with its library's."""
    return {**WEIGHT_ONLY, **WITH_ACTIVATIONS}[scheme](tiny_model("llama", **SIZES | overrides).to(dtype))


shared = functools.cache(quantized)  # for tests that leave the model as it is


def with_lora(model, names=("default",), **settings):
    if hasattr(model, "ct_decompress_hook"):  # PEFT needs the weights that the first pass unpacks
        model(torch.tensor([[4]]))
    torch.manual_seed(1)
    peft = pytest.importorskip("peft")
    settings = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj", "down_proj"], **settings}
    config = functools.partial(peft.LoraConfig, init_lora_weights=False, lora_alpha=32, **settings)
    model = peft.get_peft_model(model, config(), names[0])
    for name in names[1:]:
        model.add_adapter(name, config())
    return model.eval()
