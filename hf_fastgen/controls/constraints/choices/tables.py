"""Token sequences as a trie that says how a row may go on."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.functional import pad

from hf_fastgen.text.ragged import expand
from hf_fastgen.text.trie import NOWHERE, ROOT, SuffixTrie


@dataclass(frozen=True)
class HostEdges:
    """The edges out of each node, sorted by token, for code that follows one row on the host."""

    starts: np.ndarray  # [nodes]
    counts: np.ndarray  # [nodes]
    tokens: np.ndarray  # [edges]
    children: np.ndarray  # [edges]

    def tokens_after(self, node: int) -> np.ndarray:
        return self.tokens[self.starts[node] : self.starts[node] + self.counts[node]]

    def child(self, node: int, token: int) -> int:
        """The node that the token leads to, or NOWHERE."""
        tokens = self.tokens_after(node)
        place = tokens.searchsorted(token)
        is_there = place < len(tokens) and tokens[place] == token
        return int(self.children[self.starts[node] + place]) if is_there else NOWHERE


@dataclass(frozen=True)
class ChoiceTrie:
    """A trie with numbered branches, so that rows may have different choices, or different spellings of them."""

    trie: SuffixTrie  # of the reversed sequences, so it reads them forwards
    starts: torch.Tensor  # [nodes] where the node's next tokens begin
    counts: torch.Tensor  # [nodes]
    next_tokens: torch.Tensor  # [edges]
    is_end: torch.Tensor  # [nodes]
    widths: list[int]  # the largest count after 0, 1, 2, ... tokens
    forks: frozenset[int]  # the lengths at which one sequence ends and another goes on
    largest_token: int
    edges: HostEdges

    @classmethod
    def build(cls, branches: dict[int, tuple[np.ndarray, np.ndarray]]) -> "ChoiceTrie":
        """`branches` maps each branch's number to its sequences' tokens in one array, and their lengths."""
        marked = [np.insert(ids, np.cumsum(sizes) - sizes, branch) for branch, (ids, sizes) in branches.items()]
        lengths = np.concatenate([sizes + 1 for _, sizes in branches.values()])[::-1]
        trie, ends = SuffixTrie.build(np.concatenate(marked)[::-1], np.cumsum(lengths), lengths)
        parents, tokens = trie.edges
        edges = np.flatnonzero(parents >= 0)
        children = edges[np.argsort(parents[edges] * (tokens.max() + 1) + tokens[edges])]
        counts = np.bincount(parents[edges], minlength=len(parents))
        starts = np.cumsum(counts) - counts
        is_end = np.bincount(ends, minlength=len(parents)) > 0
        widths, forks = list[int](), set()
        level = np.array([ROOT])
        while len(level := children[expand(starts[level], counts[level])]):
            if counts[level[is_end[level]]].any():
                forks.add(len(widths))
            widths.append(int(counts[level].max()))
        on_host = HostEdges(starts, counts, tokens[children], children)
        starts_, counts_, next_tokens, is_end_ = map(torch.from_numpy, (starts, counts, on_host.tokens, is_end))
        largest = max(int(ids.max()) for ids, _ in branches.values())
        return cls(trie, starts_, counts_, next_tokens, is_end_, widths, frozenset(forks), largest, on_host)

    @property
    def longest(self) -> int:
        return len(self.widths) - 1

    def to(self, device: torch.device) -> "ChoiceTrie":
        moved = {
            name: value.to(device) for name, value in vars(self).items() if isinstance(value, torch.Tensor | SuffixTrie)
        }
        return replace(self, **moved)  # type: ignore[arg-type]

    def find(self, branches: torch.Tensor, generated: torch.Tensor) -> torch.Tensor:
        """[rows, 1] the node of each row's tokens, or NOWHERE."""
        path = torch.cat([branches, generated], 1)
        nodes = list(self.trie.walk(path.flip(1))) if generated.shape[1] <= self.longest else []
        return nodes[-1] if len(nodes) == path.shape[1] else torch.full_like(branches, NOWHERE)

    def find_from(self, branches: torch.Tensor, input_ids: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        """As `find`, for each row's tokens from `starts` [rows, 1] on."""
        length = input_ids.shape[1]
        places = (starts + torch.arange(self.longest, device=starts.device)).clamp(max=length)
        path = torch.cat([branches, pad(input_ids, (0, 1)).gather(1, places)], 1)
        nodes = torch.cat([*self.trie.walk(path.flip(1)), torch.full_like(branches, NOWHERE)], 1)
        return nodes.gather(1, (length - starts).clamp(0, nodes.shape[1] - 1))
