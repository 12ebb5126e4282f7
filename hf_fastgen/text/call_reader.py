"""Reads the tool calls in a row's tokens."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from hf_fastgen.options.per_row import PerRow, answer_forms, thinking_rows
from hf_fastgen.options.tools import ToolUse
from hf_fastgen.text.call_format import ID_LENGTH, CallFormat, Slot, call_format_of
from hf_fastgen.text.thoughts import TAGS, Thoughts, through_first, through_last
from hf_fastgen.text.token_text import TokenText
from hf_fastgen.text.turns import begun_answers, reply_header


@dataclass(frozen=True)
class Reply:
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as chat templates take them
    content: str = ""  # the generated text before them. Empty if there are none
    resumed: str = ""  # their text that the prompt already held


class CallReader:
    """For the rows of one call. A grammar has held them to the format, so a call is either right or cut short."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any], per_row: PerRow) -> None:
        self._tokenizer, self._tags = tokenizer, tuple(options.get("thinking_tags", TAGS))
        self._forms, self._thinks = answer_forms(options, per_row), thinking_rows(options, per_row)

    def read(self, row: int, prompt: list[int], generated: list[int]) -> Reply:
        _, use = self._forms[row % len(self._forms)] or ("", None)
        if not isinstance(use, ToolUse) or use.choice == "none":
            return Reply()
        call_format, token_text = call_format_of(self._tokenizer, self._tags), TokenText(self._tokenizer)
        thinks = call_format.has_thoughts or self._thinks[row % len(self._thinks)]
        start = self._thought_length(prompt, generated) if thinks else 0
        spellings = {token: text.encode() for text, token in call_format.tokens.items()}
        pieces = [spellings.get(token, token_text[token]) for token in generated]
        for begun in dict.fromkeys([self._begun(prompt), b""]):
            place = _opening(call_format, token_text, generated[start:], pieces[start:], begun)
            if place is None:
                continue
            text = (begun + b"".join(pieces[start:]))[place:].decode(errors="replace")
            if calls := _calls(call_format, list(use.parameters), text):
                length = sum(map(len, pieces[:start])) + max(place - len(begun), 0)
                return Reply(calls, _shown(token_text, generated, pieces, length), begun[place:].decode())
        return Reply()

    def _begun(self, prompt: list[int]) -> bytes:
        header = reply_header(self._tokenizer, self._tags[0])
        return begun_answers(self._tokenizer, [prompt], header, self._tags)[0].encode() if header else b""

    def _thought_length(self, prompt: list[int], generated: list[int]) -> int:
        """The generated tokens before the answer, as `ThinkingBudgetLogitsProcessor` counts them."""
        ids, start = torch.tensor([prompt + generated], dtype=torch.long, device="cpu"), len(prompt)
        opens, closes = Thoughts(self._tokenizer, self._tags, start).ends(ids)
        is_open = bool(through_last(opens[:, :start]) > through_last(closes[:, :start]))
        has_opened = generated[:1] == self._tokenizer.encode(self._tags[0], add_special_tokens=False)[:1]
        return int(through_first(closes[:, start:])) if is_open or has_opened else 0


def _opening(
    call_format: CallFormat, token_text: TokenText, answer: list[int], pieces: list[bytes], begun: bytes
) -> int | None:
    """Where the first call's opener is in the answer's bytes, after those that the prompt has `begun` it with."""
    token, opener = call_format.tokens.get(call_format.opener), call_format.opener.encode()
    if token in token_text.special_ids:  # the same text in other tokens is only text
        return len(begun) + sum(map(len, pieces[: answer.index(token)])) if token in answer else None
    text = begun + b"".join(pieces)
    if (place := text.find(opener)) < 0:
        return None
    before = begun[:place].decode() + _shown(token_text, answer, pieces, place - len(begun))
    return place if call_format.is_tagged or not before.strip() else None


def _shown(token_text: TokenText, tokens: list[int], pieces: list[bytes], length: int) -> str:
    """The text of the first `length` bytes, without special tokens."""
    shown = bytearray()
    for token, piece in zip(tokens, pieces, strict=True):
        if length > 0 and token_text.shown(token, False) is not None:
            shown += piece[:length]
        length -= len(piece)
    return shown.decode(errors="replace")


def _calls(call_format: CallFormat, names: list[str], text: str) -> list[dict[str, Any]]:
    calls, before = list[dict[str, Any]](), call_format.head.lstrip()
    while found := _call((before, *call_format.parts), names, text):
        values, text = found
        call = {"type": "function", "function": {"name": values[Slot.NAME], "arguments": values[Slot.ARGUMENTS]}}
        calls.append({**call, "id": values[Slot.ID]} if Slot.ID in values else call)
        if call_format.separator is None:
            break
        before = call_format.separator
    return calls


def _call(parts: tuple[str | Slot, ...], names: list[str], text: str) -> tuple[dict[Slot, Any], str] | None:
    """The values in the call with which `text` begins, and the text after it."""
    values: dict[Slot, Any] = {}
    for part in parts:
        if part is Slot.ARGUMENTS:
            try:
                values[part], length = json.JSONDecoder().raw_decode(text)
            except (ValueError, RecursionError):
                return None
        elif isinstance(part, Slot):
            ids = [one for one in [text[:ID_LENGTH]] if len(one) == ID_LENGTH and one.isalnum()]
            if not (found := list(filter(text.startswith, names)) if part is Slot.NAME else ids):
                return None
            values[part] = max(found, key=len)
            length = len(values[part])
        elif text.startswith(part):
            length = len(part)
        else:
            return None
        text = text[length:]
    return values, text
