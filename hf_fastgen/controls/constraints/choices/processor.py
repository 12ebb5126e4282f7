"""Limits the generated part to one of a list of choices."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from transformers import LogitsProcessor

from hf_fastgen.controls.constraints.choices.tables import ChoiceTrie
from hf_fastgen.controls.constraints.choices.tokens import Bans, adds_own_space, choice_tokens, wants_space_after
from hf_fastgen.controls.constraints.constraint import Constraint, eos_ids_of
from hf_fastgen.controls.constraints.words.bad_words import BadWordsLogitsProcessor
from hf_fastgen.options.declarations import OPTIONS
from hf_fastgen.options.values import NATURAL
from hf_fastgen.text.entries import as_entries, plain, require_each, require_tokenizer, snapshot
from hf_fastgen.text.ragged import expand
from hf_fastgen.text.token_text import TokenText, fingerprint
from hf_fastgen.text.trie import NOWHERE
from hf_fastgen.utils.bounded_cache import BoundedCache
from hf_fastgen.utils.device import is_host

_HOST = torch.device("cpu")
CHOICE_TRIES: BoundedCache[tuple[dict[torch.device, ChoiceTrie], list[int]]] = BoundedCache(8)
SPACE_TABLES: BoundedCache[torch.Tensor] = BoundedCache(4)


def _bans_of(processors: Iterable[Any], prompt_length: int) -> Bans:
    """What those processors ban whatever the prompt is."""
    sequences: set[tuple[int, ...]] = set()
    first_tokens = set()
    words = []
    least_length = 0
    for processor in processors:
        if isinstance(processor, BadWordsLogitsProcessor):
            words.append(processor.table)
        elif isinstance(processor, transformers.NoBadWordsLogitsProcessor):
            sequences.update(map(tuple, processor.bad_word_ids))
        elif isinstance(processor, transformers.SequenceBiasLogitsProcessor):
            biases = processor.sequence_bias
            pairs = biases.items() if isinstance(biases, dict) else biases
            sequences.update(tuple(ids) for ids, bias, *_ in pairs if bias == -torch.inf)
        elif isinstance(processor, transformers.SuppressTokensLogitsProcessor):
            sequences.update((token,) for token in processor.suppress_tokens.tolist())
        elif isinstance(processor, transformers.SuppressTokensAtBeginLogitsProcessor):
            if processor.begin_index == prompt_length:
                first_tokens.update(processor.begin_suppress_tokens.tolist())
        elif isinstance(processor, transformers.MinLengthLogitsProcessor):
            least_length = max(least_length, processor.min_length)
        elif isinstance(processor, transformers.MinNewTokensLengthLogitsProcessor):
            least_length = max(least_length, processor.prompt_length_to_skip + processor.min_new_tokens)
    least_tokens = max(least_length - prompt_length, 0)
    return Bans(frozenset(sequences - {()}), frozenset(first_tokens), tuple(words), least_tokens)


def _entries(choices: Any, tokenizer: Any) -> tuple[tuple[Any, ...], Any, bool]:
    """The entries, a key for their content, and whether any is a string."""
    OPTIONS["choices"].require(choices)
    entries = as_entries("choices", choices)
    if (kinds := set(map(type, entries))) - {str, list}:
        entries = tuple(map(plain, entries))
        require_each("choices", entries, lambda entry: isinstance(entry, str | list), "a string or a list of ids")
        kinds = set(map(type, entries))
    has_strings = any(issubclass(kind, str) for kind in kinds)
    if has_strings:
        require_tokenizer(tokenizer, "`choices`")
    content = entries if kinds <= {str} else snapshot(entries)
    return entries, object() if content is None else content, has_strings  # a new object equals no earlier key


class ChoicesLogitsProcessor(Constraint):
    """Lets a row follow its first `prompt_length` tokens with one of `choices` and EOS, and with nothing else.

    Choices are strings, which need `tokenizer`, or lists of token ids. `leading_space` says whether strings get one.
    By default the token before each row's choice decides. Choices that the processors in `bans` rule out are dropped.
    """

    def __init__(
        self,
        choices: str | Collection[str | Sequence[int]],
        prompt_length: int,
        eos_token_id: int | Sequence[int] | torch.Tensor | None = None,
        tokenizer: Any = None,
        leading_space: bool | None = None,
        bans: Iterable[LogitsProcessor] = (),
    ) -> None:
        self._prepare([(choices, leading_space)], prompt_length, eos_token_id, tokenizer, bans)

    def _prepare(
        self, lists: list[tuple[Any, bool | None]], prompt_length: int, eos: Any, tokenizer: Any, bans: Iterable[Any]
    ) -> None:
        """Compiles pairs of a list and its `leading_space` into one trie.

        List n has the branch 2n. Where the token before a choice decides, 2n + 1 is for after one that wants a space.
        """
        NATURAL.require("prompt_length", prompt_length)
        entries, contents, has_strings = zip(*(_entries(choices, tokenizer) for choices, _ in lists), strict=True)
        eos_ids = eos_ids_of(eos, tokenizer, "`choices`")
        ruled_out = _bans_of(bans, prompt_length)
        wanted = [space for _, space in lists]
        if not any(has_strings) or adds_own_space(tokenizer):
            wanted = [False] * len(lists)
        elif not prompt_length:  # there is no token to decide
            wanted = [True if space is None else space for space in wanted]
        self._is_mixed = None in wanted
        spaces = {
            2 * number + side: bool(side if space is None else space)
            for number, space in enumerate(wanted)
            for side in range(1 + self._is_mixed)
        }

        def compile_() -> tuple[dict[torch.device, ChoiceTrie], list[int]]:
            branches = {}
            longest = [0] * len(lists)
            for branch, space in spaces.items():
                number = branch // 2
                tokens, lengths = choice_tokens(entries[number], tokenizer, space, eos_ids, ruled_out)
                branches[branch] = tokens, lengths
                longest[number] = max(longest[number], int(lengths.max()))
            return {_HOST: ChoiceTrie.build(branches)}, longest

        vocabulary = fingerprint(tokenizer) if any(has_strings) else None
        key = contents, vocabulary, tuple(spaces.items()), eos_ids, ruled_out
        self._tries, self.longest_of = CHOICE_TRIES.get(key, compile_)
        self.prompt_length, self.eos_ids, self._tokenizer = prompt_length, eos_ids, tokenizer
        self.longest = max(self.longest_of)
        self._on_device: dict[torch.device, tuple[torch.Tensor, torch.Tensor | None]] = {}

    def _tables(self, device: torch.device) -> tuple[ChoiceTrie, torch.Tensor, torch.Tensor | None]:
        """The trie, the EOS ids, and for each token whether a space follows it."""

        def space_table() -> torch.Tensor:
            token_text = TokenText(self._tokenizer)
            tokens = range(len(token_text.of_all_tokens()) + 1)  # the last stands for all unknown ones
            return torch.tensor([wants_space_after(token_text, token) for token in tokens], device="cpu").to(device)

        if device not in self._on_device:
            if device not in self._tries:
                self._tries[device] = self._tries[_HOST].to(device)
            spaces = SPACE_TABLES.get((fingerprint(self._tokenizer), device), space_table) if self._is_mixed else None
            self._on_device[device] = torch.tensor(self.eos_ids, device="cpu").to(device), spaces
        return self._tries[device], *self._on_device[device]

    def _branches(self, input_ids: torch.Tensor, starts: torch.Tensor | None) -> torch.Tensor:
        """[rows, 1] each row's branch of the trie."""
        branches = input_ids.new_zeros(len(input_ids), 1) if self.numbers is None else 2 * self.numbers
        _, _, space_table = self._tables(input_ids.device)
        if space_table is None:
            return branches
        if starts is None:
            last = input_ids[:, self.prompt_length - 1 : self.prompt_length]
        else:
            last = input_ids.gather(1, starts.clamp(max=input_ids.shape[1]) - 1)
        return branches + space_table[last.clamp(-1, len(space_table) - 1)]

    def has_left(self, input_ids: torch.Tensor) -> torch.Tensor:
        trie, _, _ = self._tables(input_ids.device)
        branches = self._branches(input_ids, None)
        is_nowhere = trie.find(branches, input_ids[:, self.prompt_length :]) == NOWHERE
        return is_nowhere & (branches >= 0)

    def constrain(self, input_ids: torch.Tensor, scores: torch.Tensor, starts: torch.Tensor | None) -> torch.Tensor:
        start, length = self.prompt_length, input_ids.shape[1]
        trie, eos_ids, _ = self._tables(scores.device)
        if (largest := max(trie.largest_token, *self.eos_ids)) >= scores.shape[1]:
            raise ValueError(
                f"The model vocabulary size is {scores.shape[1]}, but `choices` needs the token {largest}."
            )
        branches = self._branches(input_ids, starts)
        if starts is None:
            nodes, depths = trie.find(branches, input_ids[:, start:]), [length - start]
        else:
            nodes, depths = trie.find_from(branches, input_ids, starts), list(range(trie.longest + 1))
        result = _continued(scores, trie, nodes, depths, eos_ids)
        if self.numbers is not None:
            result = torch.where(self.numbers < 0, scores, result)
        return result if starts is None else torch.where(starts > length, scores, result)


class RowChoices(ChoicesLogitsProcessor):
    """Several lists, each with its `leading_space`. `numbers` [rows, 1] picks each row's, or is -1 for none."""

    def __init__(
        self,
        lists: list[tuple[Any, bool | None]],
        numbers: torch.Tensor,
        prompt_length: int,
        eos_token_id: Any,
        tokenizer: Any,
        bans: Iterable[LogitsProcessor] = (),
    ) -> None:
        self._prepare(lists, prompt_length, eos_token_id, tokenizer, bans)
        self.numbers = numbers


def _continued(
    scores: torch.Tensor, trie: ChoiceTrie, nodes: torch.Tensor, depths: list[int], eos_ids: torch.Tensor
) -> torch.Tensor:
    """`scores` with only what may follow each row's node, which is at one of `depths`."""
    starts, counts = trie.starts[nodes], trie.counts[nodes]
    # One EOS stands for all, or beams would find a choice once for each.
    best_eos, place = scores[:, eos_ids].max(1, keepdim=True)
    eos = eos_ids[place]
    if is_host(scores.device):
        result = _kept(scores, trie.next_tokens, starts[:, 0].numpy(), counts[:, 0].numpy())
    else:
        offsets = torch.arange(max(trie.widths[min(depth, trie.longest)] for depth in depths), device=scores.device)
        is_real = offsets < counts
        tokens = torch.where(is_real, trie.next_tokens[(starts + offsets) * is_real], eos)
        result = torch.full_like(scores, -torch.inf).scatter_(1, tokens, scores.gather(1, tokens))

    # EOS gets all the probability that goes on to no longer choice. So it costs nothing where nothing else can come.
    closing = torch.full_like(best_eos, -torch.inf)
    if not trie.forks.isdisjoint(depths):
        goes_on = result.scatter_(1, eos, closing) > -torch.inf
        rest = scores.masked_fill(goes_on, -torch.inf).logsumexp(1, keepdim=True)
        closing = torch.where(trie.is_end[nodes] & (best_eos > -torch.inf), rest, closing)
    return result.scatter_(1, eos, closing.masked_fill(counts == 0, 0))


def _kept(scores: torch.Tensor, tokens: torch.Tensor, starts: np.ndarray, counts: np.ndarray) -> torch.Tensor:
    """`scores` at each row's span of `tokens`, and -inf elsewhere."""
    if counts[0] * 16 > scores.shape[1] and (starts == starts[0]).all() and (counts == counts[0]).all():
        ceiling = torch.full_like(scores[0], -torch.inf)  # at the first step, all rows share one wide span
        return scores.minimum(ceiling.index_fill_(0, tokens[starts[0] : starts[0] + counts[0]], torch.inf))
    rows = torch.from_numpy(np.repeat(np.arange(len(counts)), counts))
    columns = tokens[torch.from_numpy(expand(starts, counts))]
    return torch.full_like(scores, -torch.inf).index_put_((rows, columns), scores[rows, columns])
