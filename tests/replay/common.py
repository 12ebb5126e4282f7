import torch

import hf_fastgen
from hf_fastgen.planning.report import observe
from tests.support.forcing import early_recordings
from tests.support.spies import replays

LOGITS = dict(return_dict_in_generate=True, output_logits=True)
STEPS = dict(max_new_tokens=10, min_new_tokens=10)


def logits_of(model, **options):
    torch.manual_seed(0)
    return torch.stack(model.generate(**{**STEPS, **LOGITS, **options}).logits)


def replayed(model, replay=None, **options):
    """Asserts the bits of `replay=False`. Returns the tokens of each replayed pass, and the reason against replay."""
    with hf_fastgen.install(replay=False):
        expected = logits_of(model, **options)
    with hf_fastgen.install(replay=replay), early_recordings(), replays() as served, observe((reports := []).append):
        assert torch.equal(logits_of(model, **options), expected)
    return served, reports[-1].paths["replay"]
