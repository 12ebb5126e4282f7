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
        self.call = call
        self.device = device_of(call.model)
        # The results are flat: the tokens of all continuations lie one after another, each from its entry in `starts`.
        self.starts = np.cumsum([0, *(len(pair.continuation) for pair in pairs)])
        self.logprobs = np.zeros(self.starts[-1], np.float32)
        self.is_greedy = np.zeros(self.starts[-1], bool)
        self.most_logit_rows = max(call.facts.most_logits // call.facts.vocabulary, 1)  # that are held at one time
        self.splits_head = call.paths[HEAD] is None
        # With this flag, a mixture of experts computes a loss that does not expect a cache.
        has_router_logits = getattr(call.facts.text_config, "output_router_logits", False)
        self._flags = {"output_router_logits": False} if has_router_logits else {}
        self._unread: list[tuple[np.ndarray, torch.Tensor]] = []

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def targets(self, pair: Pair, row: int, first: int, last: int, end: int) -> np.ndarray:
        """Says where a pass predicts `pair.continuation[first:last]`, if its last column predicts token `end - 1`.

        The result is [4, tokens]: each token's row, its column as a negative index, its id and its index in `logprobs`.
        """
        offsets = np.arange(first, last)
        destinations = self.starts[pair.index] + offsets
        return np.stack([np.full_like(offsets, row), offsets - end, pair.continuation[offsets], destinations])

    def run(self, inputs: dict[str, Any], targets: list[np.ndarray]) -> None:
        """Runs one pass. Its results stay on the device until `read`."""
        rows, columns, tokens, destinations = np.concatenate([np.zeros((4, 0), np.int64), *targets], 1)
        inputs = {**inputs, **self._flags, "return_dict": True}
        if keeps_logits(self.call.model):
            inputs["logits_to_keep"] = -int(columns.min(initial=-1))
        self.call.tally.fed += inputs["decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"].numel()
        # Continuations that begin alike are predicted at the same positions, whose logits are computed once.
        positions, position_of = np.unique(np.stack([rows, columns]), axis=1, return_inverse=True)
        position_of = position_of.ravel()  # for each token, an index into `positions`
        logits_at = (split_pass if self.splits_head else whole_pass)(self.call, inputs)
        # This is made once, since small tensors that outlive the logits keep the allocator from reusing their memory.
        values = torch.empty(2, len(tokens), dtype=torch.float32, device=self.device)
        self._unread.append((destinations, values))
        for start in range(0, max(positions.shape[1], 1), self.most_logit_rows):
            stop = start + self.most_logit_rows
            logits = logits_at(self.upload(positions[:, start:stop].copy()))
            served = np.flatnonzero((position_of >= start) & (position_of < stop))
            if len(served):
                index = np.stack([position_of[served] - start, tokens[served]])
                logit_rows, ids = torch.from_numpy(index).to(logits.device)
                logprobs = logits.log_softmax(1, dtype=torch.float32)[logit_rows, ids]
                is_greedy = logits.argmax(1)[logit_rows] == ids
                values[:, self.upload(served)] = torch.stack([logprobs, is_greedy.float()]).to(self.device)
            del logits

    def read(self) -> None:
        """Copies the results of the passes so far to the host, in one transfer."""
        destinations, values = zip(*self._unread, strict=True)
        index = np.concatenate(destinations)
        self.logprobs[index], self.is_greedy[index] = torch.cat(values, 1).cpu().numpy()
        self._unread = []
