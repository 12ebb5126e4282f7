import pytest
import torch

from hf_fastgen.planning import plan
from tests.support.cases import pairwise
from tests.support.compare import EVERYTHING, assert_close, cache_layers, fast, paths
from tests.support.models import inputs_for, tiny_model

PREFIXES = [[11, 12, 13, 14], [15], [16, 17], [18]]


@pairwise
@pytest.mark.parametrize("family", ["bart", "t5"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("has_start", [True, False])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 7, "min_new_tokens": 2, "repetition_penalty": 1.5, "no_repeat_ngram_size": 1},
        {"max_length": 10, "min_length": 4, "forced_eos_token_id": 1, "encoder_no_repeat_ngram_size": 1},
    ],
    ids=["new tokens", "length"],
)
def test_each_row_gets_what_it_gets_alone(device, family, side, has_start, beams, options):
    model = tiny_model(family, device)
    inputs = inputs_for(model, (5, 3, 6, 4))
    prefixes = [
        torch.tensor([model.config.decoder_start_token_id] * has_start + ids, device=device) for ids in PREFIXES
    ]
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
        for rows in (prefixes, [torch.ones_like(prefix) for prefix in prefixes])
    )
    options = {**options, **EVERYTHING, "num_beams": beams, "eos_token_id": [1, 5, 6]}
    batch = {**inputs, "decoder_input_ids": ids, "decoder_attention_mask": mask}
    output = fast(model, **batch, **options)
    assert plan.PREFIXES in paths(model, **batch, **options).fast
    start = output.sequences.shape[1] - int(output.generated_lengths.max())
    assert torch.equal(output.sequences[:, start - ids.shape[1] : start], ids)
    assert cache_layers(output)[0].keys.shape[::2] == (4 * beams, start + len(output.scores) - 1)
    for row, prefix in enumerate(prefixes):
        alone = model.generate(
            **{key: value[row, None] for key, value in inputs.items()}, decoder_input_ids=prefix[None], **options
        )
        generated = output.sequences[row, start : start + output.generated_lengths[row]]
        assert torch.equal(generated, alone.sequences[0, len(PREFIXES[row]) + 1 :])
        if beams > 1:
            assert_close(output.sequences_scores[row], alone.sequences_scores[0])
