"""What a pipeline gives for many inputs. It may be read long after the call that made it."""

from collections.abc import Callable, Iterator
from typing import Any

from transformers.pipelines.pt_utils import PipelineIterator

from hf_fastgen.planning.call import call_mode, installed
from hf_fastgen.utils.failures import name_in


class Results(PipelineIterator):
    """Computes each result under the defaults of that call, and ends when nobody waits for more."""

    def __init__(self, results: PipelineIterator, inputs: Any, attached: Callable, names_errors: bool) -> None:
        """`names_errors` says that each read serves one prompt, so that an error belongs to it."""
        super().__init__(results, None, {})
        self._defaults, self._attached, self._names_errors = installed(), attached, names_errors
        self._can_restart = not isinstance(inputs, Iterator)
        self._reading: Iterator[Any] | None = None
        self._position = 0

    def __iter__(self) -> "Results":
        # A generator cannot begin again, so a second loop goes on with what the first has read ahead.
        if self._can_restart:
            self._reading, self._position = None, 0
        return self

    def __next__(self) -> Any:
        if call_mode().is_over:
            raise StopIteration
        position = self._position
        self._position += 1
        with self._attached(self._defaults):
            if self._reading is None:
                self._reading = iter(self.loader)
            try:
                return next(self._reading)
            except Exception as error:
                if self._names_errors and not isinstance(error, StopIteration):
                    name_in(error, "prompt", position)
                raise
