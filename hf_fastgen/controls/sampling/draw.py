"""Draws a token with two random numbers: one picks a block of token ids, and the other a token in it.

One running sum over the whole vocabulary would lose the small probabilities to rounding, and the model's own rounding
would move thousands of its boundaries. Both functions give the same token for the same numbers.
"""

import torch

_BLOCK = 256


def _pick(weights: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    """[rows, 1] the first place whose running sum passes `uniforms` of the total. Never a place of weight 0."""
    sums, has_weight = weights.cumsum(1), weights.sign()
    # 2 where a sum passes and 1 at any other weight, since rounding may let none pass. `argmax` takes the first.
    return has_weight.addcmul(has_weight, sums > uniforms * sums[:, -1:]).argmax(1, keepdim=True)


def draw_among(probabilities: torch.Tensor, tokens: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    """[rows, 1] the place of the drawn token in `tokens` [rows, n], which ascend."""
    blocks = tokens // _BLOCK
    block = blocks.gather(1, _pick(probabilities, uniforms[:, :1]))
    return _pick(probabilities * (blocks == block), uniforms[:, 1:])


def draw(probabilities: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    """[rows, 1] the token that is drawn from the whole vocabulary."""
    width = probabilities.shape[1]
    by_block = torch.nn.functional.pad(probabilities, (0, -width % _BLOCK)).unflatten(1, (-1, _BLOCK))
    block = _pick(by_block.sum(2), uniforms[:, :1])
    within = by_block.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0]
    return block * _BLOCK + _pick(within, uniforms[:, 1:])
