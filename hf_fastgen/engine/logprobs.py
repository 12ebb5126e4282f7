"""Log-probabilities of given tokens and of the likeliest ones, with no tensor of steps × vocabulary kept."""

from itertools import chain

import torch

from hf_fastgen.controls.processors.columns import largest


class StepLogprobs:
    """Collects `output_logprobs` and `top_logprobs` for the sampling loop."""

    def __init__(self, kind: str | None, top: int | None) -> None:
        self._wants_chosen, self._top = kind is not None, top
        self.is_raw = kind == "raw" or (kind is None and top is not None)
        self.needs_scores = kind == "processed" and top is not None
        self._steps: list[dict[str, torch.Tensor]] = []

    def values(self, logprobs: torch.Tensor, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
        """What to keep of `logprobs` [rows, vocabulary]."""
        values = {"logprobs": logprobs.gather(1, tokens[:, None])[:, 0]} if self._wants_chosen else {}
        if self._top is not None:
            values["top_logprobs"], values["top_token_ids"] = largest(logprobs, self._top)
        return values

    def add(self, values: dict[str, torch.Tensor]) -> None:
        self._steps.append(values)

    def trim(self, steps: int) -> None:
        del self._steps[steps:]

    @property
    def last(self) -> list[torch.Tensor]:
        """Fields [rows] of the last step: the chosen token's value, then an id and a value for each top token."""
        step = self._steps[-1]
        if "logprobs" not in step:
            return []
        pairs = zip(step["top_token_ids"].T, step["top_logprobs"].T, strict=True) if self._top else ()
        return [step["logprobs"], *chain.from_iterable(pairs)]

    def outputs(self, lengths: torch.Tensor, steps: int) -> dict[str, torch.Tensor]:
        """The collected values by name. Each is [rows, steps, ...], and 0 after a row's end."""
        outputs = {}
        for name in self._steps[0]:
            values = torch.stack([step[name] for step in self._steps[:steps]], 1)
            has_ended = torch.arange(steps, device=lengths.device) >= lengths[:, None]
            outputs[name] = values.masked_fill(has_ended if values.dim() == 2 else has_ended[:, :, None], 0)
        return outputs
