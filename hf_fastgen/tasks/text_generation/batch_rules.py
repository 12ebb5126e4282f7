"""Which of a pipeline's prompts may share a `generate` call, so that each gets the answer that it gets alone."""

from collections.abc import Hashable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin, Pipeline, PreTrainedModel, TextGenerationPipeline

from hf_fastgen.controls.processors.rows import is_fastgen, is_warper
from hf_fastgen.controls.stopping.eos import FastEosTokenCriteria
from hf_fastgen.controls.stopping.stop_set import as_strings
from hf_fastgen.controls.stopping.stop_strings import FastStopStringCriteria
from hf_fastgen.engine.preparation.jobs import ENDLESS
from hf_fastgen.engine.preparation.prepare import planned_call
from hf_fastgen.engine.sampling_loop import pad_token_of
from hf_fastgen.options.declarations import OPTIONS
from hf_fastgen.options.settings import LEVEL
from hf_fastgen.planning import plan, report
from hf_fastgen.planning.call import Call, settings_of
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.planning.reasons.model import why_not_change_inputs, why_not_skip_padding
from hf_fastgen.planning.reasons.precision import keeps_bits, may_round, why_not_rowwise
from hf_fastgen.tasks.text_generation.prompts import Prompt
from hf_fastgen.tasks.text_generation.settings import is_requested, setting
from hf_fastgen.tasks.text_generation.stages import Stages
from hf_fastgen.text.entries import as_entries
from hf_fastgen.utils.reason import ALLOW_ROUNDING, USE_STOCK_CODE, Reason

BATCHING, PADDING = "prompts in batches", "unequal prompts in one batch"

_STAGES = "preprocess", "forward", "_forward", "postprocess"
_BY_HAND = "logits_processor", "stopping_criteria"
_KEYWORDS = {*vars(GenerationConfig()), *OPTIONS, *_BY_HAND, LEVEL, "generation_config", "tokenizer", "prefix_length"}
_KEYWORDS |= {"assistant_model", "assistant_tokenizer"}
# Settings of stock, each with its value when off: those that hold for a whole call, and those that read padding.
_PER_CALL = {"max_time": None, "guidance_scale": 1, "watermarking_config": None, "cache_implementation": "dynamic"}
_READ_PADDING = {"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0}
_OWN_GENERATE = Reason("the model has a `generate` of its own", USE_STOCK_CODE)
_USE_AUTO = 'Pass `batch_size="auto"` to the pipeline.'
_USE_OPTION = "Use an option of `generate`, or one of hf_fastgen's classes, in its place."
_USE_STREAM = "Use `hf_fastgen.stream(pipeline, prompts)` in place of the streamer."
_MOST_TOKENS = 2**16


@dataclass(frozen=True)
class BatchRules:
    model: PreTrainedModel  # without a wrapper such as PEFT's
    tokenizer: Any
    config: GenerationConfig  # as `generate` prepares it for a prompt of one token
    changes: dict[str, Any]  # keywords that hide the padding from processors
    against_padding: Reason | None
    is_rowwise: bool  # each prompt keeps the bits that it has alone
    limit_counts_prompt: bool
    positions: float  # that the model has
    # Bans and stop strings look back this far, so they would see the padding of a shorter prompt.
    reach_in_tokens: int
    reach_in_bytes: int
    budget: int  # of tokens in a batch, with padding and replies
    most_rows: int  # whose logits fit in a batch
    pad_token_id: int
    can_feed_pad: bool  # stock never feeds it to the model for a single prompt, so it may be any number

    @property
    def rows_per_prompt(self) -> int:
        return max(self.config.num_beams, self.config.num_return_sequences)

    def limit(self, length: int) -> int:
        """The most tokens that a prompt of that length generates."""
        return int(min(self.config.max_length - (length if self.limit_counts_prompt else 1), ENDLESS))

    def kind_of(self, prompt: Prompt) -> Hashable:
        """Only prompts of one kind share a batch."""
        length = len(prompt.ids)
        if not length or prompt.mask is None or self.limit(length) < 1 or length + prompt.limit > self.positions:
            return prompt  # which runs alone
        if not prompt.mask.all():
            return prompt if self.is_rowwise else ("masked", length)
        is_short = length < self.reach_in_tokens or self._has_short_text(prompt)
        return ("unpadded", length) if self.against_padding or is_short else "padded"

    def _has_short_text(self, prompt: Prompt) -> bool:
        if not self.reach_in_bytes:
            return False
        ending = self.tokenizer.decode(prompt.ids[-4 * self.reach_in_bytes :], skip_special_tokens=True)
        return len(ending.encode()) <= self.reach_in_bytes


def rules_for(
    pipeline: TextGenerationPipeline, inputs: Any, batch_size: Any, params: Mapping[str, Any]
) -> BatchRules | None:
    """None if the prompts are left to stock. `batch_size` is None where the call names none."""
    reason = _why_not_these_inputs(pipeline, inputs, batch_size, params) or _why_not_this_pipeline(pipeline, params)
    rules = reason or _probed_rules(Stages(pipeline, params), params, is_asked=batch_size == "auto")
    if isinstance(rules, Reason):
        report.publish_list(pipeline, {BATCHING: rules})
        return None
    report.publish_list(pipeline, {BATCHING: None, PADDING: rules.against_padding})
    return rules


def _why_not_these_inputs(pipeline: Pipeline, inputs: Any, batch_size: Any, params: Mapping[str, Any]) -> Reason | None:
    if batch_size not in (None, "auto"):
        return Reason(f"`batch_size` is {batch_size}", _USE_AUTO)
    if isinstance(inputs, Sized) and len(inputs) < 2:
        return plan.ONE_INPUT
    if batch_size is None and not isinstance(inputs, Sized):
        return Reason('a generator may wait for earlier answers, so reading ahead needs `batch_size="auto"`', _USE_AUTO)
    return (
        None
        if is_requested(pipeline, params)
        else Reason("hf_fastgen is not installed", "Call `hf_fastgen.install()`.")
    )


def _probed_rules(stages: Stages, params: Mapping[str, Any], is_asked: bool) -> BatchRules | Reason:
    """The rules for a call with those forward parameters, or why its prompts run one by one."""
    try:
        call = _probe(stages, params, next(iter(stages.per_row or ()), None))
    except ValueError:
        if not stages.per_row:
            raise
        # A fault of the first entry is raised in that prompt's turn. The call's `tool_choice` may count on rows' tools.
        call = _probe(stages, params, {"tools": [], "tool_choice": "none"})
    if call is None:
        return _OWN_GENERATE
    if reason := call.paths[plan.LOOP]:
        return reason
    config = call.processor_arguments["generation_config"]
    options = settings_of(config).options
    if reason := _why_not_these_options(config, options) or why_not_change_inputs(call.model, config):
        return reason
    is_rowwise = not (is_asked or may_round(call))
    reason = _why_not_in_half_precision(call, config) if is_rowwise else None
    return reason or _rules(call, stages, is_rowwise)


def _probe(stages: Stages, params: Mapping[str, Any], entry: Any) -> Call | None:
    """The call that the pipeline makes for a prompt of one token, with that entry in `per_row`."""
    token = next(token for token in count() if token not in stages.tokenizer.all_special_ids)
    prompt = {"input_ids": torch.tensor([[token]]), "attention_mask": torch.tensor([[1]]), "prompt_text": ""}
    if stages.per_row is not None:
        params = {**params, "per_row": [entry]}
    return planned_call(lambda: stages.run(prompt, [0], params))


def _is_on(config: GenerationConfig, name: str, off: Any) -> bool:
    return getattr(config, name, None) not in (None, off)


def _by_hand(keywords: Mapping[str, Any]) -> list[Any]:
    return [item for name in _BY_HAND for item in keywords.get(name) or ()]


def _why_not_this_pipeline(pipeline: TextGenerationPipeline, params: Mapping[str, Any]) -> Reason | None:
    for name in _STAGES:
        if getattr(getattr(pipeline, name), "__func__", None) is not getattr(TextGenerationPipeline, name):
            return Reason(f"the pipeline overrides `{name}`", USE_STOCK_CODE)
    model = pipeline.model
    if type(model).__module__.startswith("peft.") and "generate" not in vars(model):
        model = model.get_base_model()
    if getattr(model.generate, "__func__", None) is not GenerationMixin.generate or model.config.is_encoder_decoder:
        return _OWN_GENERATE
    if unknown := [name for name, value in params.items() if name not in _KEYWORDS and value is not None]:
        return Reason(f"the call has `{unknown[0]}`", _USE_STREAM if unknown[0] == "streamer" else None)
    if setting(pipeline, params, "token_healing"):
        return Reason("`token_healing` is set", "Leave out `token_healing`, unless you need it.")
    others = [item for item in _by_hand(params) if not is_fastgen(item)]
    return (
        Reason(
            f"the caller passed a {type(others[0]).__name__}",
            _USE_OPTION,
        )
        if others
        else None
    )


def _why_not_in_half_precision(call: Call, config: GenerationConfig) -> Reason | None:
    if call.settings.options.get(plan.DRAFTS):
        return Reason("in half precision, prompts take drafts one at a time", "Leave out `speculate=True`.")
    if not keeps_bits(call, config):
        return Reason(
            "in half precision, the beams or samples of several prompts round differently in one batch", ALLOW_ROUNDING
        )
    return why_not_rowwise(call, call.paths[plan.REPLAY])


def _why_not_these_options(config: GenerationConfig, options: dict[str, Any]) -> Reason | None:
    if name := next((name for name, off in _PER_CALL.items() if _is_on(config, name, off)), None):
        return Reason(f"`{name}` is set, and holds for a whole call", f"Leave out `{name}`, unless you need it.")
    if config.return_dict_in_generate and (config.output_scores or config.output_logits or config.num_beams > 1):
        return Reason(
            "the results hold tensors that have the shape of their batch", "Leave out `return_dict_in_generate`."
        )
    if config.num_beams > 1 and config.do_sample and "seed" in options:
        return Reason("beam sampling draws for a whole batch from one stream", "Leave out `seed`.")
    scorer, merger = options.get("beam_scorer"), options.get("beam_merge", "text")
    if (scorer and not is_fastgen(scorer)) or not (merger == "text" or is_fastgen(merger)):
        return Reason(
            "the caller passed a scorer or a merger of their own",
            _USE_OPTION,
        )
    return None


def _ignores_padding(item: Any) -> bool:
    is_stop = type(item) is FastStopStringCriteria and not item.prompt_length
    return is_stop or is_warper(item) or type(item) is FastEosTokenCriteria


def _why_length_counts_padding(call: Call, config: GenerationConfig) -> Reason | None:
    """`per_row` gives each prompt what `max_length` leaves it."""
    if config.max_new_tokens is not None:
        return None
    is_plain = config.max_length == call.given_max_length and isinstance(config.max_length, int)
    if not is_plain or config.num_beams > 1 or getattr(config, "top_h", None):
        return Reason(
            "the call has no `max_new_tokens`, and its `max_length` would count the padding",
            "Pass `max_new_tokens` in place of `max_length`.",
        )
    return None


def _token_lists(config: GenerationConfig) -> Iterator[Any]:
    yield from config.bad_words_ids or ()
    biases = config.sequence_bias or ()
    yield from biases if isinstance(biases, Mapping) else (tokens for tokens, _ in biases)


def _strings(call: Call, config: GenerationConfig, per_row: Any) -> Iterator[str]:
    stops = [config.stop_strings, *((row or {}).get("stop_strings") for row in per_row)]
    stops += [getattr(item, "stop_strings", None) for item in _by_hand(call.arguments)]
    for strings in stops:
        yield from () if strings is None else as_strings(strings)
    if (words := settings_of(config).options.get("bad_words")) is not None:
        yield from map(str, [words] if isinstance(words, str) else as_entries("bad_words", words))


def _rules(call: Call, stages: Stages, is_rowwise: bool) -> BatchRules:
    model, config = call.model, call.processor_arguments["generation_config"]
    options = settings_of(config).options
    readers = [f"`{name}`" for name, off in _READ_PADDING.items() if _is_on(config, name, off)]
    readers += [type(item).__name__ for item in _by_hand(call.arguments) if not _ignores_padding(item)]
    reader = Reason(f"{readers[0]} would read the padding") if readers else None
    repeats = _is_on(config, "repetition_penalty", 1) or _is_on(config, "no_repeat_ngram_size", 0)
    shortest = [2 * (config.forced_bos_token_id is not None), (not config.min_new_tokens and config.min_length) or 0]
    pad = pad_token_of(config, stages.tokenizer)
    strings = _strings(call, config, stages.per_row or ())
    return BatchRules(
        model,
        stages.tokenizer,
        config,
        # With a scope, padding is no repetition.
        changes={"repetition_scope": options.get("repetition_scope", "all")} if repeats else {},
        against_padding=reader
        or _why_length_counts_padding(call, config)
        or (None if is_rowwise else why_not_skip_padding(model)),
        is_rowwise=is_rowwise,
        limit_counts_prompt=config.max_new_tokens is None and config.max_length == call.given_max_length,
        positions=call.facts.positions,
        reach_in_tokens=max(*shortest, max(map(len, _token_lists(config)), default=0)),
        reach_in_bytes=max((len(string.encode()) for string in strings), default=0),
        budget=_budget(model, call.facts),
        most_rows=max(call.facts.most_logits // call.facts.vocabulary, 1),
        pad_token_id=0 if pad is None else int(pad),
        can_feed_pad=pad is None or 0 <= int(pad) < call.facts.fed_vocabulary,
    )


def _budget(model: PreTrainedModel, facts: ModelFacts) -> int:
    """The most tokens in a batch. It does not go by free memory, or a second run would make other batches."""
    config = facts.text_config
    heads = getattr(config, "num_attention_heads", None) or 1
    width = getattr(config, "head_dim", None) or model.get_input_embeddings().weight.shape[1] // heads
    numbers = 2 * getattr(config, "num_hidden_layers", 1) * (getattr(config, "num_key_value_heads", None) or heads)
    return min(facts.cache_budget // (numbers * width * model.dtype.itemsize), _MOST_TOKENS)
