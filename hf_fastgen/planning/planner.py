"""Makes a call's `Plan`. A table says what each path builds on, and which check of its own it has to pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from hf_fastgen.planning import plan
from hf_fastgen.planning.call import ASSISTANT, Call
from hf_fastgen.planning.plan import Plan, Sharing
from hf_fastgen.planning.prompts import DistinctPrompts, read_prompts
from hf_fastgen.planning.reasons import precision
from hf_fastgen.planning.reasons.adapters import why_not_follow_adapters
from hf_fastgen.planning.reasons.inputs import media_in, why_not_direct, why_not_feed_prompts, why_not_select_rows
from hf_fastgen.planning.reasons.model import can_attend_pools, unusual_layers, why_not_pool, why_not_skip_padding
from hf_fastgen.planning.reasons.own_cache import HAS_OWN_CACHE
from hf_fastgen.planning.reasons.replay import why_not_graphs, why_not_replay
from hf_fastgen.planning.reasons.sharing import sharing_of, why_not_join_rows
from hf_fastgen.planning.splitting import prefill_for
from hf_fastgen.runtime.cache.kv_cache import caches_in
from hf_fastgen.runtime.runner.feeding import Feeding, Prefill
from hf_fastgen.utils import compat
from hf_fastgen.utils.adapters import NO_ADAPTERS
from hf_fastgen.utils.device import is_host
from hf_fastgen.utils.reason import ALLOW_ROUNDING, Paths, Reason

# What the paths build on. `explain` does not show these.
_SELECT_ROWS = "the model is fed other rows than stock's"
_POOL = "keys and values are kept in a `SharedCache`"
_DIRECT = "we make the model's inputs"
_RAGGED = "rows have different lengths"
_SPLIT = "prompts are fed in passes of our choice"
_JOIN_ROWS = "rows of several jobs make one batch"

_CALLBACKS = "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"
_FULL_PASS = Reason("the rows of the list fill the pass", is_moot=True)
_PAD_LEFT = 'Load the tokenizer with `padding_side="left"`.'


@dataclass
class Planner:
    """Takes a call as stock's loop would get it."""

    call: Call
    config: GenerationConfig
    input_ids: torch.Tensor
    model_kwargs: dict[str, Any]
    max_new_tokens: int
    has_pad: bool  # there is a token to fill finished rows with
    _reasons: Paths = field(default_factory=dict, init=False)

    def make_plan(self) -> Plan:
        call, paths = self.call, self._shown_paths()
        if call.settings.options.get(plan.REPLAY) and paths.get(plan.GRAPHS):
            raise ValueError(f'Cannot use `replay="graphs"`: {paths[plan.GRAPHS]}.')
        for name in (plan.DRAFTS, plan.PREFIX_CACHE, plan.REPLAY, plan.SHARED_PASSES):
            call.require(name, paths.get(name))
        sharing = None if paths[plan.SHARED_PASSES] or isinstance(self._sharing, Reason) else self._sharing
        return Plan(
            MappingProxyType({**call.paths, **paths}),
            self.feeding(),
            is_rowwise=self._is_rowwise,
            joining=self._joining_in_a_list() if call.mode.prompts else sharing,
            sharing=sharing,
            has_callbacks=self._has_callbacks(),
            may_overrun=self._may_overrun(),
        )

    def feeding(self) -> Feeding:
        call, prompts, is_pooled = self.call, self._prompts, self._is_open(_POOL)
        return Feeding(
            self.max_new_tokens,
            selects_rows=self._is_open(_SELECT_ROWS),
            prompt_of_row=prompts.prompt_of_row,
            adapters=call.adapters if self._is_open(_SELECT_ROWS) else NO_ADAPTERS,
            ids=prompts.ids,
            mask=prompts.mask if is_pooled else None,
            attends_pools=is_pooled and can_attend_pools(call.model),
            is_direct=self._is_open(_DIRECT),
            is_ragged=self._is_open(_RAGGED) and not self._is_seq2seq,
            prefill=self._prefill,
            media=self._media,
            wants_prompt_logprobs=call.settings.options.get("prompt_logprobs", False),
            has_custom_cache=call.has_custom_cache,
        )

    def _why_not(self, name: str) -> Reason | None:
        """The reason against an entry of the table at the end of this file."""
        if name not in self._reasons:
            path = _PATHS[name]
            reason = self.call.why_off(name) or path.why_moot(self)
            if reason is None and path.builds_on is not None:
                reason = self._why_not(path.builds_on)
            self._reasons[name] = reason or path.why_not(self)
        return self._reasons[name]

    def _is_open(self, name: str) -> bool:
        return self._why_not(name) is None

    def _shown_paths(self) -> Paths:
        """The paths that concern this call, in the order in which `explain` lists them."""
        call = self.call
        concerns = {
            plan.PREFIX_ONCE: not self._is_seq2seq,
            plan.UNPADDED: not self._is_seq2seq and not self._prompts.mask.all(),
            ASSISTANT: call.assistant is not None,
            plan.PREFIX_CACHE: bool(call.speed_option(plan.PREFIX_CACHE)),
            plan.GRAPHS: call.speed_option(plan.REPLAY) == "graphs",
        }
        paths = {name: self._why_not(name) for name in _SHOWN if concerns.get(name, True)}
        if self._is_rowwise and self._rows > 1:  # each prompt of a list runs as if it were alone
            apart = Reason("each prompt keeps stock's shape, and so its bits", ALLOW_ROUNDING)
            changes = {plan.SHARED_CACHE: apart, plan.PREFIX_ONCE: apart, plan.UNPADDED: None}
            changes |= {plan.DRAFTS: _FULL_PASS, ASSISTANT: _FULL_PASS}
            paths |= {name: reason for name, reason in changes.items() if name in paths}
        return paths

    # What is known of the call.

    @property
    def _rows(self) -> int:
        return len(self.input_ids)

    @property
    def _repeats(self) -> int:
        return max(self.config.num_beams, self.config.num_return_sequences)

    @property
    def _is_seq2seq(self) -> bool:
        return self.call.model.config.is_encoder_decoder

    @property
    def _cache(self) -> Any:
        return self.model_kwargs.get(compat.CACHE)

    @cached_property
    def _is_recurrent(self) -> bool:
        return bool(unusual_layers(self._cache))

    @cached_property
    def _media(self) -> dict[str, Any]:
        """The images and audio, as they were before `generate` repeated them."""
        call = self.call
        names = media_in(call.model, self.model_kwargs) if self._is_open(_SELECT_ROWS) else ()
        return {name: (call.media or call.arguments)[name] for name in names}

    @cached_property
    def _prompts(self) -> DistinctPrompts:
        if not self._is_open(_SELECT_ROWS):
            return DistinctPrompts.unread(self._rows)
        return read_prompts(self.call, self.input_ids, self.model_kwargs, self._repeats, bool(self._media))

    @cached_property
    def _prefill(self) -> Prefill | None:
        if not self._is_open(_SPLIT):
            return None
        return prefill_for(self.call, self._prompts, self.input_ids.device, self._is_recurrent)

    @cached_property
    def _why_wide_passes_round(self) -> Reason | None:
        return precision.why_not_widen(self.call, self.config, self._why_not(plan.REPLAY))

    @cached_property
    def _is_rowwise(self) -> bool:
        if not precision.keeps_bits(self.call, self.config):
            return False
        # The prompts of a list stay apart even where their steps can no longer share a pass.
        return self._why_wide_passes_round is None if self._rows == 1 else self._is_open(_DIRECT)

    @cached_property
    def _sharing(self) -> Sharing | Reason:
        return sharing_of(self.call, self._why_not(plan.REPLAY), self._why_not(_JOIN_ROWS))

    def _joining_in_a_list(self) -> Sharing | None:
        """The list's own rules have settled whether its prompts may change each other's rounding."""
        if self._is_rowwise:
            return "lanes"
        may_join = self._is_open(_JOIN_ROWS) and not precision.keeps_bits(self.call, self.config)
        return "rows" if may_join and not self._is_open(plan.DRAFTS) else None

    def _has_callbacks(self) -> bool:
        """The reader of a stream counts too, and so does a beam scorer or merger."""
        call = self.call
        given = [call.arguments.get(name) for name in (*_CALLBACKS, "streamer")]
        given += [call.mode.listener, *map(call.settings.options.get, ("beam_scorer", "beam_merge"))]
        return any(value is not None for value in given)

    def _may_overrun(self) -> bool:
        call = self.call
        if call.has_custom_cache or self.config.return_dict_in_generate:  # the step has to be taken back
            layers = [layer for cache in caches_in(self._cache)[:1] for layer in getattr(cache, "layers", [None])]
            if not layers or any(type(layer).__name__ != "DynamicLayer" for layer in layers):
                return False
        would_show = any(map(call.arguments.get, _CALLBACKS)) or call.foreign_code
        return compat.DEFERS_STOP_CHECK or not would_show

    # The checks.

    def _why_not_select_rows(self) -> Reason | None:
        reason = why_not_select_rows(self.call, self.config, self.model_kwargs, self._rows)
        return reason or why_not_follow_adapters(self.call, self.model_kwargs, self._rows, self._repeats)

    def _why_not_pool(self) -> Reason | None:
        return why_not_pool(self.call.model, self._cache)

    def _why_not_direct(self) -> Reason | None:
        if reason := why_not_direct(self.call, self.model_kwargs, self.input_ids.device):
            return reason
        return None if self._prompts.mask[:, -1].all() else Reason("a prompt ends in padding", _PAD_LEFT)

    def _why_not_ragged(self) -> Reason | None:
        is_one_whole_row = self._rows == 1 and self._prompts.mask.all()
        return None if is_one_whole_row else why_not_skip_padding(self.call.model)

    def _why_not_split(self) -> Reason | None:
        prompts = self._prompts
        if self._is_seq2seq:
            return plan.HAS_ENCODER
        if self.call.has_custom_cache:
            return HAS_OWN_CACHE
        if reason := why_not_feed_prompts(self.call, self.model_kwargs):
            return reason
        if prompts.ids is None:
            return plan.NO_IDS
        if (prompts.mask[:, :-1] > prompts.mask[:, 1:]).any():
            return Reason("not all padding is at the left", _PAD_LEFT)
        return None if prompts.count == 1 and prompts.mask.all() else self._why_not(_RAGGED)

    def _why_not_join_rows(self) -> Reason | None:
        return why_not_join_rows(self.call, self._is_recurrent)

    def _why_not_drop_rows(self) -> Reason | None:
        if self._rows == self.config.num_beams:
            return plan.ONE_INPUT
        if not self.has_pad:
            return Reason("there is no pad or EOS token to fill them with", "Pass `pad_token_id=`.")
        if self._is_recurrent and self.config.return_dict_in_generate:
            return Reason(
                "the cache is returned, and its recurrent state takes in what follows a row's end",
                "Leave out `return_dict_in_generate`.",
            )
        return None

    def _why_not_prompt_once(self) -> Reason | None:
        is_all_distinct = self._prompts.count == self._rows
        return Reason("no two rows have the same prompt", is_moot=True) if is_all_distinct else None

    def _why_not_prefix_once(self) -> Reason | None:
        return None if self._prefill and self._prefill.shares_prefix else plan.NO_PREFIX

    def _why_not_shared_cache(self) -> Reason | None:
        return None if self._is_open(plan.PREFIX_ONCE) else self._why_not(plan.PROMPT_ONCE)

    def _why_not_unpadded(self) -> Reason | None:
        return None if self._prefill else plan.LITTLE_PADDING

    def _why_not_replay(self) -> Reason | None:
        return why_not_replay(self.call)

    def _why_not_graphs(self) -> Reason | None:
        return why_not_graphs(self.call.model)

    def _why_not_share_passes(self) -> Reason | None:
        return self._sharing if isinstance(self._sharing, Reason) else None

    def _why_drafts_are_moot(self) -> Reason | None:
        return Reason("the call uses beam search", is_moot=True) if self.config.num_beams > 1 else None

    def _why_not_drafts(self) -> Reason | None:
        call = self.call
        if self._is_recurrent:
            return Reason("a recurrent state cannot be trimmed")
        if self._prompts.ids is None:
            return plan.NO_IDS
        if self._rows > 1 and not self.has_pad:
            return Reason("there is no pad or EOS token, so finished rows run on", "Pass `pad_token_id=`.")
        is_asked_for = call.speed_option(plan.DRAFTS) or call.lookup_tokens
        return None if is_asked_for else self._why_no_drafts_by_default()

    def _why_no_drafts_by_default(self) -> Reason | None:
        call, device = self.call, self.call.model.device
        if call.mode.prompts and call.mode.prompts.has_company:
            return _FULL_PASS
        if self._why_wide_passes_round or call.assistant is not None:
            return self._why_wide_passes_round
        if not is_host(device) and any(map(call.arguments.get, _CALLBACKS)):
            return Reason(
                "the caller's code has to see each token, which takes a read from the device for each",
                "Use an option of `generate` in place of that code.",
            )
        return Reason("the batch is too large to gain", is_moot=True) if is_large_batch(self._rows, device) else None


def is_large_batch(rows: int, device: torch.device) -> bool:
    """Whether drafts from the text so far would cost more than they save."""
    return rows > (4 if is_host(device) else 8)


Check = Callable[[Planner], Reason | None]


class _Path(NamedTuple):
    builds_on: str | None = None  # whatever closes that closes this one too
    why_not: Check = lambda planner: None
    why_moot: Check = lambda planner: None  # which is asked first


_FOUNDATIONS = {
    _SELECT_ROWS: _Path(None, Planner._why_not_select_rows),
    _POOL: _Path(_SELECT_ROWS, Planner._why_not_pool),
    _DIRECT: _Path(_POOL, Planner._why_not_direct),
    _RAGGED: _Path(_DIRECT, Planner._why_not_ragged),
    _SPLIT: _Path(_DIRECT, Planner._why_not_split),
    _JOIN_ROWS: _Path(_DIRECT, Planner._why_not_join_rows),
}
_SHOWN = {
    plan.LOOP: _Path(),  # the hooks have checked it
    plan.DROPPING: _Path(_SELECT_ROWS, Planner._why_not_drop_rows),
    plan.PROMPT_ONCE: _Path(_SELECT_ROWS, Planner._why_not_prompt_once),
    plan.SHARED_CACHE: _Path(_POOL, Planner._why_not_shared_cache),
    plan.PREFIX_ONCE: _Path(_SPLIT, Planner._why_not_prefix_once),
    plan.UNPADDED: _Path(_SPLIT, Planner._why_not_unpadded),
    plan.REPLAY: _Path(_DIRECT, Planner._why_not_replay),
    plan.DRAFTS: _Path(_DIRECT, Planner._why_not_drafts, Planner._why_drafts_are_moot),
    ASSISTANT: _Path(plan.DRAFTS),
    plan.PREFIX_CACHE: _Path(_SPLIT),
    plan.GRAPHS: _Path(plan.REPLAY, Planner._why_not_graphs),
    plan.SHARED_PASSES: _Path(_DIRECT, Planner._why_not_share_passes),
}
_PATHS = _FOUNDATIONS | _SHOWN
