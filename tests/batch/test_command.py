"""The command in this process: its output, its exit code, resuming and what it refuses."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from filelock import FileLock
from transformers import pipeline

from hf_fastgen.batch import runner
from hf_fastgen.batch.cli import INTERRUPTED, MANY_FAILED, UNFINISHED
from hf_fastgen.batch.generation import Generation
from hf_fastgen.batch.journal import Journal
from tests.batch.helpers import TEXTS, chat, lines_of, records_in, run, save_model, saved_lines, write_requests
from tests.fill_mask.test_pipeline import TEXTS as MASKED_TEXTS
from tests.fill_mask.test_pipeline import assert_same
from tests.support.spies import calls_to

BODIES = [chat(text, max_tokens=8 - i) for i, text in enumerate(TEXTS)]


def interrupt(model, after=2):
    """Leaves a run with so many results."""
    add = Journal.add

    def add_some(journal, result):
        if journal.saved == after:
            raise KeyboardInterrupt
        add(journal, result)

    write_requests(BODIES)
    with mock.patch.object(Journal, "add", add_some):
        assert run(model) == INTERRUPTED
    assert len(saved_lines()) == after and not Path("out.jsonl").exists()


def test_the_output_has_openais_types(causal):
    types = pytest.importorskip("openai.types")
    from openai.types.chat import ChatCompletion

    bodies = [chat("a"), chat("a", n=2, logprobs=True, top_logprobs=2), {"prompt": "a"}, {"prompt": "a", "logprobs": 1}]
    write_requests([*bodies, chat("a", n=0)])
    assert run(causal, "--max-tokens", "4") == 1
    *good, bad = records_in()
    for body, record in zip(bodies, good, strict=True):
        kind, reply = ChatCompletion if "messages" in body else types.Completion, record["response"]["body"]
        assert kind.model_validate(reply, strict=True, extra="forbid").model_dump(exclude_unset=True) == reply
        assert record["response"]["status_code"] == 200 and record["error"] is None
    assert types.BatchError.model_validate(bad["error"], strict=True).code and bad["response"] is None
    assert all(list(record) == ["id", "custom_id", "response", "error"] for record in records_in())


def test_failures_are_counted_and_keep_their_place(causal, capsys):
    lines = lines_of([*BODIES[:3], {"prompt": "x" * 600}])
    Path("in.jsonl").write_text("".join(["{oops\n", *lines, lines[0]]), "utf-8")
    for _ in range(2):  # the second time, all is done
        assert run(causal) == 3
        assert capsys.readouterr().out.splitlines()[-1] == "out.jsonl has the results of 6 requests, of which 3 failed."
        assert sorted(os.listdir()) == ["in.jsonl", "out.jsonl"]
    records = records_in()
    assert [record["custom_id"] for record in records] == ["request-1", "id-0", "id-1", "id-2", "id-3", "id-0"]
    assert [record["error"] is None for record in records] == [False, True, True, True, False, False]
    assert "earlier request has the id 'id-0'" in records[-1]["error"]["message"]


def test_many_failures_never_wrap_around_to_success(causal):
    write_requests([{}] * 256)
    assert run(causal) == MANY_FAILED


def test_the_progress_bar_has_tokens_a_second(causal, capsys):
    write_requests(BODIES)
    assert run(causal) == 0
    assert "tokens/s, 0 failed" in (bar := capsys.readouterr().err.splitlines()[-1]) and "6/6" in bar


def test_resuming_repeats_no_saved_request(causal):
    interrupt(causal, after=3)
    *kept, cut = saved_lines()
    Path("out.jsonl.partial/results.jsonl").write_bytes(b"".join([kept[0], b"\0\0\n", kept[1], cut[:-1]]))
    Path("in.jsonl").write_text("\r\n".join(lines_of(BODIES)), "utf-8-sig")  # the same requests
    with calls_to(Generation) as calls, mock.patch.object(runner, "_WINDOW", 3):
        assert run(causal) == 0
    assert [len(entries) for _, entries in calls] == [2, 2]
    assert set(kept) < set(Path("out.jsonl").read_bytes().splitlines(True))
    assert run(causal, output="whole.jsonl") == 0 and records_in() == records_in("whole.jsonl")


@pytest.mark.parametrize("step", range(8))
def test_a_stop_at_any_change_to_the_files_is_made_good(causal, step):
    steps = iter(range(100))

    def stopping(function):
        def stop_or_go(path, *args, **kwargs):
            if ".partial" in str(path) and next(steps) == step:
                raise KeyboardInterrupt
            return function(path, *args, **kwargs)

        return stop_or_go

    write_requests(BODIES[-2:])
    with mock.patch.multiple(Path, **{name: stopping(getattr(Path, name)) for name in ("rename", "unlink", "rmdir")}):
        code = run(causal)
    assert code == INTERRUPTED or step > 6
    assert run(causal) == 0 and len(records_in()) == 2 and sorted(os.listdir()) == ["in.jsonl", "out.jsonl"]


def test_resuming_is_refused_after_any_change(causal, capsys):
    folder = shutil.copytree(causal, "model")
    interrupt(folder)
    saved = saved_lines()

    def refusal(*options):
        assert run(folder, *options) == UNFINISHED and saved_lines() == saved
        return capsys.readouterr().err.splitlines()[-1]

    for options in (["--seed", "1"], ["--no-exact"], ["--temperature", "0"], ["--dtype", "bfloat16"]):
        assert options[0] in refusal(*options)
    write_requests([*BODIES[:-1], chat("other")])
    assert "differs in: the requests." in refusal()
    write_requests(BODIES)
    save_model(folder, initializer_range=0.2)
    shutil.copy(causal / "config.json", folder)  # only the weights differ
    assert "differs in: the model." in refusal()
    assert run(causal) == 0


def test_no_other_file_is_overwritten(causal, capsys):
    write_requests(BODIES[-1:])
    assert run(causal, output="earlier.jsonl") == 0
    Path("empty").touch()
    Path("a.partial").write_text("mine")
    Path("b.partial").mkdir()
    Path("b.partial/results.jsonl").write_text("mine")
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    for output in ("in.jsonl", "earlier.jsonl", "empty", "a", "b", "b.partial"):
        assert run(causal, "--seed", "1", output=output) == UNFINISHED
        assert "another output" in capsys.readouterr().err
    assert before == {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_a_second_run_is_kept_out(causal, capsys):
    interrupt(causal)
    with FileLock("out.jsonl.partial/run.lock"):
        assert run(causal) == UNFINISHED
    assert "Another run is writing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("\n", [], "no request"),
        ('{"prompt": "a"}', [], "--column"),
        (None, [], "No such file"),
        ('{"a": "a"}', ["--column", "a", "--params", '{"frobnicate": 1}'], "`frobnicate` is unknown"),
        ('{"a": "a"}', ["--column", "a", "--max-tokens", "0"], "`max_tokens` has to be"),
        ('{"a": "a"}', ["--column", "a", "--task", "fill-mask"], "Cannot load"),
    ],
)
def test_a_run_that_cannot_start_leaves_nothing(causal, capsys, content, options, cause):
    if content is not None:
        Path("in.jsonl").write_text(content)
    assert run(causal, *options) == UNFINISHED and cause in capsys.readouterr().err
    assert set(os.listdir()) <= {"in.jsonl"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fill_mask_gives_stocks_answers(masked, dtype):
    Path("in.txt").write_text("\n".join([*MASKED_TEXTS, "no mask"]))
    assert run(masked, "--task", "fill-mask", "--params", '{"top_k": 2}', "--dtype", dtype, source="in.txt") == 1
    *good, bad = records_in()
    stock = pipeline("fill-mask", str(masked), dtype=getattr(torch, dtype), device="cpu")
    assert_same([record["response"]["body"]["answers"] for record in good], stock(MASKED_TEXTS, top_k=2))
    assert bad["error"]["message"] == "Line 6: The text has no <mask>."


def test_quoting_none_makes_each_line_a_request(causal, capsys):
    Path("in.tsv").write_text('id\ttext\na\t"the cat\nb\tsat\nc\tthe end"\n')
    options = "--column", "text", "--id-column", "id", "--max-tokens", "1"
    assert run(causal, *options, source="in.tsv") == UNFINISHED and "Line 2 of in.tsv" in capsys.readouterr().err
    assert run(causal, *options, "--quoting", "none", source="in.tsv") == 0
    assert [record["custom_id"] for record in records_in()] == ["a", "b", "c"]


def test_a_masked_model_does_not_generate(masked, capsys):
    write_requests(BODIES)
    assert run(masked) == UNFINISHED and "--task fill-mask" in capsys.readouterr().err


def test_any_id_survives(causal):
    custom_id = "a\u2028b\ud83d é"
    Path("in.jsonl").write_text(json.dumps({"id": custom_id, "text": "a"}))
    assert run(causal, "--column", "text", "--id-column", "id") == 0 and records_in()[0]["custom_id"] == custom_id
