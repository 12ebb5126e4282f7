"""Log-probabilities of given tokens, a few positions at a time."""

import torch

_MOST_LOGITS = 2**23  # the most logits whose softmax is held at one time


def logprobs_of(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """The log-probabilities of `tokens` [positions, n] under `logits` [positions, vocabulary]."""
    step = max(_MOST_LOGITS // logits.shape[1], 1)
    pieces = zip(logits.split(step), tokens.to(logits.device).split(step), strict=True)
    return torch.cat([piece.log_softmax(1, dtype=torch.float32).gather(1, ids) for piece, ids in pieces])
