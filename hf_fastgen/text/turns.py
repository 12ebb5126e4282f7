"""How a chat template frames the assistant's turn: where it begins, and which tags stand around a thought."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_fastgen.text.token_text import TokenText
from hf_fastgen.utils.bounded_cache import BoundedCache

TAGS = ("<think>", "</think>")
THOUGHT_KEYS = "reasoning_content", "thinking", "reasoning"  # under which templates look for a message's thought
# What the sample chats hold. No template has these words itself, so they can be found in what it renders.
QUESTION, REPLY, THOUGHT = "Zq7question", "Zq7reply", "Zq7thought"
TAG = re.compile(r"<[^\s<>]+>|\[[^\s\[\]]+\]")


@dataclass(frozen=True)
class ThoughtFormat:
    tags: tuple[str, ...] = TAGS
    is_in_template: bool = False
    lead: str = ""  # the white space that the model writes before the opening tag
    key: str | None = None  # of a message's thought, if its tags are the template's own


THOUGHT_FORMATS: BoundedCache[ThoughtFormat] = BoundedCache(4)


def after_question(tokenizer: PreTrainedTokenizerBase, reply: dict[str, Any] | None = None, **options: Any) -> str:
    """What the template writes after a question: that reply, or the prompt for one. A refusal is a ValueError."""
    from jinja2 import TemplateError  # which only chat templates need

    chat = [{"role": "user", "content": QUESTION}, *([{"role": "assistant", **reply}] if reply else [])]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=not reply, **options)
    except (TemplateError, TypeError) as error:
        raise ValueError(str(error)) from None
    return str(text).rpartition(QUESTION)[2]


def _rendered(tokenizer: PreTrainedTokenizerBase, reply: dict[str, Any] | None = None) -> str:
    try:
        return after_question(tokenizer, reply)
    except ValueError:  # it wants other roles or other content
        return ""


def thought_format_of(tokenizer: PreTrainedTokenizerBase | None, options: Mapping[str, Any]) -> ThoughtFormat:
    """The tags that the call has set, or else those of the chat template, or else the usual ones."""
    given = tuple(options.get("thinking_tags", ()))
    if tokenizer is None or not (template := getattr(tokenizer, "chat_template", None)):
        return ThoughtFormat(given or TAGS)
    source = "".join(template.values()) if isinstance(template, dict) else template
    return THOUGHT_FORMATS.get((source, given), lambda: _learn_thoughts(tokenizer, source, given))


def _learn_thoughts(tokenizer: PreTrainedTokenizerBase, source: str, given: tuple[str, ...]) -> ThoughtFormat:
    tags, prompt = given or TAGS, _rendered(tokenizer)
    is_mentioned = any(tag in source for tag in tags)
    calls = [{"type": "function", "id": "Zq7callN0", "function": {"name": "f", "arguments": {}}}]
    # Some templates keep a thought only beside a call.
    replies = ({key: THOUGHT, "content": REPLY, **more} for more in ({}, {"tool_calls": calls}) for key in THOUGHT_KEYS)
    for reply in replies:
        before, found, after = _rendered(tokenizer, reply).partition(THOUGHT)
        if not found:
            continue
        header = os.path.commonprefix([prompt, before])
        if is_mentioned or given:
            lead = before.removeprefix(prompt).partition(tags[0])[0]
            return ThoughtFormat(tags, is_mentioned, lead if lead.isspace() else "")
        if (starts := [tag.start() for tag in TAG.finditer(before)]) and (end := TAG.search(after)):
            start = min(len(header), starts[-1])  # the prompt may open the thought
            return ThoughtFormat((before[start:].rstrip(), _closing(before[:start], after, end)), True, key=[*reply][0])
    return ThoughtFormat(tags, is_mentioned)


def _closing(header: str, after: str, first_tag: re.Match) -> str:
    """What closes a thought: the first tag `after` it, and the header of a new message if one follows that."""
    starts = [tag.start() for tag in TAG.finditer(header)]
    restart = header[starts[-1] :] if starts else ""
    return first_tag[0] + (restart if after.startswith(restart, first_tag.end()) else "")


def reply_header(tokenizer: PreTrainedTokenizerBase, opening_tag: str) -> str:
    """What the chat template writes between a user's message and the reply or its thought. Empty if it is unknown."""
    has_template = getattr(tokenizer, "chat_template", None)
    return _rendered(tokenizer).partition(opening_tag)[0].strip() if has_template else ""


def begun_answers(
    tokenizer: PreTrainedTokenizerBase, prompts: list[list[int]], header: str, tags: Sequence[str], markup: list[int]
) -> list[str]:
    """For each prompt, what it holds of the reply's answer, as after `continue_final_message`.

    A special token shows that the reply is over, unless it is in the `markup` of calls.
    """
    opening_tag, closing_tag = tags
    token_text = TokenText(tokenizer)
    answers = []
    for prompt in prompts:
        _, found, reply = token_text.join(prompt).decode(errors="replace").rpartition(header)
        if reply.lstrip().startswith(opening_tag) or closing_tag in reply:
            reply = reply.partition(closing_tag)[2]
        specials = [token_text[token] for token in token_text.special_ids.intersection(prompt).difference(markup)]
        is_over = any(special and special in reply.encode() for special in specials)
        answers.append(reply.lstrip() if found and not is_over else "")
    return answers
