"""Learns a model's format of tool calls from what its chat template makes of sample calls."""

import json
import re
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_fastgen.text.calls.call_format import CallFormat, Channels, Parts, Slot
from hf_fastgen.text.calls.call_parser import CallParser, ParsedCall
from hf_fastgen.text.calls.cursor import Cursor, Mismatch
from hf_fastgen.text.calls.learning.arguments import learn_arguments
from hf_fastgen.text.calls.learning.samples import (
    ARGUMENTS,
    ID,
    KEY,
    NAME,
    NAMES,
    OTHER_KEY,
    STRING,
    Samples,
    UnknownFormat,
    refuse,
)
from hf_fastgen.text.calls.notation import ArgumentList
from hf_fastgen.text.entries import require_tokenizer
from hf_fastgen.text.token_text import TokenText, fingerprint
from hf_fastgen.text.turns import REPLY, TAG, thought_format_of
from hf_fastgen.utils.bounded_cache import BoundedCache

_JSON_ARGUMENTS = rf'\{{\s*"{KEY}"\s*:\s*"{STRING}"\s*,\s*"{OTHER_KEY}"\s*:\s*7\s*\}}'
_SLOTS = {Slot.NAME: NAME, Slot.ID: ID, Slot.ARGUMENTS: rf"{_JSON_ARGUMENTS}|\0"}
_ANY_SLOT = re.compile(f"({'|'.join(_SLOTS.values())})")
_LEADING_TAG = re.compile(r'<[^\s>{"]+>?|\[[^\s\]{"]+\]')
# A call that a format has to read back. It has only what every format can carry.
_CHECKED = {KEY: [1.5, True, None, {KEY: "a b"}], OTHER_KEY: 'a "b"\n\\n <c> & é', "zq7c": False}

FORMATS: BoundedCache[CallFormat | str] = BoundedCache(4)  # or why there is none


def call_format_of(tokenizer: PreTrainedTokenizerBase, thinking_tags: tuple[str, ...]) -> CallFormat:
    if isinstance(found := _format_or_problem(tokenizer, thinking_tags), str):
        raise ValueError(found)
    return found


def known_format(tokenizer: PreTrainedTokenizerBase, thinking_tags: tuple[str, ...]) -> CallFormat | None:
    found = _format_or_problem(tokenizer, thinking_tags)
    return None if isinstance(found, str) else found


def _format_or_problem(tokenizer: PreTrainedTokenizerBase, thinking_tags: tuple[str, ...]) -> CallFormat | str:
    require_tokenizer(tokenizer, "`tools`")
    if not getattr(tokenizer, "chat_template", None):
        return "Cannot use `tools`: the tokenizer has no chat template, which says how a call is written."

    def learn() -> CallFormat | str:
        try:
            return _learn(tokenizer, thinking_tags)
        except UnknownFormat as error:
            return str(error)

    template = tokenizer.get_chat_template(tools=[])
    return FORMATS.get((fingerprint(tokenizer), template, repr(tokenizer.special_tokens_map), thinking_tags), learn)


def _learn(tokenizer: PreTrainedTokenizerBase, thinking_tags: tuple[str, ...]) -> CallFormat:
    samples = Samples(tokenizer, thinking_tags)
    turn = samples.calls(ARGUMENTS) or ""
    try:
        argument_list = None if re.search(_JSON_ARGUMENTS, turn) else learn_arguments(samples)
    except ValueError:
        refuse("writes arguments in an unknown way", turn)
    thoughts = thought_format_of(tokenizer, {})  # where a thought is a message, what closes it begins the next
    call_format = _with_channels(_outline(samples, argument_list), samples, thoughts.tags[1] if thoughts.key else "")
    call_format = _with_tokens(call_format, tokenizer)
    if not (call_format.fields or call_format.channels or call_format.head.strip()):
        refuse("puts nothing before a call that would tell it from an answer", turn)
    for arguments in (_CHECKED, {}):
        if _read_back(call_format, checked := samples.calls(arguments) or "") != arguments:
            refuse("writes arguments in an unknown way", checked)
    return call_format


def _outline(samples: Samples, argument_list: ArgumentList | None) -> CallFormat:
    """The fixed texts around the slots of a call, and between calls."""

    def slotted(turn: str) -> str:
        """The turn with NUL in place of each list of arguments."""
        if argument_list is None:
            return turn
        first, last = argument_list.key.opening + KEY, argument_list.other.closing + argument_list.close
        return re.sub(f"(?s){re.escape(first)}.*?{OTHER_KEY}.*?7{re.escape(last)}", "\0", turn)

    whole, whole_of_three = (samples.calls(*[ARGUMENTS] * count) or "" for count in (1, 3))
    turn = slotted(whole)
    head, *pieces, tail = _ANY_SLOT.split(turn)
    parts: list[str | Slot] = [_slot_of(piece) or piece for piece in pieces]
    if parts.count(Slot.ARGUMENTS) != 1 or (argument_list and Slot.NAME not in parts[: parts.index(Slot.ARGUMENTS)]):
        refuse("writes arguments in an unknown way", whole)
    fields: dict[str, Any] = {}
    if found := _enclosing_object(turn, len(turn) - len(tail)):
        start, end, fields = found
        head, *pieces = _ANY_SLOT.split(turn[:start])
        parts, tail = [*(_slot_of(piece) or piece for piece in pieces), Slot.OBJECT], turn[end:]

    call = turn[len(head) : len(turn) - len(tail)]
    separator = _separator(slotted(whole_of_three), head, call, tail)
    sample = whole if separator is None else samples.calls(ARGUMENTS, ARGUMENTS) or ""
    sample = re.sub(f"{_ANY_SLOT.pattern}|{KEY}|{OTHER_KEY}|{STRING}|7", "\0", sample)
    turn_end = (samples.turn(content=REPLY) or "").partition(REPLY)[2].rstrip()
    tail, ending = _split_ending(head, separator, tail.rstrip(), turn_end)
    return CallFormat(head, (tuple(parts),), separator, tail, ending, fields, argument_list, sample, samples.style)


def _slot_of(piece: str) -> Slot | None:
    return next((slot for slot, pattern in _SLOTS.items() if re.fullmatch(pattern, piece)), None)


def _enclosing_object(turn: str, last: int) -> tuple[int, int, dict[str, Any]] | None:
    """The start, end and fields of the JSON object that holds a call's name and arguments, and ends after `last`."""
    for start in reversed([brace.start() for brace in re.finditer(r"\{", turn[:last])]):
        try:
            values, end = json.JSONDecoder().raw_decode(turn, start)
        except ValueError:
            continue
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
        fields = {key: _slot_of(text) or values[key] for key, text in texts.items()}
        slots = [value for value in fields.values() if isinstance(value, Slot)]
        has_all = len(slots) == len(_ANY_SLOT.findall(turn, start))
        if end >= last and has_all and Slot.NAME in slots and Slot.ARGUMENTS in slots:
            return start, end, fields
    return None


def _separator(turn: str, head: str, first: str, tail: str) -> str | None:
    """The text between calls, if the `turn` with three of them has them all in the shape of the `first`."""
    calls = [first.replace(NAMES[0], NAMES[n]).replace("Zq7callN0", f"Zq7callN{n}") for n in range(3)]
    separator = turn.removeprefix(head + first).partition(calls[1])[0]
    return separator if turn == head + separator.join(calls) + tail else None


def _split_ending(head: str, separator: str | None, tail: str, turn_end: str) -> tuple[str, str]:
    """Splits what follows the last call into what closes the calls and what ends the turn."""
    if separator is not None and head.strip() and separator.endswith(head):  # each call is closed by itself
        closing = separator.removesuffix(head).rstrip()
        if tail.startswith(closing):
            return closing, tail.removeprefix(closing)
    return (tail.removesuffix(turn_end), turn_end) if tail.endswith(turn_end) else (tail, "")


def _with_channels(call_format: CallFormat, samples: Samples, message_separator: str) -> CallFormat:
    """Where an answer too has a header, the format's head becomes a part of each call's own."""
    header, _, turn_end = (samples.turn(content=REPLY) or "").partition(REPLY)
    if not header.strip():
        return call_format
    head, separator = call_format.head, call_format.separator
    if separator is not None and not separator.endswith(head):
        refuse("gives a turn's later calls another header than its first", header + REPLY + turn_end)
    headers, layouts = [header], [(head, *call_format.parts)]
    before_text, found, _ = (samples.calls(ARGUMENTS, content=REPLY) or "").partition(REPLY + message_separator)
    headers += [before_text] if found and before_text.strip() else []
    if reordered := _channel_first(head, call_format.parts):
        layouts.append(reordered[0])
        headers.append(reordered[1])
    return replace(
        call_format,
        head="",
        layouts=tuple(layouts),
        separator=separator and separator.removesuffix(head),
        channels=Channels(tuple(dict.fromkeys(headers)), message_separator, turn_end.rstrip()),
    )


def _channel_first(head: str, parts: Parts) -> tuple[Parts, str] | None:
    """For a header that names the tool, a channel and a type: the layout that begins with the channel, as models also
    write it, and the header of a text in that channel."""
    if parts[0] is not Slot.NAME or not isinstance(parts[1], str) or TAG.search(head):
        return None
    if not (found := re.fullmatch(rf"((?:{TAG.pattern})\w+) (\w+)({TAG.pattern})", parts[1])):
        return None
    channel, kind, header_end = found.groups()
    return (channel + head, Slot.NAME, " ", Slot.TOKEN, kind + header_end, *parts[2:]), channel + header_end


def _with_tokens(call_format: CallFormat, tokenizer: PreTrainedTokenizerBase) -> CallFormat:
    token_text = TokenText(tokenizer)
    tokens = token_text.added_tokens_in("\0".join(call_format.texts))
    head, special_ids = call_format.head.lstrip(), token_text.special_ids
    # The tag is the added token that the head begins with, or else a tag in plain text, or a special token in that.
    tags = sorted((text for text in tokens if head.startswith(text)), key=len, reverse=True)
    if plain := _LEADING_TAG.match(head):
        tags += [text for text, token in tokens.items() if text in plain[0] and token in special_ids] + [plain[0]]
    return replace(call_format, tokens=tokens, tag=tags[0] if tags else None)


def _read_back(call_format: CallFormat, turn: str) -> Any:
    """The arguments of the turn's call, as the parser reads them."""
    cursor, calls = Cursor(), list[ParsedCall]()
    cursor.text, cursor.is_over = turn, True
    try:
        next(CallParser(cursor, call_format, {NAMES[0]: {}}, calls.append).group(), None)
    except Mismatch:
        return None
    return json.loads("".join(calls[0].arguments))
