"""Log-probabilities, in the layouts that OpenAI has for them."""

import codecs
from typing import Any

from hf_fastgen.tasks.scoring.echo import TokenScore
from hf_fastgen.text.token_text import TokenText

_LEAST_LOGPROB = -9999.0  # OpenAI's value for no chance at all. JSON has no infinity
Step = dict[str, Any]  # a token, as a chat's log-probabilities have it


def step_of(token: int, score: TokenScore | None, token_text: TokenText) -> Step:
    """The first token of a prompt has no score."""
    if score is None:
        return {**_entry(token, 0, token_text), "logprob": None, "top_logprobs": []}
    top = [_entry(other, logprob, token_text) for other, logprob in score.top]
    return {**_entry(token, score.logprob, token_text), "top_logprobs": top}


def _entry(token: int, logprob: float, token_text: TokenText) -> dict[str, Any]:
    raw = token_text[token] if token_text.knows(token) else b""
    text = raw.decode(errors="backslashreplace")  # parts of characters have to differ, since they serve as keys
    return {"token": text, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(raw)}


class Columns:
    """Lays out the steps of one choice for /v1/completions, whether they come at once or a few at a time."""

    def __init__(self, prompt_tokens: int = 0, prompt_text: str = "") -> None:
        """With `echo`, the steps begin with the prompt's. Those may spell more than its text, such as a BOS token."""
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self._prompt_tokens, self._prompt_text = prompt_tokens, prompt_text
        self._offset = 0

    def of(self, steps: list[Step]) -> dict[str, Any]:
        lengths = [len(self._decoder.decode(bytes(step["bytes"]))) for step in steps]
        if self._prompt_tokens:
            self._offset = len(self._prompt_text) - sum(lengths[: self._prompt_tokens])
            self._prompt_tokens = 0
        offsets = []
        for length in lengths:
            offsets.append(max(self._offset, 0))
            self._offset += length
        return {
            "tokens": [step["token"] for step in steps],
            "token_logprobs": [step["logprob"] for step in steps],
            "top_logprobs": list(map(_top_with_chosen, steps)),
            "text_offset": offsets,
        }


def _top_with_chosen(step: Step) -> dict[str, float] | None:
    return None if step["logprob"] is None else {top["token"]: top["logprob"] for top in (*step["top_logprobs"], step)}
