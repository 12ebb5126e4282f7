"""How a model writes its tool calls, as data. The grammar of a call and its parser both follow it."""

import enum
import json
import re
from dataclasses import dataclass, field
from typing import Any

from hf_fastgen.text.calls.notation import ArgumentList

ID_LENGTH = 9  # letters and digits. Mistral's templates take no other id


class Slot(enum.Enum):
    """A part of a call that the model fills in. The rest of a call is fixed text."""

    NAME = "name"
    ARGUMENTS = "arguments"
    ID = "id"
    OBJECT = "object"  # one JSON object that holds the others
    TOKEN = "token"  # any one special token, or none


Parts = tuple[str | Slot, ...]


@dataclass(frozen=True)
class Channels:
    """A turn that is a series of messages, each a thought, a text or a call. A header tells which."""

    text_headers: tuple[str, ...]  # the first is that of the final answer
    separator: str  # empty if it is unknown
    ending: str  # of a turn that ends with a text


@dataclass(frozen=True)
class MessageStyle:
    """How a template wants a message with calls."""

    no_content: dict[str, Any]
    has_json_text: bool  # for arguments, in place of a dict

    def message(self, calls: list[dict[str, Any]]) -> dict[str, Any]:
        if self.has_json_text:
            texts = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
            calls = [
                {**call, "function": {**call["function"], "arguments": text}}
                for call, text in zip(calls, texts, strict=True)
            ]
        return {**self.no_content, "tool_calls": calls}


@dataclass(frozen=True)
class CallFormat:
    """A turn with calls is `head`, then one of the `layouts` for each call with `separator` between, then `tail`."""

    head: str
    layouts: tuple[Parts, ...]  # the first is the template's own
    separator: str | None  # None if a turn has one call at most
    tail: str
    ending: str  # what ends a turn that ends with a call
    fields: dict[str, Any]  # the slot or the fixed value of each key of the OBJECT
    argument_list: ArgumentList | None  # None if the ARGUMENTS are a JSON object
    sample: str  # a turn with two calls or one, in the template's own layout and with NUL in each slot
    style: MessageStyle
    channels: Channels | None = None
    tag: str | None = None  # the part of `head` that opens a call anywhere. Without one, calls begin the answer
    tokens: dict[str, int] = field(default_factory=dict)  # the added tokens in the fixed texts

    @property
    def parts(self) -> Parts:
        return self.layouts[0]

    @property
    def opening(self) -> str:
        """The head up to the end of its tag."""
        return "".join(self.head.lstrip().partition(self.tag)[:2]) if self.tag else ""

    @property
    def texts(self) -> list[str]:
        """All fixed texts."""
        texts = [self.head, self.separator or "", self.tail, self.ending]
        texts += [part for parts in self.layouts for part in parts if isinstance(part, str)]
        texts += self.argument_list.texts if self.argument_list else []
        if channels := self.channels:
            texts += *channels.text_headers, channels.separator, channels.ending
        return texts

    @property
    def markup(self) -> list[int]:
        """The added tokens that a turn may have before it ends."""
        endings = self.ending + (self.channels.ending if self.channels else "")
        return [token for text, token in self.tokens.items() if text not in endings]

    def key_of(self, slot: Slot) -> str:
        return next(key for key, value in self.fields.items() if value is slot)

    @property
    def is_marked(self) -> bool:
        """Whether markup tells a call from a text. Otherwise only a tool's name does."""
        return bool(self.tag or self.channels)

    @property
    def arguments_keys(self) -> list[str]:
        """The keys that may hold the arguments. Without markup both usual ones do, or a call would be lost as text."""
        key = self.key_of(Slot.ARGUMENTS)
        return [key] if self.is_marked else list(dict.fromkeys([key, "arguments", "parameters"]))

    @property
    def may_have_type(self) -> bool:
        """Whether a call may also look like a tool in the prompt: after "type": "function", or inside "function"."""
        return bool(self.fields) and not self.is_marked and self.fields.keys().isdisjoint(["type", "function"])

    def words(self, text: str) -> list[str]:
        """A fixed text, split into its added tokens, its runs of white space, and what lies between those."""
        breaks = [*map(re.escape, sorted(self.tokens, key=len, reverse=True)), r"\s+"]
        return list(filter(None, re.split(f"({'|'.join(breaks)})", text)))
