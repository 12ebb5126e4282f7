import copy
import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers import GenerationConfig, GenerationMixin, pipeline
from transformers.pipelines import PIPELINE_REGISTRY

import hf_fastgen
from hf_fastgen import FastGenerationConfig, FastNoBadWordsLogitsProcessor
from hf_fastgen.planning import report
from hf_fastgen.planning.call import Defaults
from hf_fastgen.utils import compat
from tests.support.models import FAMILIES, inputs_for, tiny_model
from tests.support.spies import calls_to
from tests.support.tokenizers import tokenizer_of

OPTIONS = dict(
    bad_words_ids=[[token] for token in range(8, 14)] + [[a, b] for a in range(14, 48) for b in range(14, 48, 3)],
    sequence_bias=[[[20], 1.5], [[21, 22], 3.0]],
    suppress_tokens=[30, 31],
    begin_suppress_tokens=[32],
    repetition_penalty=1.3,
    no_repeat_ngram_size=2,
    min_new_tokens=3,
    max_new_tokens=10,
)


def patched():
    return {**vars(GenerationMixin), "task": PIPELINE_REGISTRY.supported_tasks["fill-mask"]}


def is_fast(model, **options):
    with calls_to(FastNoBadWordsLogitsProcessor) as steps:
        model.generate(**inputs_for(model), bad_words_ids=[[9]], max_new_tokens=1, **options)
    return bool(steps)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("level", [True, "processors"])
@pytest.mark.parametrize("beams", [1, 3])
def test_whole_calls_equal_stock(device, family, level, beams):
    model = tiny_model(family, device)
    options = {**inputs_for(model), **OPTIONS, "num_beams": beams}
    if family != "whisper":
        options["encoder_no_repeat_ngram_size"] = 2
    expected = model.generate(**options)
    with hf_fastgen.install(level), calls_to(FastNoBadWordsLogitsProcessor) as steps:
        assert torch.equal(model.generate(**options), expected)
    assert steps


@pytest.mark.parametrize("family", FAMILIES[:4])
def test_the_processors_level_draws_stocks_very_tokens(device, family):
    model = tiny_model(family, device)
    options = {**inputs_for(model), **OPTIONS, "do_sample": True, "top_k": 20, "top_p": 0.9, "min_p": 0.01}
    options.update(typical_p=0.95, encoder_no_repeat_ngram_size=2, encoder_repetition_penalty=1.2)
    torch.manual_seed(1)
    expected = model.generate(**options)
    torch.manual_seed(1)
    with hf_fastgen.install(), calls_to(hf_fastgen.FastTopPLogitsWarper) as steps:
        assert torch.equal(model.generate(**options, fastgen="processors"), expected)
    assert steps


@pytest.mark.parametrize("beams", [1, 2])
def test_stop_strings_equal_stock(device, beams):
    tokenizer = tokenizer_of("wordpiece")
    model = tiny_model("llama", device)
    options = {**inputs_for(model), "max_new_tokens": 12, "tokenizer": tokenizer, "num_beams": beams}
    free = model.generate(**options)
    options["stop_strings"] = [tokenizer.decode(free[0, 9:11]).removeprefix("##")]
    expected = model.generate(**options)
    assert not torch.equal(expected, free)
    with hf_fastgen.install(), calls_to(hf_fastgen.FastStopStringCriteria) as steps:
        assert torch.equal(model.generate(**options), expected)
        with pytest.raises(ValueError, match="tokenizer"):
            model.generate(**{**options, "tokenizer": None})
    assert steps


def test_uninstall_restores_everything_and_installs_nest():
    model, before = tiny_model("gpt2"), patched()
    with hf_fastgen.install():
        with hf_fastgen.install(False):
            assert not is_fast(model)
        assert is_fast(model)
    assert patched() == before
    hf_fastgen.install()
    hf_fastgen.install()
    hf_fastgen.uninstall()
    hf_fastgen.uninstall()
    assert patched() == before and not is_fast(model)


@pytest.mark.parametrize("endings", list(itertools.permutations(range(3))), ids=str)
def test_blocks_may_end_in_any_order(endings):
    before, levels = patched(), [True, False, "processors"]
    blocks = {place: hf_fastgen.install(level) for place, level in enumerate(levels)}
    for block in blocks.values():
        block.__enter__()
    for place in endings:
        assert Defaults.level == levels[max(blocks)] and patched() != before
        blocks.pop(place).__exit__(None, None, None)
    assert patched() == before


@pytest.mark.parametrize("moment", ["_extract_generation_mode_kwargs", "_prepare_special_tokens"])
def test_a_call_keeps_the_level_and_the_defaults_that_it_started_with(moment):
    model, before, reports = tiny_model("gpt2"), patched(), []
    options = dict(inputs_for(model), num_beams=4, num_beam_groups=2, diversity_penalty=5.0, num_return_sequences=4)
    with hf_fastgen.install():
        expected = model.generate(**options, max_new_tokens=4)

    def after_an_uninstall(*args, **kwargs):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(hf_fastgen.uninstall).result()
        return step(*args, **kwargs)

    step = getattr(model, moment)
    setattr(model, moment, after_an_uninstall)
    hf_fastgen.install(speculate=False, fast_matmul=False)
    with report.observe(reports.append):
        assert torch.equal(model.generate(**options, max_new_tokens=4), expected)
    for name in ("speculate", "fast_matmul"):
        assert str(reports[0].paths[name]) == f"`{name}` is False"
    assert patched() == before


def test_a_call_within_a_call_may_have_an_install_of_its_own():
    model, inner = tiny_model("gpt2"), []

    def processor(input_ids, scores):
        inner.append(is_fast(model))
        with hf_fastgen.install(False):
            inner.append(is_fast(model))
        return scores

    with hf_fastgen.install():
        model.generate(**inputs_for(model), logits_processor=[processor], max_new_tokens=1)
    assert inner == [True, False]


def test_a_later_patch_by_somebody_else_survives_uninstall(monkeypatch):
    model = tiny_model("gpt2")
    hf_fastgen.install()
    with calls_to(GenerationMixin, "_get_logits_processor") as theirs:
        hf_fastgen.uninstall()
        assert not is_fast(model) and theirs


@pytest.mark.parametrize("winner", range(4))
@pytest.mark.parametrize("level", [True, False])
def test_the_call_beats_the_passed_config_the_models_and_install(winner, level):
    model = tiny_model("gpt2")
    levels = [not level] * winner + [level] + [None] * (3 - winner)
    hf_fastgen.install(levels[0])
    if levels[1] is not None:
        model.generation_config = FastGenerationConfig(fastgen=levels[1], pad_token_id=0)
    config = GenerationConfig() if levels[2] is None else FastGenerationConfig(fastgen=levels[2])
    assert is_fast(model, generation_config=config, fastgen=levels[3]) == level


def test_a_bad_level_is_refused():
    with pytest.raises(ValueError, match="`fastgen` has to be.*'fast'"):
        hf_fastgen.install("fast")
    with hf_fastgen.install(), pytest.raises(ValueError, match="`fastgen` has to be.*1"):
        is_fast(tiny_model("gpt2"), fastgen=1)


def test_an_untested_version_gets_one_warning(monkeypatch):
    monkeypatch.setattr(compat, "installed_version", lambda: "5.99.0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hf_fastgen.install()
        hf_fastgen.uninstall()
        FastGenerationConfig()
    assert len(caught) == 1 and "5.99.0" in str(caught[0].message)


@pytest.mark.parametrize("changed", [lambda self, config, criteria: None, None])
def test_a_changed_hook_is_an_error_that_leaves_nothing_patched(monkeypatch, changed):
    monkeypatch.setattr(GenerationMixin, "_get_stopping_criteria", changed)
    before = patched()
    with pytest.raises(RuntimeError, match="_get_stopping_criteria"):
        hf_fastgen.install()
    assert patched() == before


@pytest.mark.parametrize("attached", [False, True])
def test_a_class_passed_by_hand_replaces_the_built_one_only_with_hooks(attached):
    model = tiny_model("gpt2")
    if attached:
        FastGenerationConfig()
    own = [FastNoBadWordsLogitsProcessor([[8]])]
    options = dict(max_new_tokens=1, return_dict_in_generate=True, output_scores=True)
    scores = model.generate(**inputs_for(model), **options, bad_words_ids=[[9]], logits_processor=own).scores[0]
    assert scores[0].isinf().nonzero().flatten().tolist() == ([8] if attached else [8, 9])


@pytest.mark.parametrize("place", ["passed", "model"])
def test_long_lists_in_a_config_are_not_copied_and_the_config_is_untouched(place):
    class Entry(list):
        def __deepcopy__(self, memo):
            copies.append(self)
            return Entry(self)

    copies, model = [], tiny_model("gpt2")
    config = model.generation_config if place == "model" else copy.deepcopy(model.generation_config)
    config.update(bad_words_ids=[Entry(entry) for entry in OPTIONS["bad_words_ids"]], max_new_tokens=6)
    options = {**inputs_for(model), "generation_config": config if place == "passed" else None}
    expected, before = model.generate(**options), dict(vars(config))
    copies.clear()
    with hf_fastgen.install():
        assert torch.equal(model.generate(**options), expected)
    assert not copies and vars(config) == before


def test_threads_share_a_model():
    model = tiny_model("llama")

    def run(token):
        return model.generate(**inputs_for(model), bad_words_ids=[[token]], max_new_tokens=8, num_beams=token % 3 + 1)

    expected = [run(token) for token in range(8, 24)]
    with hf_fastgen.install(), ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, range(8, 24)), expected))


def test_the_text_generation_pipeline_supplies_its_tokenizer():
    generator = pipeline(
        "text-generation", model=tiny_model("gpt2", vocab_size=300), tokenizer=tokenizer_of("byte_level")
    )
    options = dict(do_sample=False, max_new_tokens=8, stop_strings=[""])
    expected = generator("the cat", **options, tokenizer=generator.tokenizer)
    with hf_fastgen.install():
        assert generator("the cat", **options) == expected


@pytest.mark.checkpoint
def test_a_real_model():
    name = "distilbert/distilgpt2"
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    options = dict(
        tokenizer("The Statue of Liberty is in New", return_tensors="pt"), max_new_tokens=16, tokenizer=tokenizer
    )
    options.update(bad_words_ids=[tokenizer.encode(" York City")], stop_strings=["."], repetition_penalty=1.2)
    expected = model.generate(**options)
    with hf_fastgen.install():
        assert torch.equal(model.generate(**options), expected)
        assert "FastStopStringCriteria" in hf_fastgen.explain(model, **options).fast
