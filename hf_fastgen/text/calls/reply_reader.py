"""Reads one row's reply token by token."""

import codecs
from collections import deque
from collections.abc import Iterator
from typing import Any

from hf_fastgen.options.tools import ToolUse
from hf_fastgen.text.calls.call_format import CallFormat
from hf_fastgen.text.calls.cursor import MARK, Cursor, compiled
from hf_fastgen.text.calls.reply import Delta, Reply, split_by_validity
from hf_fastgen.text.calls.reply_parser import ReplyParser
from hf_fastgen.text.schema.arguments import arguments_schema
from hf_fastgen.text.token_text import TokenText
from hf_fastgen.text.turns import ThoughtFormat


class ReplyReader:
    """Give `add` each generated token. No part of what it returns is ever taken back."""

    def __init__(
        self,
        token_text: TokenText,
        call_format: CallFormat | None,
        use: ToolUse | None,
        thoughts: ThoughtFormat | None,
        is_thinking: bool,
        prefill: str,
    ) -> None:
        """The prompt has left a thought open if `is_thinking`, or it ends with `prefill`, the start of the answer."""
        self._token_text, self._format, self._thoughts = token_text, call_format, thoughts
        parameters = use.parameters if use and use.mode != "none" else {}
        self._schemas = {name: arguments_schema(schema) for name, schema in parameters.items()}
        added = dict(call_format.tokens) if call_format else {}
        for tag in thoughts.tags if thoughts else ():
            added |= token_text.added_tokens_in(tag)
        self._spellings = {token: text for text, token in added.items()}
        self._cursor = Cursor(text for text, token in added.items() if token in token_text.special_ids)
        self._cursor.text = self._prefill = self._cursor.marked(prefill)

        self._held: deque[tuple[int, bytes]] = deque()  # tokens, with those of their bytes that are not yet read
        self._decoder = codecs.getincrementaldecoder("utf-8")(token_text.errors)
        self._shown_marks: dict[int, str] = {}  # by place, the special tokens that are not skipped
        self._cut: int | None = None  # the place at which a stop string begins
        is_json = use is not None and use.answer_schema is not None
        self._parser = ReplyParser(self._cursor, self._shown, call_format, self._schemas, is_json)
        self._reading = self._parser.reply(thoughts.tags if thoughts else None, is_thinking)
        next(self._reading)
        self._given_text = self._given_thought = 0
        self._given_pieces: list[int] = []  # of each call's arguments

    def add(self, token: int, is_last: bool = False, uncertain: int = 0) -> Delta:
        """What a token makes certain. The reply's last `uncertain` bytes belong to a stop string, or may come to."""
        text = self._spellings[token].encode() if token in self._spellings else self._token_text[token]
        self._held.append((token, text))
        self._read(uncertain)
        if is_last:  # a stop string is no part of the text, but it may end a call
            self._cut = len(self._cursor.text) if self._held else None
            self._read(0)
            self._cursor.text += self._decoder.decode(b"", final=True)
            self._cursor.is_over = True
            next(self._reading, None)
        return self._delta()

    def _read(self, uncertain: int) -> None:
        room, cursor = sum(len(text) for _, text in self._held) - uncertain, self._cursor
        while self._held and room >= 0:
            token, text = self._held.popleft()
            is_mark = token in self._token_text.special_ids or not self._token_text.knows(token)
            if len(text) > room:
                count = 0 if is_mark else room
                self._held.appendleft((token, text[count:]))
                cursor.text += self._decoder.decode(text[:count])
            elif is_mark:
                cursor.text += self._decoder.decode(b"", final=True)
                self._shown_marks[len(cursor.text)] = (self._token_text.shown(token, False) or b"").decode()
                cursor.text += cursor.mark_of(text.decode(errors="replace"))
            else:
                cursor.text += self._decoder.decode(text)
            room -= len(text)
        next(self._reading)

    def _shown(self, start: int, stop: int) -> str:
        start = max(start, len(self._prefill))
        text = self._cursor.text[start : stop if self._cut is None else min(stop, self._cut)]
        return compiled(MARK).sub(lambda mark: self._shown_marks[start + mark.start()], text)

    def _delta(self) -> Delta:
        text, thought = self._parser.answer.text, self._parser.thought.text
        delta = Delta(text[self._given_text :], thought[self._given_thought :], list(self._call_deltas()))
        self._given_text, self._given_thought = len(text), len(thought)
        return delta

    def _call_deltas(self) -> Iterator[dict[str, Any]]:
        for index, call in enumerate(self._parser.calls):
            if index == len(self._given_pieces):
                self._given_pieces.append(0)
                yield {"index": index, "name": call.name, "arguments": "".join(call.arguments)}
            elif arguments := "".join(call.arguments[self._given_pieces[index] :]):
                yield {"index": index, "arguments": arguments}
            self._given_pieces[index] = len(call.arguments)

    def reply(self) -> Reply:
        """The finished calls, each checked against its tool's schema. Ask for them after the last token."""
        parser = self._parser
        if self._format is None:
            return Reply()
        if not (calls := [call for call in parser.calls if call.is_whole]):
            # Decoding would run a header or such a thought into the answer.
            has_markup = self._format.channels or (self._thoughts and self._thoughts.key and parser.thought.text)
            return Reply(message=self._message({}, parser.answer.text)) if has_markup and not parser.calls else Reply()
        valid, invalid = split_by_validity(calls, self._schemas)
        content = parser.answer.text
        if self._thoughts is None or self._thoughts.key is None:
            content = self._shown(0, parser.answer_start) + content
        message = self._message(self._format.style.message(valid), content)
        resumed = self._cursor.unmarked(self._prefill[parser.calls_start :])
        return Reply(valid, invalid, content, resumed, message, parser.answer.text)

    def _message(self, with_calls: dict[str, Any], content: str) -> dict[str, Any]:
        message = with_calls | ({"content": content.strip()} if content.strip() else {})
        # With calls, some templates refuse to have both a thought and a text.
        is_full = with_calls and content and self._format and self._format.channels
        if self._thoughts and self._thoughts.key and self._parser.thought.text and not is_full:
            message[self._thoughts.key] = self._parser.thought.text
        return message
