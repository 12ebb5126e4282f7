"""Tells a reply's thought, its text and its tool calls apart, while it is written."""

from collections.abc import Callable, Mapping
from typing import Any

from hf_fastgen.text.calls.call_format import CallFormat, Channels
from hf_fastgen.text.calls.call_parser import CallParser, ParsedCall
from hf_fastgen.text.calls.cursor import MARK, Cursor, Mismatch, Reading, compiled

_END = "(?!)"  # no text matches, so a search for it goes on to the end


def _skip(*found: Any) -> None:
    pass


class Prose:
    """A thought or an answer. White space waits for the text after it, since it may belong to a tag or a call."""

    def __init__(self, show: Callable[[int, int], str]) -> None:
        self._show = show
        self.text = self.gap = ""
        self._skips_space = False

    def add(self, start: int, stop: int) -> None:
        new = self._show(start, stop)
        if self._skips_space:
            new = new.lstrip()
        if words := new.rstrip():
            self.text += self.gap + words
            self.gap, self._skips_space = "", False
        self.gap += new[len(words) :]

    def interrupt(self) -> None:
        """Any further text begins on a line of its own."""
        self._skips_space = True
        if not self.text:
            self.gap = ""
        elif not self.gap.endswith("\n"):
            self.gap += "\n"


class ReplyParser:
    def __init__(
        self,
        cursor: Cursor,
        show: Callable[[int, int], str],
        call_format: CallFormat | None,
        schemas: Mapping[str, Any],
        is_json: bool,
    ) -> None:
        """`show` gives a part of the cursor's text as the user sees it. With `is_json`, calls replace the answer."""
        self._cursor, self._format, self._schemas, self._is_json = cursor, call_format, schemas, is_json
        self.thought, self.answer = Prose(show), Prose(show)
        self.calls: list[ParsedCall] = []
        self.answer_start = 0
        self.calls_start: int | None = None
        self._tag = cursor.exactly(call_format.opening) if call_format and call_format.tag and schemas else _END

    def reply(self, thinking_tags: tuple[str, ...] | None, is_thinking: bool) -> Reading[None]:
        """Reads from the start of the cursor's text. What that holds by now is the prompt's part of the answer."""
        cursor, prefill = self._cursor, len(self._cursor.text)
        if thinking_tags and not prefill:
            opening, closing = (cursor.spelled_or_marked(tag.strip()) for tag in thinking_tags)
            if (yield from cursor.accept(rf"\s*{opening}")) or is_thinking:
                yield from self._thought(closing)
        self.answer_start = cursor.place
        if self._format and self._format.channels:
            yield from self._messages(self._format.channels, prefill)
        elif self._tag != _END and not self._is_json:
            yield from self._text_with_calls()
        else:
            # The grammar has begun anew if no reply could begin with the prompt's part.
            if not (yield from self._leading_calls()) and prefill:
                cursor.place = prefill
                yield from self._leading_calls()
            yield from cursor.until(_END, self.answer.add)
        if self.calls_start is None:
            self.answer.text += self.answer.gap

    def _thought(self, closing: str) -> Reading[None]:
        """A call ends a thought that is never closed. In one that is closed after all, it was only a draft."""
        cursor = self._cursor
        self.thought.interrupt()
        self.answer.interrupt()
        while found := (yield from cursor.until(f"{closing}|{self._tag}", self.thought.add)):
            start = cursor.place
            if compiled(closing).fullmatch(found):
                cursor.place += len(found)
                yield from cursor.accept(r"\s*")
                return
            if (yield from self._group(is_draft=True)):
                cursor.place = start
                is_closed = yield from cursor.until(closing, _skip)
                if not is_closed:
                    cursor.place = start
                    return
            else:
                cursor.place += len(found)
            self.thought.add(start, cursor.place)

    def _text_with_calls(self) -> Reading[None]:
        cursor = self._cursor
        while found := (yield from cursor.until(self._tag, self.answer.add)):
            if not (yield from self._group()):
                self.answer.add(cursor.place, cursor.place + len(found))
                cursor.place += len(found)

    def _leading_calls(self) -> Reading[bool]:
        cursor, start = self._cursor, self._cursor.place
        if self._format is None or not self._schemas:
            return False
        yield from cursor.accept(rf"(?:\s|(?!{self._tag}){MARK})*")
        if not (has_calls := (yield from self._group())):
            cursor.place = start
        return has_calls

    def _messages(self, channels: Channels, prefill: int) -> Reading[None]:
        assert self._format is not None
        cursor, words = self._cursor, self._format.words
        separator = cursor.loosely(words(channels.separator)).removeprefix(r"\s*") or _END
        headers = "|".join(cursor.loosely(words(header)) for header in channels.text_headers)
        while True:
            if not (yield from self._group()):
                yield from cursor.accept(headers)
                if prefill and cursor.place <= prefill:  # the grammar has begun anew if it allows no text
                    cursor.place = prefill
                    yield from self._group()
            if not (yield from cursor.until(separator, self.answer.add)):
                return
            yield from cursor.expect(separator)
            self.answer.interrupt()

    def _group(self, is_draft: bool = False) -> Reading[bool]:
        """Reads the calls that begin here, if any do. All that follows a broken one is left out, up to the next tag."""
        assert self._format is not None
        cursor, start, is_marked = self._cursor, self._cursor.place, self._format.is_marked
        announce = _skip if is_draft else self.calls.append
        parser = CallParser(cursor, self._format, self._schemas, announce, is_marked or not self._is_json)
        try:
            yield from parser.group()
        except Mismatch:
            is_cut_short = cursor.is_over and compiled(self._tag).match(cursor.text, start)
            if not (parser.has_begun or is_cut_short):
                cursor.place = start
                return False
            if not is_draft:
                cursor.place = max(cursor.place, start + 1)
                yield from cursor.until(self._tag, _skip)
        if not is_draft:
            self.answer.interrupt()
            self.calls_start = start if self.calls_start is None else self.calls_start
        return True
