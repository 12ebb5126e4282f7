"""Other people's code in a model sees what stock shows it."""

import contextlib
import functools
import types
from unittest import mock

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from transformers.models.llama import modeling_llama

import hf_fastgen
from hf_fastgen.planning import plan
from hf_fastgen.utils import compat
from tests.fill_mask.test_pipeline import TEXTS, assert_same, pipelines
from tests.support.compare import EOS_IDS, fast, paths
from tests.support.models import inputs_for, tiny_model

LENGTHS = (7, 4, 6, 3, 7, 5, 2, 6)


def steered(states):
    """Adds a vector for each row, and fails on fewer rows."""
    rows = 8 if len(states) <= 8 else 24
    return states + torch.randn(rows, 1, 32, generator=torch.Generator().manual_seed(0)).to(states.device)


def on_instance(model):
    mlp = model.model.layers[1].mlp
    original = mlp.forward
    mlp.forward = functools.wraps(original)(lambda states: steered(original(states)))


def on_class(model):
    original = modeling_llama.LlamaMLP.forward
    replacement = torch.no_grad()(functools.wraps(original)(lambda self, states: steered(original(self, states))))
    return mock.patch.object(modeling_llama.LlamaMLP, "forward", replacement)


def in_its_file(model):
    original = modeling_llama.rotate_half
    return mock.patch.object(
        modeling_llama, "rotate_half", lambda x: original(x) * steered(x[:, :1, 0, :1])[..., :1, None]
    )


def reading_the_cache(model):
    attention = model.model.layers[1].self_attn

    def forward(self, *args, **kwargs):
        output, weights = type(self).forward(self, *args, **kwargs)
        return output + kwargs[compat.CACHE].layers[1].values.mean(2).flatten(1).repeat(1, 2)[:, None], weights

    attention.forward = types.MethodType(forward, attention)


def subclass(model):
    class Forgetful(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            inputs = super().prepare_inputs_for_generation(*args, **kwargs)
            return {**inputs, "attention_mask": forgetting(inputs["attention_mask"])}

    model.__class__ = Forgetful


def forgetting(mask):
    return mask.index_fill(1, torch.tensor([mask.shape[1] - 2], device=mask.device), 0)


def wrapper(model):
    class Steering(torch.nn.Module):
        def forward(self, states):
            return steered(states)

    layer = model.model.layers[1]
    layer.mlp = torch.nn.Sequential(layer.mlp, Steering()).eval()


def hook_on_a_layer(model):
    model.model.norm.register_forward_hook(lambda module, args, output: steered(output))


def hook_on_the_model(model):
    def edit(module, args, kwargs):
        return args, {**kwargs, "attention_mask": forgetting(kwargs["attention_mask"])}

    model.register_forward_pre_hook(edit, with_kwargs=True)


def hook_on_all(model):
    return torch.nn.modules.module.register_module_forward_hook(
        lambda module, args, output: steered(output) if module is model.model.norm else None
    )


def hook_through_accelerate(model):
    class Steering(ModelHook):
        def post_forward(self, module, output):
            return steered(output)

    add_hook_to_module(model.model.norm, Steering())


def attention_kernel(model):
    kernel = transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register("flipped", lambda m, q, *rest, **more: kernel(m, q.flip(0), *rest, **more))
    model.config._attn_implementation = "flipped"


EDITS = {
    on_instance: "`model.layers.1.mlp` (LlamaMLP) has a replaced `forward`",
    on_class: "`model.layers.0.mlp` (LlamaMLP) runs a `forward`",
    in_its_file: "runs a `rotate_half`",
    reading_the_cache: "`model.layers.1.self_attn`",
    subclass: "Forgetful runs a `prepare_inputs_for_generation`",
    wrapper: "`model.layers.1.mlp.1` (Steering)",
    hook_on_a_layer: "`model.norm` (LlamaRMSNorm) has a forward hook",
    hook_on_the_model: "LlamaForCausalLM has a forward hook",
    hook_on_all: "all modules",
    hook_through_accelerate: "`model.norm`",
    attention_kernel: "'flipped' of LlamaForCausalLM",
}


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: edit.__name__)
def test_the_answer_is_stocks_and_the_module_is_named(device, edit, beams):
    model = tiny_model("llama", device)
    options = dict(inputs_for(model, LENGTHS), eos_token_id=EOS_IDS, max_new_tokens=10, num_beams=beams)
    unedited = model.generate(**options)
    assert plan.DROPPING in paths(model, **options).fast
    with edit(model) or contextlib.nullcontext():
        expected = model.generate(**options)
        assert torch.equal(fast(model, **options), expected) and not torch.equal(expected, unedited)
        assert EDITS[edit] in paths(model, **options).stock[plan.DROPPING]


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "top_k": 1, "num_return_sequences": 2}])
@pytest.mark.parametrize("family", ["llama", "bart"])
def test_a_hook_that_only_watches_sees_stocks_rows(family, options):
    model, seen = tiny_model(family), []
    inputs = {name: value[[0, 1, 0, 2]] for name, value in inputs_for(model).items()}
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda module, args: seen[-1].append(args[0].shape))
    for generate in (functools.partial(fast, model), model.generate):
        seen.append([])
        generate(**inputs, **options, eos_token_id=EOS_IDS, max_new_tokens=8)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("batch_size", [None, 2])
def test_fill_mask_shows_a_hook_stocks_batches(batch_size):
    (stock, fill), seen = pipelines(), []
    fill.model.cls.predictions.decoder.register_forward_pre_hook(lambda module, args: seen.append(args[0].shape))
    assert_same(fill(TEXTS, batch_size=batch_size), stock(TEXTS, batch_size=batch_size))
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
    assert "`cls.predictions.decoder`" in hf_fastgen.explain(fill).stock["head at the masks"]


def test_transformers_own_hooks_close_nothing():
    model = tiny_model("llama")
    model(**inputs_for(model), output_hidden_states=True)
    model.enable_input_require_grads()
    assert plan.DROPPING in paths(model, **inputs_for(model)).fast
