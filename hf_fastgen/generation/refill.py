"""`Refill`: a pipeline's next prompts begin while its earlier ones go on, and all of them share the passes.

Each batch is a `generate` call. The newest one also steps the loops of the earlier ones. As soon as there is room for
more prompts it returns, and leaves its own loop to the next.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

import torch

from hf_fastgen.engine.loop import SamplingLoop
from hf_fastgen.planning.call import Call
from hf_fastgen.runner.forward import Forward
from hf_fastgen.utils import compat


@dataclass
class Refill:
    has_room: Callable[[int, int], bool]  # for a waiting prompt, beside so many rows and tokens
    is_rowwise: bool
    loops: list[SamplingLoop] = field(default_factory=list)  # that have not finished. Each leaves a record when it does

    @property
    def load(self) -> tuple[int, int]:
        """The rows that are fed, and the tokens that they may come to have."""
        rows = [len(loop.batch.rows) for loop in self.loops]
        lengths = [loop.job.input_ids.shape[1] + max(loop.job.limits) for loop in self.loops]
        return sum(rows), sum(count * length for count, length in zip(rows, lengths, strict=True))

    def run(self, call: Call, own: SamplingLoop, forward: Forward) -> None:
        own.step()  # its prompts
        if not own.job.runner.can_join:
            own.run()
            return
        self.loops.append(own)
        with compat.decoding_context(call.model):
            while self._drop_finished() and not self.has_room(*self.load):
                self._step(forward)
                call.stock_tokens += sum(loop.batch.size for loop in self.loops if loop is not own)

    def _drop_finished(self) -> bool:
        """Whether any loop is left."""
        for loop in list(self.loops):
            if loop.is_finished:
                loop.finish()
                self.loops.remove(loop)
            else:
                loop.drop_rows()
        return bool(self.loops)

    def _step(self, forward: Forward) -> None:
        by_loop = [loop.job.runner.next_passes(loop.batch) for loop in self.loops]
        passes = [inputs for own in by_loop for inputs in own]
        steps_left = max(loop.job.runner.steps_left for loop in self.loops)
        results = iter((forward.decode_each if self.is_rowwise else forward.decode_joined)(passes, steps_left))
        outcomes = [
            loop.advance(loop.job.runner.logits_of(loop.batch, list(islice(results, len(own)))))
            for loop, own in zip(self.loops, by_loop, strict=True)
        ]
        read = torch.cat(outcomes, 1).cpu().split([loop.batch.size for loop in self.loops], 1)  # in one transfer
        for loop, outcome in zip(self.loops, read, strict=True):
            loop.deliver(outcome.tolist())
