"""`Reason`: why a fast path is closed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reason:
    text: str
    advice: str | None = None  # what the user can change to open the path, as a sentence
    is_moot: bool = False  # the path had nothing to gain

    def __str__(self) -> str:
        return self.text


# Each part of a call's work, with why it takes stock's path, or None where it takes ours.
Paths = dict[str, Reason | None]

ALLOW_ROUNDING = "Pass `exact=False`, if the rounding may differ from stock's."
USE_STOCK_CODE = "Use transformers' own class, without `trust_remote_code` or another library's patches."
