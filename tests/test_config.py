import copy
import json
import pickle
import subprocess
import sys
import warnings

import pytest
import transformers
from transformers import AutoModelForCausalLM, GenerationConfig, pipeline
from transformers.utils import get_json_schema

import hf_fastgen
from hf_fastgen import FastGenerationConfig, FastNoBadWordsLogitsProcessor
from tests.integration.test_plugin import is_fast
from tests.support.models import tiny_model
from tests.support.spies import calls_to
from tests.support.tokenizers import tokenizer_of
from tests.support.tools import TOOLS


def test_works_without_install_and_after_uninstall_and_leaves_other_calls_alone():
    model, config = tiny_model("gpt2"), FastGenerationConfig()
    assert is_fast(model, generation_config=config) and not is_fast(model)
    hf_fastgen.install()
    hf_fastgen.uninstall()
    assert is_fast(model, generation_config=config) and not is_fast(model)
    model.generation_config = config
    assert is_fast(model)


@pytest.mark.parametrize("place", ["model", "constructor", "call"])
def test_reaches_through_the_text_generation_pipeline(place):
    if place == "constructor" and transformers.__version__.startswith(("4.", "5.0.")):
        pytest.skip("this version's pipelines take no generation config")
    model = tiny_model("gpt2", vocab_size=300)
    config = FastGenerationConfig(bad_words_ids=[[9]], max_new_tokens=2, pad_token_id=0)
    given = {place: {"generation_config": config}}
    if place == "model":
        model.generation_config = config
    generator = pipeline("text-generation", model, tokenizer=tokenizer_of("byte_level"), **given.get("constructor", {}))
    with calls_to(FastNoBadWordsLogitsProcessor) as steps:
        generator("the cat", max_new_tokens=2, **given.get("call", {}))
    assert steps


@pytest.mark.slow
def test_a_saved_model_loads_with_and_without_hf_fastgen_and_importing_that_changes_nothing(tmp_path):
    model = tiny_model("gpt2")
    assert model.generation_config._from_model_config  # under which stock drops unknown entries on load
    model.generation_config = FastGenerationConfig(**model.generation_config.to_dict(), fastgen="processors")
    model.save_pretrained(tmp_path)
    assert FastGenerationConfig.from_pretrained(tmp_path) == model.generation_config
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    with hf_fastgen.install(False):
        assert is_fast(loaded)
    script = (
        "import sys, torch, transformers; model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]);"
        "model.generate(torch.tensor([[5]]), max_new_tokens=1); assert 'hf_fastgen' not in sys.modules;"
        "G = transformers.GenerationMixin; before = dict(vars(G)); import hf_fastgen; assert dict(vars(G)) == before"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 0


def test_loads_a_plain_config(tmp_path):
    GenerationConfig(num_beams=3).save_pretrained(tmp_path)
    config = FastGenerationConfig.from_pretrained(tmp_path)
    assert (config.num_beams, config.fastgen) == (3, True)


def test_unpickling_attaches_the_hooks():
    saved = pickle.dumps(FastGenerationConfig())
    hf_fastgen.api.patches.State.is_permanent = False
    hf_fastgen.uninstall()
    assert is_fast(tiny_model("gpt2"), generation_config=pickle.loads(saved))


def test_reads_format_1_and_refuses_a_later_one(tmp_path):
    path = tmp_path / "generation_config.json"
    path.write_text(json.dumps({"fastgen": "processors", "fastgen_format": 1, "num_beams": 2}))
    assert FastGenerationConfig.from_pretrained(tmp_path).fastgen == "processors"
    path.write_text(json.dumps({"fastgen_format": 99}))
    with pytest.raises(ValueError, match="Upgrade hf_fastgen"):
        FastGenerationConfig.from_pretrained(tmp_path)


def test_forced_words_and_breakers_are_saved_from_any_collection(tmp_path):
    options = dict(force_words=("cat", {"b", "a"}, ("c",)), dry_sequence_breakers={"\n", ":"}, num_beams=2)
    FastGenerationConfig(**options, skip_special_tokens=False).save_pretrained(tmp_path)
    loaded = FastGenerationConfig.from_pretrained(tmp_path)
    assert loaded.force_words == ["cat", ["a", "b"], ["c"]] and sorted(loaded.dry_sequence_breakers) == ["\n", ":"]
    assert loaded.skip_special_tokens is False


def test_tools_are_saved_as_schemas_in_their_order_and_pickled_as_they_are(tmp_path):
    choice = {"type": "function", "function": {"name": "get"}}
    config = FastGenerationConfig(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        config.save_pretrained(tmp_path)
    loaded = FastGenerationConfig.from_pretrained(tmp_path)
    assert loaded == config and (loaded.tool_choice, loaded.parallel_tool_calls) == (choice, False)
    assert loaded.tools == json.dumps([get_json_schema(TOOLS[0]), *TOOLS[1:]])
    assert pickle.loads(pickle.dumps(config)).tools == TOOLS and copy.deepcopy(config).tools is TOOLS
