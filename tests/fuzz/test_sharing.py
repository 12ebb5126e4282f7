import pytest

from tests.fuzz.cases import VOCABULARY, case
from tests.fuzz.sharing import compare_shared


@pytest.mark.slow
def test_calls_that_run_together_equal_their_lone_runs():
    configs = {seed: case(seed)[0].config for seed in range(24)}
    seeds = [seed for seed, one in configs.items() if one.vocab_size == VOCABULARY and not one.is_encoder_decoder]
    assert sum(map(compare_shared, seeds)) >= 2
