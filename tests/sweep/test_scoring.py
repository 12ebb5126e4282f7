import pytest

from hf_fastgen.tasks.scoring.plan import BATCHING, HEAD
from tests.sweep.scoring import compare


@pytest.mark.parametrize(
    ("kind", "model_type"),
    [("causal", "gemma3_text"), ("causal", "bert"), ("seq2seq", "mt5"), ("image-text", "llava")],
)
def test_score_equals_plain_passes(kind, model_type):
    assert compare(kind, model_type) >= {BATCHING, HEAD}


def test_a_causal_model_whose_layers_are_named_encoder_is_scored():
    assert compare("image-text", "git") is not None
