"""`Plan`: every decision about a call, and its reason. The loop runs it, and `explain` prints it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from hf_fastgen.options.settings import Settings
from hf_fastgen.planning import fallbacks, precision
from hf_fastgen.planning.adapters import adapters_fallback
from hf_fastgen.planning.call import ASSISTANT, Call
from hf_fastgen.planning.replay import graphs_fallback, replay_fallback
from hf_fastgen.planning.sharing import Sharing, joining_fallback, sharing_of
from hf_fastgen.planning.splitting import Prefill, prefill_for
from hf_fastgen.processors.rows import is_fastgen
from hf_fastgen.utils import compat
from hf_fastgen.utils.adapters import NO_ADAPTERS, RowAdapters
from hf_fastgen.utils.device import is_host
from hf_fastgen.utils.reason import ALLOW_ROUNDING, Paths, Reason
from hf_fastgen.utils.rows import groups_of, members_of, renumbered, tensors_in

LOOP, DROPPING, PROMPT_ONCE = "decoding loop", "finished rows leave the batch", "each prompt computed once"
SHARING, NARROWING, PREFIXES = "shared cache", "sampling on the top-k alone", "padded decoder prefixes"
UNPADDED, PREFIX_ONCE = "no padding is fed", "each prefix computed once"
MATMUL, DRAFTS, PREFIX_CACHE = "fast_matmul", "speculate", "prefix_cache"
REPLAY, GRAPHS, SHARED_PASSES = "replay", "CUDA graphs", "share_passes"
_CALLBACKS = "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"
ONE_INPUT = Reason("there is one input", is_moot=True)
LITTLE_PADDING = Reason("there is too little of it to be worth a pass", is_moot=True)
_NO_TWINS = Reason("no two rows have the same prompt", is_moot=True)
_NO_PREFIX = Reason("no common prefix is worth a pass", is_moot=True)
_FULL_PASS = Reason("the rows of the list fill the pass", is_moot=True)
_NO_IDS = Reason("the prompts are not token ids", "Pass `input_ids`, if the prompts have them.")
_LEFT = 'Load the tokenizer with `padding_side="left"`.'


@dataclass(frozen=True)
class Plan:
    fallback_reasons: Mapping[str, Reason | None]  # for each path; None where it is taken
    max_new_tokens: int
    selects_rows: bool  # the model may be fed other rows than stock feeds it
    prompt_of_row: list[int]  # each row's distinct prompt
    adapters: RowAdapters  # each pass has to name its rows to them
    ids: np.ndarray | None  # [distinct prompts, length], unless they are embeddings
    mask: np.ndarray | None  # [distinct prompts, length] for a `SharedCache`. Without one, the cache stays stock's
    attends_pools: bool  # rows may attend over a pool of it, under our mask
    is_direct: bool  # we make the model's inputs, and not `prepare_inputs_for_generation`
    is_ragged: bool  # rows may be of different lengths
    prefill: Prefill | None  # without one, the distinct prompts go through stock's first pass
    media: dict[str, Any]  # the images and audio of the distinct prompts
    store_prefix: Callable | None
    is_rowwise: bool  # each token has a step of its own, and these share a pass
    can_join_rows: bool  # with those of another call, in one batch
    sharing: Sharing | None
    has_graphs: bool
    has_callbacks: bool  # code of the caller's runs between the steps
    may_overrun: bool  # the model may run one step past the end, as it does in stock or where nobody can tell

    def takes(self, path: str) -> bool:
        return path in self.fallback_reasons and self.fallback_reasons[path] is None


def make_plan(
    call: Call,
    config: GenerationConfig,
    input_ids: torch.Tensor,
    model_kwargs: dict,
    max_new_tokens: int,
    has_pad: bool,
) -> Plan:
    model, rows, cache = call.model, len(input_ids), model_kwargs.get(compat.CACHE)
    is_seq2seq, is_recurrent = model.config.is_encoder_decoder, bool(fallbacks.unusual_layers(cache))
    closed = fallbacks.rows_fallback(call, config, model_kwargs, rows)
    repeats = max(config.num_beams, config.num_return_sequences)
    closed = closed or adapters_fallback(call, model_kwargs, rows, repeats)
    media = {} if closed else _media_of(call, model_kwargs)
    prompt_of_row, ids, mask = _read_prompts(call, input_ids, model_kwargs, repeats, bool(media), closed)
    distinct = max(prompt_of_row) + 1

    # A reason against one of these paths also closes those that build on it.
    unpooled = closed or fallbacks.pool_fallback(model, cache)
    indirect = unpooled or fallbacks.direct_fallback(call, model_kwargs, input_ids.device) or _ending_fallback(mask)
    padded = indirect or _padding_fallback(call, rows, mask)
    unsplit = indirect or _split_fallback(is_seq2seq, ids, mask, distinct, padded)

    prefix_cache = call.speed_option(PREFIX_CACHE) or None
    prefill, store_prefix = None, None
    if not unsplit and ids is not None:
        prompts = [row[is_real] for row, is_real in zip(ids, mask, strict=True)]
        adapters = call.adapters.take(members[0] for members in members_of(prompt_of_row))
        prefill, store_prefix = prefill_for(
            call, prompts, mask.size, input_ids.device, is_recurrent, prefix_cache, adapters
        )

    alone = _NO_TWINS if distinct == rows else None
    reasons: Paths = {
        LOOP: None,
        DROPPING: closed or _dropping_fallback(config, rows, has_pad, is_recurrent),
        PROMPT_ONCE: closed or alone,
        SHARING: unpooled if _shares_prefix(prefill) else unpooled or alone,
    }
    if not is_seq2seq:
        reasons |= _prefill_paths(prefill, mask, unsplit)
    reasons[REPLAY] = replay_fallback(call, indirect)
    keeps_bits = precision.keeps_bits(call, config)
    rounding = rounding_fallback(call, keeps_bits, reasons[REPLAY])
    # The prompts of a list stay apart even where their steps can no longer share a pass.
    is_rowwise = keeps_bits and not (rounding if rows == 1 else indirect)
    reasons[DRAFTS] = _drafts_fallback(call, config, rows, has_pad, ids is not None, is_recurrent, indirect, rounding)
    if is_rowwise and rows > 1:
        reasons |= _rowwise_paths(reasons)
    if call.assistant is not None:
        reasons[ASSISTANT] = reasons[DRAFTS]
    if prefix_cache is not None:
        reasons[PREFIX_CACHE] = unsplit
    if call.speed_option(REPLAY) == "graphs":
        reasons[GRAPHS] = reasons[REPLAY] or graphs_fallback(model)
    unjoined = indirect or joining_fallback(call, is_recurrent)
    sharing = indirect or sharing_of(call, reasons[REPLAY], unjoined)
    reasons[SHARED_PASSES] = sharing if isinstance(sharing, Reason) else None
    _require_paths(call, reasons)
    return Plan(
        MappingProxyType({**call.paths, **reasons}),
        max_new_tokens,
        selects_rows=not closed,
        prompt_of_row=prompt_of_row,
        adapters=NO_ADAPTERS if closed else call.adapters,
        ids=ids,
        mask=None if unpooled else mask,
        attends_pools=not unpooled and fallbacks.can_attend_pools(model),
        is_direct=not indirect,
        is_ragged=not (padded or is_seq2seq),
        prefill=prefill,
        media=media,
        store_prefix=store_prefix,
        is_rowwise=is_rowwise,
        can_join_rows=not unjoined,
        sharing=None if isinstance(sharing, Reason) else sharing,
        has_graphs=GRAPHS in reasons and reasons[GRAPHS] is None,
        has_callbacks=_has_callbacks(call),
        may_overrun=_may_overrun(call, config, cache),
    )


def _has_callbacks(call: Call) -> bool:
    """The reader of a stream counts too, and so does a beam scorer or merger."""
    given = [call.arguments.get(name) for name in (*_CALLBACKS, "streamer")]
    given += call.mode.listener, call.settings.options.get("beam_scorer"), call.settings.options.get("beam_merge")
    return any(value is not None for value in given)


def _media_of(call: Call, model_kwargs: dict) -> dict[str, Any]:
    """As they were before `generate` repeated them."""
    return {name: (call.media or call.arguments)[name] for name in fallbacks.media_in(call.model, model_kwargs)}


def _read_prompts(
    call: Call, input_ids: torch.Tensor, model_kwargs: dict, repeats: int, has_media: bool, closed: Reason | None
) -> tuple[list[int], np.ndarray | None, np.ndarray]:
    """Each row's distinct prompt, and those prompts' ids and mask on the host. Plain text takes one transfer."""
    if closed:
        return list(range(len(input_ids))), None, np.ones((1, 1), bool)
    is_seq2seq = call.model.config.is_encoder_decoder
    mask = model_kwargs.get("decoder_attention_mask" if is_seq2seq else "attention_mask")
    embeds = None if is_seq2seq else model_kwargs.get("inputs_embeds")
    others = tensors_in({name: value for name, value in model_kwargs.items() if name not in fallbacks.MEDIA})
    if embeds is not None or (mask is not None and mask.shape != input_ids.shape):
        shape = (input_ids if embeds is None else embeds)[::repeats].shape[:2]
        ids, flags = None, np.ones(shape, bool) if mask is None else mask[::repeats].cpu().numpy() != 0
    elif mask is None:
        ids = input_ids[::repeats].cpu().numpy()
        flags = np.ones(ids.shape, bool)
    else:
        ids, flags = torch.stack([input_ids[::repeats], mask[::repeats].to(input_ids)]).cpu().numpy()
        flags = flags != 0
    if has_media:
        inputs = list(range(len(flags)))
    elif (
        ids is None
        or is_seq2seq
        or any(call.arguments.get(name) is not None for name in others.keys() - {"attention_mask"})
    ):
        inputs = groups_of([input_ids, *others.values()], repeats)[::repeats]
    else:
        inputs = renumbered([row.tobytes() + is_real.tobytes() for row, is_real in zip(ids, flags, strict=True)])
    if names := call.adapters.names[::repeats]:
        inputs = renumbered(list(zip(inputs, names, strict=True)))
    firsts = [members[0] for members in members_of(inputs)]
    return np.repeat(inputs, repeats).tolist(), None if ids is None else ids[firsts], flags[firsts]


def _ending_fallback(mask: np.ndarray) -> Reason | None:
    return None if mask[:, -1].all() else Reason("a prompt ends in padding", _LEFT)


def _padding_fallback(call: Call, rows: int, mask: np.ndarray) -> Reason | None:
    return None if rows == 1 and mask.all() else fallbacks.padding_fallback(call.model)


def _split_fallback(
    is_seq2seq: bool, ids: np.ndarray | None, mask: np.ndarray, distinct: int, padded: Reason | None
) -> Reason | None:
    if is_seq2seq:
        return Reason("the decoder's keys and values depend on the encoder's input", is_moot=True)
    if ids is None:
        return _NO_IDS
    if (mask[:, :-1] > mask[:, 1:]).any():
        return Reason("not all padding is at the left", _LEFT)
    return None if distinct == 1 and mask.all() else padded


def _dropping_fallback(config: GenerationConfig, rows: int, has_pad: bool, is_recurrent: bool) -> Reason | None:
    if rows == config.num_beams:
        return ONE_INPUT
    if not has_pad:
        return Reason("there is no pad or EOS token to fill them with", "Pass `pad_token_id=`.")
    if is_recurrent and config.return_dict_in_generate:
        return Reason(
            "the cache is returned, and its recurrent state takes in what follows a row's end",
            "Leave out `return_dict_in_generate`.",
        )
    return None


def _shares_prefix(prefill: Prefill | None) -> bool:
    return prefill is not None and any(len(node.prompts) > 1 for nodes in prefill.passes for node in nodes)


def _prefill_paths(prefill: Prefill | None, mask: np.ndarray, unsplit: Reason | None) -> Paths:
    paths = {PREFIX_ONCE: None if _shares_prefix(prefill) else unsplit or _NO_PREFIX}
    if not mask.all():
        paths[UNPADDED] = None if prefill else unsplit or LITTLE_PADDING
    return paths


def _rowwise_paths(reasons: Paths) -> Paths:
    """What changes where each prompt of a list runs as if it were alone."""
    paths: Paths = dict.fromkeys(
        (SHARING, PREFIX_ONCE), Reason("each prompt keeps stock's shape, and so its bits", ALLOW_ROUNDING)
    )
    paths[DRAFTS] = _FULL_PASS
    return {**paths, UNPADDED: None} if UNPADDED in reasons else paths


def _require_paths(call: Call, reasons: Paths) -> None:
    if call.settings.options.get(REPLAY) and reasons.get(GRAPHS):
        raise ValueError(f'Cannot use `replay="graphs"`: {reasons[GRAPHS]}.')
    for name in (DRAFTS, PREFIX_CACHE, REPLAY, SHARED_PASSES):
        call.require(name, reasons.get(name))


def _drafts_fallback(
    call: Call,
    config: GenerationConfig,
    rows: int,
    has_pad: bool,
    has_ids: bool,
    is_recurrent: bool,
    indirect: Reason | None,
    rounding: Reason | None,
) -> Reason | None:
    option = call.speed_option(DRAFTS)
    if option is False:
        return Reason("`speculate` is False", "Leave out `speculate=False`.")
    if config.num_beams > 1:
        return Reason("the call uses beam search", is_moot=True)
    if indirect or is_recurrent:
        return indirect or Reason("a recurrent state cannot be trimmed")
    if not has_ids:
        return _NO_IDS
    if rows > 1 and not has_pad:
        return Reason("there is no pad or EOS token, so finished rows run on", "Pass `pad_token_id=`.")
    if option or call.lookup_tokens:
        return None
    if (prompts := call.mode.prompts) and prompts.refill and prompts.refill.loops:
        return _FULL_PASS
    if rounding or call.assistant is not None:
        return rounding
    device = call.model.device
    if not is_host(device) and any(map(call.arguments.get, _CALLBACKS)):
        return Reason(
            "the caller's code has to see each token, which takes a read from the device for each",
            "Use an option of `generate` in place of that code.",
        )
    return Reason("the batch is too large to gain", is_moot=True) if is_large_batch(rows, device) else None


def is_large_batch(rows: int, device: torch.device) -> bool:
    return rows > (4 if is_host(device) else 8)


def rounding_fallback(call: Call, keeps_bits: bool, against_replay: Reason | None) -> Reason | None:
    if keeps_bits:
        return precision.rowwise_fallback(call, against_replay)
    return (
        None
        if precision.may_round(call)
        else Reason("in half precision a wider pass rounds differently", ALLOW_ROUNDING)
    )


def _may_overrun(call: Call, config: GenerationConfig, cache: Any) -> bool:
    if call.has_custom_cache or config.return_dict_in_generate:  # the step has to be taken back
        layers = [layer for part in fallbacks.caches_in(cache)[:1] for layer in getattr(part, "layers", [None])]
        if not layers or any(type(layer).__name__ != "DynamicLayer" for layer in layers):
            return False
    return compat.DEFERS_STOP_CHECK or not (any(map(call.arguments.get, _CALLBACKS)) or call.foreign_code)


def note_classes(call: Call | None, items: list, own: list | None) -> None:
    if call is not None:
        call.paths.update({type(item).__name__: _class_fallback(item, own or [], call.settings) for item in items})


def _class_fallback(item: Any, own: list, settings: Settings) -> Reason | None:
    if is_fastgen(item):
        return None
    if any(item is other for other in own):
        return Reason("passed by the caller, so it runs as it is", is_moot=True)
    return Reason("there is no faster version", is_moot=True) if settings.level else fallbacks.level_fallback(settings)
