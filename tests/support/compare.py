import pytest
import torch
from transformers import EncoderDecoderCache

import hf_fastgen
from hf_fastgen.planning.call import Defaults
from hf_fastgen.runtime.runner.model_runner import ModelRunner
from hf_fastgen.utils import compat
from tests.support.spies import calls_to, rows_fed  # noqa: F401

EVERYTHING = dict(return_dict_in_generate=True, output_scores=True, output_logits=True)
# So many that rows end at different steps.
EOS_IDS = [1, 5, 6, 7, 8, 9]


def fast(model, **options):
    """Also asserts that our loop ran."""
    with hf_fastgen.install(**Defaults.speed), calls_to(ModelRunner, "logits") as steps:
        output = model.generate(**options)
    assert steps
    return output


def paths(model, **options):
    with hf_fastgen.install():
        return hf_fastgen.explain(model, **options)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)


def cache_layers(output):
    cache = output[compat.CACHE]
    parts = (
        [cache.self_attention_cache, cache.cross_attention_cache] if isinstance(cache, EncoderDecoderCache) else [cache]
    )
    return [layer for part in parts for layer in getattr(part, "layers", ())]


def assert_same_layout(output, expected):
    assert isinstance(output, type(expected)) and list(output) == list(expected)
    assert torch.equal(output.sequences, expected.sequences)
    for key in ("scores", "logits"):
        assert [step.shape for step in output.get(key, ())] == [step.shape for step in expected.get(key, ())]
        assert not any(step.isnan().any() for step in output.get(key, ()))
    if compat.CACHE in expected:
        for ours, theirs in zip(cache_layers(output), cache_layers(expected), strict=True):
            assert type(ours) is type(theirs) and ours.get_seq_length() == theirs.get_seq_length()
            assert ours.keys.shape == theirs.keys.shape and not ours.values.isnan().any()


def not_on_5_0(reason):
    return pytest.mark.skipif(compat.installed_version().startswith("5.0."), reason=f"on transformers 5.0, {reason}")


lazy_generators = not_on_5_0("a pipeline makes a list of a generator")


def skip_if_it_has_its_own_cache(family):
    if family == "lfm2" and compat.installed_version().startswith(("4.", "5.0.")):
        pytest.skip("this version gives a hybrid model a cache of its own")


def skip_if_masks_cannot_be_recorded(has_mask=True):
    if has_mask and compat.installed_version().startswith("4."):
        pytest.skip("transformers 4 builds its masks under vmap, which cannot be recorded")
