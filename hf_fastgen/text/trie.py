"""A trie in flat tensors that finds which of many sequences a row ends with."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from hf_fastgen.utils.device import is_host

# Every index stays below 2**24, above which some integer ops are wrong on mps.
MAX_TOKENS = 16_000_000
_MAX_BUCKETS = 2**22
ROOT, NOWHERE = 1, 0


@dataclass(frozen=True)
class SuffixTrie:
    """Sequences stored last token first.

    A node is the edge that leads to it. Edges are sorted into the buckets of a hash table, so one step compares a
    fixed number of them, however many there are. The hash only says where to look: tokens are always compared.
    """

    parents: torch.Tensor  # [nodes]
    tokens: torch.Tensor  # [nodes]
    salts: torch.Tensor  # [nodes] added to a token to give the bucket of that edge out of the node
    bucket_starts: torch.Tensor  # [buckets]
    probes: torch.Tensor  # [size of the fullest bucket] 0, 1, 2, ...
    depth: int
    edges: tuple[np.ndarray, np.ndarray]  # the memory of `parents` and `tokens` on the host

    @classmethod
    def build(cls, tokens: np.ndarray, ends: np.ndarray, lengths: np.ndarray) -> tuple["SuffixTrie", np.ndarray]:
        """Store each `tokens[end - length : end]`. Also returns the node at which each one ends."""
        span = int(tokens.max(initial=0)) + 1
        nodes = np.full(len(ends), ROOT)
        active = np.flatnonzero(lengths > 0)
        levels = [np.zeros(2, np.int64)]  # the edges at each depth. NOWHERE and ROOT take the first two nodes
        count = 2
        while len(active):
            depth = len(levels)
            edges, edge_of = np.unique(nodes[active] * span + tokens[ends[active] - depth], return_inverse=True)
            nodes[active] = count + edge_of
            count += len(edges)
            levels.append(edges)
            active = active[lengths[active] > depth]
        edge_parents, edge_tokens = np.divmod(np.concatenate(levels)[2:], span)

        bucket_count = min(2 * count, _MAX_BUCKETS)
        salts = np.random.default_rng(0).integers(bucket_count, size=count)
        buckets = (salts[edge_parents] + edge_tokens) % bucket_count
        order = np.argsort(buckets, kind="stable")
        sizes = np.bincount(buckets, minlength=bucket_count)
        width = max(int(sizes.max()), 1)
        renumbered = np.arange(count)
        renumbered[2 + order] = np.arange(2, count)

        def column(values: np.ndarray, first: np.ndarray) -> np.ndarray:
            # The filler lets the last bucket be probed to the full width. Its parent of -1 matches no node.
            return np.concatenate([first, values[order], np.full(width, -1)])

        no_edge = np.full(2, -1)
        parents, last_tokens = column(renumbered[edge_parents], no_edge), column(edge_tokens, no_edge)
        trie = cls(
            parents=torch.from_numpy(parents),
            tokens=torch.from_numpy(last_tokens),
            salts=torch.from_numpy(column(salts[2:], salts[:2])),
            edges=(parents, last_tokens),
            bucket_starts=torch.from_numpy(2 + np.cumsum(sizes) - sizes),
            probes=torch.from_numpy(np.arange(width)),
            depth=len(levels) - 1,
        )
        return trie, renumbered[nodes]

    def __len__(self) -> int:
        return len(self.parents)

    def to(self, device: torch.device) -> "SuffixTrie":
        moved = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]

    def walk(self, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        """For the last 1, 2, ... tokens of `rows`, yield the node [rows, 1] that they reach, or NOWHERE."""
        nodes = torch.full((len(rows), 1), ROOT, device=rows.device)
        for depth in range(1, min(self.depth, rows.shape[1]) + 1):
            token = rows[:, -depth, None]
            edges = self.bucket_starts[(self.salts[nodes] + token) % len(self.bucket_starts)] + self.probes
            taken = (self.parents[edges] == nodes) & (self.tokens[edges] == token)
            nodes = (edges * taken).amax(1, keepdim=True)
            if is_host(rows.device) and not nodes.any():
                return
            yield nodes
