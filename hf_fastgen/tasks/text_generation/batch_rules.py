"""Which of a pipeline's prompts may share a `generate` call, so that each gets the answer that it gets alone."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from hf_fastgen.controls.processors.rows import is_warper
from hf_fastgen.controls.stopping.eos import FastEosTokenCriteria
from hf_fastgen.controls.stopping.stop_set import as_strings
from hf_fastgen.controls.stopping.stop_strings import FastStopStringCriteria
from hf_fastgen.engine.preparation.jobs import ENDLESS
from hf_fastgen.engine.sampling_loop import pad_token_of
from hf_fastgen.planning.call import Call, settings_of
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.planning.reasons.model import why_not_skip_padding
from hf_fastgen.tasks.text_generation.prompts import Prompt
from hf_fastgen.tasks.text_generation.stages import Stages
from hf_fastgen.text.entries import as_entries
from hf_fastgen.utils.reason import Reason

BATCHING, PADDING = "prompts in batches", "unequal prompts in one batch"

# The settings of stock whose processors would read the padding, each with its value when off.
_READ_PADDING = {"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0}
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


def is_changed(config: GenerationConfig, name: str, off: Any) -> bool:
    return getattr(config, name, None) not in (None, off)


def passed_by_hand(keywords: Mapping[str, Any]) -> list[Any]:
    return [item for name in ("logits_processor", "stopping_criteria") for item in keywords.get(name) or ()]


def _ignores_padding(item: Any) -> bool:
    is_stop = type(item) is FastStopStringCriteria and not item.prompt_length
    return is_stop or is_warper(item) or type(item) is FastEosTokenCriteria


def _why_length_counts_padding(call: Call, config: GenerationConfig) -> Reason | None:
    """Usually it does not, since `per_row` gives each prompt the tokens that `max_length` leaves it."""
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
    stops += [getattr(item, "stop_strings", None) for item in passed_by_hand(call.arguments)]
    for strings in stops:
        yield from () if strings is None else as_strings(strings)
    if (words := settings_of(config).options.get("bad_words")) is not None:
        yield from map(str, [words] if isinstance(words, str) else as_entries("bad_words", words))


def _why_not_pad(call: Call, config: GenerationConfig, is_rowwise: bool) -> Reason | None:
    """The reason against one batch for prompts of different lengths."""
    readers = [f"`{name}`" for name, off in _READ_PADDING.items() if is_changed(config, name, off)]
    readers += [type(item).__name__ for item in passed_by_hand(call.arguments) if not _ignores_padding(item)]
    if readers:
        return Reason(f"{readers[0]} would read the padding")
    if reason := _why_length_counts_padding(call, config):
        return reason
    return None if is_rowwise else why_not_skip_padding(call.model)


def _reach_in_tokens(config: GenerationConfig) -> int:
    """A shorter prompt would show its padding to a ban, a bias, a forced BOS token or `min_length`."""
    reaches = list(map(len, _token_lists(config)))
    if config.forced_bos_token_id is not None:
        reaches.append(2)
    if config.min_length and not config.min_new_tokens:
        reaches.append(config.min_length)
    return max(reaches, default=0)


def rules_of(call: Call, stages: Stages, is_rowwise: bool) -> BatchRules:
    """`call` is the one that the pipeline makes for a prompt of one token."""
    config, facts = call.processor_arguments["generation_config"], call.facts
    changes = {}
    if is_changed(config, "repetition_penalty", 1) or is_changed(config, "no_repeat_ngram_size", 0):
        # With a scope, padding is no repetition.
        changes["repetition_scope"] = settings_of(config).options.get("repetition_scope", "all")
    pad = pad_token_of(config, stages.tokenizer)
    strings = _strings(call, config, stages.per_row or ())
    return BatchRules(
        call.model,
        stages.tokenizer,
        config,
        changes,
        against_padding=_why_not_pad(call, config, is_rowwise),
        is_rowwise=is_rowwise,
        limit_counts_prompt=config.max_new_tokens is None and config.max_length == call.given_max_length,
        positions=facts.positions,
        reach_in_tokens=_reach_in_tokens(config),
        reach_in_bytes=max((len(string.encode()) for string in strings), default=0),
        budget=token_budget(call.model, facts),
        most_rows=max(facts.most_logits // facts.vocabulary, 1),
        pad_token_id=0 if pad is None else int(pad),
        can_feed_pad=pad is None or 0 <= int(pad) < facts.fed_vocabulary,
    )


def token_budget(model: PreTrainedModel, facts: ModelFacts) -> int:
    """The most tokens in a batch. It does not go by free memory, or a second run would make other batches."""
    config = facts.text_config
    heads = getattr(config, "num_attention_heads", None) or 1
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or model.get_input_embeddings().weight.shape[1] // heads
    token_bytes = 2 * getattr(config, "num_hidden_layers", 1) * key_heads * width * model.dtype.itemsize
    return min(facts.cache_budget // token_bytes, _MOST_TOKENS)
