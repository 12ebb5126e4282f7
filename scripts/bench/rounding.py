"""Checks answers that half precision may round otherwise than stock does, against one float32 pass."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

_ROWS = 2  # of those that differ from stock's
# In log-probability. A wrong cache costs several units a token.
_TIE, _MEAN_LOSS, _MEAN_BEAM_LOSS = 0.75, 0.05, 0.2
_MEAN_SAMPLE_LOSS = 1
SAMPLING = {"do_sample": True, "temperature": 0.7}


def is_half(model: Any) -> bool:
    return model.dtype in (torch.bfloat16, torch.float16)


@functools.lru_cache(1)
def in_float32(model: Any) -> Any:
    return copy.deepcopy(model).float() if is_half(model) else model


@torch.no_grad()
def _losses(model: Any, options: dict[str, Any], output: torch.Tensor, row: int) -> torch.Tensor:
    """For each new token of a row, how far it is below the likeliest one. With beams, below certainty."""
    prompt = row // options.get("num_return_sequences", 1)
    inputs = {name: value[prompt, None] for name, value in options.items() if isinstance(value, torch.Tensor)}
    start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    eos = model.generation_config.eos_token_id
    ends = output.new_tensor([] if eos is None else eos).reshape(-1)
    is_end = torch.isin(output[row, start:], ends).long()
    new = output[row, start:][is_end.cumsum(0) - is_end == 0]
    ids = output[row, None, : start + len(new) - 1]
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    else:
        pads = int((inputs.pop("attention_mask", torch.ones(0)) == 0).sum())
        inputs |= {"input_ids": ids[:, pads:], "logits_to_keep": len(new)}
    log_probs = in_float32(model)(**inputs, use_cache=False).logits[0, -len(new) :].log_softmax(1)
    chosen = log_probs.gather(1, new[:, None])[:, 0]
    if options.get("num_beams", 1) > 1:
        return -chosen
    if options.get("min_new_tokens"):
        log_probs[:, ends] = -torch.inf
    return log_probs.amax(1) - chosen


def batch_agreement(model: Any, options: dict[str, Any]) -> Callable[[torch.Tensor, torch.Tensor], bool]:
    """For a greedy or beam search of several rows. In half precision our tokens have to be as likely as stock's."""
    if not is_half(model):
        return torch.equal
    slack = _MEAN_BEAM_LOSS if options.get("num_beams", 1) > 1 else _MEAN_LOSS

    def agree(stock: torch.Tensor, fast: torch.Tensor) -> bool:
        if len(stock) != len(fast):
            return False
        width = min(stock.shape[1], fast.shape[1])
        differences = (stock[:, :width] != fast[:, :width]).sum(1)
        rows = [row for row in differences.argsort(descending=True)[:_ROWS].tolist() if differences[row]]
        for row in rows:
            theirs, ours = (_losses(model, options, output, row) for output in (stock, fast))
            if not ours.mean() <= theirs.mean() + slack + _TIE / len(ours):
                return False
        return bool(rows) or stock.shape == fast.shape

    return agree


@torch.no_grad()
def part_at_a_tie(model: Any, stock: torch.Tensor, fast: torch.Tensor) -> bool:
    """For one row [1, length] under an option that rounds otherwise: equal, or first unequal where two tokens tie."""
    if not is_half(model) or stock.shape != fast.shape or torch.equal(stock, fast):
        return torch.equal(stock, fast)
    place = int((stock != fast)[0].nonzero()[0])
    logits = in_float32(model)(stock[:, :place], logits_to_keep=1, use_cache=False).logits[0, -1]
    return bool((logits[stock[0, place]] - logits[fast[0, place]]).abs() <= _TIE)


def sample_agreement(model: Any, new_tokens: int) -> Callable[[list[list[int]], list[list[int]]], bool]:
    """For texts that end in so many sampled tokens. Ours are others than stock's, and have to be about as likely."""

    @torch.no_grad()
    def mean_log_probability(texts: list[list[int]]) -> float:
        total = 0.0
        for text in texts:
            ids = torch.tensor(text, device=model.device)
            logits = in_float32(model)(ids[None, :-1], use_cache=False, logits_to_keep=new_tokens).logits[0]
            total += logits.log_softmax(1).gather(1, ids[-new_tokens:, None]).mean().item()
        return total / len(texts)

    def agree(stock: list[list[int]], fast: list[list[int]]) -> bool:
        has_same_lengths = list(map(len, stock)) == list(map(len, fast))
        return has_same_lengths and abs(mean_log_probability(stock) - mean_log_probability(fast)) < _MEAN_SAMPLE_LOSS

    return agree


def replies_part_at_a_tie(model: Any, tokenizer: Any, chat: list, *replies: str) -> bool:
    """`part_at_a_tie` for two replies to one chat, which are known only as texts."""
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    rows = [prompt + tokenizer.encode(reply + tokenizer.eos_token, add_special_tokens=False) for reply in replies]
    length = min(map(len, rows))
    return part_at_a_tie(model, *(torch.tensor([row[:length]], device=model.device) for row in rows))
