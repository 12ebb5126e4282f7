"""`python -m hf_fastgen`, beside plain `python`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import pipeline

import hf_fastgen
from hf_fastgen.cli.main import main
from hf_fastgen.cli.summary import Summary
from hf_fastgen.planning.report import observe, observe_lists
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import tokens_fed
from tests.support.tokenizers import tokenizer_of

ROOT = Path(__file__).parent.parent.parent
LOOKS_AROUND = """
import atexit, pickle, sys
print("begun", file=sys.stderr)
class Thing: ...
print(sys.argv, sys.path[0], __name__, __file__, __spec__ and __spec__.name, sorted(globals()))
atexit.register(lambda: print(len(pickle.dumps(Thing()))))
def fail():
    raise KeyError("lost")
"""
STARTS_PROCESSES = """
import multiprocessing, os, signal, torch
from hf_fastgen.planning.call import Defaults
from tests.support.models import inputs_for, tiny_model
torch.set_num_threads(1)  # its threads do not survive a fork
EXACT = Defaults.speed["exact"]  # already on import
def work(*methods):
    model = tiny_model("llama")
    model.generate(**inputs_for(model), max_new_tokens=2)
    print(EXACT, flush=True)
    for method in methods:
        child = multiprocessing.get_context(method).Process(target=work, args=["fork"] * (method == "spawn"))
        child.start()
        child.join()
    if not methods:
        os.kill(os.getpid(), signal.SIGKILL)
if __name__ == "__main__":
    work("fork", "spawn")
"""


def python(folder, *arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    command = [sys.executable, *arguments]
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    return ended.returncode, ended.stdout, ended.stderr.rpartition("begun\n")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "start", "ending"),
    [
        ("app/__main__.py", "", "fail()"),
        ("-m app", "", "sys.exit(3)"),
        ("app", "import hf_fastgen", "raise KeyboardInterrupt"),  # what transformers imports may change this exit code
    ],
    ids=["script", "module", "folder"],
)
def test_arguments_exit_code_and_traceback_are_pythons(tmp_path, command, start, ending):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(start + LOOKS_AROUND + ending)
    arguments = [*command.split(), "--quiet", "-m", "--", "two words", "--help"]
    code, out, err = python(tmp_path, *arguments)
    assert code and "two words" in out
    summary = "hf_fastgen: 0 generate calls, 0 on its loops.\n"
    assert python(tmp_path, "-m", "hf_fastgen", *arguments) == (code, out, err + summary)


@pytest.mark.slow
def test_unchanged_code_gives_its_answer_and_a_summary(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os; os.environ['HF_HOME'] = 'elsewhere'\n"
        "from tests.support.models import inputs_for, tiny_model\n"
        "model = tiny_model('llama')\n"
        "print(model.generate(**inputs_for(model), num_beams=4, max_new_tokens=4).tolist())"
    )
    code, out, err = python(tmp_path, "-m", "hf_fastgen", "--prefix-cache", "1MiB", "job.py")
    model = tiny_model("llama")
    assert (code, out) == (0, f"{model.generate(**inputs_for(model), num_beams=4, max_new_tokens=4).tolist()}\n")
    assert "1 generate call, 1 on its loops.\n  Not computed: " in err and "set HF_HOME after the imports" in err


@pytest.mark.slow
def test_processes_that_the_program_starts_get_the_plugin_and_count(tmp_path):
    (tmp_path / "job.py").write_text(STARTS_PROCESSES)
    code, out, err = python(tmp_path, "-m", "hf_fastgen", "--no-exact", "job.py")
    assert (code, out) == (0, "False\n" * 4) and "hf_fastgen: 4 generate calls, 4 on its loops." in err


def test_the_summary_counts_tokens_and_says_what_to_change():
    model, summary = tiny_model("gpt2", vocab_size=300), Summary()
    options = dict(inputs_for(model), num_beams=4, max_new_tokens=4, min_new_tokens=4)
    generator = pipeline("text-generation", tiny_model("gpt2", vocab_size=300), tokenizer=tokenizer_of("byte_level"))
    with tokens_fed(model) as stock:
        model.generate(**options)
    with hf_fastgen.install(), observe(summary.add_call), observe_lists(summary.add_paths):
        with tokens_fed(model) as ours:
            model.generate(**options)
        assert f"Not computed: {sum(stock) - sum(ours)} of the {sum(stock)} tokens" in str(summary)
        hf_fastgen.explain(model, **options)
        model.train()
        model.generate(**options), model.generate(**options)
        generator(["a", "b"], max_new_tokens=1, batch_size=1)
    lines = str(summary).splitlines()
    assert lines[0] == "hf_fastgen: 5 generate calls, 5 on its loops."
    assert "Call `model.eval()`" in str(summary) and 'To change: Pass `batch_size="auto"`' in str(summary)
    assert lines[2].startswith("  Closed in 2 calls") and "one input" not in str(summary)


@pytest.mark.parametrize(
    ("options", "overrides", "advice"),
    [
        ({"fastgen": "processors"}, {}, "Remove `fastgen=`"),
        ({"cache_implementation": "static"}, {}, "Leave out `cache_implementation`"),
        ({"use_cache": False}, {}, "`use_cache=True`"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, {}, "Leave out `output_attentions`"),
        ({"attention_mask": torch.tensor([[1] * 6 + [0]] * 3)}, {}, 'padding_side="left"'),
        ({}, {"hook": True}, "Remove the hook"),
    ],
    ids=str,
)
def test_advice_fits_the_reasons_that_calls_give(options, overrides, advice):
    model = tiny_model("llama", **overrides)
    if "hook" in overrides:
        model.lm_head.register_forward_hook(lambda *_: None)
    with hf_fastgen.install():
        explanation = hf_fastgen.explain(model, **inputs_for(model) | options, num_beams=2, max_new_tokens=2)
    assert advice in explanation.partition("What you can change:")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name a script"),
        ("missing.py", "there is no file 'missing.py'"),
        ("--compare model script.py", "--compare runs no code"),
        ("--dtype float32 -m json", "--dtype needs --compare"),
        ("--compare model --runs 0", "an integer above 0"),
        ("--prefix-cache much -m json", "--prefix-cache: .*'much'"),
    ],
)
def test_bad_arguments(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["hf_fastgen", *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert re.search(message, capsys.readouterr().err)
