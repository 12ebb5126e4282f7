"""The workload of speech recognition."""

from typing import Any

import torch
from transformers import AutoFeatureExtractor, AutoModelForSpeechSeq2Seq

import hf_fastgen
from bench.context import Context
from bench.measure import Target, Workload

_WHISPER, _RATE = "openai/whisper-tiny", 16_000


def transcribe(context: Context) -> Workload:
    """96 tokens from a tone. That text repeats itself as no speech does, so our side takes no drafts."""
    model = context.place(AutoModelForSpeechSeq2Seq.from_pretrained(_WHISPER, **context.dtype_option))
    tone = torch.arange(10 * _RATE).div(9).sin().numpy()
    features = AutoFeatureExtractor.from_pretrained(_WHISPER)(tone, sampling_rate=_RATE, return_tensors="pt")
    inputs = features.input_features.to(context.device, model.dtype)

    def run() -> torch.Tensor:
        return model.generate(inputs, language="en", max_new_tokens=96, min_new_tokens=96)

    def fast(**speed: Any) -> torch.Tensor:
        with hf_fastgen.install(**{"speculate": False, **speed}):
            return run()

    return Workload({"stock": run, "fast": fast}, torch.equal, [Target(at_least=2)])


WORKLOADS = {"transcribe": transcribe}
