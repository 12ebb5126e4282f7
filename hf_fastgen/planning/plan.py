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
from hf_fastgen.planning.call import Call
from hf_fastgen.planning.replay import graphs_fallback, replay_fallback
from hf_fastgen.planning.splitting import Prefill, prefill_for
from hf_fastgen.processors.rows import is_fastgen
from hf_fastgen.utils import compat
from hf_fastgen.utils.device import is_host
from hf_fastgen.utils.rows import groups_of, members_of, renumbered, tensors_in

LOOP, DROPPING, PROMPT_ONCE = "decoding loop", "finished rows leave the batch", "each prompt computed once"
SHARING, NARROWING, PREFIXES = "shared cache", "sampling on the top-k alone", "padded decoder prefixes"
UNPADDED, PREFIX_ONCE = "no padding is fed", "each prefix computed once"
MATMUL, DRAFTS, PREFIX_CACHE = "fast_matmul", "speculate", "prefix_cache"
REPLAY, GRAPHS = "replay", "CUDA graphs"
_CALLBACKS = "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"


@dataclass(frozen=True)
class Plan:
    fallback_reasons: Mapping[str, str | None]  # for each path; None where it is taken
    max_new_tokens: int
    selects_rows: bool  # the model may be fed other rows than stock feeds it
    prompt_of_row: list[int]  # each row's distinct prompt
    ids: np.ndarray | None  # [distinct prompts, length], unless they are embeddings
    mask: np.ndarray | None  # [distinct prompts, length] for a `SharedCache`. Without one, the cache stays stock's
    attends_pools: bool  # rows may attend over a pool of it, under our mask
    is_direct: bool  # we make the model's inputs, and not `prepare_inputs_for_generation`
    is_ragged: bool  # rows may be of different lengths
    prefill: Prefill | None  # without one, the distinct prompts go through stock's first pass
    media: dict[str, Any]  # the images and audio of the distinct prompts
    store_prefix: Callable | None
    is_rowwise: bool  # each token has a step of its own, and these share a pass
    has_graphs: bool
    has_callbacks: bool  # code of the caller's runs between the steps
    may_overrun: bool  # the model may run one step past the end, as it does in stock or where nobody can tell

    def takes(self, path: str) -> bool:
        return self.fallback_reasons.get(path, "") is None


def make_plan(
    call: Call,
    config: GenerationConfig,
    input_ids: torch.Tensor,
    model_kwargs: dict,
    max_new_tokens: int,
    has_pad: bool,
) -> Plan:
    model, rows, cache = call.model, len(input_ids), model_kwargs.get(compat.CACHE)
    repeats, is_seq2seq = max(config.num_beams, config.num_return_sequences), model.config.is_encoder_decoder
    closed = fallbacks.rows_fallback(call, config, model_kwargs, rows)
    unpooled = closed or fallbacks.pool_fallback(model, cache)
    media = (
        {}
        if closed
        else {name: (call.media or call.arguments)[name] for name in fallbacks.media_in(model, model_kwargs)}
    )
    prompt_of_row, ids, mask = _read_prompts(call, input_ids, model_kwargs, repeats, bool(media), closed)
    distinct, is_recurrent = max(prompt_of_row) + 1, bool(fallbacks.unusual_layers(cache))

    indirect = unpooled or fallbacks.direct_fallback(call, model_kwargs, input_ids.device)
    indirect = indirect or (None if mask[:, -1].all() else "a prompt ends in padding")
    padded = indirect or (fallbacks.padding_fallback(model) if rows > 1 or not mask.all() else None)
    unsplit = indirect or _split_fallback(is_seq2seq, ids, mask) or (padded if distinct > 1 or not mask.all() else None)
    prefix_cache = call.speed_option(PREFIX_CACHE) or None
    prefill, store_prefix = None, None
    if not unsplit and ids is not None:
        prompts = [row[is_real] for row, is_real in zip(ids, mask, strict=True)]
        prefill, store_prefix = prefill_for(call, prompts, mask.size, input_ids.device, is_recurrent, prefix_cache)

    alone = "no two rows have the same prompt" if distinct == rows else None
    is_shared = prefill is not None and any(len(node.prompts) > 1 for nodes in prefill.passes for node in nodes)
    dropping = closed or ("there is one input" if rows == config.num_beams else None)
    dropping = dropping or (None if has_pad else "there is no pad or EOS token to fill them with")
    if is_recurrent and config.return_dict_in_generate:
        dropping = dropping or "the cache is returned, and its recurrent state takes in what follows a row's end"
    reasons = {LOOP: None, DROPPING: dropping, PROMPT_ONCE: closed or alone}
    reasons[SHARING] = unpooled or (None if is_shared else alone)
    if not is_seq2seq:
        reasons[PREFIX_ONCE] = unsplit or (None if is_shared else "no common prefix is worth a pass")
        if not mask.all():
            reasons[UNPADDED] = unsplit or (None if prefill else "there is too little of it to be worth a pass")
    reasons[REPLAY] = replay_fallback(call, indirect)
    keeps_bits = precision.keeps_bits(call, config)
    rounding = precision.rowwise_fallback(call, reasons[REPLAY]) if keeps_bits else _rounding(call)
    is_rowwise = keeps_bits and not rounding
    reasons[DRAFTS] = _drafts_fallback(call, config, rows, has_pad, ids is not None, is_recurrent, indirect, rounding)
    if is_rowwise and rows > 1:
        reasons[DRAFTS] = "the rows of the list fill the pass"
        reasons |= dict.fromkeys((SHARING, PREFIX_ONCE), "each prompt keeps stock's shape, and so its bits")
        reasons |= {UNPADDED: None} if UNPADDED in reasons else {}
    if prefix_cache is not None:
        reasons[PREFIX_CACHE] = unsplit
    if call.speed_option(REPLAY) == "graphs":
        reasons[GRAPHS] = reasons[REPLAY] or graphs_fallback(model)
        if call.settings.options.get(REPLAY) and reasons[GRAPHS]:
            raise ValueError(f'Cannot use `replay="graphs"`: {reasons[GRAPHS]}.')
    for name in (DRAFTS, PREFIX_CACHE, REPLAY):
        if call.settings.options.get(name) and reasons[name]:
            raise ValueError(f"Cannot use `{name}`: {reasons[name]}.")
    return Plan(
        MappingProxyType({**call.paths, **reasons}),
        max_new_tokens,
        selects_rows=not closed,
        prompt_of_row=prompt_of_row,
        ids=ids,
        mask=None if unpooled else mask,
        attends_pools=not unpooled and fallbacks.can_attend_pools(model),
        is_direct=not indirect,
        is_ragged=not (padded or is_seq2seq),
        prefill=prefill,
        media=media,
        store_prefix=store_prefix,
        is_rowwise=is_rowwise,
        has_graphs=reasons.get(GRAPHS, "") is None,
        has_callbacks=any(call.arguments.get(name) is not None for name in (*_CALLBACKS, "streamer")),
        may_overrun=_may_overrun(call, config, cache),
    )


def _read_prompts(
    call: Call, input_ids: torch.Tensor, model_kwargs: dict, repeats: int, has_media: bool, closed: str | None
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
    firsts = [members[0] for members in members_of(inputs)]
    return np.repeat(inputs, repeats).tolist(), None if ids is None else ids[firsts], flags[firsts]


def _split_fallback(is_seq2seq: bool, ids: np.ndarray | None, mask: np.ndarray) -> str | None:
    if is_seq2seq:
        return "the decoder's keys and values depend on the encoder's input"
    if ids is None:
        return "the prompts are not token ids"
    return "not all padding is at the left" if (mask[:, :-1] > mask[:, 1:]).any() else None


def _drafts_fallback(
    call: Call,
    config: GenerationConfig,
    rows: int,
    has_pad: bool,
    has_ids: bool,
    is_recurrent: bool,
    indirect: str | None,
    rounding: str | None,
) -> str | None:
    option = call.speed_option(DRAFTS)
    if option is False:
        return "`speculate` is False"
    if config.num_beams > 1:
        return "the call uses beam search"
    if indirect or is_recurrent:
        return indirect or "a recurrent state cannot be trimmed"
    if not has_ids:
        return "the prompts are not token ids"
    if rows > 1 and not has_pad:
        return "there is no pad or EOS token, so finished rows run on"
    if option or call.lookup_tokens:
        return None
    if rounding:
        return rounding
    device = call.model.device
    if not is_host(device) and any(map(call.arguments.get, _CALLBACKS)):
        return "the caller's code has to see each token, which takes a read from the device for each"
    return "the batch is too large to gain" if rows > (4 if is_host(device) else 8) else None


def _rounding(call: Call) -> str | None:
    if call.speed_option("exact") is False or not precision.half_precision_of(call.model):
        return None
    return "in half precision a wider pass rounds differently"


def _may_overrun(call: Call, config: GenerationConfig, cache: Any) -> bool:
    if call.has_custom_cache or config.return_dict_in_generate:  # the step has to be taken back
        layers = [layer for part in fallbacks.caches_in(cache)[:1] for layer in getattr(part, "layers", [None])]
        if not layers or any(type(layer).__name__ != "DynamicLayer" for layer in layers):
            return False
    return compat.DEFERS_STOP_CHECK or not (any(map(call.arguments.get, _CALLBACKS)) or call.foreign_code)


def note_classes(call: Call | None, items: list, own: list | None, settings: Settings) -> None:
    if call is None:
        return
    for item in items:
        reason: Any = None
        if not is_fastgen(item):
            if any(item is other for other in own or ()):
                reason = "passed by the caller, so it runs as it is"
            else:
                reason = "there is no faster version" if settings.level else "`fastgen` is False"
        call.paths[type(item).__name__] = reason
