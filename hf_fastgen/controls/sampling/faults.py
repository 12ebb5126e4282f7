"""Scores from which no token can be chosen. Faults are numbers, so that they travel in the loop's one read."""

import math

NAN, ALL_BANNED, INFINITE = 1, 2, 3
_CAUSES = {
    NAN: "its logits hold NaN. Look for an overflow in half precision, or in a logits processor",
    ALL_BANNED: "every token is banned. Loosen the bans or constraints that apply to it",
    INFINITE: "a score is +inf, so there is no distribution to draw from. Look at its biases and its temperature",
}


class DecodingError(RuntimeError, ValueError):
    """A `RuntimeError` like the one from stock's draw, and a `ValueError` since the cause may be an argument."""


def fault_of(peak: float, is_sampled: bool) -> int:
    """The fault of a row whose highest score is `peak`, or 0 if it has none."""
    if math.isnan(peak):
        return NAN
    if peak == -math.inf:
        return ALL_BANNED
    return INFINITE if is_sampled and peak == math.inf else 0


def raise_first(faults: list[int], step: int) -> None:
    for row, fault in enumerate(faults):
        if fault:
            raise DecodingError(f"Cannot choose new token {step + 1} of row {row}: {_CAUSES[fault]}.")
