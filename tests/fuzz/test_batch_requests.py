"""Random requests of a batch file get the same bits in any company."""

import random

import pytest
import torch

from tests.batch.helpers import SYSTEM, TEXTS, answers, chat, entries_of, task_of
from tests.support.forcing import early_recordings, small_products

VALUES = {
    "max_tokens": [1, 5, 14],
    "temperature": [0, 0, 0.6, 1.7],
    "top_p": [0.4, 0.95],
    "top_k": [1, 7],
    "stop": ["a", ["e", "the"]],
    "seed": [-1, 3],
    "n": [2],
    "presence_penalty": [-1, 1.5],
    "frequency_penalty": [-1, 1.5],
    "repetition_penalty": [1.4],
    "logit_bias": [{"1": 4}, {"70": 3, "71": -100}],
    "response_format": [{"type": "json_object"}],
}


def random_body(pick):
    parameters = {name: pick.choice(values) for name, values in VALUES.items() if pick.random() < 0.3}
    if pick.random() < 0.3:
        return {"prompt": pick.choice(TEXTS), "logprobs": 0, **parameters}
    return chat(pick.choice(TEXTS), pick.choice([None, SYSTEM, SYSTEM + "Or more."]), logprobs=True, **parameters)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_no_answer_depends_on_its_company(seed):
    pick, task = random.Random(seed), task_of([torch.bfloat16, torch.float16][seed % 2])
    bodies = [random_body(pick) for _ in range(24)]
    entries = pick.sample(entries_of(bodies), len(bodies))
    with small_products(), early_recordings():
        together = answers(task, bodies)
        apart = [result for part in (entries[:1], entries[1:4], entries[4:12]) for result in task(part)]
    assert all(result.body for result in together) and len(apart) == 12
    assert apart == [together[result.position] for result in apart]
