import sys

import pytest
import transformers
from transformers import AutoModelForMaskedLM, BertConfig

from hf_fastgen.cli.main import main
from hf_fastgen.engine.beam.loop import BeamLoop
from hf_fastgen.tasks.fill_mask.task_runner import TaskRunner
from tests.support.models import tiny_model
from tests.support.spies import calls_to
from tests.support.tokenizers import tokenizer_of


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys, device):
    def run(family, *arguments):
        if family == "bert":
            sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=4, intermediate_size=48)
            AutoModelForMaskedLM.from_config(BertConfig(vocab_size=300, **sizes)).save_pretrained(tmp_path)
        elif family:
            tiny_model(family, vocab_size=300).save_pretrained(tmp_path)
        tokenizer_of("byte_level").save_pretrained(tmp_path)
        quick = ["--runs=1", "--max-new-tokens=2", f"--device={device}"]
        monkeypatch.setattr(sys, "argv", ["hf_fastgen", "--compare", str(tmp_path), *quick, *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, capsys.readouterr().out

    verbosity = transformers.logging.get_verbosity()
    yield run
    transformers.logging.set_verbosity(verbosity)


@pytest.mark.parametrize(("family", "jobs"), [("llama", 5), ("t5", 4), ("bert", 2)])
def test_each_kind_of_model(compare, family, jobs):
    with calls_to(*((TaskRunner, "__call__") if family == "bert" else (BeamLoop, "steps"))) as runs:
        code, out = compare(family)
    assert code == 0 and out.count("x  same\n") == jobs and "in float32" in out
    assert len(runs) == (4 if family == "bert" else 2)  # on our side alone


def test_a_wrong_answer_is_reported(compare, monkeypatch):
    result = BeamLoop._result
    monkeypatch.setattr(BeamLoop, "_result", lambda *args: result(*args) + 1)
    code, out = compare("llama")
    assert code == 1 and "1 of 1 differ" in out and "please report it" in out
    code, out = compare("llama", "--dtype=bfloat16")
    assert code == 0 and "`--dtype float32` checks exactly" in out


def test_what_cannot_be_loaded_is_named(compare):
    assert "Cannot load" in compare(None)[0]
    assert "Cannot use the device 'gpu'" in compare("llama", "--device=gpu")[0]
