"""Reads the tool calls in a row's tokens, and checks each against its tool's schema."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from hf_fastgen.options.per_row import PerRow, answer_forms, thinking_rows
from hf_fastgen.text.calls.call_format import CallFormat, call_format_of
from hf_fastgen.text.calls.call_parser import MARKS, CallParser, Group, ParsedCall
from hf_fastgen.text.schema.arguments import arguments_schema
from hf_fastgen.text.schema.validation import why_invalid
from hf_fastgen.text.thoughts import TAGS, Opening, Thoughts, through_first
from hf_fastgen.text.token_text import TokenText
from hf_fastgen.text.turns import begun_answers, reply_header


@dataclass(frozen=True)
class Reply:
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as chat templates take them
    invalid_tool_calls: list[dict[str, Any]] = field(default_factory=list)  # likewise, and each has an "error"
    content: str = ""  # the text around the calls. Empty if there are none
    resumed: str = ""  # the end of the prompt, from the first call that it has begun


class CallReader:
    """Turns the tokens of each row of one `generate` call into a `Reply`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any], per_row: PerRow) -> None:
        self._tokenizer = tokenizer
        self._tags = tuple(options.get("thinking_tags", TAGS))
        self._forms = answer_forms(options, per_row)
        self._thinks = thinking_rows(options, per_row)

    def read(self, row: int, prompt: list[int], generated: list[int]) -> Reply:
        form = self._forms[row % len(self._forms)]
        if form is None or form.option != "tools" or form.value.choice == "none":
            return Reply()
        schemas = form.value.parameters
        call_format = call_format_of(self._tokenizer, self._tags)
        token_text = TokenText(self._tokenizer)
        parser = CallParser(call_format, schemas, token_text.special_ids)
        thinks = call_format.has_thoughts or self._thinks[row % len(self._thinks)]
        start = self._thought_length(prompt, generated) if thinks else 0
        thought = _marked_text(generated[:start], token_text, call_format, parser)
        answer = _marked_text(generated[start:], token_text, call_format, parser)
        # The prompt may hold the start of the answer. The grammar went on from that, unless no reply can begin so.
        prefill = "" if start else self._prefill(prompt)
        for begun in (prefill, "") if prefill else ("",):
            groups = list(parser.groups(begun + answer))
            if calls := [call for group in groups for call in group.calls]:
                first_new = min(groups[0].start, len(begun))  # the prompt's text before a call is not repeated
                content = MARKS.sub("", thought + _around(groups, begun + answer)[first_new:])
                valid, invalid = _split_by_validity(calls, schemas)
                return Reply(valid, invalid, content, resumed=begun[first_new:])
        return Reply()

    def _prefill(self, prompt: list[int]) -> str:
        header = reply_header(self._tokenizer, self._tags[0])
        return begun_answers(self._tokenizer, [prompt], header, self._tags)[0] if header else ""

    def _thought_length(self, prompt: list[int], generated: list[int]) -> int:
        """How many generated tokens the thought has. 0 if it was never closed, so that the calls in it count."""
        ids = torch.tensor([prompt + generated], dtype=torch.long, device="cpu")
        start = len(prompt)
        thoughts = Thoughts(self._tokenizer, self._tags, start)
        _, closes = thoughts.ends(ids)
        length = int(through_first(closes[:, start:]))
        if length > len(generated):
            return 0
        has_opened = Opening(self._tokenizer, self._tags[0]).is_written(ids[:, start:])
        return length if has_opened or thoughts.is_left_open(ids[:, :start]) else 0


def _marked_text(tokens: list[int], token_text: TokenText, call_format: CallFormat, parser: CallParser) -> str:
    """The text of `tokens`, with the parser's mark in place of each token that decoding skips."""
    spellings = {token: text.encode() for text, token in call_format.tokens.items()}
    texts: list[str] = []
    for is_skipped, run in groupby(tokens, lambda token: token_text.shown(token, False) is None):
        if is_skipped:
            texts += map(parser.mark_of, run)
        else:
            texts.append(b"".join(spellings.get(token, token_text[token]) for token in run).decode(errors="replace"))
    return "".join(texts)


def _around(groups: list[Group], text: str) -> str:
    """The text before the groups, and then on a line of its own each text that follows one."""
    starts = [group.start for group in groups[1:]] + [len(text)]
    later = [MARKS.sub("", text[group.end : start]).strip() for group, start in zip(groups, starts, strict=True)]
    first, rest = text[: groups[0].start], "\n".join(filter(None, later))
    needs_break = rest and first and not first.endswith("\n")
    return f"{first}\n{rest}" if needs_break else first + rest


def _split_by_validity(calls: list[ParsedCall], schemas: Mapping[str, Any]) -> tuple[list[dict], list[dict]]:
    """The valid calls and the invalid ones, as chat templates take them."""
    valid, invalid = [], []
    for call in calls:
        entry: dict[str, Any] = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        if call.id is not None:
            entry["id"] = call.id
        if call.repeated_keys:
            error: str | None = f"The key {call.repeated_keys[0]!r} comes twice."
        else:
            error = why_invalid(call.arguments, arguments_schema(schemas[call.name]))
        if error is None:
            valid.append(entry)
        else:
            invalid.append({**entry, "error": error})
    return valid, invalid
