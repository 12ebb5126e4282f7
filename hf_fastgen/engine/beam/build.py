"""Builds the scorer that a call searches with."""

from collections.abc import Callable

import torch
from transformers import ForcedEOSTokenLogitsProcessor, StoppingCriteriaList

from hf_fastgen.controls.sampling.rng import seed_at
from hf_fastgen.controls.stopping.eos import FastEosTokenCriteria
from hf_fastgen.engine.beam.forcing import ForcingScorer
from hf_fastgen.engine.beam.groups import GroupScorer
from hf_fastgen.engine.beam.merging import TextMerger
from hf_fastgen.engine.beam.modes import BeamMode
from hf_fastgen.engine.beam.scorer import FastBeamScorer
from hf_fastgen.engine.job import Job


def scorer_for(job: Job, mode: BeamMode, scores_so_far: Callable[[], tuple | None]) -> FastBeamScorer:
    config, options = job.config, job.options
    eos, pad = config._eos_token_tensor, config._pad_token_tensor
    if eos is not None and mode == BeamMode():
        pad = pad or eos[0]  # as in stock, which pads with EOS where the pad id is 0. Its other modes did not
    merger = options.get("beam_merge")
    if merger == "text":
        if job.tokenizer is None:
            raise ValueError('`beam_merge="text"` needs the model\'s tokenizer. Pass `tokenizer=`.')
        merger = TextMerger(job.tokenizer, job.input_ids.device)
    generator = None
    if config.do_sample and (seed := job.seed()) is not None:
        generator = torch.Generator(job.input_ids.device).manual_seed(seed_at(seed, job.list_indices[0]))
    # The scorer finds EOS by itself, unless the criterion is the caller's.
    custom = set(map(id, job.custom_criteria))
    criteria = StoppingCriteriaList(
        item for item in job.criteria_but_length() if type(item) is not FastEosTokenCriteria or id(item) in custom
    )
    scorer = _class_for(mode, options.get("beam_scorer", FastBeamScorer))(
        config.num_beams // mode.groups,
        job.input_ids.shape[1] + max(job.limits),
        eos,
        -1 if pad is None else int(pad),
        length_penalty=config.length_penalty,
        early_stopping=config.early_stopping,
        brevity_penalty=options.get("brevity_penalty", "hf"),
        beam_finish=options.get("beam_finish", "top_k"),
        beam_merge=merger,
        stopping_criteria=(lambda candidates: criteria(candidates, scores_so_far())) if criteria else None,
        do_sample=bool(config.do_sample),
        generator=generator,
    )
    if isinstance(scorer, ForcingScorer) and mode.words is not None:
        has_eos_processor = any(isinstance(item, ForcedEOSTokenLogitsProcessor) for item in job.processors)
        forces_eos = config.forced_eos_token_id is not None or has_eos_processor
        forces_bos = config.forced_bos_token_id is not None and job.input_ids.shape[1] == 1
        if min(job.limits) < (needed := forces_bos + mode.words.least_tokens + forces_eos):
            raise ValueError(
                f"The words of `{mode.option}` take {needed} new tokens, but the call allows {min(job.limits)}. "
                "Raise `max_new_tokens`."
            )
        scorer.force(mode.words, reserved=int(forces_eos))
    return scorer


def _class_for(mode: BeamMode, asked: type[FastBeamScorer]) -> type[FastBeamScorer]:
    """Mixes the caller's class with the one that the mode needs."""
    if mode.groups == 1 and not (mode.words and mode.words.words):
        return asked
    needed = GroupScorer if mode.groups > 1 else ForcingScorer
    return needed if asked is FastBeamScorer else type(asked.__name__, (asked, needed), {})
