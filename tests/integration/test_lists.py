"""`batch_size="auto"`: each prompt gets what it gets alone."""

import copy
import gc
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import LogitsProcessor, TextGenerationPipeline, TextIteratorStreamer, pipeline
from transformers.pipelines.pt_utils import KeyDataset

import hf_fastgen
from hf_fastgen.tasks.text_generation import batcher as scheduler
from hf_fastgen.tasks.text_generation.batch_rules import BATCHING, PADDING
from tests.support.compare import lazy_generators
from tests.support.models import tiny_model
from tests.support.spies import list_batches, tokens_fed
from tests.support.tokenizers import tokenizer_of

PROMPTS = [
    "the cat",
    "a",
    "the dog ran to the end of it",
    "stop",
    "the cat sat on the mat",
    "b",
    "banana ab",
    "the cat",
]
ENDS = list(range(1, 40))  # so many that rows end at different steps
BASE = dict(do_sample=False, max_new_tokens=8, eos_token_id=ENDS, return_tensors=True)
A, B = tokenizer_of("byte_level").convert_tokens_to_ids(["a", "b"])


def generator_of(family="gpt2", device="cpu", kind=TextGenerationPipeline, **overrides):
    model = tiny_model(family, device, vocab_size=300, **overrides)
    return pipeline("text-generation", model, tokenizer=tokenizer_of("byte_level"), device=device, pipeline_class=kind)


def batched(generator, inputs, **options):
    """The results, and the places of the prompts in each batch."""
    with hf_fastgen.install(), list_batches() as runs:
        results = list(generator(inputs, **options))
    return results, runs


# With the batches that the prompts need: 1, more, or None where they run as in stock.
CASES = {
    "greedy": ({}, 1),
    "text": ({"return_tensors": None, "skip_special_tokens": False}, 1),
    "prefix": ({"prefix": "the end ", "max_new_tokens": None, "max_length": 23, "truncation": False}, 1),
    "max_length": ({"max_new_tokens": None, "max_length": 19, "forced_eos_token_id": 1, "eos_token_id": 1}, 1),
    "repetition": ({"repetition_penalty": 0.2, "pad_token_id": 99, "sequence_bias": [[[99], 3.0]]}, 1),
    "n-grams": ({"no_repeat_ngram_size": 1, "pad_token_id": 99, "sequence_bias": [[[99], 30.0]]}, 1),
    "beams": ({"num_beams": 3, "num_return_sequences": 2, "no_repeat_ngram_size": 2, "length_penalty": 0.0}, 1),
    "min_new_tokens": ({"min_new_tokens": 4}, 1),
    "dict": ({"return_dict_in_generate": True}, 1),
    "by hand": ({"logits_processor": [hf_fastgen.FastTopKLogitsWarper(3)]}, 1),
    "stop strings": ({"stop_strings": list("abcdefghijklmnop"), "pad_token_id": 1}, 2),
    "a stop string over the padding": ({"stop_strings": [">ab"], "sequence_bias": [[[B], 30.0]]}, 2),
    "a bias over the padding": ({"sequence_bias": {(0, A, 77): 30.0}}, 2),
    "min_length": ({"min_length": 5, "sequence_bias": [[[1], 30.0]]}, 2),
    "forced_bos": ({"forced_bos_token_id": 77}, 2),
    "encoder penalty": ({"encoder_repetition_penalty": 9.0, "pad_token_id": 99, "sequence_bias": [[[99], 3.0]]}, 2),
    "beams with max_length": ({"num_beams": 2, "max_new_tokens": None, "max_length": 19}, 2),
    "max_length of 20": ({"max_new_tokens": None, "max_length": 20, "eos_token_id": 1}, ...),
    "no limit": ({"max_new_tokens": None, "eos_token_id": 1}, ...),
    "scores": ({"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 1}, None),
    "guidance": ({"guidance_scale": 2.0}, None),
    "max_time": ({"max_time": 100.0}, None),
    "a function": ({"prefix_allowed_tokens_fn": lambda row, ids: [50 + row, 60 + len(ids)]}, None),
    "a criterion": ({"stopping_criteria": [lambda ids, scores: ids.new_ones(len(ids)) * ids.shape[1] > 6]}, None),
    "level": ({"fastgen": "processors"}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_each_prompt_gets_stocks_answer_alone(device, case):
    generator, (options, count) = generator_of("llama", device), CASES[case]
    options = {**BASE, **options}
    stock = {"tokenizer": generator.tokenizer} if "stop_strings" in options else {}
    expected = generator(PROMPTS, **stock, **{name: options[name] for name in options.keys() - {"fastgen"}})
    results, batches = batched(generator, PROMPTS, **options)
    assert results == expected
    assert count is ... or (min(len(batches), 2) or None) == count and len(batches) < len(PROMPTS)


OUR_CASES = {
    "samples": dict(do_sample=True, seed=3, num_return_sequences=3),
    "bad words": dict(bad_words=["b", "the"], bad_words_match="substring", presence_penalty=1.0),
    "choices": dict(choices=["cat", "the dog"], eos_token_id=1, num_beams=2),
    "dry": dict(dry_multiplier=9.0, dry_allowed_length=1, pad_token_id=99, sequence_bias=[[[99], 9.0]]),
}


@pytest.mark.parametrize("case", OUR_CASES)
def test_our_options_give_what_they_give_one_by_one(case):
    generator, options = generator_of(), {**BASE, **OUR_CASES[case]}
    results, batches = batched(generator, PROMPTS, **options)
    assert results == batched(generator, PROMPTS, **options, batch_size=1)[0] and 0 < len(batches) < 4


def test_rows_that_share_a_generator_read_it_in_their_order():
    def results(batch_size):
        rows = [{"seed": torch.Generator().manual_seed(1), "do_sample": True}] * len(PROMPTS)
        return batched(generator_of(), PROMPTS, **BASE, per_row=rows, batch_size=batch_size)[0]

    assert results("auto") == results(1)


def test_default_arguments_batch_and_replay():
    generator = generator_of()
    runs = [torch.manual_seed(1) and batched(generator, PROMPTS, eos_token_id=ENDS) for _ in range(2)]
    assert runs[0] == runs[1] and len(runs[0][1]) == 1 and runs[0][0][0] != runs[0][0][-1]


def test_it_needs_no_pad_token_and_leaves_the_tokenizer_as_it_is():
    generator = generator_of(pad_token_id=None, eos_token_id=None)
    generator.tokenizer.pad_token, generator.tokenizer.padding_side = None, "right"
    generator = pipeline("text-generation", generator.model, tokenizer=generator.tokenizer)
    generator.tokenizer.padding_side = "right"
    options = {**BASE, "eos_token_id": None}
    results, batches = batched(generator, PROMPTS, **options)
    assert results == generator(PROMPTS, **options) and len(batches) == 1
    assert generator.tokenizer.pad_token is None and generator.tokenizer.padding_side == "right"


def test_chats_datasets_and_generators():
    generator, options = generator_of(), {**BASE, "return_tensors": None}
    generator.tokenizer.chat_template = "{% for message in messages %}{{ message.content }}.{% endfor %}"
    chats = [[{"role": "user", "content": text}] for text in PROMPTS]
    chats[2].append({"role": "assistant", "content": "the"})
    for items in (PROMPTS, chats):
        expected = generator(items, **options)
        dataset = KeyDataset([{"text": item} for item in items], "text")
        for inputs, size in ((items, None), (dataset, None), ((item for item in items), "auto")):
            results, batches = batched(generator, inputs, **options, batch_size=size)
            assert results == expected and len(batches) == 1


def test_a_datasets_answer_has_a_length_and_may_be_read_twice_after_uninstall():
    generator, dataset = generator_of(), KeyDataset([{"text": text} for text in PROMPTS], "text")
    with hf_fastgen.install():
        answers = generator(dataset, **BASE, repetition_penalty=1.5)
    assert len(answers) == 8 and list(answers) == list(answers) == generator(PROMPTS, **BASE, repetition_penalty=1.5)


def test_an_empty_prompt_and_prompts_near_the_last_position():
    generator = generator_of(n_positions=24)
    prompts, options = (
        ["", "a " * 11, "a", "b", "the cat"],
        dict(BASE, eos_token_id=1, max_new_tokens=None, max_length=24),
    )
    results, batches = batched(generator, prompts, **options)
    assert results == generator(prompts, **options) and [0] in batches and len(batches) < 5


def test_half_precision_batches_with_other_rounding_only_when_asked():
    generator, prompts = generator_of(), PROMPTS[:2]
    with torch.autocast("cpu", torch.bfloat16):
        assert not batched(generator, prompts, **BASE)[1]
    generator.model.bfloat16()
    assert batched(generator, prompts, **BASE, replay=False) == (generator(prompts, **BASE), [])
    assert len(batched(generator, prompts, **BASE, replay=False, batch_size="auto")[1]) == 1
    asking = pipeline("text-generation", generator.model, tokenizer=generator.tokenizer, batch_size="auto")
    assert len(batched(asking, prompts, **BASE)[1]) == 1 and not batched(asking, prompts, **BASE, batch_size=1)[1]
    with pytest.raises(ValueError, match="`batch_size` has to be an integer or \"auto\", but is 'Auto'"):
        batched(generator, PROMPTS, batch_size="Auto")


def test_exact_false_opens_batches_in_half_precision():
    generator = generator_of()
    generator.model.bfloat16()
    options = dict(do_sample=False, max_new_tokens=2, replay=False)  # so that no batch keeps stock's bits
    config = hf_fastgen.FastGenerationConfig(**options, exact=False)
    assert len(batched(generator, PROMPTS, **options, exact=False)[1]) == 1
    assert len(batched(generator, PROMPTS, generation_config=config)[1]) == 1
    with hf_fastgen.install(exact=False), list_batches() as runs:
        generator(PROMPTS, **options, exact=True)
        assert not runs
        generator(PROMPTS, **options)
        assert len(runs) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"pad_token_id": -1, "repetition_penalty": 1.2},
        {"pad_token_id": 300, "num_beams": 3, "num_return_sequences": 3},
        {"pad_token_id": 300, "fastgen": True, "min_new_tokens": 2, "encoder_repetition_penalty": 1.1},
    ],
    ids=["negative", "beams", "equal lengths"],
)
def test_a_pad_token_that_the_model_lacks(options):
    generator, options = generator_of(), {**BASE, **options}
    expected = generator(PROMPTS, **{name: options[name] for name in options.keys() - {"fastgen"}})
    results, batches = batched(generator, PROMPTS, **options)
    assert results == expected and sum(map(len, batches)) == len(PROMPTS) > len(batches)


def test_a_pad_token_that_was_added_without_a_resize():
    tokenizer = tokenizer_of("byte_level")
    model = tiny_model("gpt2", vocab_size=len(tokenizer), pad_token_id=None, eos_token_id=None)
    tokenizer.add_special_tokens({"pad_token": "<new>"})
    generator = pipeline("text-generation", model, tokenizer=tokenizer)
    results, batches = batched(generator, PROMPTS, **BASE)
    assert results == generator(PROMPTS, **BASE) and len(batches) == 1


def test_columns_arrays_and_iterators():
    datasets = pytest.importorskip("datasets")
    generator, options = generator_of(), {**BASE, "return_tensors": None, "max_new_tokens": 2}
    generator.tokenizer.chat_template = "{% for message in messages %}{{ message.content }}.{% endfor %}"
    chats = [[{"role": "user", "content": text}] for text in PROMPTS]
    table = datasets.Dataset.from_dict({"text": PROMPTS, "chat": chats})
    expected = generator(PROMPTS, **options)
    for inputs in (table["text"], tuple(PROMPTS), np.array(PROMPTS), iter(PROMPTS)):
        results, batches = batched(generator, inputs, **options, batch_size="auto")
        assert results == expected and len(batches) == 1
    assert batched(generator, table["chat"], **options)[0] == generator(chats, **options)
    assert batched(generator, table["text"], **options, batch_size=1) == (expected, [])


def test_other_peoples_code_sees_what_stock_shows_it():
    class Watcher(LogitsProcessor):
        def __call__(self, input_ids, scores):
            seen.append(input_ids.tolist())
            return scores

    class Own(TextGenerationPipeline):
        def _forward(self, model_inputs, **options):
            seen.append(model_inputs["prompt_text"])
            return super()._forward(model_inputs, **options)

    hooked, seen = generator_of(), []
    hooked.model.lm_head.register_forward_hook(lambda module, args, output: seen.append(output.shape))
    for generator, more in (
        (generator_of(), {"logits_processor": [Watcher()]}),
        (generator_of(kind=Own), {}),
        (hooked, {}),
    ):
        seen.clear()
        expected, seen_in_stock = generator(PROMPTS, **BASE, **more), copy.copy(seen)
        seen.clear()
        assert batched(generator, PROMPTS, **BASE, **more, batch_size="auto") == (expected, [])
        assert seen == seen_in_stock
    streamer = TextIteratorStreamer(hooked.tokenizer)
    assert not batched(generator_of(), PROMPTS, **BASE, streamer=streamer, batch_size="auto")[1]
    assert next(streamer).strip() in ("the", "the cat")  # some versions hold back the last word


def test_models_that_read_padding_or_other_rows():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    coupled = generator_of("llama", rope_scaling=rope, max_position_embeddings=8)
    expected = copy.deepcopy(coupled)(PROMPTS, **BASE)  # it remembers earlier calls
    assert batched(coupled, PROMPTS, **BASE) == (expected, [])
    # Its positions count the padding.
    generator = generator_of("bart", is_encoder_decoder=False, encoder_layers=2)
    results, batches = batched(generator, PROMPTS, **BASE)
    assert results == generator(PROMPTS, **BASE) and 1 < len(batches) < 8
    with hf_fastgen.install():
        assert "influence each other" in hf_fastgen.explain(coupled, PROMPTS).stock[BATCHING]
        assert "padding" in hf_fastgen.explain(generator, PROMPTS).stock[PADDING]


def test_batches_go_by_length_and_keep_shared_prefixes_together(monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_ROWS", 3)
    generator, options = generator_of("llama"), {**BASE, "max_new_tokens": 1}
    assert batched(generator, ["x" * length for length in (1, 9, 3, 7, 5, 11)], **options)[1] == [[5, 1, 3], [4, 2, 0]]
    prompts = ["y" * 20 + start * 64 + "z" * length for length in (1, 3, 2) for start in "xq"]
    with tokens_fed(generator.model) as tokens:
        assert batched(generator, prompts, **options)[1] == [[2, 4, 0], [3, 5, 1]]
    assert sum(tokens) < 2 * 100


@pytest.mark.slow
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA"),
        RuntimeError("MPS backend out of memory ("),
        RuntimeError("Invalid buffer size: 9"),
    ],
    ids=["cuda", "mps", "one tensor on mps"],
)
def test_a_batch_is_halved_when_memory_runs_out(error):
    generator, forward = generator_of(), TextGenerationPipeline.forward
    prompts = [letter * 3 for letter in "qrstuvwxyz"]

    def limited(self, inputs, **params):
        if len(inputs["input_ids"]) > most and inputs["prompt_text"] is None:
            raise copy.copy(error)
        return forward(self, inputs, **params)

    expected, most = generator(prompts, **BASE), 3
    with mock.patch.object(TextGenerationPipeline, "forward", limited):
        results, batches = batched(generator, prompts, **BASE)
        assert results == expected and list(map(len, batches))[:3] == [10, 5, 3] and max(map(len, batches[2:])) == 3
        most = 0
        with pytest.raises(type(error), match="The prompt at position 0"):
            batched(generator, prompts, **BASE)


@lazy_generators
def test_a_bad_item_is_named_by_its_place(monkeypatch):
    monkeypatch.setattr(scheduler, "_LIST_WINDOW", 2)
    generator, prompts = generator_of(), [*PROMPTS[:5], None, "a"]
    hf_fastgen.install()
    with tokens_fed(generator.model) as passes, pytest.raises(TypeError, match="The prompt at position 5, None"):
        generator(prompts, **BASE)
    assert not passes
    results = []
    with pytest.raises(TypeError, match="position 5"):
        results.extend(generator((text for text in prompts), **BASE, batch_size="auto"))
    assert len(results) == 5
    with pytest.raises(ValueError, match="position 2: Input length"):
        generator(PROMPTS, **{**BASE, "max_new_tokens": None, "max_length": 7})


@lazy_generators
def test_a_generator_is_read_ahead_only_when_asked_and_not_far():
    def endless():
        while True:
            read.append(None)
            yield "the cat"

    generator = generator_of()
    hf_fastgen.install()
    for batch_size, ahead in ((None, 1), ("auto", 256)):
        read = []
        next(iter(generator(endless(), **BASE, batch_size=batch_size)))
        assert len(read) == ahead


def test_a_long_list_shows_its_progress(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    batched(generator_of(), PROMPTS, **BASE)
    assert "Generating" not in capsys.readouterr().err
    batched(generator_of(), PROMPTS * 13, **BASE)
    assert "/104" in capsys.readouterr().err


@pytest.mark.slow
def test_memory_stays_flat_over_10_000_prompts():
    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 10_000

        def __getitem__(self, index):
            return f"the cat {index}"

    held = []
    hf_fastgen.install()
    for place, _ in enumerate(
        generator_of()(Numbers(), **{**BASE, "max_new_tokens": 2}, seed=1, output_logprobs="raw")
    ):
        if place in (256 * 4, 256 * 38):
            gc.collect()
            tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor]
            held.append((sys.getallocatedblocks(), sum(tensor.nbytes for tensor in tensors)))
            del tensors
    assert place == 9999 and held[1][0] - held[0][0] < 3000 and held[1][1] - held[0][1] < 20_000, held


@pytest.mark.checkpoint
@pytest.mark.slow
def test_a_real_model_on_chats():
    generator = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32, device="cpu")
    questions = ["Say yes.", "What is the capital of France? Answer in one word.", "Name three fruits."]
    chats, options = (
        [[{"role": "user", "content": text}] for text in questions],
        dict(do_sample=False, max_new_tokens=10),
    )
    results, batches = batched(generator, chats, **options)
    assert results == generator(chats, **options) and len(batches) == 1
