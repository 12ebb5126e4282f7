import pytest
import torch

from tests.support.compare import EOS_IDS, EVERYTHING, assert_close, fast
from tests.support.models import inputs_for, tiny_model
from tests.support.scripted import scripted
from tests.support.tokenizers import FAMILIES, tokenizer_of


def test_texts_reasons_and_lengths(device):
    tokenizer = tokenizer_of("byte_level")
    model, options = scripted(tokenizer, "Q:", ["xy", "x🙂y stopped", "xxxxxxxxxxxxxx", "yzzz"], device)
    z = tokenizer.convert_tokens_to_ids("z")
    options.update(stop_strings=["top", "y sto"], max_new_tokens=12, stopping_criteria=[lambda ids, _: ids[:, -1] == z])
    output = fast(model, **options)
    assert output.texts == ["xy", "x🙂", "x" * 12, "yz"]
    assert output.finish_reasons == ["eos", "stop_string", "length", "criteria"]
    assert output.generated_lengths.tolist() == [3, 7, 12, 2]
    assert output.logprobs is None and "texts" not in output


def test_running_out_of_time():
    model, options = scripted(tokenizer_of("byte_level"), "Q:", ["", "xxx"])
    assert fast(model, **options, max_time=1e-9).finish_reasons == ["eos", "time"]


@pytest.mark.parametrize(("scope", "text"), [("all", ""), ("generated", "yzz")])
def test_stop_scope(device, either_path, scope, text):
    model, options = scripted(tokenizer_of("byte_level"), "zx", ["yzzxyz"], device)
    output = fast(model, **options, stop_strings="xy", stop_scope=scope)
    assert (output.texts, output.finish_reasons) == ([text], ["stop_string"])


@pytest.mark.parametrize("family", FAMILIES)
def test_texts_are_what_the_tokenizer_decodes(family):
    tokenizer = tokenizer_of(family)
    texts = ["the cat stopping, café 世界", "<mask> the <pad>dog", [len(tokenizer) + 1, *tokenizer.encode("the end")]]
    model, options = scripted(tokenizer, "the", texts)
    output = fast(model, **options)
    wholes = tokenizer.batch_decode(output.sequences, skip_special_tokens=True)
    assert ["the" + text for text in output.texts] == wholes


def test_texts_need_a_tokenizer_but_reasons_do_not():
    model = tiny_model("gpt2")
    output = fast(model, **inputs_for(model), max_new_tokens=2, min_new_tokens=2, return_dict_in_generate=True)
    assert output.finish_reasons == ["length"] * 3
    with pytest.raises(ValueError, match="tokenizer="):
        _ = output.texts


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_k": 9}, {"num_beams": 3, "num_return_sequences": 2}], ids=str
)
@pytest.mark.parametrize(("kind", "key"), [("raw", "logits"), ("processed", "scores")])
def test_logprobs(device, options, kind, key):
    model = tiny_model("llama", device)
    options = dict(
        inputs_for(model, (5,) * 8), **options, repetition_penalty=2.0, eos_token_id=EOS_IDS, max_new_tokens=9, seed=0
    )
    output = fast(model, **options, **EVERYTHING, output_logprobs=kind)
    normalize = kind == "raw" or "num_beams" not in options
    expected = model.compute_transition_scores(output.sequences, output[key], output.get("beam_indices"), normalize)
    is_live = torch.arange(expected.shape[1], device=device) < output.generated_lengths[:, None]
    assert not is_live.all()
    assert_close(output.logprobs, expected.where(is_live, 0))
    lean = fast(model, **options, return_dict_in_generate=True, output_logprobs=kind)
    assert lean.scores is None and lean.logits is None and torch.equal(lean.logprobs, output.logprobs)
