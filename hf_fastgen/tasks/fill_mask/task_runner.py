"""Takes a call's texts through their tasks: checks them, tokenizes them, and runs those of like length together."""

import reprlib
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from itertools import count
from typing import Any

from torch.utils.data import DataLoader
from transformers import FillMaskPipeline
from transformers.pipelines import PipelineException
from transformers.pipelines.pt_utils import PipelineDataset

from hf_fastgen.tasks.fill_mask.modes.build import Mode
from hf_fastgen.tasks.fill_mask.reader import Reader, together
from hf_fastgen.tasks.fill_mask.targets import TargetLists
from hf_fastgen.tasks.fill_mask.texts import Text
from hf_fastgen.utils.failures import Failure, attempts, name_in, raised, retry_in_halves
from hf_fastgen.utils.iterables import entries_of, is_indexed, progress_bar, windows

# So many texts are sorted by length together. A list is answered all at once, but a dataset should yield soon.
_LIST_WINDOW, _DATASET_WINDOW = 4096, 128
_TASKS_AT_ONCE = 128


@dataclass(frozen=True)
class TaskRunner:
    pipeline: Any
    reader: Reader
    mode: Mode
    lists: TargetLists | None
    preprocess_params: dict[str, Any]
    batch_size: int | None
    num_workers: int = 0
    is_scoring: bool = False

    def check(self, inputs: Any) -> None:
        """Raises what can be known before any work is done."""
        if self.lists is not None and isinstance(inputs, Sized):
            self.lists.require_texts(len(inputs))
        if isinstance(inputs, list) and len(inputs) > 1:
            mask = self.reader.tokenizer.mask_token
            may_cut = not {"truncation", "max_length"}.isdisjoint(self.preprocess_params.get("tokenizer_kwargs", ()))
            for position, given in enumerate(inputs):
                masks = given.count(mask) if isinstance(given, str) else 0
                if may_cut or not masks or (masks > 1 and self.is_scoring):
                    self._text(position, given)

    def __call__(self, first: int, inputs: Any) -> Iterator[Any]:
        """Yields the answers of `inputs`, whose first text has that position in the call. It goes on after an error."""
        return raised(self._outcomes(first, inputs))

    def _outcomes(self, first: int, inputs: Any) -> Iterator[Any]:
        is_list = isinstance(inputs, list)
        if isinstance(inputs, Sized) or self.is_scoring:
            size = self._whole_batches(_LIST_WINDOW if is_list else _DATASET_WINDOW)
        else:
            size = self.batch_size or 1  # a generator may depend on earlier answers, so read ahead only as stock does
        with progress_bar(inputs, "Filling masks", "text") as bar:
            for window in windows(self._texts(first, inputs), size):
                outcomes: dict[int, Any] = {}
                for texts in self._groups([text for text in window if isinstance(text, Text)]):
                    for text, outcome in retry_in_halves(self._run, texts):
                        if isinstance(outcome, Failure):
                            name_in(outcome.error, "text", text.position)
                            if is_list:  # a list gives no answer after an error
                                raise outcome.error
                        outcomes[text.position] = outcome
                    bar.update(len(texts))
                yield from (outcomes.pop(text.position) if isinstance(text, Text) else text for text in window)

    def _groups(self, texts: list[Text]) -> Iterator[list[Text]]:
        """Yields the texts whose tasks run together."""
        if self.reader.keeps_order:  # each batch runs on its own, so that no other is repeated after an error
            return windows(iter(texts), self.batch_size or 1)
        return windows(iter(sorted(texts, key=lambda text: -len(text.ids))), self._whole_batches(_TASKS_AT_ONCE))

    def _run(self, texts: list[Text]) -> Iterator[tuple[Text, Any]]:
        return zip(texts, self.reader.run(together(map(self.mode, texts))), strict=True)

    def _lacks_targets(self, position: int) -> bool:
        return self.lists is not None and self.lists.is_per_text and position >= self.lists.count

    def _whole_batches(self, texts: int) -> int:
        """Rounds a number of texts down to whole batches, and to one at least."""
        return max(texts // self.batch_size, 1) * self.batch_size if self.batch_size else texts

    def _texts(self, first: int, inputs: Any) -> Iterator[Text | Failure]:
        texts: Iterator[Text]
        if self.num_workers and is_indexed(inputs):
            dataset = _Texts(inputs, self._text, {"first": first})
            texts = iter(DataLoader(dataset, batch_size=None, num_workers=self.num_workers, collate_fn=_as_it_is))
        else:
            texts = map(self._text, count(first), entries_of(inputs))
        position = first - 1
        for position, text in enumerate(attempts(texts), first):
            yield Failure(name_in(text.error, "text", position)) if isinstance(text, Failure) else text
            if self._lacks_targets(position):
                return  # this error holds for all later texts
        if self.lists is not None and not isinstance(inputs, Sized):
            try:
                self.lists.require_texts(position + 1)
            except ValueError as error:
                yield Failure(error)

    def _text(self, position: int, given: Any) -> Text:
        if self.lists is not None and self._lacks_targets(position):
            self.lists.require_texts(position + 1)
        params = dict(self.preprocess_params)
        if getattr(self.pipeline.preprocess, "__func__", None) is FillMaskPipeline.preprocess:
            # Without this, the tokenizer warns that a long text will fail.
            params["tokenizer_kwargs"] = {"verbose": False, **params.get("tokenizer_kwargs", {})}
        try:
            encoded = self.pipeline.preprocess(given, **params)
        except PipelineException as error:
            reason = f"{error} at position {position}: {reprlib.repr(given)}"
            raise PipelineException(error.task, error.model, reason) from None
        except (TypeError, ValueError) as error:
            if isinstance(given, str):
                raise
            raise type(error)(f"The text at position {position} is no string, but {reprlib.repr(given)}.") from error
        text = Text.of(position, given, encoded, self.reader.tokenizer.mask_token_id)
        if self.is_scoring and len(text.masks) > 1:
            raise ValueError(
                f"`score` takes texts with one mask, but the text at position {position} has {len(text.masks)}."
            )
        return text


class _Texts(PipelineDataset):
    def __getitem__(self, index: int) -> Text:
        return self.process(self.params["first"] + index, self.dataset[index])


def _as_it_is(text: Any) -> Any:
    return text
