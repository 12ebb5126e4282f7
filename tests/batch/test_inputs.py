import csv
import json
from pathlib import Path

import pytest

from hf_fastgen.batch.inputs import Source
from hf_fastgen.cli.loading import Refusal
from hf_fastgen.protocol.fields import CHAT, COMPLETION
from tests.batch.helpers import chat, lines_of

pytestmark = pytest.mark.any_version
PROMPTS = ["café, au lait", "NA", "007", 'a "word"; more']
CLEAN = {
    "in.txt": "".join(f"{text}\n" for text in PROMPTS),
    "in.csv": 'id,prompt\n1,"café, au lait"\n2,NA\n3,007\n4,"a ""word""; more"\n',
    "in.ndjson": "".join(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in PROMPTS),
    "in.jsonl": "".join(lines_of([{"prompt": text} for text in PROMPTS])),
}
AS_SAVED = {
    "clean": lambda text: text,
    "byte order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "no last line end": lambda text: text.rstrip(),
}


def read(name, content=None, **options):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    if name not in ("in.txt", "in.jsonl"):
        options.setdefault("column", "prompt")
    return list(Source(Path(name), **options).entries())


def prompts_of(entries):
    return [entry.error or json.loads(entry.body)["prompt"] for entry in entries]


@pytest.mark.parametrize("form", AS_SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, form):
    entries = read(name, AS_SAVED[form](CLEAN[name]))
    assert prompts_of(entries) == PROMPTS and {entry.url for entry in entries} == {COMPLETION}
    assert entries[1].custom_id == ("id-1" if name == "in.jsonl" else "request-2")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", CLEAN)
def test_another_encoding_has_to_be_named(name, encoding):
    with pytest.raises(Refusal, match="--encoding"):
        read(name, CLEAN[name].encode(encoding))
    assert prompts_of(read(name, encoding=encoding)) == PROMPTS


@pytest.mark.parametrize("delimiter", [";", "\t", "|", ", "])
def test_the_header_gives_the_delimiter(delimiter):
    entries = read("in.csv", 'ID#Prompt\na#"x, y\nz"\n#\nb#plain\n'.replace("#", delimiter), id_column="id")
    assert prompts_of(entries) == ["x, y\nz", "plain"]
    assert [(entry.custom_id, entry.place) for entry in entries] == [("a", "Line 2"), ("b", "Line 5")]


def test_a_bad_row_costs_no_other():
    found = prompts_of(read("in.csv", 'id,prompt\n1,a, b\n2\n3,"a"b\n4,fine\n5,\n'))
    causes = ["3 fields", "no value for `prompt`", "not valid CSV", "fine", "no value for `prompt`"]
    assert all(cause in text for cause, text in zip(causes, found, strict=True))


STRAY = {
    "last column": 'id#prompt\n1#"Hi, he said\n2#plain\n\n3#a screen of 15"\n',
    "first column": 'prompt#id\n"Hi, he said#1\nplain#2\na screen of 15"#3\n',
    "rows that end with a delimiter": 'id#prompt\n1#"Hi, he said#\n2#plain#\n3#a screen of 15"#\n',
    "never closed": 'id#prompt\n1#"Hi, he said\n2#plain\n3#a screen of 15\n',
}


@pytest.mark.parametrize(("name", "delimiter"), [("in.tsv", "\t"), ("in.csv", ";"), ("in.csv", ",")])
@pytest.mark.parametrize("form", STRAY)
def test_stray_quotes_never_join_rows(name, delimiter, form):
    content = STRAY[form].replace(", ", " " if delimiter == "," else ", ").replace("#", delimiter)
    with pytest.raises(Refusal, match=f"Line 2 of {name} .*--quoting none"):
        read(name, content)
    first, second, third = prompts_of(read(name, quoting="none"))
    assert first.startswith('"Hi') and second == "plain" and third.startswith("a screen of 15")


def test_a_tsv_of_one_column_has_a_request_a_line():
    with pytest.raises(Refusal, match="Line 3 .* joins 2 lines"):
        read("in.tsv", 'prompt\nyes, please\n"a\nb"\n')
    assert prompts_of(read("in.tsv", quoting="none")) == ["yes, please", '"a', 'b"']
    assert prompts_of(read("in.tsv", quoting="csv")) == ["yes, please", "a\nb"]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("columns", [("id", "prompt"), ("prompt", "id"), ("id", "prompt", "label")], ids=len)
def test_texts_of_several_lines_stay_whole(delimiter, columns):
    texts = ["Dear Ann\nthanks, Bob", 'one; two\n\n"three", four\nfive, six', "a,\nb"]
    with open("in.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, columns, restval="1", delimiter=delimiter)
        writer.writeheader()
        writer.writerows({"prompt": text} for text in texts)
    assert prompts_of(read("in.csv")) == texts


def test_a_bad_line_costs_no_other():
    good = json.loads(lines_of([chat("hi")])[0])
    cases = {
        '{"custom_id": "cut': "not valid JSON",
        "[1]": "one JSON object",
        "[" * 100_000: "cannot be read",
        '{"prompt": "a"}': "--column",
        json.dumps({**good, "custom_id": None}): "`custom_id`",
        json.dumps({**good, "url": "/v1/embeddings"}): "`url`",
        json.dumps({**good, "method": "GET"}): "`method`",
        json.dumps({**good, "body": "hi"}): "`body`",
        json.dumps({**good, "seed": 1}): "`seed` is unknown",
    }
    *bad, last = read("in.jsonl", "\n".join([*cases, json.dumps(good)]))
    assert all(cause in entry.error for cause, entry in zip(cases.values(), bad, strict=True))
    assert (last.error, last.url, bad[-1].custom_id) == (None, CHAT, "id-0")


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("in.csv", "My prompts\nid,prompt\n1,a\n", {}, "no columns named 'prompt'.*'My prompts'"),
        ("in.csv", "prompt,prompt\na,b\n", {}, "2 columns"),
        ("in.csv", "id,prompt\n1,a\n", {"column": None}, "--column.*'id', 'prompt'"),
        ("in.csv", 'id,prompt\n1,"a\n2,b\n', {}, "Line 2.*quote"),
        ("in.jsonl", json.dumps([{"prompt": "a"}], indent=2), {}, "one line"),
        ("in.jsonl", CLEAN["in.jsonl"], {"system": "Hi"}, "--column"),
        ("in.txt", CLEAN["in.jsonl"], {}, "--format jsonl"),
        ("in.txt", "a\n", {"column": "a"}, "--format"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(name, content, options, cause):
    with pytest.raises(Refusal, match=cause):
        read(name, content, **options)


def test_a_text_becomes_a_chat():
    (entry,) = read("in.txt", "hi \n", system="Be kind.")
    assert (entry.url, json.loads(entry.body)) == (CHAT, chat("hi", "Be kind."))
    assert json.loads(read("in.txt", is_chat=True)[0].body) == chat("hi")


def test_parquet_has_texts_and_chats():
    datasets = pytest.importorskip("datasets")
    columns = {"id": [7, 8], "prompt": ["a", None], "chat": [chat(text)["messages"] for text in "ab"]}
    datasets.Dataset.from_dict(columns).to_parquet("plain.parquet")
    name = str(Path("plain.parquet").rename("in [1].parquet"))
    good, bad = read(name, id_column="id")
    assert (good.custom_id, prompts_of([good]), bad.place) == ("7", ["a"], "Row 2") and "no value" in bad.error
    assert [json.loads(entry.body) for entry in read(name, column="chat")] == [chat("a"), chat("b")]
    with pytest.raises(Refusal, match="'id', 'prompt', 'chat'"):
        read(name, column="text")
    with pytest.raises(Refusal, match="as Parquet"):
        read("text.parquet", "no table")
