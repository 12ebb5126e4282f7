"""`Scorer`: runs passes, and collects the log-probabilities of the continuations' tokens."""

from typing import Any

import numpy as np
import torch

from hf_fastgen.planning.call import Call
from hf_fastgen.runtime.runner.inputs import keeps_logits
from hf_fastgen.tasks.scoring.head import split_pass, whole_pass
from hf_fastgen.tasks.scoring.pairs import Pair
from hf_fastgen.tasks.scoring.plan import HEAD, device_of


class Scorer:
    def __init__(self, call: Call, pairs: list[Pair]) -> None:
        self.call, self.device = call, device_of(call.model)
        self.starts = np.cumsum([0, *(len(pair.continuation) for pair in pairs)])
        # For the tokens of all continuations, one after another.
        self.logprobs = np.zeros(self.starts[-1], np.float32)
        self.is_greedy = np.zeros(self.starts[-1], bool)
        config = call.facts.text_config
        self.most_places = max(call.facts.most_logits // call.facts.vocabulary, 1)
        self.splits_head = call.paths[HEAD] is None
        # With this flag, a mixture of experts computes a loss that does not expect a cache.
        self._flags = {"output_router_logits": False} if getattr(config, "output_router_logits", False) else {}
        self._unread: list[tuple[np.ndarray, torch.Tensor]] = []

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def targets(self, pair: Pair, row: int, first: int, last: int, end: int) -> np.ndarray:
        """[4, n] the row, column, id and place in the results of a continuation's tokens from `first` to `last`.

        The last column of the pass predicts its token `end - 1`. Columns count from there, as negative indices.
        """
        tokens = np.arange(first, last)
        places = self.starts[pair.index] + tokens
        return np.stack([np.full_like(tokens, row), tokens - end, pair.continuation[tokens], places])

    def run(self, inputs: dict[str, Any], targets: list[np.ndarray]) -> None:
        """One pass. Its results stay on the device until `read`."""
        rows, columns, tokens, destinations = np.concatenate([np.zeros((4, 0), np.int64), *targets], 1)
        inputs = {**inputs, **self._flags, "return_dict": True}
        if keeps_logits(self.call.model):
            inputs["logits_to_keep"] = -int(columns.min(initial=-1))
        self.call.tally.fed += inputs["decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"].numel()
        # Continuations that begin alike have places in common.
        places, owners = np.unique(np.stack([rows, columns]), axis=1, return_inverse=True)
        owners = owners.ravel()
        logits_at = (split_pass if self.splits_head else whole_pass)(self.call, inputs)
        # Made once, since small tensors that outlive the logits keep the allocator from using their memory again.
        values = torch.empty(2, len(tokens), dtype=torch.float32, device=self.device)
        self._unread.append((destinations, values))
        for start in range(0, max(places.shape[1], 1), self.most_places):
            logits = logits_at(self.upload(places[:, start : start + self.most_places].copy()))
            if len(own := np.flatnonzero((owners >= start) & (owners < start + self.most_places))):
                lines, ids = torch.from_numpy(np.stack([owners[own] - start, tokens[own]])).to(logits.device)
                logprobs = logits.log_softmax(1, dtype=torch.float32)[lines, ids]
                is_greedy = logits.argmax(1)[lines] == ids
                values[:, self.upload(own)] = torch.stack([logprobs, is_greedy.float()]).to(self.device)
            del logits

    def read(self) -> None:
        """In one transfer."""
        destinations, values = zip(*self._unread, strict=True)
        index = np.concatenate(destinations)
        self.logprobs[index], self.is_greedy[index] = torch.cat(values, 1).cpu().numpy()
        self._unread = []
