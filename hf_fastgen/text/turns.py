"""Where the reply's own turn begins in a chat's prompt."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_fastgen.text.token_text import TokenText

_MESSAGE = "Zq7message"


def mentions_thoughts(template: Any, tags: Sequence[str]) -> bool:
    """Whether a chat template, or one of a dict of them, has a tag of a thought."""
    templates = template.values() if isinstance(template, dict) else [template or ""]
    return any(tag in text for text in templates for tag in tags)


def reply_header(tokenizer: PreTrainedTokenizerBase, opening_tag: str) -> str:
    """What the chat template writes between a user's message and the reply or its thought. Empty if it is unknown."""
    if not getattr(tokenizer, "chat_template", None):
        return ""
    from jinja2 import TemplateError  # which only chat templates need

    try:
        chat = [{"role": "user", "content": _MESSAGE}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    except (TemplateError, TypeError, ValueError):  # it wants other roles or other content
        return ""
    return str(prompt).partition(_MESSAGE)[2].partition(opening_tag)[0].strip()


def begun_answers(tokenizer: PreTrainedTokenizerBase, prompts: list[list[int]], header: str, tags: tuple) -> list[str]:
    """For each prompt, what it holds of the reply's answer, as after `continue_final_message`."""
    opening_tag, closing_tag = tags
    token_text = TokenText(tokenizer)
    answers = []
    for prompt in prompts:
        _, found, reply = token_text.join(prompt).decode(errors="replace").rpartition(header)
        if reply.lstrip().startswith(opening_tag) or closing_tag in reply:
            reply = reply.partition(closing_tag)[2]
        specials = [token_text[token] for token in token_text.special_ids.intersection(prompt)]
        is_over = any(special and special in reply.encode() for special in specials)
        answers.append(reply.lstrip() if found and not is_over else "")
    return answers
