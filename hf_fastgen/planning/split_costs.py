"""What a prefill pass costs, how large it may be, and the cheapest way to put rows into passes."""

from dataclasses import dataclass

import numpy as np

Flags = bool | np.ndarray  # with an array, the result has an entry for each flag


@dataclass(frozen=True)
class Costs:
    """The unit is one token's way through the weights. A score is one query's attention to one key."""

    per_pass: int
    most_tokens: int  # of a pass, unless it is one row that has to stay whole
    most_scores: int = 2**62  # of a pass under a mask, which has an entry for each
    mask_slowdown: float = 1.0  # of a score under a mask, against the causal kernel's
    per_score: float = 0.0
    # Whether rows that start at 0 and have no padding need no mask. That kernel also skips half of the scores.
    has_causal_kernel: bool = False
    longest: int | None = None  # of a row in any pass

    def is_causal(self, start: int) -> bool:
        return self.has_causal_kernel and start == 0

    def most_masked_tokens(self, keys: int) -> int:
        """The most tokens in a pass under a mask, if each row has so many keys."""
        fewest = 16 * self.per_pass  # or the passes would cost more than their masks
        return min(self.most_tokens, max(self.most_scores // keys, fewest))

    def chunk(self, start: int, end: int) -> int:
        """How many of a row's tokens from `start` to `end` may go into one pass."""
        width = min(end - start, self.longest or end)
        if self.is_causal(start):  # later chunks would need a mask, so stock would be quicker
            return width
        return min(width, self.most_masked_tokens(end))

    def most_rows(self, start: int, width: int, is_padded: Flags) -> np.ndarray:
        """The most rows in a pass that feeds each `width` tokens after `start`."""
        is_masked = is_padded | (not self.is_causal(start))
        tokens = np.where(is_masked, self.most_masked_tokens(start + width), self.most_tokens)
        return np.maximum(tokens // width, 1)

    def of_row(self, start: int, width: int, is_padded: Flags) -> np.ndarray:
        """The cost of one row in such a pass."""
        is_masked = is_padded | (not self.is_causal(start))
        scores = np.where(is_masked, self.mask_slowdown * width * (start + width), width * width / 2)
        return width + self.per_score * scores

    def of_tokens(self, start: int, end: int) -> float:
        """The cost of a row's tokens from `start` to `end`, in as many chunks as they need."""
        width = end - start
        if not width or self.is_causal(start):
            return width + self.per_score * width * width / 2
        mean_keys = start + (width + self.chunk(start, end)) / 2
        return width + self.per_score * self.mask_slowdown * width * mean_keys


def length_buckets(lengths: list[int], costs: Costs, start: int = 0) -> list[list[int]]:
    """The cheapest split of these rows into passes. Each row follows at most `start` tokens."""
    widths, counts = np.unique(lengths, return_counts=True)
    before = np.append(0, counts.cumsum())  # the rows that are shorter than each width
    least = np.zeros(len(widths) + 1)  # and their cost
    choices = []  # for each width, the shortest one in its bucket, and that bucket's passes
    for last, width in enumerate(widths):
        rows, is_padded = before[last + 1] - before[: last + 1], widths[: last + 1] < width
        passes = -(-rows // costs.most_rows(start, width, is_padded))
        totals = least[: last + 1] + passes * costs.per_pass + rows * costs.of_row(start, width, is_padded)
        first = int(totals.argmin())
        least[last + 1] = totals[first]
        choices.append((first, passes[first]))
    order, buckets, end = np.argsort(lengths, kind="stable"), [], len(widths)
    while end:
        first, count = choices[end - 1]
        buckets += [sorted(piece.tolist()) for piece in np.array_split(order[before[first] : before[end]], count)]
        end = first
    return buckets
