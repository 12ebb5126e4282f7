"""Makes the reader of each row's reply, from a call's options and the row's prompt."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from hf_fastgen.options.per_row import PerRow, answer_forms, thinking_rows
from hf_fastgen.options.tools import ToolUse
from hf_fastgen.text.calls.learning.formats import known_format
from hf_fastgen.text.calls.reply import Reply
from hf_fastgen.text.calls.reply_reader import ReplyReader
from hf_fastgen.text.thoughts import Thoughts
from hf_fastgen.text.token_text import TokenText
from hf_fastgen.text.turns import begun_answers, reply_header, thought_format_of


class CallReader:
    """Reads the rows of one `generate` call."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any], per_row: PerRow) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._forms = answer_forms(options, per_row)
        self._thinks = thinking_rows(options, per_row)

    @cached_property
    def _token_text(self) -> TokenText:
        return TokenText(self._tokenizer, self._options.get("skip_special_tokens", True))

    def tools_of(self, row: int) -> ToolUse | None:
        form = self._forms[row % len(self._forms)]
        return form.value if form and form.option == "tools" else None

    def row(self, row: int, prompt: list[int]) -> ReplyReader:
        """A row without tools has no calls, but it may have a thought."""
        tokenizer, thoughts = self._tokenizer, thought_format_of(self._tokenizer, self._options)
        thinks = thoughts.is_in_template or self._thinks[row % len(self._thinks)]
        ids = torch.tensor([prompt], dtype=torch.long, device="cpu")
        is_thinking = thinks and bool(Thoughts(tokenizer, thoughts.tags, len(prompt)).is_left_open(ids))
        header = reply_header(tokenizer, thoughts.tags[0])
        call_format = known_format(tokenizer, thoughts.tags)
        markup = call_format.markup if call_format else []
        prefill = begun_answers(tokenizer, [prompt], header, thoughts.tags, markup)[0] if header else ""
        use = self.tools_of(row)
        return ReplyReader(self._token_text, call_format, use, thoughts if thinks else None, is_thinking, prefill)

    def read(self, row: int, prompt: list[int], generated: list[int]) -> Reply:
        if (use := self.tools_of(row)) is None or use.mode == "none":
            return Reply()
        reader = self.row(row, prompt)
        for count, token in enumerate(generated, 1):
            reader.add(token, count == len(generated))
        return reader.reply()
