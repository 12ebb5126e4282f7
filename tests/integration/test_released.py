"""What the last release saved, documented and drew still holds."""

import json
import pickle
import subprocess
import sys

import pytest
import torch
import transformers

import hf_fastgen
from hf_fastgen.options.declarations import OPTIONS
from tests.integration.released.record import DRAWS, HERE, SAVED, drawn, tokens_under
from tests.test_docs import examples

# A pickle of transformers' own config holds the fields of one version.
FOLDER = HERE / transformers.__version__
pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="the release was not recorded on this transformers")


def recorded(name):
    return json.loads((FOLDER / "tokens.json").read_text())[name]


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("case", DRAWS)
def test_a_seed_gives_the_same_tokens(family, case):
    assert drawn(family, case) == recorded(f"{family} {case}")


@pytest.mark.parametrize("path", sorted(HERE.glob("*/generation_config.json")), ids=lambda path: path.parent.name)
def test_a_saved_config_opens_whole(path, tmp_path):
    config = hf_fastgen.FastGenerationConfig.from_pretrained(path.parent)
    assert {name: getattr(config, name) for name in SAVED} == SAVED and config.fastgen is True
    assert tokens_under(config) == recorded("plain")
    config.save_pretrained(tmp_path)
    saved_again = json.loads((tmp_path / path.name).read_text())
    assert SAVED.items() <= saved_again.items()


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pickle")), ids=lambda path: path.stem)
def test_a_pickle_opens_whole(path):
    config = pickle.loads(pickle.dumps(pickle.loads(path.read_bytes())))
    if path.stem == "pipeline":  # stock's class, which attaches nothing
        hf_fastgen.install()
    assert path.stem != "scorer" or config.beam_scorer is hf_fastgen.FastBeamScorer
    assert path.stem != "generator" or isinstance(config.seed, torch.Generator)
    assert tokens_under(config) == recorded(path.stem)


def test_each_path_that_a_release_has_put_into_a_config_opens():
    """When a class moves, its old module goes into `released_paths.py`, and its new one into this file."""
    paths = (HERE / "class_paths.txt").read_text().split()
    classes = [pickle.loads("c{}\n{}\n.".format(*path.split(":")).encode()) for path in paths]
    assert classes == [getattr(hf_fastgen, path.split(":")[1]) for path in paths]
    assert {f"{kind.__module__}:{kind.__name__}" for kind in classes} <= set(paths)


def test_a_pickle_takes_the_options_that_came_after_it():
    saved = (FOLDER / "plain.pickle").read_bytes()
    config = pickle.loads(saved)
    newer = [name for name in OPTIONS if name.encode() not in saved]
    assert {"json_schema", "exact"} <= set(newer)
    assert {name: vars(config).get(name, "missing") for name in newer} == dict.fromkeys(newer)
    assert config.seed == SAVED["seed"] and not config.update(top_n_sigma=1.0)


@pytest.mark.slow
def test_a_pickle_opens_in_a_process_that_has_imported_nothing():
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).beam_scorer.__name__)"
    output = subprocess.check_output([sys.executable, "-c", script, FOLDER / "scorer.pickle"], text=True)
    assert output == "FastBeamScorer\n"


@pytest.mark.checkpoint
@pytest.mark.slow
@pytest.mark.parametrize("page", sorted((HERE / "examples").iterdir()), ids=lambda page: page.stem)
def test_its_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared_start = [] if page.stem in ("README", "usage") else examples(page.with_stem("usage"))[:1]
    exec("\n".join(shared_start + examples(page)), {"__name__": "example"})
