"""Makes tiny calls take the paths that pay only on larger ones."""

import contextlib
import random
from unittest import mock

import torch

from hf_fastgen.engine.drafts.ngrams import NgramIndex
from hf_fastgen.engine.drafts.proposer import Draft
from hf_fastgen.engine.drafts.verifier import Verifier
from hf_fastgen.planning import splitting as prefill
from hf_fastgen.runtime.kernels import checks, matmul, onednn, vendor
from hf_fastgen.runtime.replay import replayer
from hf_fastgen.utils.bounded_cache import BoundedCache


@contextlib.contextmanager
def cheap_passes():
    """Any padding and any common prefix are worth a pass."""
    with mock.patch.multiple(prefill, pass_cost=lambda _: 1, score_cost=lambda _: 0):
        yield


def early_recordings():
    """Each step is recorded the first time that its shape comes."""
    return mock.patch.object(replayer, "is_due", lambda *_: True)


@contextlib.contextmanager
def small_products():
    """Our product and AMD's rule, for weights of any size."""
    any_size = mock.patch.object(matmul, "SMALLEST_WEIGHT", 1)
    with any_size, mock.patch.multiple(onednn, cpu_make=lambda: "AMD", _has_one_avx2_core=bool, SMALLEST_WEIGHT=1):
        yield


@contextlib.contextmanager
def stacking_vendor():
    """Our product has other bits than torch's, and torch's gives each of several rows its own, on any CPU."""
    multiply = vendor._multiply

    def row_by_row(rows, matrix, bias):
        return torch.cat([multiply(row.clone(), matrix, bias) for row in rows.split(1)])

    with (
        mock.patch.object(checks, "torchs_order", lambda *_: None),
        mock.patch.multiple(vendor, _multiply=row_by_row, _verdicts=BoundedCache(64)),
    ):
        yield


@contextlib.contextmanager
def guesses(sequences, share_right, width=4):
    """Drafts of one width, which know the answer `sequences` and are right so often."""
    pick, following = random.Random(0), {}
    for row in sequences.tolist():
        for end in range(1, len(row)):
            following |= {tuple(row[max(end - length, 0) : end]): row[end] for length in (1, 2, 3, 5, 8)}

    def draft(self, context, most):
        text = list(context)
        for _ in range(min(most, width - 1)):
            right = next((following[key] for n in (8, 5, 3, 2, 1) if (key := tuple(text[-n:])) in following), 4)
            text.append(right if pick.random() < share_right else 4 + (right == 4))
        return Draft(text[len(context) :], [1.0] * (len(text) - len(context)))

    def best_width(self, drafts):
        return 1 + max((len(draft.tokens) for draft in drafts), default=0)

    with mock.patch.object(NgramIndex, "draft", draft), mock.patch.object(Verifier, "_best_width", best_width):
        yield
