"""Adds the processors for `choices` and `bad_words` to a call's list."""

from typing import Any

import transformers
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_fastgen.constraints.bad_words import BadWordsLogitsProcessor
from hf_fastgen.constraints.choice_tokens import wants_space_after
from hf_fastgen.constraints.choices import ChoicesLogitsProcessor
from hf_fastgen.processors.replacements import are_token_ids
from hf_fastgen.processors.rows import is_warper
from hf_fastgen.stopping.stop_set import as_strings
from hf_fastgen.text.entries import can_spell
from hf_fastgen.text.token_text import TokenText
from hf_fastgen.utils.options import PerRow

_OTHER_WARPERS = ("TopHLogitsWarper", "WatermarkLogitsProcessor", "SynthIDTextWatermarkLogitsProcessor")


def add_constraints(
    processors: list,
    arguments: dict[str, Any],
    options: dict[str, Any],
    per_row: PerRow,
    model: PreTrainedModel,
    given: dict[str, Any],
) -> None:
    """`bad_words` comes just before the warpers, where nothing can lift it. `choices` comes before the caller's own."""
    tokenizer: Any = given.get("tokenizer")  # `given` has the arguments of `generate`
    criteria = given.get("stopping_criteria") or []
    own = set(map(id, arguments.get("logits_processor") or ()))
    warps = [id(item) not in own and (is_warper(item) or type(item).__name__ in _OTHER_WARPERS) for item in processors]
    place = [*warps, True].index(True)
    if "bad_words" in options:
        match, ignore_case = options.get("bad_words_match", "word"), options.get("bad_words_ignore_case", True)
        length, stops = (
            arguments["input_ids_seq_length"],
            _stop_strings(criteria, arguments["generation_config"], per_row),
        )
        ban = BadWordsLogitsProcessor(options["bad_words"], tokenizer, match, ignore_case, length, stops)
        processors.insert(place, ban)
    if "choices" in options:
        while place and id(processors[place - 1]) in own:
            place -= 1
        processors.insert(place, _choices(processors, arguments, options["choices"], per_row, model, tokenizer))


def _stop_strings(own: list, config: GenerationConfig, per_row: PerRow) -> list[str]:
    """All at which a row's text may be cut."""
    lists = [item.stop_strings for item in own if isinstance(item, transformers.StopStringCriteria)]
    lists += per_row.values("stop_strings", config.stop_strings) or [config.stop_strings]
    return [string for strings in lists if strings is not None for string in as_strings(strings)]


def _choices(
    processors: list,
    arguments: dict[str, Any],
    choices: Any,
    per_row: PerRow,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
) -> ChoicesLogitsProcessor:
    config, length = arguments["generation_config"], arguments["input_ids_seq_length"]
    forced = int(config.forced_bos_token_id is not None and length == 1)
    prompts = arguments.get("encoder_input_ids")
    space = _common_space(model, tokenizer, prompts, length) if can_spell(tokenizer) else None
    eos = [] if config._eos_token_tensor is None else config._eos_token_tensor
    processor = ChoicesLogitsProcessor(choices, length + forced, eos, tokenizer, space, bans=processors)

    forces_eos = any(isinstance(item, transformers.ForcedEOSTokenLogitsProcessor) for item in processors)
    room = min(per_row.values("max_new_tokens", config.max_length - length) or [config.max_length - length])
    if room < (needed := forced + processor.longest + forces_eos):
        raise ValueError(
            f"The longest of the `choices` takes {needed} new tokens, but the call allows {room}. "
            "Raise `max_new_tokens`."
        )
    return processor


def _common_space(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: Any, length: int) -> bool | None:
    """Whether choices get a leading space, if it is known that all rows agree. That halves the compilation."""
    if model.config.model_type == "whisper":
        return True
    if model.config.is_encoder_decoder:
        return False if length == 1 else None
    if not are_token_ids(prompts) or prompts.shape[1] != length:
        return None
    token_text = TokenText(tokenizer)
    wanted = {wants_space_after(token_text, token) for token in prompts[:, -1].tolist()}
    return wanted.pop() if len(wanted) == 1 else None
