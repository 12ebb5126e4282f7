"""Runs that the last release left half done go on. That release wrote all of `released/`, so never record it again."""

import shutil
from pathlib import Path

import pytest

from hf_fastgen.batch.generation import Generation
from tests.batch.helpers import records_in, run, saved_lines
from tests.support.spies import calls_to

READING = {"jsonl": [], "csv": ["--column", "text", "--id-column", "id", "--system", "Hi"]}


@pytest.mark.parametrize(("kind", "failures"), [("jsonl", 2), ("csv", 1)])
def test_a_half_done_run_ends_as_the_release_would_have_ended_it(kind, failures):
    shutil.copytree(Path(__file__).with_name("released"), ".", dirs_exist_ok=True)
    output, expected = f"{kind}.out", records_in(f"{kind}.whole")
    saved = saved_lines(output)
    with calls_to(Generation) as calls:
        code = run("model", *READING[kind], "--max-tokens", "6", "--seed", "7", source=f"in.{kind}", output=output)
    assert code == failures and records_in(output) == expected
    assert len(saved) == 3 and set(saved) < set(Path(output).read_bytes().splitlines(True))
    assert [len(entries) for _, entries in calls] == [len(expected) - len(saved)]
