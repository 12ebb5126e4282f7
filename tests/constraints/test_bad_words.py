import codecs
import functools
import re
import unicodedata

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import hf_fastgen
from hf_fastgen import BadWordsLogitsProcessor
from tests.support.cases import pairwise
from tests.support.compare import fast
from tests.support.models import EOS, tiny_model
from tests.support.tokenizers import FAMILIES, tokenizer_of

LETTER = r"[^\W世界]|[\u0300-\u036f]"
# GPT-2 writes each byte that is not printable as the next free character from 256 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
BYTE_OF |= {chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
ENTRIES = ["cat", "the cat", "The End", "ab", "abab", "an", "café", "cafe\u0301", "NAÏVE", "é", "世界", "界", "Straße"]
ENTRIES += ["ss", "кот", "σοφός", "stop", "end.", "a", "t t", ": A", "c_t"]
PIECES = [
    *ENTRIES,
    " ",
    " ",
    ".",
    "\n",
    "CAT",
    "c",
    "at",
    "É",
    "e",
    "\u0301",
    "世",
    "ß",
    "STRASSE",
    "КОТ",
    "ΣΟΦΌΣ",
    "1",
]


@functools.cache
def vocabulary(family):
    """A tokenizer, and the bytes of each of its tokens."""
    tokenizer = tokenizer_of(family)

    def spelled(piece):
        if piece in tokenizer.all_special_tokens:
            return b""
        if family == "byte_level":
            return bytes(map(BYTE_OF.get, piece))
        return bytes.fromhex(piece[3:5]) if piece.startswith("<0x") else piece.replace("▁", " ").encode()

    return tokenizer, list(map(spelled, tokenizer.convert_ids_to_tokens(range(len(tokenizer)))))


def folded(text, ignore_case=True):
    text = unicodedata.normalize("NFD", text)
    return unicodedata.normalize("NFD", text.casefold()) if ignore_case else text


def pattern_of(entry, match="word", ignore_case=True, prompt_end=0):
    word = folded(entry, ignore_case)
    starts, ends = (match == "word" and re.match(LETTER, edge) for edge in (word[0], word[-1]))
    before = f"(?:(?<!{LETTER})|(?<=^.{{{prompt_end}}}))" if starts else ""
    after = f"(?!{LETTER})" if ends else r"(?![\u0300-\u036f])"
    return re.compile(before + re.escape(word) + after, re.DOTALL), len(word)


def reference(spellings, entries, ids, prompt_length, match, ignore_case):
    def text_of(encoded, is_final=True):
        return folded(codecs.getincrementaldecoder("utf-8")("replace").decode(encoded, is_final), ignore_case)

    encoded = b"".join(spellings[token] for token in ids)
    old = len(text_of(encoded, is_final=False))
    prompt_end = len(text_of(b"".join(spellings[token] for token in ids[:prompt_length])))
    patterns = [pattern_of(entry, match, ignore_case, prompt_end) for entry in entries]
    texts = (text_of(encoded + spelling) for spelling in spellings)
    return {
        token
        for token, text in enumerate(texts)
        if any(pattern.search(text, max(old + 1 - length, 0)) for pattern, length in patterns)
    }


def banned(processor, rows, width, device="cpu"):
    scores = torch.randn(len(rows), width, device=device)
    given_scores = scores.clone()
    result = processor(torch.tensor(rows, dtype=torch.long, device=device), scores)
    assert torch.equal(scores, given_scores) and torch.equal(result[result.isfinite()], scores[result.isfinite()])
    return [set(row.isinf().nonzero()[:, 0].tolist()) for row in result]


def spell(data, spellings, text):
    """Any tokenization of as much of `text` as the tokens can write, with special tokens in between."""
    encoded, ids = text.encode(), []
    while encoded:
        fitting = [token for token, spelling in enumerate(spellings) if spelling and encoded.startswith(spelling)]
        token = data.draw(st.sampled_from([*fitting, *fitting, 0]))
        ids.append(token)
        encoded = encoded[len(spellings[token]) if fitting else 1 :]
    return ids


@pairwise
@pytest.mark.parametrize("match", ["word", "substring"])
@pytest.mark.parametrize("family", ["byte_level", "byte_fallback", "sentencepiece"])
@settings(max_examples=40)
@given(data=st.data(), ignore_case=st.booleans())
def test_bans_exactly_the_tokens_that_complete_a_match(family, match, either_path, device, data, ignore_case):
    tokenizer, spellings = vocabulary(family)
    entries = data.draw(st.lists(st.sampled_from(ENTRIES), min_size=1, max_size=4))
    texts = st.lists(st.sampled_from(PIECES) | st.sampled_from(entries), max_size=3).map("".join)
    prompt = spell(data, spellings, data.draw(texts))
    attempt = data.draw(st.sampled_from([str, str.upper, folded]))(data.draw(st.sampled_from(entries)))
    ids = prompt + spell(data, spellings, data.draw(texts) + attempt)
    processor = BadWordsLogitsProcessor(entries, tokenizer, match, ignore_case, len(prompt))
    for end in range(len(prompt), len(ids) + 1):
        expected = reference(spellings, entries, ids[:end], len(prompt), match, ignore_case)
        assert banned(processor, [ids[:end]], len(spellings), device) == [expected]


def insisting_on(spellings, text, prompt_length):
    """A processor that makes a model write `text` over and over, in whichever tokens are left to it."""

    def prefer(input_ids, scores):
        scores = scores.log_softmax(1).clamp(min=-5)
        for row, ids in enumerate(input_ids[:, prompt_length:].tolist()):
            written, wanted = b"".join(spellings[token] for token in ids), text.encode()
            done = max(size for size in range(len(wanted)) if written.endswith(wanted[:size]))
            fitting = [token for token, spelling in enumerate(spellings) if (wanted[done:] * 9).startswith(spelling)]
            scores[row, [token for token in fitting if spellings[token]]] += 15
        return scores

    return prefer


SEARCHES = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 5, "num_return_sequences": 3},
    "beams": {"num_beams": 3, "num_return_sequences": 3},
    "stock's loop": {"fastgen": "processors", "num_beams": 2},
    "biased": {"sequence_bias": [[[token], 30.0] for token in range(4, 300)], "remove_invalid_values": True},
}


@pairwise
@pytest.mark.slow
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("word", ["cat", "the End", "café", "世界", "Кот"])
@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
def test_a_model_cannot_spell_a_word_in_pieces(family, word, search, either_path, device):
    tokenizer, spellings = vocabulary(family)
    model = tiny_model("gpt2", device, vocab_size=len(tokenizer))
    inputs = tokenizer([f"the {word} sat", "ab"], padding=True, padding_side="left", return_tensors="pt").to(device)
    length = inputs.input_ids.shape[1]
    options = dict(**inputs, **SEARCHES[search], tokenizer=tokenizer, max_new_tokens=14)
    options["logits_processor"] = [insisting_on(spellings, f" {word}", length)]

    def rows_with_a_match(**ban):
        with hf_fastgen.install():
            rows = model.generate(**options, **ban)[:, length:].tolist()
        pattern, _ = pattern_of(word)
        return [
            any(
                pattern.search(folded(b"".join(spellings[token] for token in row[:end]).decode(errors="replace")))
                for end in range(len(row) + 1)
            )
            for row in rows
        ]

    assert any(rows_with_a_match())
    assert not any(rows_with_a_match(bad_words=[word.upper()]))


def test_a_stream_never_shows_the_word():
    tokenizer, spellings = vocabulary("byte_level")
    model = tiny_model("gpt2", vocab_size=len(tokenizer))
    options = dict(input_ids=torch.tensor([[5, 6]]), tokenizer=tokenizer, max_new_tokens=12)
    options["logits_processor"] = [insisting_on(spellings, " café", 2)]
    assert "café" in "".join(piece for _, piece in hf_fastgen.stream(model, **options))
    text = "".join(piece for _, piece in hf_fastgen.stream(model, **options, bad_words="CAFE\u0301"))
    assert " caf" in text and "café" not in text


@pytest.mark.parametrize("family", FAMILIES)
def test_an_entry_is_banned_as_the_tokenizer_writes_it(family, either_path):
    tokenizer = tokenizer_of(family)
    for entry in ("the cat", "世界", "end.", "Q: A"):
        ids = tokenizer.encode(f"ab {entry}")
        processor = BadWordsLogitsProcessor([entry], tokenizer)
        assert ids[-1] in banned(processor, [ids[:-1]], len(tokenizer))[0]


def test_rows_are_judged_apart_whatever_the_width_of_the_scores(either_path, device):
    tokenizer, spellings = vocabulary("byte_level")
    rows = [[spellings.index(bytes([byte])) for byte in text] for text in (b" ca", b"bca", b"do ")]
    processor = BadWordsLogitsProcessor(["cat", "the"], tokenizer)
    expected = [reference(spellings, ["cat", "the"], row, 0, "word", True) for row in rows]
    assert len(set(map(frozenset, expected))) == 3
    for width in (len(spellings) + 7, 200):
        assert banned(processor, rows, width, device) == [tokens & set(range(width)) for tokens in expected]


@pytest.mark.parametrize(
    "entries",
    [
        "cat",
        "\ufeffcat\r\n\ncat\n",
        "\u200bc\u00adat\u200e",
        ["\ufeffcat\r\n", "", "  ", " cat ", "cat"],
        ("cat",),
        {"cat"},
        {"cat": 1}.keys(),
    ],
    ids=repr,
)
def test_takes_lists_as_they_come(entries):
    tokenizer, spellings = vocabulary("byte_level")
    row = tokenizer.encode("the")
    assert banned(BadWordsLogitsProcessor(entries, tokenizer), [row], len(spellings)) == [
        reference(spellings, ["cat"], row, 0, "word", True)
    ]


def test_a_blank_list_bans_nothing_and_an_edited_one_is_compiled_again(either_path):
    tokenizer, spellings = vocabulary("byte_level")
    entries = [" "]
    with pytest.warns(UserWarning, match='bans nothing.*"substring"'):
        assert banned(BadWordsLogitsProcessor(entries, tokenizer), [[5]], len(spellings)) == [set()]
    entries.append("the")
    assert spellings.index(b" the") in banned(BadWordsLogitsProcessor(entries, tokenizer), [[5]], len(spellings))[0]


def bans_along(text, *arguments, **options):
    """The bans after each byte of `text`."""
    tokenizer, spellings = vocabulary("byte_level")
    ids = [spellings.index(bytes([byte])) for byte in text.encode()]
    processor = BadWordsLogitsProcessor(arguments[0], tokenizer, *arguments[1:], **options)
    return [banned(processor, [ids[:end]], len(spellings))[0] for end in range(len(ids) + 1)]


@pytest.mark.parametrize("gap", ["\u00a0", "\t", "\u200b", " \u200b", "\u2009", "  ", "\u2060 "], ids=ascii)
def test_odd_spaces_ban_what_the_clean_entry_does(gap):
    clean = ["to the", *{"\u200b": ["tothe"]}.get(gap, [])]
    assert bans_along("to the cat", [f"to{gap}the"]) == bans_along("to the cat", [*clean, f"to{gap}the"])
    assert bans_along("to th", [f"to{gap}the"])[-1] == bans_along("to th", ["to the"])[-1] != set()


def test_white_space_is_banned_as_a_substring_unless_it_is_a_blank_line(either_path):
    spellings = vocabulary("byte_level")[1]
    breaks = {token for token, spelling in enumerate(spellings) if b"\n" in spelling}
    assert bans_along("", "\n", "substring") == bans_along("", ["", "\n", "xyz"], "substring") == [breaks]
    assert [spellings.index(b"\n") in bans for bans in bans_along("a\n", ["\n\n"], "substring")] == [False, False, True]
    assert bans_along("", ["xyz\n", "\n"], "substring") == bans_along("", ["xyz", "\n"]) == [set()]


def test_a_special_token_is_banned_by_its_id(either_path):
    assert bans_along("", ["<mask>\n", "</S>"]) == [{3, EOS}]
    assert bans_along("", ["<mask>", "</S>"], ignore_case=False) == [{3}]
    with pytest.warns(UserWarning, match="special token '<mask>' among other text"):
        assert bans_along("", ["a <mask>"]) == [set()]


@pytest.mark.parametrize("entry", ["kilim", "KİLİM", "KI\u0307LIM", "kılım"], ids=ascii)
@pytest.mark.parametrize("text", ["KI\u0307LI\u0307M", "ki\u0307lim", "KİLI\u0307M"], ids=ascii)
def test_a_decomposed_dotted_i_counts_as_i(entry, text, either_path):
    tokenizer = tokenizer_of("byte_fallback")
    tokenizer.add_tokens(["\u0307M", "I\u0307M"])
    processor = BadWordsLogitsProcessor([entry], tokenizer)
    for last in ("M", "m", "\u0307M", "I\u0307M"):
        if text.endswith(last):
            ids = tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in text.removesuffix(last).encode()])
            token = tokenizer.convert_tokens_to_ids(last if len(last) > 1 else f"<0x{ord(last):02X}>")
            assert token in banned(processor, [ids], len(tokenizer))[0]


@pytest.mark.parametrize("way", ["stop_strings", "per_row", "stopping_criteria"])
@pytest.mark.parametrize("stop", ["ed", "ed to"])
def test_a_stop_string_cannot_cut_a_banned_word_out_of_a_longer_one(way, stop, either_path):
    tokenizer, spellings = vocabulary("sentencepiece")
    model = tiny_model("gpt2", vocab_size=len(tokenizer))
    script = torch.tensor(tokenizer.encode("the stopped to the end"))
    given = {
        "stop_strings": stop,
        "per_row": [{"stop_strings": [stop]}],
        "stopping_criteria": [hf_fastgen.FastStopStringCriteria(tokenizer, stop)],
    }
    options = dict(input_ids=script[None, :1], tokenizer=tokenizer, max_new_tokens=2, return_dict_in_generate=True)
    options["logits_processor"] = [
        lambda ids, scores: scores + 99 * (torch.arange(len(spellings)) == script[ids.shape[1]])
    ]
    assert fast(model, **options, bad_words="stopp").texts == [" stopped to"]
    assert fast(model, **options, **{way: given[way]}).texts == [" stopp"]
    (text,) = fast(model, **options, **{way: given[way]}, bad_words="stopp").texts
    assert not re.search(r"\bstopp\b", text)


def test_a_row_with_nothing_left_raises():
    tokenizer, spellings = vocabulary("byte_level")
    only_the = dict(prefix_allowed_tokens_fn=lambda row, ids: [spellings.index(b" the")])
    with pytest.raises(ValueError, match="(?i)row 0.*banned"):
        model = tiny_model("gpt2", vocab_size=len(tokenizer))
        fast(model, input_ids=torch.tensor([[5]]), tokenizer=tokenizer, bad_words="the", max_new_tokens=2, **only_the)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bad_words": ["cat"], "tokenizer": None}, "`bad_words`.*`tokenizer"),
        ({"bad_words": ["cat", [EOS]]}, "entry 1"),
        ({"bad_words": iter(["cat"])}, "`bad_words`"),
        ({"bad_words": "cat " * 200}, "limit is 500"),
        ({"bad_words": "a" + "\u0301\u0323" * 4}, "stacked accents"),
        ({"bad_words": "cat", "bad_words_match": "regex"}, "`bad_words_match`.*substring"),
        ({"bad_words": "cat", "bad_words_ignore_case": "no"}, "`bad_words_ignore_case`"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    options = {"input_ids": torch.tensor([[5]]), "tokenizer": tokenizer_of("byte_level"), **options}
    with pytest.raises(ValueError, match=message):
        fast(tiny_model("gpt2"), **options, max_new_tokens=2)


@pytest.mark.checkpoint
def test_distilgpt2():
    name = "distilbert/distilgpt2"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    options = dict(**tokenizer("The Statue of Liberty is in New", return_tensors="pt"), max_new_tokens=4)
    assert "York" in tokenizer.decode(model.generate(**options, bad_words_ids=[tokenizer.encode("York")])[0])
    assert "york" not in tokenizer.decode(fast(model, **options, tokenizer=tokenizer, bad_words="York")[0]).lower()

    tokens = banned(BadWordsLogitsProcessor("cat", tokenizer), [tokenizer.encode("A")], len(tokenizer))[0]
    is_banned = {text: tokenizer.encode(text)[0] in tokens for text in (" cat", " Cat", " category", " cats", "cat")}
    assert is_banned == {" cat": True, " Cat": True, " category": False, " cats": False, "cat": False}


def test_holds_in_a_pipeline_in_assisted_decoding_and_from_a_saved_config(tmp_path):
    tokenizer, spellings = vocabulary("byte_level")
    model, assistant = (tiny_model(family, vocab_size=len(tokenizer)) for family in ("gpt2", "llama"))
    options = dict(logits_processor=[insisting_on(spellings, " cat", 1)], max_new_tokens=9, do_sample=False)
    ids = torch.tensor([tokenizer.encode("a")])
    assert "cat" in tokenizer.decode(model.generate(ids, **options)[0])
    hf_fastgen.FastGenerationConfig(bad_words=["cat"], bad_words_match="substring").save_pretrained(tmp_path)
    saved = hf_fastgen.FastGenerationConfig.from_pretrained(tmp_path)
    texts = tokenizer.batch_decode(model.generate(ids, saved, **options, tokenizer=tokenizer))
    with hf_fastgen.install():
        options.update(bad_words="cat", bad_words_match="substring")
        texts += tokenizer.batch_decode(model.generate(ids, **options, tokenizer=tokenizer, assistant_model=assistant))
        texts.append(pipeline("text-generation", model, tokenizer=tokenizer)("a", **options)[0]["generated_text"])
    assert all(" ca" in text and "cat" not in text for text in texts)
