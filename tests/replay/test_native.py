"""Small ops run in C only where that gives torch's bits."""

from unittest import mock

import pytest
import torch
from torch.nn import functional

from hf_fastgen.runtime.kernels.library import library
from hf_fastgen.runtime.kernels.program import Code
from hf_fastgen.runtime.replay import native
from hf_fastgen.runtime.replay.executable import Executable
from hf_fastgen.runtime.replay.lean import lean
from hf_fastgen.runtime.replay.recorder import Recorder, Step
from hf_fastgen.runtime.replay.tape import is_same
from tests.kernels.helpers import threads
from tests.replay.common import LOGITS
from tests.support.compare import fast
from tests.support.forcing import early_recordings, guesses
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import replays

pytestmark = pytest.mark.skipif(library() is None, reason="the C kernels are missing")
CHAINS = {
    "norm": lambda x: x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6).to(x.dtype),
    "rotation": lambda x: x * 0.3 + torch.cat([-x[..., 64:], x[..., :64]], -1) / x[:1],
    "activation": lambda x: functional.silu(x) * functional.relu(x - 0.1),
    "in place": lambda x: x.clone().add_(x.transpose(0, 1)).mul_(1.7),
}


def executable_of(function, example, lanes):
    step = Step(lambda _: function(example * 1), 0, [example], [()], (), 1, [])
    tape = lean(Recorder([], step).record())
    return Executable(tape, [], lanes), sum(bool(native.lowered(op)) for op in tape.ops)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CHAINS)
def test_each_lane_has_torchs_bits(name, dtype):
    inputs = list((torch.randn(5, 3, 3, 128) * 10.0 ** torch.randint(-9, 4, (5, 3, 3, 1))).to(dtype))
    inputs[1][0, 0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, torch.finfo(dtype).tiny / 4])
    executable, in_c = executable_of(CHAINS[name], inputs[0], lanes=8)
    results = executable.run(executable.bind([], 5), [[0, one] for one in inputs])
    assert in_c >= 3 and all(map(is_same, results, map(CHAINS[name], inputs)))


def test_an_op_with_other_bits_stays_torchs():
    native._checked_choice.cache_clear()
    x = torch.randn(2, 64)
    with mock.patch.dict(native._BINARY, mul=Code.ADD):
        executable, in_c = executable_of(lambda x: x * x, x, lanes=1)
    native._checked_choice.cache_clear()
    assert not in_c and torch.equal(executable.run(executable.bind([], 1), [[0, x]])[0], x * x)


def test_lanes_keep_their_bits_on_several_threads(our_order):
    model = tiny_model("llama", hidden_size=256, intermediate_size=256, head_dim=64).bfloat16()
    options = dict(inputs_for(model, (40,)), max_new_tokens=24, min_new_tokens=24, **LOGITS)
    with threads(3):
        expected = model.generate(**options)
        with early_recordings(), guesses(expected.sequences, 1, width=5), replays() as served:
            output = fast(model, **options)
    assert max(served) == 5 and torch.equal(torch.stack(output.logits), torch.stack(expected.logits))
