"""The only code that knows how transformers versions differ."""

import functools
import warnings

import torch
import transformers
from packaging.version import Version
from transformers import SequenceBiasLogitsProcessor

OLDEST_TESTED, NEWEST_TESTED = "4.57.6", "5.27.1"


@functools.cache
def warn_if_untested(version: str) -> None:
    """Warn, once per process, about a version outside the tested range."""
    if not Version(OLDEST_TESTED) <= Version(version) <= Version(NEWEST_TESTED):
        warnings.warn(
            f"hf_fastgen is tested with transformers {OLDEST_TESTED} to {NEWEST_TESTED}, but {version} is installed. "
            "Compare an answer with `fastgen=False` before you rely on it.",
            stacklevel=4,
        )


def installed_version() -> str:
    return transformers.__version__


def _bias_matches_whole_input() -> bool:
    with torch.device("cpu"):
        return bool(SequenceBiasLogitsProcessor({(1, 0): 1.0})(torch.tensor([[1]]), torch.zeros(1, 2))[0, 0])


# Older versions skip a biased sequence whose prefix is all of `input_ids`.
BIAS_MATCHES_WHOLE_INPUT = _bias_matches_whole_input()
