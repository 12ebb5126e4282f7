"""How a model writes a tool call, learnt by rendering its chat template with sample calls."""

import enum
import json
import re
from dataclasses import dataclass
from typing import Any, NoReturn

from transformers import PreTrainedTokenizerBase

from hf_fastgen.text.entries import require_tokenizer
from hf_fastgen.text.token_text import fingerprint
from hf_fastgen.text.turns import mentions_thoughts
from hf_fastgen.utils.bounded_cache import BoundedCache

ID_LENGTH = 9  # letters and digits. Mistral's templates take no other id
# What the sample chats hold. No template has these words itself, so they can be found in what it renders.
_QUESTION, _REPLY = "Zq7question", "Zq7reply"
_ARGUMENTS = {"zq7a": "zq7value", "zq7b": 7}
_TAG = re.compile(r'<[^\s>{"]+>?|\[[^\s\]{"]+\]')


class Slot(enum.Enum):
    """A part of a call that the model fills in. The rest of a call is fixed text."""

    NAME = "name"
    ARGUMENTS = "arguments"
    ID = "id"
    OBJECT = "object"  # one JSON object that holds the others


_SAMPLES = {
    Slot.NAME: r"zq7tool\d",
    Slot.ID: r"Zq7callN\d",
    Slot.ARGUMENTS: r'\{\s*"zq7a"\s*:\s*"zq7value"\s*,\s*"zq7b"\s*:\s*7\s*\}',
}
_ANY_SAMPLE = re.compile(f"({'|'.join(_SAMPLES.values())})")


@dataclass(frozen=True)
class CallFormat:
    """A turn with calls is `head`, then `parts` for each call with `separator` between them, then `tail`."""

    head: str
    parts: tuple[str | Slot, ...]
    fields: dict[str, Any]  # the slot or the fixed value of each key of the OBJECT
    separator: str | None  # None if a turn has one call at most
    tail: str
    sample: str  # a turn with two calls or one, in the template's own layout and with NUL in each slot
    opener: str  # the first text of `head`
    is_tagged: bool  # otherwise the opener is ordinary text, and a call counts only at the start of the answer
    tokens: dict[str, int]  # the added tokens in the fixed texts
    has_thoughts: bool

    def key_of(self, slot: Slot) -> str:
        return next(key for key, value in self.fields.items() if value is slot)

    @property
    def arguments_keys(self) -> list[str]:
        """The keys that may hold the arguments. Without a tag both usual ones do, or a call would be lost as text."""
        key = self.key_of(Slot.ARGUMENTS)
        return [key] if self.is_tagged else list(dict.fromkeys([key, "arguments", "parameters"]))

    @property
    def may_have_type(self) -> bool:
        """Whether a call may also look like a tool in the prompt: after "type": "function", or inside "function"."""
        return bool(self.fields) and not self.is_tagged and self.fields.keys().isdisjoint(["type", "function"])

    def words(self, text: str) -> list[str]:
        """A fixed text, split into its added tokens, its runs of white space, and what lies between those."""
        breaks = [*map(re.escape, sorted(self.tokens, key=len, reverse=True)), r"\s+"]
        return list(filter(None, re.split(f"({'|'.join(breaks)})", text)))


FORMATS: BoundedCache[CallFormat] = BoundedCache(4)


def call_format_of(tokenizer: PreTrainedTokenizerBase, thinking_tags: tuple[str, ...]) -> CallFormat:
    require_tokenizer(tokenizer, "`tools`")
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("Cannot use `tools`: the tokenizer has no chat template, which says how a call is written.")
    template = tokenizer.get_chat_template(tools=[])
    key = fingerprint(tokenizer), template, repr(tokenizer.special_tokens_map), thinking_tags
    has_thoughts = mentions_thoughts(template, thinking_tags)
    return FORMATS.get(key, lambda: _learn(_Template(tokenizer, thinking_tags), has_thoughts))


def _refuse(problem: str, sample: str = "") -> NoReturn:
    shown = f" It writes a sample as {sample[:300]!r}." if sample else ""
    raise ValueError(
        f"Cannot use `tools`: the chat template {problem}. Only formats that write a call's name and its arguments as "
        f"a JSON object are supported, such as those of Qwen, Llama 3 and Mistral.{shown}"
    )


class _Template:
    """Renders the assistant's turn after one question."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, thinking_tags: tuple[str, ...]) -> None:
        self.tokenizer = tokenizer
        self.problem = ""  # why the template first refused a message
        opening_tag, self._closing_tag = thinking_tags
        properties = {key: {"type": "string", "description": "A value."} for key in _ARGUMENTS}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        functions = [{"name": f"zq7tool{n}", "description": "A tool.", "parameters": parameters} for n in range(3)]
        self._tools: Any = [{"type": "function", "function": function} for function in functions]
        self._header = (self._after_question([]) or "").partition(opening_tag)[0]

    def _after_question(self, replies: list[dict[str, Any]]) -> str | None:
        from jinja2 import TemplateError  # which only chat templates need

        chat = [{"role": "user", "content": _QUESTION}, *replies]
        try:
            text = self.tokenizer.apply_chat_template(
                chat, tools=self._tools, tokenize=False, add_generation_prompt=not replies
            )
        except (TemplateError, TypeError, ValueError) as error:
            self.problem = self.problem or str(error)
            return None
        return str(text).rpartition(_QUESTION)[2]

    def turn(self, **message: Any) -> str | None:
        """What the model would write, after any thought. None if the template does not take the message."""
        if (text := self._after_question([{"role": "assistant", **message}])) is None:
            return None
        if not text.startswith(self._header.rstrip()):
            self.problem = self.problem or "its turn does not begin with the prompt for a reply"
            return None
        text = text.removeprefix(self._header if text.startswith(self._header) else self._header.rstrip())
        _, closed, answer = text.partition(self._closing_tag)
        return answer.lstrip() if closed else text

    def calls(self, count: int) -> str | None:
        """The turn with `count` sample calls. None if the template takes no message with calls."""
        calls = [
            {"type": "function", "id": f"Zq7callN{n}", "function": {"name": f"zq7tool{n}", "arguments": _ARGUMENTS}}
            for n in range(count)
        ]
        # Templates differ in what they take for no content.
        turns = (self.turn(tool_calls=calls, **content) for content in ({"content": ""}, {"content": None}, {}))
        rendered = [turn for turn in turns if turn is not None]
        return next(filter(_ANY_SAMPLE.search, rendered), rendered[0]) if rendered else None


def _learn(template: _Template, has_thoughts: bool) -> CallFormat:
    if (turn := template.calls(1)) is None:
        _refuse(f"does not take a message with `tool_calls`: {template.problem.rstrip('.')}")
    if not _ANY_SAMPLE.search(turn):
        _refuse("leaves out a message's `tool_calls`")
    head, *pieces, tail = _ANY_SAMPLE.split(turn)
    parts = [_slot_of(piece) or piece for piece in pieces]
    if parts.count(Slot.ARGUMENTS) != 1 or Slot.NAME not in parts:
        _refuse("has another format", turn)
    before_reply, _, turn_end = (template.turn(content=_REPLY) or "").partition(_REPLY)
    if before_reply.strip():
        _refuse("puts replies into channels", before_reply + _REPLY + turn_end)
    fields: dict[str, Any] = {}
    if found := _enclosing_object(turn, len(head), len(turn) - len(tail)):
        start, end, fields = found
        head, tail = turn[:start], turn[end:]
        parts = [Slot.OBJECT]
    elif not head.strip():
        _refuse("puts nothing before a call that would tell it from an answer", turn)

    call = turn[len(head) : len(turn) - len(tail)]
    separator = _separator(template.calls(3), head, call, tail)
    tail = tail.rstrip().removesuffix(turn_end.rstrip())
    fixed = "\0".join([head, *(part for part in parts if isinstance(part, str)), separator or "", tail])
    added = template.tokenizer.get_added_vocab()
    tokens = {text: token for text, token in added.items() if text.strip() and text.strip() in fixed}
    tag = _leading_tag(head.lstrip(), tokens)
    calls = call if separator is None else call + separator + call
    return CallFormat(
        head,
        tuple(parts),
        fields,
        separator,
        tail,
        sample=_ANY_SAMPLE.sub("\0", head + calls + tail),
        opener=tag or head.strip(),
        is_tagged=tag is not None,
        tokens=tokens,
        has_thoughts=has_thoughts,
    )


def _leading_tag(head: str, added_tokens: dict[str, int]) -> str | None:
    """The longest added token that `head` begins with, or else a tag in plain text, such as <tool_call>."""
    if tokens := [text for text in added_tokens if head.startswith(text)]:
        return max(tokens, key=len)
    found = _TAG.match(head)
    return found[0] if found else None


def _enclosing_object(turn: str, first: int, last: int) -> tuple[int, int, dict[str, Any]] | None:
    """The start, end and fields of the JSON object around `turn[first:last]`, if each sample is one of its values."""
    if (start := turn.rfind("{", 0, first)) < 0:
        return None
    try:
        values, end = json.JSONDecoder().raw_decode(turn, start)
    except ValueError:
        return None
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
    fields = {key: _slot_of(text) or values[key] for key, text in texts.items()}
    slots = [value for value in fields.values() if isinstance(value, Slot)]
    return (start, end, fields) if end >= last and len(slots) == len(_ANY_SAMPLE.findall(turn)) else None


def _slot_of(piece: str) -> Slot | None:
    return next((slot for slot, pattern in _SAMPLES.items() if re.fullmatch(pattern, piece)), None)


def _separator(turn: str | None, head: str, first: str, tail: str) -> str | None:
    """The text between calls, if the `turn` with three of them has them all in the shape of the `first`."""
    calls = [first.replace("zq7tool0", f"zq7tool{n}").replace("Zq7callN0", f"Zq7callN{n}") for n in range(3)]
    separator = (turn or "").removeprefix(head + first).partition(calls[1])[0]
    return separator if turn == head + separator.join(calls) + tail else None
