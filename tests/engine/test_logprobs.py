import pytest
import torch

from hf_fastgen import PrefixCache
from hf_fastgen.planning import splitting as prefill
from tests.support.cases import pairwise
from tests.support.compare import EOS_IDS, EVERYTHING, assert_close, fast, skip_if_it_has_its_own_cache
from tests.support.models import inputs_for, left_padded, random_ids, tiny_model
from tests.support.spies import fed_to, tokens_fed

RETURNED = dict(return_dict_in_generate=True, max_new_tokens=2, prompt_logprobs=True)


def plain_prompt_logprobs(model, prompts):
    rows = []
    for prompt in prompts:
        logprobs = model(torch.tensor([prompt])).logits[0].log_softmax(1)
        rows.append(
            [0.0] * (max(map(len, prompts)) - len(prompt) + 1) + logprobs[range(len(prompt) - 1), prompt[1:]].tolist()
        )
    return torch.tensor(rows)


@pairwise
@pytest.mark.parametrize("kind", [None, "raw", "processed"])
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_top_logprobs(device, either_path, family, kind):
    model = tiny_model(family, device)
    options = dict(
        inputs_for(model, (7, 4, 6, 3)), do_sample=True, temperature=0.7, top_k=9, seed=0, eos_token_id=EOS_IDS
    )
    options.update(max_new_tokens=12, stopping_criteria=[lambda ids, scores: torch.arange(4, device=device) == 1])
    whole = fast(model, **options, **EVERYTHING)
    output = fast(model, **options, return_dict_in_generate=True, top_logprobs=3, output_logprobs=kind)
    logprobs = torch.stack(whole.scores if kind == "processed" else whole.logits, 1).log_softmax(2)
    is_live = (torch.arange(logprobs.shape[1], device=device) < whole.generated_lengths[:, None])[:, :, None]
    assert torch.equal(output.sequences, whole.sequences) and output.scores is None and not is_live.all()
    assert_close(output.top_logprobs, logprobs.topk(3).values.where(is_live, 0))
    assert torch.equal(output.top_token_ids, logprobs.topk(3).indices * is_live)


@pairwise
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 2},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prefix_cache": PrefixCache("1MB")},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2"])
def test_prompt_logprobs(family, options):
    model, context = tiny_model(family), random_ids(30, 0)
    if options.keys() & {"num_beams", "prefix_cache"}:
        skip_if_it_has_its_own_cache(family)
    prompts = [context + [4, 5], context, [7], context + [6, 7, 8], context + [4, 5]]
    for _ in range(2):
        output = fast(model, **left_padded(prompts), **RETURNED, **options)
        assert_close(output.prompt_logprobs, plain_prompt_logprobs(model, prompts))


def test_endings_share_their_context_and_logits_come_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(prefill, "_MOST_LOGITS", 48 * 32)
    model = tiny_model("llama")
    prompts = [random_ids(200, 0) + [4 + row] * 3 for row in range(4)]
    with tokens_fed(model) as fed, fed_to(model.lm_head, lambda states: states.shape[:2].numel()) as positions:
        output = fast(model, **left_padded(prompts), **RETURNED | {"max_new_tokens": 1})
    assert sum(fed) == 212 and max(positions) == 32
    assert_close(output.prompt_logprobs, plain_prompt_logprobs(model, prompts))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_logprobs": 49, "return_dict_in_generate": True}, "vocabulary has 48"),
        ({"top_logprobs": 0}, "`top_logprobs` has to be"),
        ({"top_logprobs": 2}, "return_dict_in_generate"),
        ({**RETURNED, "inputs_embeds": torch.ones(1, 3, 32)}, "embeddings"),
    ],
)
def test_bad_values(options, message):
    with pytest.raises(ValueError, match=message):
        fast(tiny_model("llama"), **{"max_new_tokens": 2, **options})
