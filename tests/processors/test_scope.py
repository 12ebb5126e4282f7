from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
)

import hf_fastgen
from hf_fastgen import (
    OccurrencePenaltyLogitsProcessor,
    ScopedNoRepeatNGramLogitsProcessor,
    ScopedRepetitionPenaltyLogitsProcessor,
)
from tests.support.cases import pairwise
from tests.support.compare import EOS_IDS, fast
from tests.support.models import PAD, inputs_for, tiny_model

KINDS = {
    "penalty": (ScopedRepetitionPenaltyLogitsProcessor, RepetitionPenaltyLogitsProcessor, 1.5),
    **{f"{n}-grams": (ScopedNoRepeatNGramLogitsProcessor, NoRepeatNGramLogitsProcessor, n) for n in (1, 2, 3)},
}


@pytest.mark.parametrize("kind", KINDS)
@given(seed=st.integers(0, 999), start=st.integers(0, 6), window=st.none() | st.integers(1, 14), new=st.integers(0, 6))
def test_is_stock_on_the_visible_tokens(kind, seed, start, window, new, either_path, device):
    scoped, stock, value = KINDS[kind]
    torch.manual_seed(seed)
    ids, scores, mask = torch.randint(3, (4, 6 + new)), torch.randn(4, 5), torch.randint(3, (2, 6)).clamp(max=1)
    result = scoped(value, start, window, mask.to(device))(ids.to(device), scores.to(device)).cpu()
    for row in range(4):
        is_real = mask[row // 2].tolist() + [1] * new
        visible = [token for place, token in enumerate(ids[row].tolist()) if is_real[place] and place >= start]
        visible = torch.tensor([visible[-(window or 99) :]], dtype=torch.long)
        assert torch.equal(result[row], stock(value)(visible, scores[None, row])[0] if visible.numel() else scores[row])


@given(seed=st.integers(0, 999), start=st.integers(0, 8), presence=st.floats(-2, 2), frequency=st.floats(-2, 2))
def test_penalties_count_generated_tokens(seed, start, presence, frequency, either_path, device):
    torch.manual_seed(seed)
    ids, scores = torch.randint(5, (3, 8), device=device), torch.randn(3, 7, device=device)
    expected = scores.clone()
    for row in range(3):
        for token, count in Counter(ids[row, start:].tolist()).items():
            expected[row, token] -= presence + frequency * count
    processor = OccurrencePenaltyLogitsProcessor(presence, frequency, prompt_length=start)
    torch.testing.assert_close(processor(ids, scores), expected)


@pairwise
@pytest.mark.parametrize("search", [{}, {"num_beams": 3}, {"fastgen": "processors"}], ids=str)
@pytest.mark.parametrize(
    "option",
    [{"repetition_scope": "all"}, {"repetition_scope": "generated"}, {"repetition_window": 6}, {"presence_penalty": 1}],
    ids=str,
)
def test_a_padded_row_gets_what_it_gets_alone(option, search, either_path, device):
    model = tiny_model("llama", device)
    # The model would like to write the pad token, so a penalty on it shows.
    options = dict(repetition_penalty=3.0, no_repeat_ngram_size=2, max_new_tokens=8, **option, **search)
    model.lm_head.register_forward_hook(lambda module, args, logits: logits + 6 * (torch.arange(48).to(device) == PAD))
    inputs = inputs_for(model, (7, 2, 4, 5))
    with hf_fastgen.install():
        batch = model.generate(**inputs, **options, eos_token_id=EOS_IDS)[:, 7:]
        for row, (ids, mask) in enumerate(zip(*inputs.values(), strict=True)):
            prompt = {"input_ids": ids[None, mask.bool()], "attention_mask": mask[None, mask.bool()]}
            alone = model.generate(**prompt, **options, eos_token_id=EOS_IDS)[0, mask.sum() :]
            assert torch.equal(batch[row, : len(alone)], alone)


def test_the_options_are_the_classes():
    model = tiny_model("llama")
    options = dict(**inputs_for(model), max_new_tokens=12)
    processors = [
        ScopedRepetitionPenaltyLogitsProcessor(2.0, 7, 3),
        OccurrencePenaltyLogitsProcessor(-1.0, 0.5, prompt_length=7),
        ScopedNoRepeatNGramLogitsProcessor(2, 7, 3),
    ]
    controls = dict(repetition_penalty=2.0, no_repeat_ngram_size=2)
    scopes = dict(presence_penalty=-1.0, frequency_penalty=0.5, repetition_scope="generated", repetition_window=3)
    expected = model.generate(**options, logits_processor=processors)
    assert torch.equal(fast(model, **options, **controls, **scopes), expected)
    assert not torch.equal(fast(model, **options, **controls), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repetition_window": 0}, "`repetition_window`.*0"),
        ({"repetition_scope": "prompt"}, "`repetition_scope`.*generated"),
        ({"presence_penalty": 2.5}, "`presence_penalty`.*2.5"),
        ({"repetition_window": 3, "logits_processor": [NoRepeatNGramLogitsProcessor(2)]}, "passed by hand"),
        ({"logits_processor": [ScopedNoRepeatNGramLogitsProcessor(2, 0, 3, torch.ones(2, 7))]}, "has the shape"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    model = tiny_model("gpt2")
    with pytest.raises(ValueError, match=message):
        fast(model, **inputs_for(model), **options, repetition_penalty=1.2, max_new_tokens=2)


@pytest.mark.checkpoint
def test_distilgpt2_may_copy_a_code_from_its_prompt():
    name = "distilbert/distilgpt2"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("Code: ZX-4471-B. Again, code: ZX-4471-B. Again, code:", return_tensors="pt")
    options = dict(
        **inputs, tokenizer=tokenizer, no_repeat_ngram_size=3, max_new_tokens=8, return_dict_in_generate=True
    )
    assert "ZX-4471-B" not in fast(model, **options).texts[0]
    assert "ZX-4471-B" in fast(model, **options, repetition_scope="generated").texts[0]
