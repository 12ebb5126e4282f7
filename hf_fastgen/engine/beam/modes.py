"""The beam modes that transformers has dropped: what a call asks for, and whether that can be served."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from transformers import GenerationConfig

from hf_fastgen.engine.beam.forced_words import ForcedWords
from hf_fastgen.options.settings import unshared
from hf_fastgen.options.values import COUNT, Values
from hf_fastgen.utils.warning import warn

MODE = "_fastgen_beam_mode"  # where a call's config carries its `BeamMode`
_PENALTY = Values(
    "a number above 0, or all groups would be the same",
    lambda value: isinstance(value, Real) and 0 < float(value) < math.inf,
)


@dataclass(frozen=True)
class BeamMode:
    option: str = "num_beams"  # the option that asks for this mode, as errors name it
    groups: int = 1
    diversity_penalty: float = 0.0
    words: ForcedWords | None = None

    @property
    def name(self) -> str:
        return "beam groups" if self.groups > 1 else "forced words"

    @classmethod
    def carried_by(cls, config: GenerationConfig) -> "BeamMode":
        return unshared(getattr(config, MODE, None)) or cls()

    @classmethod
    def of(cls, config: GenerationConfig, options: Mapping[str, Any], given: Mapping[str, Any]) -> "BeamMode | None":
        """None for a call that asks for neither mode. `given` has the arguments of `generate`."""
        groups, beams = config.num_beam_groups, config.num_beams or 1
        COUNT.check("num_beam_groups", groups)
        has_groups = (groups or 1) > 1 and beams > 1
        if config.force_words_ids is not None or "force_words" in options:
            option = "force_words" if "force_words" in options else "force_words_ids"
            conflicts = {
                "it applies to beam search, and `num_beams` is 1": beams == 1,
                "it does not work with `num_beam_groups`": has_groups,
            }
            _refuse(option, config, options, conflicts)
            words = ForcedWords.of(config.force_words_ids, options.get("force_words"), given.get("tokenizer"))
            return cls(option, words=words)
        if not has_groups:
            # As in stock, such a call runs. A checkpoint's own values are no fault of the caller's.
            if (given.get("num_beam_groups") or 1) > 1:
                warn("`num_beam_groups` has no effect without `num_beams` above 1.")
            elif given.get("diversity_penalty"):
                warn("`diversity_penalty` has no effect without `num_beam_groups` above 1.")
            return None
        conflicts = {
            f"{beams} beams do not divide into {groups} groups": beams % groups != 0,
            "`guidance_scale` needs all rows at once": config.guidance_scale not in (None, 1),
        }
        _refuse("num_beam_groups", config, options, conflicts)
        _PENALTY.require("diversity_penalty", config.diversity_penalty)
        return cls("num_beam_groups", int(groups), float(config.diversity_penalty))


def _refuse(option: str, config: GenerationConfig, options: Mapping[str, Any], conflicts: dict[str, bool]) -> None:
    """Raises for the first conflict that the call has: one of the mode's own, or one that both modes share."""
    shared = {
        "it does not work with sampling. Pass `do_sample=False`": bool(config.do_sample),
        "it does not work with `beam_merge`": "beam_merge" in options,
    }
    for conflict, is_met in {**conflicts, **shared}.items():
        if is_met:
            raise ValueError(f"Cannot use `{option}`: {conflict}.")
