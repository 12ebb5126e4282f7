"""Runs a call's processors on the rows that the model is fed."""

import torch
from transformers import LogitsProcessorList

from hf_fastgen.controls.processors.columns import on_scratch
from hf_fastgen.controls.processors.rows import for_rows, is_row_wise
from hf_fastgen.utils.rows import spread


class Processing:
    """Runs processors on the fed rows. With one that is not ours, all see the whole batch, with 0 in the other rows."""

    def __init__(self, processors: list, batch_size: int) -> None:
        self._all, self._current, self._batch_size = processors, processors, batch_size
        self.needs_whole_batch = not all(map(is_row_wise, processors))
        self._rows: torch.Tensor | None = None

    def restrict(self, rows: torch.Tensor) -> None:
        self._rows = rows
        if not self.needs_whole_batch:
            self._current = [for_rows(processor, rows, self._batch_size) for processor in self._all]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The fed rows' scores, and the whole batch's if they were made. May write over `scores`."""
        if self.needs_whole_batch:
            if self._rows is not None:
                scores = spread(scores, self._rows, self._batch_size)
            whole = LogitsProcessorList(self._all)(input_ids, scores)
            return (whole if self._rows is None else whole[self._rows]), whole
        if self._rows is not None and self._current:
            input_ids = input_ids[self._rows]
        for processor in self._current:
            scores = on_scratch(processor, input_ids, scores)
        return scores, None
