"""`Plan`: every decision about a call, and its reason. The engine runs it, and `explain` prints it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from hf_fastgen.runtime.runner.feeding import Feeding
from hf_fastgen.utils.reason import Reason

# The paths, by the names that `explain` shows. Those that an option switches have that option's name.
LOOP = "decoding loop"
DROPPING = "finished rows leave the batch"
PROMPT_ONCE = "each prompt computed once"
PREFIX_ONCE = "each prefix computed once"
UNPADDED = "no padding is fed"
SHARED_CACHE = "shared cache"
NARROWING = "sampling on the top-k alone"
PREFIXES = "padded decoder prefixes"
ROUNDING = "other rounding than stock's"
MATMUL = "fast_matmul"
ATTENTION = "our own attention"
STACKING = "torch's product on several rows"
DRAFTS = "speculate"
PREFIX_CACHE = "prefix_cache"
REPLAY = "replay"
GRAPHS = "CUDA graphs"
SHARED_PASSES = "share_passes"

ONE_INPUT = Reason("there is one input", is_moot=True)
LITTLE_PADDING = Reason("there is too little of it to be worth a pass", is_moot=True)
NO_PREFIX = Reason("no common prefix is worth a pass", is_moot=True)
HAS_ENCODER = Reason("the decoder's keys and values depend on the encoder's input", is_moot=True)
NO_IDS = Reason("the prompts are not token ids", "Pass `input_ids`, if the prompts have them.")

# In "lanes" each job's step runs as it would alone, and our product takes them together. "rows" make one batch.
Sharing = Literal["lanes", "rows"]


@dataclass(frozen=True)
class Plan:
    paths: Mapping[str, Reason | None]  # why each is closed, or None where it is taken
    feeding: Feeding
    is_rowwise: bool  # each token has a step of its own, to keep its bits, and these run in lanes
    joining: Sharing | None  # how it shares passes with the other jobs of its scheduler
    sharing: Sharing | None  # and with those of other threads
    has_callbacks: bool  # code of the caller's runs between the steps
    may_overrun: bool  # the model may run one step past the end, as it does in stock or where nobody can tell

    def takes(self, path: str) -> bool:
        return path in self.paths and self.paths[path] is None
