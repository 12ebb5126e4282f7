"""Has a chat template render sample calls."""

from typing import Any, NoReturn

from transformers import PreTrainedTokenizerBase

from hf_fastgen.text.calls.call_format import MessageStyle
from hf_fastgen.text.turns import REPLY, after_question

# No template has these words itself, so they can be found in what it renders.
KEY, OTHER_KEY, STRING = "zq7a", "zq7b", "zq7value"
ARGUMENTS = {KEY: STRING, OTHER_KEY: 7}
NAMES = [f"zq7tool{number}" for number in range(3)]
NAME, ID = r"zq7tool\d", r"Zq7callN\d"
_PROPERTIES = {key: {"type": "string", "description": "A value."} for key in ARGUMENTS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in NAMES
]


class UnknownFormat(ValueError):
    pass


def refuse(problem: str, sample: str = "") -> NoReturn:
    shown = f" It writes a sample as {sample[:300]!r}." if sample else ""
    raise UnknownFormat(
        f"Cannot use `tools`: the chat template {problem}, so the format of a call cannot be learnt from it.{shown} "
        'Only a `tool_choice` of "none" works with it.'
    )


class Samples:
    """Renders the assistant's turn after one question."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, thinking_tags: tuple[str, ...]) -> None:
        self._tokenizer, self._tags = tokenizer, thinking_tags
        self._problem = ""  # why the template first refused a message
        # The prompt for a reply may go on with a thought, which a past turn lacks.
        prompt = (self._after_question(None) or "").partition(thinking_tags[0])[0]
        before_reply, found, _ = (self._after_question({"content": REPLY}) or "").partition(REPLY)
        self._header = before_reply if found and prompt.startswith(before_reply) else prompt
        self.style = self._style()

    def _after_question(self, reply: dict[str, Any] | None) -> str | None:
        try:
            return after_question(self._tokenizer, reply, tools=_TOOLS)
        except ValueError as error:
            self._problem = self._problem or str(error)
            return None

    def turn(self, **message: Any) -> str | None:
        """What the model would write, after any thought. None if the template does not take the message."""
        if (text := self._after_question(message)) is None:
            return None
        if not text.startswith(self._header.rstrip()):
            self._problem = self._problem or "its turn does not begin with the prompt for a reply"
            return None
        text = text.removeprefix(self._header if text.startswith(self._header) else self._header.rstrip())
        opening_tag, closing_tag = self._tags
        thought, closed, answer = text.partition(closing_tag)
        has_thought = closed and (not thought.strip() or thought.lstrip().startswith(opening_tag.lstrip()))
        return answer.lstrip("\n") if has_thought else text

    def calls(self, *arguments: dict[str, Any], style: MessageStyle | None = None, **more: Any) -> str | None:
        """The turn with a call for each of those `arguments`."""
        calls = [
            {"type": "function", "id": f"Zq7callN{number}", "function": {"name": NAMES[number], "arguments": given}}
            for number, given in enumerate(arguments)
        ]
        return self.turn(**{**(style or self.style).message(calls), **more})

    def _style(self) -> MessageStyle:
        """The style that puts least before a call. Others may add an empty text, or the word None."""
        turns = []
        for has_json_text in (False, True):
            styles = [MessageStyle(content, has_json_text) for content in ({"content": ""}, {"content": None}, {})]
            turns += [(turn, style) for style in styles if (turn := self.calls(ARGUMENTS, style=style)) is not None]
            if with_call := [(turn, style) for turn, style in turns if NAMES[0] in turn]:
                return min(with_call, key=lambda pair: pair[0].index(NAMES[0]))[1]
        if not turns:
            refuse(f"does not take a message with `tool_calls`: {self._problem.rstrip('.')}")
        refuse("leaves out a message's `tool_calls`", turns[0][0])
