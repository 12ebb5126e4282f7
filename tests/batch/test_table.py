"""Reading the results: an output whose name ends in .csv, and the example in the docs."""

import csv
import datetime
import json
import os
from pathlib import Path
from unittest import mock

import pytest

from hf_fastgen.batch.cli import INTERRUPTED, UNFINISHED
from hf_fastgen.batch.journal import Journal
from tests.batch.helpers import chat, records_in, run, write_requests
from tests.test_docs import ROOT, examples

pytestmark = pytest.mark.any_version
OPTIONS = "--column", "text", "--max-tokens", "4"
FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\t=A1", "\r\n-A1", "＝A1"]
HARMLESS = ["-5", "+1.5e3", "a=b", "007", 'a "word", and\na line', "café 世界"]


def rows_in(name="out.csv"):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_the_table_has_the_inputs_columns_and_the_replies(causal):
    Path("in.csv").write_text('note;text;reply;note\n"x\ny";the cat;old;z\nempty;;;\nshort;a\n1;2;3;4;5\n', "utf-8")
    assert run(causal, *OPTIONS, source="in.csv", output="out.CSV") == run(causal, *OPTIONS, source="in.csv") == 2
    cat, _, a, wide = records_in()
    cat, a = (record["response"]["body"]["choices"][0]["text"] for record in (cat, a))
    assert rows_in("out.CSV") == [
        ["note", "text", "reply", "note.1", "reply.1", "finish_reason", "error"],
        ["x\ny", "the cat", "old", "z", cat, "length", ""],
        ["empty", "", "", "", "", "", "Row 3 (line 4): There is no value for `text`: it is empty."],
        ["short", "a", "", "", a, "length", ""],
        ["", "", "", "", "", "", wide["error"]["message"]],
    ]


def test_no_cell_is_a_formula(causal):
    lines = (json.dumps({"text": "a", "=name": text}) for text in [*FORMULAS, "\0=A1", *HARMLESS])
    Path("in.jsonl").write_text("\n".join(lines))
    assert run(causal, *OPTIONS, "--params", '{"regex": "=A1"}', output="out.csv") == 0
    _, given, replies, *_ = zip(*rows_in(), strict=True)
    assert list(given) == [*(f"'{text}" for text in ["=name", *FORMULAS, "=A1"]), *HARMLESS]
    assert set(replies) == {"reply", "'=A1"}


def test_each_choice_of_openais_requests_has_a_row(causal):
    write_requests([chat("a", n=2, regex="one"), {"prompt": "a", "regex": "two"}, {"input": "a", "regex": "three"}])
    assert run(causal, output="out.csv") == 0
    rows = [["id-0", "one", "stop"]] * 2 + [["id-1", "two", "stop"], ["id-2", "three", "completed"]]
    assert [row[:3] for row in rows_in()] == [["custom_id", "reply", "finish_reason"], *rows]


def test_the_example_in_the_docs_reads_replies_and_errors(causal):
    write_requests([chat("a", regex="one"), chat("a", max_tokens=-1)])
    assert run(causal) == 1
    exec(examples(ROOT / "docs/batch.md")[0], names := {})
    assert names["replies"] == {"id-0": "one"} and names["errors"]["id-1"].startswith("Line 2: `max_tokens`")


def test_parquet_keeps_its_other_columns(causal):
    datasets = pytest.importorskip("datasets")
    columns = {"text": ["a"], "day": [datetime.date(2024, 2, 29)], "tags": [["é", "b"]], "score": [-0.5]}
    datasets.Dataset.from_dict(columns).to_parquet("in.parquet")
    assert run(causal, *OPTIONS, source="in.parquet", output="out.csv") == 0
    assert [row[:4] for row in rows_in()] == [list(columns), ["a", "2024-02-29", '["é", "b"]', "-0.5"]]


def test_fill_mask_has_its_answers_as_json(masked):
    Path("in.txt").write_text("the <mask> sat")
    for output in ("out.csv", "out.jsonl"):
        assert run(masked, "--task", "fill-mask", source="in.txt", output=output) == 0
    _, (text, reply, *_) = rows_in()
    assert text == "the <mask> sat" and json.loads(reply) == records_in()[0]["response"]["body"]["answers"]


@pytest.mark.parametrize("stopped_at", [(Journal, "finish"), (Path, "unlink")], ids=["before", "after"])
def test_a_run_that_stops_around_writing_the_table_is_made_good(causal, capsys, stopped_at):
    Path("in.csv").write_text("text\nthe cat\na\n")
    files = {"source": "in.csv", "output": "out.csv"}
    with mock.patch.object(*stopped_at, side_effect=KeyboardInterrupt):
        assert run(causal, *OPTIONS, **files) == INTERRUPTED
    written = Path("out.csv").read_bytes() if Path("out.csv").exists() else None
    Path("out.csv").write_text("mine")
    assert run(causal, *OPTIONS, **files) == UNFINISHED and "never overwritten" in capsys.readouterr().err
    Path("out.csv").write_bytes(written) if written else Path("out.csv").unlink()
    assert run(causal, *OPTIONS, **files) == 0 and len(rows_in()) == 3 and sorted(os.listdir()) == ["in.csv", "out.csv"]
    assert run(causal, *OPTIONS, **files) == UNFINISHED and len(rows_in()) == 3
