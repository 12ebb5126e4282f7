"""Finds a model's thoughts in its tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import PreTrainedTokenizerBase

from hf_fastgen.text.finder import finder_of
from hf_fastgen.text.token_text import TokenText
from hf_fastgen.text.turns import reply_header


def through_last(is_end: torch.Tensor) -> torch.Tensor:
    """[rows, 1] how many tokens there are up to the last True, which is 0 if there is none."""
    return (pad(is_end, (1, 0)) * torch.arange(is_end.shape[1] + 1, device=is_end.device)).amax(1, keepdim=True)


def through_first(is_end: torch.Tensor) -> torch.Tensor:
    """[rows, 1] how many tokens there are up to the first True, which is one more than all if there is none."""
    return is_end.shape[1] + 1 - through_last(is_end.flip(1))


def spelled(tag: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens of a tag."""
    ids = tokenizer.encode(tag, add_special_tokens=False)
    if not TokenText(tokenizer).join(ids).endswith(tag.encode()):
        raise ValueError(f"The tokenizer cannot write the tag {tag!r}. Set `thinking_tags` to the model's own.")
    return ids


class Opening:
    """Follows a reply's first tokens through the opening tag: its own token if it has one, or else any that spell it.

    The first token alone does not tell, since a call or an answer may begin with `<` too.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tag: str) -> None:
        self._ids = spelled(tag, tokenizer)
        text = TokenText(tokenizer).join(self._ids)  # it may have a space before the tag
        self._finder = finder_of(tokenizer, [text.decode()])
        self.most_tokens = 1 if len(self._ids) == 1 else len(text)

    def _progress(self, generated: torch.Tensor) -> torch.Tensor:
        """[rows, 1] the state of `Finder.advances` that each row has reached."""
        advances = self._finder.advances(generated.device)
        progress = generated.new_zeros(len(generated), 1)
        for token in generated[:, : self.most_tokens].clamp(-1, advances.shape[1] - 1).unbind(1):
            progress = advances[progress, token[:, None]].long()
        return progress

    def is_written(self, generated: torch.Tensor) -> torch.Tensor:
        """[rows, 1] whether each row begins with the whole tag."""
        if len(self._ids) == 1:
            return (generated[:, :1] == self._ids[0]).any(1, keepdim=True)
        return self._progress(generated) == self.most_tokens

    def next_tokens(self, generated: torch.Tensor, width: int) -> torch.Tensor:
        """[rows, width] the tokens with which each row could go on to the tag, after fewer than `most_tokens`."""
        if len(self._ids) == 1:
            return (torch.arange(width, device=generated.device) == self._ids[0]).expand(len(generated), -1)
        progress = self._progress(generated)
        goes_on = self._finder.advances(generated.device)[progress[:, 0]] <= self.most_tokens
        return pad(goes_on & (progress < self.most_tokens), (0, width - goes_on.shape[1]))


class Thoughts:
    """Finds the tags of thoughts in a batch.

    An opening tag in the prompt counts only in the reply's own turn: after the last special token or header.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tags: Sequence[str], prompt_length: int) -> None:
        self.tags = tuple(tags)
        self.prompt_length = prompt_length
        self.token_text = TokenText(tokenizer)
        self.opener, self.closer = (finder_of(tokenizer, [tag]) for tag in tags)
        header = reply_header(tokenizer, tags[0])
        self._header = finder_of(tokenizer, [header]) if header else None
        in_tags = {token for tag in tags for token in tokenizer.encode(tag, add_special_tokens=False)}
        unknown = {tokenizer.unk_token_id} - {tokenizer.eos_token_id}  # GPT-2 has one token for both
        turn_ends = list(self.token_text.special_ids - in_tags - unknown)
        self._ends_turn = np.zeros(max(turn_ends, default=0) + 2, bool)  # the last stands for all other ids
        self._ends_turn[turn_ends] = True
        self._on_device: dict[torch.device, torch.Tensor] = {}

    def ends(self, input_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """[rows, length] whether an opening tag ends inside each token, and whether a closing one does."""
        device, prompts = input_ids.device, input_ids[:, : self.prompt_length]
        if device not in self._on_device:
            self._on_device[device] = torch.from_numpy(self._ends_turn).to(device)
        ends_turn = self._on_device[device][prompts.clamp(-1, len(self._ends_turn) - 1)]
        if self._header is not None:
            ends_turn = ends_turn | self._header.ends(prompts)
        is_in_reply = torch.arange(1, input_ids.shape[1] + 1, device=device) >= through_last(ends_turn)
        return self.opener.ends(input_ids) & is_in_reply, self.closer.ends(input_ids)

    def is_left_open(self, prompts: torch.Tensor) -> torch.Tensor:
        """[rows, 1] whether each prompt ends inside a thought."""
        opened, closed = map(through_last, self.ends(prompts))
        return opened > closed

    def hidden(self, input_ids: torch.Tensor) -> torch.Tensor:
        """[rows, 1] how many tokens there are up to the end of the last thought, which may still be open."""
        opened, closed = map(through_last, self.ends(input_ids))
        return closed.masked_fill(opened > closed, input_ids.shape[1])


class RowThoughts:
    """Follows the thoughts of one row on the host, token by token."""

    def __init__(self, thoughts: Thoughts, prompt: list[int]) -> None:
        self._token_text = thoughts.token_text
        self._tags = [tag.encode() for tag in thoughts.tags]
        opened, closed = map(through_last, thoughts.ends(torch.tensor([prompt], dtype=torch.long, device="cpu")))
        self._is_open = bool(opened > closed)
        self.hidden_prompt = len(prompt) if self._is_open else int(closed)
        self._reach = max(map(len, self._tags))
        self._text = self._token_text.join(prompt[-self._reach :])

    def hides(self, token: int) -> bool:
        """Whether the row's next token belongs to a thought."""
        before = self._text[-self._reach :]
        self._text = before + self._token_text[token]
        opens, closes = (tag in self._text[max(len(before) - len(tag) + 1, 0) :] for tag in self._tags)
        self._is_open = (self._is_open or opens) and not closes
        return self._is_open or closes
