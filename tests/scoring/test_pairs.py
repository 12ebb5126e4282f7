"""What `score` takes, and its errors."""

import numpy as np
import pytest
import torch
from tokenizers import AddedToken, processors
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer, BertConfig

from hf_fastgen import explain, score
from tests.fuzz.scoring import assert_right
from tests.support.models import tiny_model
from tests.support.spies import tokens_fed
from tests.support.tokenizers import FAMILIES, tokenizer_of

TEMPLATE = (
    "{% for m in messages %}<mask>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<mask>assistant\n{% endif %}"
)
CHAT = [{"role": "user", "content": "the cat sat"}]


@pytest.fixture(scope="module")
def model():
    return tiny_model("gpt2", vocab_size=320, n_positions=48)


def with_bos(family="byte_level"):
    """`<mask>` is its BOS."""
    tokenizer = tokenizer_of(family)
    tokenizer.bos_token, tokenizer.chat_template = "<mask>", TEMPLATE
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<mask> $A", None, [("<mask>", 3)])
    return tokenizer


def test_texts_ids_and_mixes_of_them_agree(model):
    tokenizer = with_bos()
    context, ending = tokenizer.encode("the cat"), tokenizer.encode(" sat on", add_special_tokens=False)
    contexts = ["the cat", "the cat ", "<mask>the cat", "the cat", context, np.array(context), torch.tensor(context)]
    endings = [" sat on", "sat on", " sat on", ending, " sat on", tuple(ending), torch.tensor(ending)]
    assert_right(score(model, contexts, endings, tokenizer), model, [context] * 7, [ending] * 7)
    scores = score(model, torch.tensor([context] * 2), (ids for ids in [ending] * 2))
    assert_right(scores, model, [context] * 2, [ending] * 2)


def test_an_empty_context_stands_for_bos_or_eos(model):
    for tokenizer, start in (with_bos(), 3), (tokenizer_of("byte_level"), 1):
        ending, first = tokenizer.encode(" the end", add_special_tokens=False), tokenizer.decode([start])
        scores = score(model, ["", " ", [], ""], [" the end", "the end", ending, f"{first} the end"], tokenizer)
        assert_right(scores, model, [[start]] * 4, [ending] * 4)
    assert_right(score(model, [[]], [[7, 8]]), model, [[model.config.bos_token_id]], [[7, 8]])


@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
def test_a_chat_has_the_tokens_of_its_template_and_only_the_reply_is_scored(model, family):
    tokenizer, begun = with_bos(family), [*CHAT, {"role": "assistant", "content": "on the"}]
    prompt = "<mask>user\nthe cat sat</s><mask>assistant\n"
    texts = [prompt, prompt + "on the", prompt + "on the mat"]
    first, second, whole = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
    scores = score(model, [CHAT, begun], ["on the mat", " mat"], tokenizer)
    assert_right(scores, model, [first, second], [whole[len(first) :], whole[len(second) :]])


def with_special_tokens(family, template):
    tokenizer = with_bos(family)
    special = [("<mask>", 3), ("</s>", 1)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(template, None, special)
    return tokenizer


@pytest.mark.parametrize("template", ["$A", "<mask> $A", "$A </s>", "<mask> $A </s>"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_whole_continuation_is_scored_after_the_contexts_own_tokens(model, family, template):
    tokenizer = with_special_tokens(family, template)
    context = [3] * ("<mask>" in template) + tokenizer.encode("the cat stop", add_special_tokens=False)
    endings = ["ped the dog", "ped", "s", " the dog"]
    for given in "the cat stop", context:
        scores = score(model, [given] * 4, endings, tokenizer)
        texts = [tokenizer.decode(context + ids, skip_special_tokens=True) for ids in scores.token_ids]
        assert [text.strip() for text in texts] == ["the cat stop" + ending for ending in endings]
        assert not {1, 3} & {token for ids in scores.token_ids for token in ids}
        assert_right(scores, model, [context] * 4, scores.token_ids)
    assert_right(score(model, ["the cat stop"], [[7, 8]], tokenizer), model, [context], [[7, 8]])
    assert "pairs share passes" in explain(score, model, ["the cat stop"] * 4, endings, tokenizer).fast


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_goes_on_from_the_middle_of_a_word(model, family):
    tokenizer, begun = with_special_tokens(family, "<mask> $A </s>"), [*CHAT, {"role": "assistant", "content": "stop"}]
    context = tokenizer.encode("<mask>user\nthe cat sat</s><mask>assistant\nstop", add_special_tokens=False)
    scores = score(model, [begun], ["ped the dog"], tokenizer)
    assert tokenizer.decode(context + scores.token_ids[0]) == tokenizer.decode(context) + "ped the dog"
    assert_right(scores, model, [context], scores.token_ids)


def test_a_word_that_cannot_be_continued_has_its_end_scored_too(model):
    tokenizer = tokenizer_of("word_ends")
    scores = score(model, ["the stop"], ["ped"], tokenizer)
    whole, ending = tokenizer.encode("the stopped"), tokenizer.encode("pped")
    assert_right(scores, model, [whole[: -len(ending)]], [ending])


def test_an_unknown_word_swallows_none_of_the_continuation(model):
    tokenizer = tokenizer_of("wordpiece")
    (ids,) = score(model, ["the ☃"], ["ed cat"], tokenizer).token_ids
    assert tokenizer.convert_ids_to_tokens(ids) == ["##ed", "cat"]


def test_a_token_that_ends_with_white_space_stays_in_the_context(model):
    tokenizer = tokenizer_of("byte_level")
    tokenizer.add_tokens([AddedToken(".\n", normalized=False)])
    scores = score(model, ["the end.\n"], ["the cat"], tokenizer)
    assert_right(scores, model, [tokenizer.encode("the end.\n")], [tokenizer.encode("the cat")])


@pytest.mark.parametrize("family", FAMILIES)
def test_an_encoder_keeps_its_eos_and_the_decoder_gets_none(family):
    model, tokenizer = tiny_model("t5", vocab_size=320), with_special_tokens(family, "$A </s>")
    ending = tokenizer.encode("ped the dog", add_special_tokens=False)
    scores = score(model, ["the stop"], ["ped the dog"], tokenizer)
    assert_right(scores, model, [tokenizer.encode("the stop")], [ending])


def test_a_translation_has_the_tokens_of_its_own_language():
    model, tokenizer = tiny_model("t5", vocab_size=320), tokenizer_of("marian")
    tokenizer.spm_target.encode = lambda text, **_: list(text)
    assert score(model, ["the cat"], ["the"], tokenizer).token_ids == [tokenizer.convert_tokens_to_ids(list("the"))]


@pytest.mark.checkpoint
def test_gpt2_scores_the_rest_of_a_word():
    name = "distilbert/distilgpt2"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    endings = ["ball match", "ball", " race"]
    scores = score(model, ["The foot"] * 3, endings, tokenizer)
    assert_right(scores, model, [tokenizer.encode("The foot")] * 3, list(map(tokenizer.encode, endings)))


def test_no_pairs(model):
    scores = score(model, [], [])
    assert scores.logprobs.shape == scores.is_greedy.shape == (0,) and scores.token_logprobs == []


@pytest.mark.parametrize(
    ("context", "continuation", "message"),
    [
        ([5] * 45, [6] * 5, "it has 50 tokens, but the model can score at most 49"),
        ("the", "", "continuation has no tokens"),
        ([5, 320], [6], "context has the token id 320"),
        ([5], [-100], "continuation has the token id -100"),
        (None, "the", "context has to be a text or a list of token ids"),
        ([[5, 6]], [7], "context has to be a text or a list of token ids"),
        ("the", [1.5], "continuation has to be a text or a list of token ids"),
        (CHAT, "the", "chat.template"),
    ],
)
def test_a_bad_pair_is_named_before_any_work(model, context, continuation, message):
    with tokens_fed(model) as fed, pytest.raises((ValueError, TypeError), match=f"pair at position 1: .*{message}"):
        score(model, ["the", context], [" cat", continuation], tokenizer_of("byte_level"))
    assert not fed


def test_all_bad_pairs_are_named_at_once(model):
    with pytest.raises(ValueError, match=r"position 0 \(and 2 more, at 2, 3\)"):
        score(model, [[5] * 60, [5], [5] * 60, [5]], [[6], [6], [6], []])


def test_the_longest_pair_is_scored(model):
    assert_right(score(model, [[5] * 45], [[6] * 4]), model, [[5] * 45], [[6] * 4])


def test_each_side_of_a_sequence_to_sequence_model_has_its_limit():
    model = tiny_model("bart", max_position_embeddings=8)
    assert_right(score(model, [[5] * 8], [[6] * 8]), model, [[5] * 8], [[6] * 8])
    for pair, side in (([[5] * 9], [[6]]), "context"), (([[5]], [[6] * 9]), "continuation"):
        with pytest.raises(ValueError, match=f"position 0: its {side} has 9 tokens"):
            score(model, *pair)


def test_bad_lists(model):
    with pytest.raises(TypeError, match="`contexts` has to be a list"):
        score(model, "ab", ["a", "b"])
    with pytest.raises(ValueError, match="Repeat a context"):
        score(model, [[5]], [[6], [7]])
    with pytest.raises(ValueError, match="needs `tokenizer=`"):
        score(model, ["the"], [" cat"])


def test_other_kinds_of_model_are_refused():
    config = BertConfig(vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    models = AutoModelForMaskedLM.from_config(config), AutoModel.from_config(config), tiny_model("whisper"), "gpt2"
    for model, cause in zip(models, ["sees the tokens", "no head", "input_features", "got a str"], strict=True):
        with pytest.raises((ValueError, TypeError), match=f"needs a causal or sequence-to-sequence.*{cause}"):
            score(model, [[5]], [[6]])
