import copy
import functools
import json
import pickle
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pydantic
import pytest
import regex
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import hf_fastgen
from hf_fastgen import FastGenerationConfig
from hf_fastgen.controls.constraints.grammar import source as grammar_source
from hf_fastgen.controls.constraints.grammar.processor import GrammarLogitsProcessor
from hf_fastgen.text.token_text import TokenText
from tests.constraints.matching import TEMPLATE, Wants
from tests.constraints.schemas import random_schema
from tests.support.cases import pairwise
from tests.support.compare import fast
from tests.support.models import EOS, inputs_for, tiny_model
from tests.support.spies import calls_to
from tests.support.tokenizers import tokenizer_of

HOT = dict(do_sample=True, temperature=5.0, top_k=0, seed=0)
PATTERN = r"(the|cat|ab+)( (sat|a[bn])){1,2}"


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)


@functools.cache
def setting(tokenizer_family="byte_level", family="gpt2"):
    tokenizer = tokenizer_of(tokenizer_family)
    return tokenizer, tiny_model(family, vocab_size=len(tokenizer) + 3)


def run(tokenizer_family="byte_level", family="gpt2", **options):
    tokenizer, model = setting(tokenizer_family, family)
    inputs = {"input_ids": torch.tensor([[9, 10], [11, 12]]), "max_new_tokens": 60, "tokenizer": tokenizer}
    return fast(model, **inputs | options, return_dict_in_generate=True)


@pytest.mark.parametrize("family", ["byte_level", "byte_fallback", "sentencepiece", "byt5"])
def test_allows_exactly_the_tokens_that_a_partial_match_allows(device, family):
    tokenizer, pick = tokenizer_of(family), random.Random(0)
    text, width, pattern = TokenText(tokenizer), len(tokenizer) + 2, regex.compile(PATTERN.encode())
    processor, rows = GrammarLogitsProcessor(tokenizer, 1, regex=PATTERN), [[20]] * 4

    def allowed(ids):
        if EOS in ids:
            return [EOS]
        so_far = b"".join(map(text.__getitem__, ids))
        tokens = [token for token in range(width) if pattern.fullmatch(so_far + text[token], partial=True)]
        return sorted(tokens + [EOS] * bool(pattern.fullmatch(so_far)))

    for _ in range(60):
        scores = torch.randn(4, width, device=device)
        result = processor(torch.tensor(rows, device=device), scores)
        assert [row.isfinite().nonzero()[:, 0].tolist() for row in result] == [allowed(ids[1:]) for ids in rows]
        assert torch.equal(result[result.isfinite()], scores[result.isfinite()]) and scores.isfinite().all()
        # Rows fork as beams do, and sometimes go back as after a draft.
        rows = [[*ids, pick.choice(allowed(ids[1:]))] for ids in pick.choices(rows, k=4)]
        if pick.random() < 0.15:
            rows = [ids[: len(ids) // 2] for ids in rows]


def test_random_schemas_give_valid_json():
    schemas = [random_schema(random.Random(seed)) for seed in range(100, 150)]
    rows = [{"json_schema": schema} for schema in schemas]
    output = run(input_ids=torch.full((50, 1), 9), per_row=rows, max_new_tokens=250, num_return_sequences=2, **HOT)
    assert output.finish_reasons.count("eos") >= 95 and set(output.finish_reasons) <= {"eos", "length"}
    for row, (text, reason) in enumerate(zip(output.texts, output.finish_reasons, strict=True)):
        if reason == "eos":
            jsonschema.validate(json.loads(text), schemas[row // 2], format_checker=jsonschema.FormatChecker())


MODES = [{}, HOT, {"num_beams": 4, "num_return_sequences": 4}, {"num_beams": 3, **HOT}]


@pairwise
@pytest.mark.parametrize("mode", MODES, ids=["greedy", "sampling", "beams", "beam sampling"])
@pytest.mark.parametrize(
    "families", [("byte_level", "llama"), ("byte_fallback", "bart"), ("sentencepiece", "t5"), ("marian", "t5")], ids=str
)
def test_every_text_matches(either_path, families, mode):
    output = run(*families, regex=PATTERN.replace("+", "{1,3}"), **mode)
    assert set(output.finish_reasons) == {"eos"}
    assert all(re.fullmatch(PATTERN, text) for text in output.texts), output.texts


@pytest.mark.parametrize("mode", MODES[2:])
def test_beams_that_outnumber_the_texts_are_empty(mode):
    output = run(regex="x|y", **mode | {"num_return_sequences": mode["num_beams"]})
    assert sorted(filter(None, output.texts)) == list("xxyy") and set(output.finish_reasons) == {"eos", "empty"}


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"grammar": 'start: "(" start ")" | DIGIT\nDIGIT: /[0-9]/'}, r"\(*\d\)*"),
        ({"grammar": '\ufeffroot ::= word " " word\r\nword ::= "cat" | "dog"\r\n'}, "(cat|dog) (cat|dog)"),
        ({"regex": re.compile("^a/b c$", re.IGNORECASE | re.VERBOSE)}, "(?i)a/bc"),
        ({"regex": ""}, ""),
        ({"json_schema": Pet}, r'\{"kind": ?"(cat|dog)", ?"age": ?\d+\}'),
        ({"json_schema": '\ufeff{"enum": ["世界"]}\n'}, r'(?i)"(世|\\u4e16)(界|\\u754c)"'),
        ({"regex": "\ufeff[0-9]{3}\r\n"}, r"\d{3}"),
        ({"regex": re.compile("a\n")}, "a\n"),
        ({"regex": "a\\n\n"}, "a\n"),
    ],
    ids=str,
)
def test_each_form_works_and_is_saved(option, pattern, tmp_path):
    texts = run(**option, **HOT).texts
    assert all(re.fullmatch(pattern, text) for text in texts), texts
    config = FastGenerationConfig(**option, **HOT, eos_token_id=EOS, pad_token_id=0)
    config.save_pretrained(tmp_path)
    for one in (config, FastGenerationConfig.from_pretrained(tmp_path)):
        assert run(generation_config=one).texts == texts


def test_a_saved_schema_keeps_the_order_of_its_properties(tmp_path):
    FastGenerationConfig(json_schema=Pet.model_json_schema()).save_pretrained(tmp_path)
    assert list(json.loads(FastGenerationConfig.from_pretrained(tmp_path).json_schema)["properties"]) == ["kind", "age"]


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}])
def test_a_row_that_is_cut_short_says_so_even_under_a_forced_eos(mode):
    output = run(
        family="bart", regex="[0-9]{30}", max_new_tokens=5, forced_eos_token_id=EOS, forced_bos_token_id=3, **mode
    )
    assert output.finish_reasons == ["length"] * 2 and all(re.fullmatch(r"\d{4}", text) for text in output.texts)


def test_an_eos_that_is_text_comes_only_at_the_end():
    one = setting()[0].encode("1")[0]
    output = run(regex="[0-9]{3}", eos_token_id=[EOS, one], sequence_bias=[[[one], 50.0]])
    assert all(re.fullmatch("[02-9]{3}1", text) for text in output.texts)


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}], ids=str)
def test_a_finished_match_ends_whatever_the_minimum(either_path, mode):
    tokenizer = setting()[0]
    for option, pattern in [({"json_schema": {"enum": ["a"]}}, '"a"'), ({"regex": "[0-9]{1,3}"}, r"\d{3}")]:
        for ids in run(**option, **mode, min_new_tokens=8).sequences[:, 2:].tolist():
            assert re.fullmatch(pattern, tokenizer.decode(ids[: ids.index(EOS)]))


def test_a_wide_object_is_decoded_to_its_end():
    schema = {"properties": {f"p{number}": {"type": "null"} for number in range(600)}, "additionalProperties": False}
    text = '{"p0": null, "p599": null}'
    assert run(json_schema=schema, logits_processor=[Wants(setting()[0], text)]).texts == [text] * 2


@pytest.mark.parametrize("form", [{"regex": "12[0-9]*"}, {"choices": ["12"]}], ids=str)
def test_an_answer_can_end_with_the_tokenizers_eos(either_path, form):
    tokenizer = setting()[0]
    model = tiny_model("gpt2", vocab_size=len(tokenizer) + 3)
    model.generation_config.eos_token_id = len(tokenizer) + 1
    inputs = {**tokenizer(["a ", "b "], return_tensors="pt"), "tokenizer": tokenizer, "max_new_tokens": 6}

    def generate(**options):
        bias = [[[tokenizer.eos_token_id], 50.0]]
        return fast(model, **inputs, **options, sequence_bias=bias, return_dict_in_generate=True)

    for output in (generate(**form), generate(**form, num_beams=2)):
        assert output.texts == ["12"] * 2 and output.finish_reasons == ["eos"] * 2
        assert output.sequences[0, -1] == tokenizer.eos_token_id
    assert generate(per_row=[form, {}]).generated_lengths.tolist() == [3, 6]


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}, {**HOT, "num_return_sequences": 2}, {"thinking_budget": 1}])
def test_a_reply_that_has_begun_its_json_goes_on_from_there(mode):
    tokenizer = copy.deepcopy(setting()[0])
    tokenizer.padding_side, tokenizer.chat_template = "left", TEMPLATE
    begun = ['{"kind": "d', "<think>Hm.</think>\n{", "Here it is:"]
    chats = [[{"role": "user", "content": '{"kind'}, {"role": "assistant", "content": text}] for text in begun]
    prompts = [tokenizer.apply_chat_template(chat, tokenize=False, continue_final_message=True) for chat in chats]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    texts = run(**inputs, tokenizer=tokenizer, json_schema=Pet, **mode).texts
    for row, text in enumerate(texts):
        head = ['{"kind": "d', "{", ""][row * 3 // len(texts)]
        assert Pet.model_validate_json(head + text.rpartition("</think>")[2])


@pytest.mark.slow
def test_rows_have_their_own_forms(either_path):
    rows = [{"json_schema": Pet}, {}, {"choices": ["cat", "cat dog"]}, {"regex": "x{9}"}, {"choices": ["mat"]}]
    ids = torch.arange(70, 80).view(5, 2)
    for common in ({}, {"regex": "[0-9]{2}"}, {"choices": ["end"]}):
        texts = run(input_ids=ids, per_row=rows, **common).texts
        assert texts == [run(input_ids=ids[[row]], **rows[row] or common).texts[0] for row in range(5)]


def test_stocks_loops_a_stream_and_a_pipeline_agree():
    tokenizer, model = setting()
    inputs = {**tokenizer("the cat", return_tensors="pt"), "tokenizer": tokenizer}
    options = dict(json_schema=Pet, max_new_tokens=60, do_sample=False)
    output = fast(model, **inputs, **options, return_dict_in_generate=True)
    assert Pet.model_validate_json(output.texts[0])
    assert "".join(text for _, text in hf_fastgen.stream(model, **inputs, **options)) == output.texts[0]
    with hf_fastgen.install():
        assistant = tiny_model("llama", vocab_size=model.config.vocab_size)
        for more in ({"fastgen": "processors"}, {"prompt_lookup_num_tokens": 3}, {"assistant_model": assistant}):
            assert torch.equal(model.generate(**inputs, **options, **more), output.sequences)
        generator = pipeline("text-generation", model, tokenizer=tokenizer)
        assert generator("the cat", **options, tokenizer=tokenizer)[0]["generated_text"] == "the cat" + output.texts[0]


def test_one_instance_may_be_shared_and_copied():
    tokenizer, model = setting()
    processor = GrammarLogitsProcessor(tokenizer, 7, json_schema=Pet)

    def generate(processor):
        return model.generate(**inputs_for(model), logits_processor=[processor], max_new_tokens=40).tolist()

    expected = generate(processor)
    with ThreadPoolExecutor(4) as pool:
        copies = [copy.deepcopy(processor), pickle.loads(pickle.dumps(processor))]
        assert list(pool.map(generate, [processor] * 4 + copies)) == [expected] * 6


def test_a_grammar_is_compiled_once_and_again_when_edited():
    schema = {"const": "once"}
    with calls_to(grammar_source, "_definition") as compiled:
        assert run(json_schema=schema).texts == run(json_schema=dict(schema)).texts == ['"once"'] * 2
        schema["const"] = "twice"
        assert run(json_schema=schema).texts == ['"twice"'] * 2
    assert len(compiled) == 2


def nested(depth, width=1):
    return functools.reduce(lambda inner, _: {"anyOf": [inner] * width}, range(depth), {"type": "null"})


BAD = {
    "unenforced keyword": ({"json_schema": {"type": "array", "uniqueItems": True}}, "`json_schema`.*uniqueItems"),
    "no value fits": ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "`json_schema`.*minimum"),
    "not JSON": ({"json_schema": "{'type': 'null'}"}, "`json_schema` is not valid JSON"),
    "a set inside": ({"json_schema": {"enum": {1}}}, "`json_schema` is not valid JSON"),
    "an instance": ({"json_schema": Pet(kind="cat", age=1)}, "`json_schema` has to be"),
    "deep": ({"json_schema": nested(60)}, "`json_schema` is nested deeper"),
    "deep text": ({"json_schema": "[" * 100_000}, "`json_schema` is nested deeper"),
    "large": ({"json_schema": nested(6, 100)}, "`json_schema` is longer"),
    "long": ({"regex": "a" * 1_000_001}, "`regex` is longer"),
    "many marks": ({"regex": "a?" * 10_001}, "`regex` has 10,001 of the characters"),
    "many classes": ({"regex": r"\w" * 400_000}, "`regex` has 400,000 classes"),
    "many dots": ({"regex": "." * 400_000}, "`regex` has 400,000 classes"),
    "caseless": ({"regex": "(?i)" + "k" * 400_000}, "`regex` ignores case"),
    "look-ahead": ({"regex": "(?=a)a"}, "(?s)`regex`.*look-around"),
    "no rule": ({"grammar": "start: missing"}, "`grammar`.*missing"),
    "no grammar": ({"grammar": "yes or no"}, "`grammar`"),
    "two forms": ({"regex": "a", "choices": ["a"]}, "`choices`.*`regex`"),
    "two in a row": ({"per_row": [{}, {"regex": "a", "grammar": "b"}]}, "`regex`.*`per_row`.*`grammar`"),
    "no tokenizer": ({"regex": "a", "tokenizer": None}, "`regex`.*`tokenizer=`"),
    "no EOS": ({"regex": "a", "eos_token_id": None}, "`regex`.*`eos_token_id`"),
    "no token": ({"regex": "[{]", "tokenizer_family": "sentencepiece"}, "`regex`.*no token"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_value_is_named_before_decoding(case):
    with calls_to(GrammarLogitsProcessor, "constrain") as steps, pytest.raises(ValueError, match=BAD[case][1]):
        run(**BAD[case][0])
    assert not steps


def test_a_long_chain_of_rules_does_not_overflow_the_stack():
    rules = "".join(f'r{number}: "a" r{number + 1}\n' for number in range(9000))
    assert run(grammar=f'start: r0\n{rules}r9000: "b"', max_new_tokens=3).texts == ["aaa"] * 2


def test_a_text_that_the_tokenizer_cannot_go_on_with_raises():
    with pytest.raises(ValueError, match="`regex`.*no token"):
        run("sentencepiece", regex="a[{]")


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ImportError, match=r"hf_fastgen\[structured\]"):
        run(regex="a")


@pytest.mark.checkpoint
@pytest.mark.slow
def test_a_chat_model_fills_a_schema():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    generator = pipeline("text-generation", AutoModelForCausalLM.from_pretrained(name), tokenizer=tokenizer)
    with hf_fastgen.install():
        chat = [{"role": "user", "content": "My dog is 7. Describe it as JSON."}]
        result = generator(chat, json_schema=Pet, do_sample=False, tokenizer=tokenizer)
    assert Pet.model_validate_json(result[0]["generated_text"][-1]["content"]) == Pet(kind="dog", age=7)
