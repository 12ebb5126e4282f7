"""Text against `decode`, for each family of tokenizer, and word lists in each form."""

import functools
import re

import datasets
import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import models
from transformers import PreTrainedTokenizerBase

import hf_fastgen
from hf_fastgen import BadWordsLogitsProcessor, FastGenerationConfig, FastStopStringCriteria
from hf_fastgen.engine.beam.merging import TextMerger
from hf_fastgen.text.token_text import fingerprint
from tests.fill_mask.test_pipeline import pipelines
from tests.support.cases import pairwise
from tests.support.compare import fast
from tests.support.models import EOS, PAD, tiny_model
from tests.support.scripted import reciting, scripted
from tests.support.tokenizers import FAMILIES, OTHER_FAMILIES, tokenizer_of

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
each_family = pytest.mark.parametrize("family", FAMILIES + OTHER_FAMILIES)
PIECES = ["the", "cat", "stop", "ped", "ab", "c", "a", "t", "é", "世", "▁", "▁", " ", "<pad>", " the", " cat", "."]
pieces = st.lists(st.sampled_from(PIECES), max_size=5)


@functools.cache
def setting(family):
    tokenizer = tokenizer_of(family)
    return tokenizer, tiny_model("gpt2", vocab_size=len(tokenizer))


def ids_of(tokenizer, texts):
    """Each text is a token if it can be, so that words are also met in pieces that `encode` would not choose."""
    vocabulary = tokenizer.get_vocab()
    texts = [text if text in vocabulary else text.replace("▁", " ") for text in texts]
    return [
        token
        for text in texts
        for token in (
            [vocabulary[text]]
            if text in vocabulary and text != "é"  # which is one byte in some vocabularies
            else tokenizer.encode(text, add_special_tokens=False)
        )
    ]


def decoded(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@each_family
@settings(max_examples=8)
@given(prompt=pieces, continuations=st.lists(pieces, min_size=3, max_size=3))
@example(["the"], [[" cat"], ["▁", "c", "a", "t", "▁"], ["é", "世"]])
@example(["the", "▁", "<pad>"], [["c"], ["▁", " cat"], []])
@example([], [[" cat"], ["▁", "▁", " the"], ["<pad>", "c", "▁", "a"]])
def test_prompt_and_text_read_as_the_whole_does(family, prompt, continuations):
    tokenizer, model = setting(family)
    options = reciting(tokenizer, [PAD, *ids_of(tokenizer, prompt)], [ids_of(tokenizer, c) for c in continuations])
    output, streamed = fast(model, **options), [""] * 3
    for row, piece in hf_fastgen.stream(model, **options):
        streamed[row] += piece
    start = decoded(tokenizer, options["input_ids"][0])
    assert [start + text for text in output.texts] == [decoded(tokenizer, ids) for ids in output.sequences]
    assert streamed == output.texts


@pairwise
@each_family
@settings(max_examples=8)
@given(before=pieces, word=st.sampled_from(["cat", "the cat", "ab", "café", "a t"]), is_whole=st.booleans())
@example(["the", "▁", "c", "a"], "cat", True)
@example(["the", "▁", "c", "a"], "the cat", False)
@example(["c", "a", "f"], "café", True)
def test_bad_words_bans_the_tokens_with_which_decode_shows_a_new_match(family, either_path, before, word, is_whole):
    tokenizer, _ = setting(family)
    ids = ids_of(tokenizer, [".", " ", *before])
    pattern = re.compile(rf"(?=(?<![^\W世界]){word}(?![^\W世界]))" if is_whole else f"(?={word})", re.IGNORECASE)
    processor = BadWordsLogitsProcessor([word], tokenizer, "word" if is_whole else "substring")
    is_banned = processor(torch.tensor([ids]), torch.zeros(1, len(tokenizer)))[0].isinf().tolist()
    old = len(decoded(tokenizer, ids))
    for token in tokenizer.get_vocab().values():
        text = decoded(tokenizer, [*ids, token])
        # One byte too many makes ByteFallback lose all the characters next to it, and ours only that byte.
        if token < len(is_banned) and "\ufffd" not in text:
            assert is_banned[token] == bool(pattern.search(text, max(old + 1 - len(word), 0))), text


@pairwise
@each_family
def test_stop_strings_and_choices_read_as_decode_does(family, either_path):
    tokenizer, model = setting(family)
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    options = reciting(tokenizer, encode("the"), [encode(" cat naïve café end")])
    output = fast(model, **options, stop_strings="ïve caf")
    assert (output.texts, output.finish_reasons) == ([" cat na"], ["stop_string"])
    del options["logits_processor"]
    assert fast(model, **options, choices=["naïve café"]).texts == ["naïve café"]


def test_half_a_character_reads_as_in_byt5s_decode():
    tokenizer, model = setting("byt5")
    options = reciting(tokenizer, [PAD], [tokenizer.encode("a世")[:3]])
    assert fast(model, **options).texts == ["a"]


def test_an_ordinary_token_that_pads_is_still_text():
    tokenizer = tokenizer_of("byte_level")
    tokenizer.pad_token = "!"
    model, options = scripted(tokenizer, "Q", ["a!b"])
    output = fast(model, **options)
    assert ["Q" + output.texts[0]] == [decoded(tokenizer, output.sequences[0])]


@pytest.mark.parametrize(("prompt", "is_same"), [([PAD], True), ([PAD, 9], False)])
def test_beams_that_differ_in_their_first_space_merge_only_at_the_start_of_a_text(prompt, is_same):
    tokenizer, _ = setting("sentencepiece")
    merger = TextMerger(tokenizer, torch.device("cpu"))
    tokens = torch.tensor([tokenizer.convert_tokens_to_ids(["ab", "▁ab"])])
    state = merger.update(merger.initial_state(torch.tensor([[prompt] * 2])), tokens)
    assert merger.equivalent(state)[0, 0, 1] == is_same


@each_family
def test_using_a_tokenizer_keeps_its_fingerprint(family):
    tokenizer, _ = setting(family)
    decoded(tokenizer, tokenizer("the")["input_ids"])
    before = fingerprint(tokenizer)
    decoded(tokenizer, tokenizer(["the cat", "a"], padding=True)["input_ids"][1])
    assert fingerprint(tokenizer) == before


@pytest.mark.parametrize("family", ["wordpiece", "marian"])
def test_a_vocabulary_that_differs_in_one_entry_has_its_own_table(family):
    tokenizer = tokenizer_of(family)
    for token in (601, 602, 603):
        words = [*tokenizer.convert_ids_to_tokens(range(4)), *(f"▁w{index}" for index in range(4, 1000))]
        words[5:11], words[token] = "abcdef", "▁cat"
        vocabulary = {word: index for index, word in enumerate(words)}
        if family == "marian":
            tokenizer.encoder, tokenizer.decoder = vocabulary, dict(enumerate(words))
        else:
            tokenizer.backend_tokenizer.model = models.WordPiece(vocabulary, unk_token="<unk>")
        scores = BadWordsLogitsProcessor("cat", tokenizer)(torch.tensor([[PAD]]), torch.zeros(1, 1000))
        assert scores.isinf().nonzero()[:, 1].tolist() == [token]


class WholeTextsOnly(PreTrainedTokenizerBase):
    """As MistralCommonBackend, it has no `convert_tokens_to_string` of its own."""

    def __init__(self):
        vars(self).update(_special_tokens_map=dict.fromkeys(self.SPECIAL_TOKENS_ATTRIBUTES), verbose=False)

    def convert_ids_to_tokens(self, ids):
        return ["?"] * len(ids)


def test_a_tokenizer_that_cannot_spell_its_tokens_is_refused_where_text_is_needed():
    model, refusal = tiny_model("gpt2"), "WholeTextsOnly cannot give the text of single tokens"
    options = dict(input_ids=torch.tensor([[5]]), tokenizer=WholeTextsOnly(), max_new_tokens=3)
    for option in ("bad_words", "choices", "stop_strings"):
        with pytest.raises(ValueError, match=refusal):
            fast(model, **options, **{option: ["cat"]})
    with pytest.raises(ValueError, match=refusal):
        list(hf_fastgen.stream(model, **options))
    output = fast(model, **options, choices=[[7]], return_dict_in_generate=True)
    assert (output.sequences.tolist(), output.finish_reasons) == ([[5, 7, EOS]], ["eos"])
    with pytest.raises(ValueError, match=refusal):
        _ = output.texts


WORDS = ["the", "cat"]
FORMS = {
    "Series": lambda: pd.Series(WORDS, index=[7, 3]),
    "categories": lambda: pd.Series(WORDS, dtype="category"),
    "DataFrame": lambda: pd.DataFrame({"label": WORDS}),
    "DataFrame without a header": lambda: pd.DataFrame(WORDS),
    "datasets column": lambda: datasets.Dataset.from_dict({"label": WORDS})["label"],
}


@pairwise
@pytest.mark.parametrize("option", ["bad_words", "choices", "stop_strings"])
@pytest.mark.parametrize("form", FORMS)
def test_a_column_is_a_word_list(form, option, tmp_path):
    tokenizer, model = setting("sentencepiece")
    bias = [[tokenizer.encode("the"), 99.0]]
    ids, options = torch.tensor([[9]]), dict(sequence_bias=bias, max_new_tokens=3, return_dict_in_generate=True)
    expected = fast(model, input_ids=ids, tokenizer=tokenizer, **options, **{option: WORDS}).texts
    assert expected != fast(model, input_ids=ids, tokenizer=tokenizer, **options).texts
    options[option] = FORMS[form]()
    assert fast(model, input_ids=ids, tokenizer=tokenizer, **options).texts == expected
    config = FastGenerationConfig(**options, eos_token_id=EOS, pad_token_id=PAD)
    assert model.generate(ids, config, tokenizer=tokenizer).texts == expected
    config.save_pretrained(tmp_path)
    assert getattr(FastGenerationConfig.from_pretrained(tmp_path), option) == WORDS


@pytest.mark.parametrize("form", FORMS)
def test_a_column_is_a_list_of_targets(form):
    _, fill = pipelines()
    for options in ({}, {"whole_targets": True}):
        assert fill("a <mask>", targets=FORMS[form](), **options) == fill("a <mask>", targets=WORDS, **options)
    assert torch.equal(fill.score("a <mask>", FORMS[form]()), fill.score("a <mask>", WORDS))


def test_a_file_read_whole_has_a_choice_on_each_line():
    tokenizer, model = setting("byte_level")
    options = dict(num_beams=2, num_return_sequences=2, max_new_tokens=9, return_dict_in_generate=True)
    output = fast(model, input_ids=torch.tensor([[9]]), tokenizer=tokenizer, choices="four\r\n\nfive\n", **options)
    assert sorted(output.texts) == ["five", "four"]


def test_a_table_of_several_columns_is_refused():
    tokenizer, table = setting("byte_level")[0], pd.DataFrame({"label": WORDS, "count": [1, 2]})
    uses = {
        "bad_words": lambda: BadWordsLogitsProcessor(table, tokenizer),
        "choices": lambda: hf_fastgen.ChoicesLogitsProcessor(table, 1, EOS, tokenizer),
        "stop_strings": lambda: FastStopStringCriteria(tokenizer, table),
        "targets": lambda: pipelines()[1]("a <mask>", targets=table),
    }
    for name, use in uses.items():
        with pytest.raises(ValueError, match=rf"`{name}` is a table with the 2 columns \['label', 'count'\]"):
            use()


@pytest.mark.parametrize("family", ["byte_level", "sentencepiece"])
def test_special_tokens_are_kept_on_request(family):
    tokenizer = tokenizer_of(family)
    prompt, ids = tokenizer.encode("the"), [*tokenizer.encode(" cat"), 3, *tokenizer.encode(" sat")]
    model, options = scripted(tokenizer, prompt, [ids])
    for skips in (False, True):
        expected = tokenizer.decode([*prompt, *ids, EOS], skip_special_tokens=skips).removeprefix("the")
        assert ("<mask>" in expected) != skips
        assert fast(model, **options, skip_special_tokens=skips).texts == [expected]
        assert "".join(text for _, text in hf_fastgen.stream(model, **options, skip_special_tokens=skips)) == expected
