"""The random numbers of a call. A seeded row's depend on nothing but its seed, its indices and the step."""

from typing import Any

import numpy as np
import torch

_STEPS_PER_TRANSFER, _STEPS_KEPT = 128, 32
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def as_integer(seed: Any) -> int:
    """A seed as a number. A `torch.Generator` gives a new one each time."""
    if isinstance(seed, torch.Generator):
        return int(torch.randint(2**62, (), generator=seed, device=seed.device))
    return int(seed) % 2**64


def _mix(state: np.ndarray, value: np.ndarray) -> np.ndarray:
    """The number at place `value` in SplitMix64's sequence from `state`."""
    bits = state + (value.astype(np.uint64) + np.uint64(1)) * _GOLDEN
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def seed_at(seed: int, place: int) -> int:
    """A seed for the prompt at that place of a list. The first keeps the list's."""
    return int(_mix(np.array([seed], np.uint64), np.array([place]))[0]) if place else seed


class RowRNG:
    """Two uniform numbers per row and step. Seeded ones are made on the host, so every device gets the same."""

    def __init__(
        self, call_seed: Any, row_seeds: list[Any], is_sampled: list[bool], places: list[int], device: torch.device
    ) -> None:
        """`places` has each prompt's index in the caller's whole list."""
        samples = len(row_seeds) // len(places)
        self._device = device
        self._drawn: dict[int, torch.Tensor | None] = {}
        prompt, sample = np.divmod(np.arange(len(row_seeds)), samples)
        has_row_seed = np.array([seed is not None for seed in row_seeds])
        shared_seed = 0 if call_seed is None else as_integer(call_seed)
        seeds = [shared_seed if seed is None else as_integer(seed) for seed in row_seeds[::samples]]
        keys = _mix(np.array(seeds, np.uint64)[prompt], np.zeros_like(prompt))
        self._keys = _mix(_mix(keys, np.where(has_row_seed, 0, np.array(places)[prompt] + 1)), sample)
        is_seeded = has_row_seed | (call_seed is not None)
        self._uses_seeds = bool((is_seeded & is_sampled).any())
        self._uses_global_stream = bool((~is_seeded & is_sampled).any())
        self._is_seeded = torch.from_numpy(is_seeded[:, None]).to(device)

    def at(self, step: int) -> torch.Tensor | None:
        """[rows, 2] in [0, 1), or None if no row samples. A step that was taken back gets its numbers again."""
        if step not in self._drawn:
            self._drawn[step] = self._draw(step)
            self._drawn.pop(step - _STEPS_KEPT, None)
        return self._drawn[step]

    def _draw(self, step: int) -> torch.Tensor | None:
        uniforms = None
        if self._uses_global_stream:
            uniforms = torch.rand(len(self._keys), 2, dtype=torch.float32, device=self._device)
        if not self._uses_seeds:
            return uniforms
        offset = step % _STEPS_PER_TRANSFER
        if offset == 0:
            counters = np.arange(2 * step, 2 * (step + _STEPS_PER_TRANSFER)).reshape(-1, 1, 2)
            top_bits = _mix(self._keys[:, None], counters) >> np.uint64(40)
            self._block = torch.from_numpy(top_bits.astype(np.float32) / 2**24).to(self._device)
        return self._block[offset] if uniforms is None else torch.where(self._is_seeded, self._block[offset], uniforms)
