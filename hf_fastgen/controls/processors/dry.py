"""DRY ("don't repeat yourself"): a penalty that grows with the length of the repetition that a token would extend."""

from collections.abc import Collection

import torch
from torch.nn.functional import pad
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from hf_fastgen.controls.processors.columns import writable
from hf_fastgen.controls.processors.rows import RowProcessor, checked
from hf_fastgen.controls.processors.scope import HIDDEN, Scope
from hf_fastgen.controls.stopping.stop_set import as_strings
from hf_fastgen.options.declarations import OPTIONS
from hf_fastgen.text.entries import require_tokenizer
from hf_fastgen.text.finder import Finder, finder_of
from hf_fastgen.utils.device import is_host

BASE = 1.75
ALLOWED_LENGTH = 2
BREAKERS = ("\n", ":", '"', "*")
MAX_BREAKER_BYTES = 1000
_LONGEST_REPEAT = 256  # tokens; a longer one counts as this long
_LARGEST_PENALTY = 1e30  # finite, so that a token which a constraint leaves alone can still be chosen


def _finder(tokenizer: PreTrainedTokenizerBase | None, sequence_breakers: str | Collection[str]) -> Finder | None:
    OPTIONS["dry_sequence_breakers"].require(sequence_breakers)
    breakers = set(as_strings(sequence_breakers, "dry_sequence_breakers")) - {""}
    if (size := len("".join(breakers).encode())) > MAX_BREAKER_BYTES:
        raise ValueError(f"`dry_sequence_breakers` holds {size:,} bytes, but the limit is {MAX_BREAKER_BYTES:,}.")
    if not breakers:
        return None
    require_tokenizer(tokenizer, "`dry_multiplier`, unless `dry_sequence_breakers` is empty,")
    return finder_of(tokenizer, breakers)


def _common_length(windows: torch.Tensor, endings: torch.Tensor) -> torch.Tensor:
    """For how many tokens the two agree, from the end."""
    distances = torch.arange(windows.shape[-1] - 1, -1, -1, device=windows.device, dtype=torch.int16)
    return torch.where(windows == endings, windows.shape[-1], distances).amin(-1)


class DRYLogitsProcessor(Scope, LogitsProcessor, RowProcessor):
    """Subtracts `multiplier * base ** (n - allowed_length)` from a token that would extend a repeat of n tokens.

    A repeat shorter than `allowed_length` is free. None reaches back over one of `sequence_breakers`, and a token
    that holds one is never penalized. The three numbers may be tensors [rows, 1]. It looks at the last `window` tokens
    after the first `prompt_length`, and passes over those that are 0 in the prompts' `attention_mask`.
    """

    row_attributes = ("multiplier", "base", "allowed_length", "places")

    def __init__(
        self,
        multiplier: float | torch.Tensor,
        tokenizer: PreTrainedTokenizerBase | None = None,
        base: float | torch.Tensor = BASE,
        allowed_length: int | torch.Tensor = ALLOWED_LENGTH,
        sequence_breakers: str | Collection[str] = BREAKERS,
        prompt_length: int = 0,
        window: int | None = None,
        attention_mask: torch.Tensor | None = None,
    ) -> None:
        self.multiplier, self.base = checked("dry_multiplier", multiplier), checked("dry_base", base)
        self.allowed_length = checked("dry_allowed_length", allowed_length)
        self._breakers = _finder(tokenizer, sequence_breakers)
        self._set_scope(prompt_length, window, attention_mask)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        ids = self._visible(input_ids)
        if ids.shape[1] < 2:
            return writable(scores)
        lengths, tokens = self._repeats(ids), ids[:, 1:]
        is_penalized = (tokens >= 0) & (tokens < scores.shape[1])
        if self._breakers is not None:
            depth = int(lengths.max()) if is_host(ids.device) else _LONGEST_REPEAT
            is_end = self._breakers.ends(ids[:, -depth - self._breakers.longest :])
            lengths = lengths.minimum(_common_length(is_end, is_end.new_zeros(()))[:, None])
            is_penalized &= ~self._breakers.held_by(tokens)
        is_penalized &= lengths >= self.allowed_length
        growth = torch.pow(self.base, (lengths - self.allowed_length).float()).clamp(max=_LARGEST_PENALTY)
        largest = min(_LARGEST_PENALTY, torch.finfo(scores.dtype).max / 2)
        penalties = (growth * self.multiplier).clamp(max=largest) * is_penalized
        # A token may end several repeats, and the longest counts. The others go to column 0 with no penalty.
        tokens = tokens * is_penalized
        lowered = (scores.gather(1, tokens) - penalties).to(scores.dtype)
        return writable(scores).scatter_reduce_(1, tokens, lowered, "amin")

    def _repeats(self, ids: torch.Tensor) -> torch.Tensor:
        """[rows, length - 1] for how many tokens the text up to each place ends as the whole row does."""
        depth = min(ids.shape[1] - 1, _LONGEST_REPEAT)
        windows = pad(ids[:, :-1], (depth - 1, 0), value=HIDDEN).unfold(1, depth, 1)
        endings = ids[:, -depth:].masked_fill(ids[:, -depth:] == HIDDEN, HIDDEN - 1)  # hidden tokens match nothing
        if not is_host(ids.device):
            return _common_length(windows, endings[:, None])
        rows, places = (ids[:, :-1] == ids[:, -1:]).nonzero(as_tuple=True)
        lengths = _common_length(windows[rows, places], endings[rows])
        return lengths.new_zeros(windows.shape[:2]).index_put_((rows, places), lengths)
