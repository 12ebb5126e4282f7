"""A row's generated text, built token by token. Streams and outputs both use it, so they agree."""

import bisect
import codecs
from typing import Any

from transformers import PreTrainedTokenizerBase, StopStringCriteria

from hf_fastgen.controls.stopping.stop_set import StopSet
from hf_fastgen.controls.stopping.stop_strings import FastStopStringCriteria
from hf_fastgen.options.declarations import GRAMMARS
from hf_fastgen.options.per_row import PerRow, answer_forms
from hf_fastgen.text.calls.call_reader import CallReader
from hf_fastgen.text.entries import as_entries
from hf_fastgen.text.thoughts import RowThoughts
from hf_fastgen.text.token_text import TokenText


class RowText:
    """Stop strings match on the bytes of all tokens. The text has the special ones only if asked to."""

    def __init__(
        self,
        token_text: TokenText,
        stop_sets: list[tuple[StopSet, bool, RowThoughts | None]],
        prompt: list[int],
        is_choice: bool,
        is_constrained: bool = False,
    ) -> None:
        """Each stop set comes with whether its strings may begin in the prompt, and the thoughts that it skips."""
        self._token_text, self._skips_space = token_text, is_choice
        reach = max((stops.longest for stops, _, _ in stop_sets), default=0)
        self._bytes = bytearray(b"".join(map(token_text.__getitem__, prompt[max(len(prompt) - reach, 0) :])))
        self._stop_sets = [(stops, thoughts) for stops, _, thoughts in stop_sets]
        self._floors = []  # for each set, the place in `_bytes` from which its strings may begin
        for _, reads_prompt, thoughts in stop_sets:
            first = max(len(prompt) - reach, 0 if thoughts is None else thoughts.hidden_prompt)
            readable = prompt[first:] if reads_prompt else []
            self._floors.append(len(self._bytes) - sum(len(token_text[token]) for token in readable))
        self._decoder = codecs.getincrementaldecoder("utf-8")(token_text.errors)

        # The text goes on from the prompt's. A prompt without ids was given as embeddings.
        self._is_first, ending = bool(prompt), b""
        for token in reversed(prompt):
            ending = (token_text.shown(token, False) or b"") + ending
            if token_text.shown(token, True) is not None:
                self._is_first = False
                break
        # Text not yet given out, and where it is in `_bytes`. It begins with the space that the prompt's text lost.
        owes_space = token_text.trims and not self._is_first and not (is_choice or is_constrained)
        self._held = bytearray(ending[len(ending.rstrip()) :] if owes_space else b"")
        self._held_places = list(range(len(self._bytes) - len(self._held), len(self._bytes)))
        self.met_stop_string = False
        self.uncertain = 0  # how many of the last bytes belong to a stop string, or may come to

    def add(self, token: int, is_last: bool) -> str:
        """The text that this token makes certain."""
        start = len(self._bytes)
        self._bytes += self._token_text[token]
        end = len(self._bytes)
        if (shown := self._token_text.shown(token, self._is_first)) is not None:
            if self._skips_space:
                shown = shown.lstrip(b" ")
            self._is_first, self._skips_space = False, self._skips_space and not shown
            self._held += shown
            self._held_places += [max(i, start) for i in range(end - len(shown), end)]

        certain = end
        for number, (stops, thoughts) in enumerate(self._stop_sets):
            if thoughts is not None and thoughts.hides(token):
                self._floors[number] = end
                continue
            offset = max(self._floors[number], start - stops.longest)
            tail = bytes(self._bytes[offset:])
            found = stops.find(tail, start - offset) if is_last else stops.find_opening(tail)
            if found is not None:
                self.met_stop_string |= is_last
                certain = min(certain, offset + found)
        self.uncertain = end - certain
        count = len(self._held) if certain == end else bisect.bisect_left(self._held_places, certain)
        if self._token_text.trims and not self.met_stop_string:
            count = len(self._held[:count].rstrip())
        text = self._decoder.decode(bytes(self._held[:count]), final=is_last)
        del self._held[:count], self._held_places[:count]
        return text


class TextReader:
    """Makes the `RowText`s of one call."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        criteria: list,
        prompt_length: int,
        options: dict[str, Any],
        per_row: PerRow,
    ) -> None:
        """A choice is given as the caller wrote it, without the space that was put before it."""
        self._criteria = [criterion for criterion in criteria if isinstance(criterion, StopStringCriteria)]
        ours = [criterion for criterion in self._criteria if isinstance(criterion, FastStopStringCriteria)]
        self._tokenizer = ours[0].token_text.tokenizer if tokenizer is None and ours else tokenizer
        self._prompt_length = prompt_length
        self._forms = answer_forms(options, per_row)
        self.calls = CallReader(self._tokenizer, options, per_row)
        self._has_strings: dict[int, bool] = {}  # by a list's id, since many rows may share a long one
        self._skips_special = options.get("skip_special_tokens", True)
        self._token_text: TokenText | None = None

    @property
    def can_read(self) -> bool:
        return self._tokenizer is not None

    @property
    def has_stop_strings(self) -> bool:
        return bool(self._criteria)

    def _stop_set(self, criterion: Any, row: int, prompt: list[int]) -> tuple[StopSet, bool, RowThoughts | None]:
        if not isinstance(criterion, FastStopStringCriteria):
            return StopSet(criterion.stop_strings), True, None
        thoughts = criterion.thoughts_of(row)
        reads_prompt = criterion.prompt_length < self._prompt_length
        return criterion.set_of(row), reads_prompt, None if thoughts is None else RowThoughts(thoughts, prompt)

    def row(self, row: int, prompt: list[int]) -> RowText:
        if not self.can_read:
            raise ValueError("The generated text needs the model's tokenizer. Pass `tokenizer=` to `generate`.")
        if self._token_text is None:
            self._token_text = TokenText(self._tokenizer, self._skips_special)
        stop_sets = [self._stop_set(criterion, row, prompt) for criterion in self._criteria]
        name, value = self._forms[row % len(self._forms)] or ("", ())
        if name == "choices" and id(value) not in self._has_strings:
            self._has_strings[id(value)] = any(isinstance(entry, str) for entry in as_entries(name, value))
        is_choice = name == "choices" and self._has_strings[id(value)]
        return RowText(self._token_text, stop_sets, prompt, is_choice, name in GRAMMARS)
