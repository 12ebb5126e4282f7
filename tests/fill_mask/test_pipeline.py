import copy
import itertools

import pytest
import torch
from transformers import AutoConfig, AutoModelForMaskedLM, FillMaskPipeline, pipeline
from transformers.pipelines import PipelineException
from transformers.pipelines.pt_utils import KeyDataset

import hf_fastgen
from hf_fastgen import FastFillMaskPipeline
from hf_fastgen.runtime.kernels import onednn, product
from hf_fastgen.runtime.kernels.library import library
from hf_fastgen.tasks.fill_mask import targets
from hf_fastgen.utils import compat
from tests.support.cases import pairwise
from tests.support.compare import lazy_generators, not_on_5_0
from tests.support.forcing import small_products
from tests.support.spies import calls_to, fed_to
from tests.support.tokenizers import tokenizer_of

TEXTS = [
    "the <mask> sat",
    "the cat sat on the <mask> and the dog ran to the end",
    "<mask> stops <mask>",
    "<mask>",
    "the dog ran to the <mask>",
]
TESTED = [
    *[(name, {}) for name in ("albert", "bert", "distilbert", "electra", "mpnet")],
    *[(name, {}) for name in ("camembert", "roberta", "xlm-roberta")],
    *[(name, {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}) for name in ("deberta", "deberta-v2")],
    ("deberta-v2", {"legacy": False, "conv_kernel_size": 3, "embedding_size": 32, "tie_word_embeddings": False}),
    ("modernbert", {"local_attention": 4, "num_hidden_layers": 3, "reference_compile": False}),
]


def pipelines(model_type="bert", device="cpu", family="wordpiece", **overrides):
    tokenizer = tokenizer_of(family)
    if model_type == "fnet":
        tokenizer.model_input_names = ["input_ids"]
    sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=48, hidden_dim=48)
    settings = {**sizes, "vocab_size": len(tokenizer), "pad_token_id": 0, "initializer_range": 0.2, **overrides}
    model = AutoModelForMaskedLM.from_config(AutoConfig.for_model(model_type, **settings)).eval()
    return FillMaskPipeline(model, tokenizer, device=device), FastFillMaskPipeline(model, tokenizer, device=device)


def assert_same(fast, stock):
    assert type(fast) is type(stock)
    if isinstance(stock, list):
        for pair in zip(fast, stock, strict=True):
            assert_same(*pair)
    else:
        assert list(fast) == list(stock) and type(fast["token"]) is int
        assert fast == {**stock, "score": pytest.approx(stock["score"], abs=1e-5)}


def encoded_shapes(fast, *args, **kwargs):
    with fed_to(fast.model.get_input_embeddings()) as inputs:
        fast(*args, **kwargs)
    return [tuple(ids.shape) for ids in inputs if not ids.is_floating_point()]


@pytest.mark.parametrize(("model_type", "overrides"), TESTED)
def test_tested_models_are_padded_and_run_the_head_at_the_masks(device, model_type, overrides):
    stock, fast = pipelines(model_type, device, **overrides)
    head = fast.model.get_output_embeddings()
    with fed_to(head) as inputs:
        answers = fast(TEXTS)
    assert [states.shape[:-1].numel() for states in inputs if states.is_floating_point()] == [6]
    assert encoded_shapes(fast, TEXTS) == [(5, 13)]
    assert_same(answers, stock(TEXTS))


@pytest.mark.parametrize("model_type", ["convbert", "fnet", "nystromformer"])
def test_models_that_padding_moves_are_batched_at_equal_lengths(device, model_type):
    stock, fast = pipelines(model_type, device, embedding_size=32)
    assert_same(fast(TEXTS), stock(TEXTS))
    assert encoded_shapes(fast, TEXTS) == [(1, 13), (1, 6), (2, 3), (1, 1)]
    explanation = hf_fastgen.explain(fast)
    assert "not among the tested" in explanation.stock["padding"]
    assert "head at the masks" in explanation.fast or (model_type == "fnet" and compat.installed_version() < "5")


@pytest.mark.parametrize("chunk", [0, 1])
def test_the_last_layer_runs_at_the_masks_and_leaves_no_trace(either_path, chunk):
    stock, fast = pipelines(chunk_size_feed_forward=chunk)
    modules = list(fast.model.named_modules())
    with fed_to(fast.model.bert.encoder.layer[-1].output.dense, lambda states: states.shape[:-1].numel()) as sizes:
        answers = fast(TEXTS)
    assert sum(sizes) == (6 if either_path == "host" and not chunk else 5 * 13)
    assert list(fast.model.named_modules()) == modules
    assert_same(answers, stock(TEXTS))


def test_block_sparse_attention_sees_the_texts_in_stocks_order():
    texts = ["the <mask>", "the cat " * 12 + "<mask>"]
    stock, fast = pipelines("big_bird", block_size=2, num_random_blocks=1)
    fast.model = copy.deepcopy(stock.model)
    assert_same(fast(texts), stock(texts))


@pytest.mark.skipif(library() is None, reason="this machine cannot run the C kernels")
@small_products()
def test_fast_matmul():
    stock, fast = pipelines(hidden_size=384, intermediate_size=384, initializer_range=0.02)
    off = FastFillMaskPipeline(fast.model, fast.tokenizer, device="cpu", fast_matmul=False)
    uses = (
        lambda pipe, **options: assert_same(pipe(TEXTS, **options), stock(TEXTS)),
        lambda pipe, **options: pipe.score(TEXTS[0], ["cat"], **options),
        lambda pipe, **options: pipe.pseudo_log_likelihood("the cat", **options),
    )
    cases = [(fast, None, True), (fast, False, False), (off, None, False), (off, True, True)]
    for use, (pipe, option, is_used) in itertools.product(uses, cases):
        with calls_to(onednn, "linear") as wide, calls_to(product, "linear") as narrow:
            use(pipe, fast_matmul=option)
        assert bool(wide or narrow) == is_used
        assert not any(weight is fast.model.get_output_embeddings().weight for _, weight, *_ in wide)
    assert fast._paths()["fast_matmul"] is None and "False" in str(off._paths()["fast_matmul"])
    fast.model.double()
    with pytest.raises(ValueError, match="Cannot use `fast_matmul`: it serves float32"):
        fast(TEXTS, fast_matmul=True)


@pytest.mark.parametrize("is_autocast", [False, True])
def test_half_precision_gives_stocks_very_answers_unless_batches_are_asked_for(is_autocast):
    stock, fast = pipelines()
    fast.model.to(torch.float32 if is_autocast else torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16, is_autocast):
        for options in ({}, {"batch_size": 1}, {"targets": ["cat", "dog", "the"]}):
            assert fast(TEXTS, **options) == stock(TEXTS, **options)
        assert encoded_shapes(fast, TEXTS) == encoded_shapes(stock, TEXTS)
        assert "bfloat16" in hf_fastgen.explain(fast).stock["batching"]
        for options in ({"batch_size": 8}, {"exact": False}):
            assert encoded_shapes(fast, TEXTS, **options) == [(5, 13)]
            assert "batching" in hf_fastgen.explain(fast, **options).fast
        with hf_fastgen.install(exact=False):
            assert [len(encoded_shapes(fast, TEXTS, exact=exact)) for exact in (None, True)] == [1, 5]


@pytest.mark.checkpoint
def test_a_real_model_in_half_precision_breaks_ties_as_stock_does():
    stock = pipeline("fill-mask", "distilbert/distilbert-base-uncased", dtype=torch.bfloat16, device="cpu")
    fast = FastFillMaskPipeline(stock.model, stock.tokenizer, device="cpu")
    texts = [text.replace("<mask>", "[MASK]") for text in TEXTS]
    assert fast(texts, top_k=30) == stock(texts, top_k=30)


@pytest.mark.parametrize("own", [None, -1])
def test_a_pad_token_that_the_model_lacks(own):
    stock, fast = pipelines(pad_token_id=own)
    fast.tokenizer.add_special_tokens({"pad_token": "<new>"})
    assert encoded_shapes(fast, TEXTS) == [(5, 13)]
    assert_same(fast(TEXTS), stock(TEXTS))


@pairwise
@pytest.mark.parametrize("family", ["wordpiece", "byte_level", "sentencepiece"])
@pytest.mark.parametrize(
    "inputs", [TEXTS[0], TEXTS[2], TEXTS[:1], TEXTS], ids=["text", "two masks", "list of 1", "list"]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 1},
        {"top_k": 0},
        {"targets": "cat"},
        {"targets": ["cat", " dog", "stopping", "", "cat", "banana bread", "Ω"], "top_k": 20},
        {"tokenizer_kwargs": {"padding": "max_length", "max_length": 40}},
    ],
    ids=str,
)
def test_equals_stock(device, family, inputs, options):
    stock, fast = pipelines(device=device, family=family)
    assert_same(fast(inputs, **options), stock(inputs, **options))


def test_a_long_list_keeps_its_order_under_the_token_budget():
    stock, fast = pipelines()
    texts = [f"{'the cat ' * (index * 7 % 23)}<mask>{' <mask>' * (index % 3)}" for index in range(150)]
    assert_same(fast(texts, top_k=1), stock(texts, top_k=1))
    shapes = encoded_shapes(fast, texts)
    assert len(shapes) < 15 and all(rows * length <= 1024 for rows, length in shapes)


def test_batch_size_is_obeyed_and_left_padding_changes_nothing():
    stock, fast = pipelines()
    fast.tokenizer.padding_side = "left"
    assert_same(fast(TEXTS, batch_size=2), stock(TEXTS))
    assert [rows for rows, _ in encoded_shapes(fast, TEXTS, batch_size=2)] == [2, 2, 1]
    built_with_size = FastFillMaskPipeline(fast.model, fast.tokenizer, batch_size=3, device="cpu")
    assert [rows for rows, _ in encoded_shapes(built_with_size, TEXTS)] == [3, 2]
    with pytest.raises(ValueError, match="`batch_size`.*-1"):
        fast(TEXTS, batch_size=-1)


def test_an_empty_list_gives_an_empty_list():
    assert pipelines()[1]([]) == []


@lazy_generators
def test_a_generator_stays_lazy():
    stock, fast = pipelines()
    taken = []
    answers = iter(fast(taken.append(text) or text for text in TEXTS))
    assert_same(next(answers), stock(TEXTS[0]))
    assert taken == TEXTS[:1]
    assert_same([next(answers) for _ in TEXTS[1:]], stock(TEXTS[1:]))


def test_a_dataset_stays_lazy_and_loses_nothing_before_a_bad_text():
    stock, fast = pipelines()
    dataset = KeyDataset([{"text": text} for text in [*TEXTS * 40, "no mask"]], "text")
    with calls_to(FastFillMaskPipeline, "preprocess") as read:
        answers = fast(dataset)
        assert len(answers) == 201 and next(iter(answers)) and len(read) == 128
    served = []
    with pytest.raises(PipelineException, match="No mask_token"):
        for answer in answers:
            served.append(answer)
    assert len(served) == 200
    assert_same(served[-5:], stock(TEXTS))


def test_workers_give_the_same_answers():
    stock, fast = pipelines()
    assert_same(fast(TEXTS, num_workers=1), stock(TEXTS))


def test_targets_are_resolved_once_with_one_warning(logged_warnings):
    _, fast = pipelines()
    logged_warnings.clear()
    words = ["cat", "catab", "dogab", ""]
    with calls_to(targets, "_resolve") as resolutions:
        assert fast(TEXTS[0], targets=words) == fast(TEXTS[0], targets=list(words))
    assert len(resolutions) == 1
    assert (
        len(logged_warnings) == 1
        and "3 of the 4 targets" in logged_warnings[0]
        and "'catab' is 'cat'" in logged_warnings[0]
    )


def test_an_edited_tokenizer_resolves_targets_anew():
    stock, fast = pipelines(vocab_size=200)
    assert fast(TEXTS[0], targets=["catab"])[0]["token_str"] == "cat"
    fast.tokenizer.add_tokens(["catab"])
    assert fast(TEXTS[0], targets=["catab"])[0]["token_str"] == "catab"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": []}, "At least one target"),
        ({"targets": [""]}, "At least one target"),
        ({"targets": ["cat", 5]}, "`targets`.*entry 1 is 5"),
        ({"targets": 5}, "`targets`.*5"),
        ({"top_k": 9999}, "`top_k`.*9999"),
    ],
)
def test_malformed_arguments_raise_stocks_type(options, message):
    stock, fast = pipelines()
    with pytest.raises((ValueError, TypeError, RuntimeError)) as expected:
        stock(TEXTS[0], **options)
    with pytest.raises(expected.type, match=message):
        fast(TEXTS[0], **options)


def test_a_hook_on_the_model_still_runs():
    stock, fast = pipelines()
    fast.model.register_forward_hook(lambda model, args, output: type(output)(logits=output.logits.flip(-1)))
    assert_same(fast(TEXTS), stock(TEXTS))


def test_a_subclass_gets_stocks_model_outputs():
    class Shapes(FastFillMaskPipeline):
        def postprocess(self, model_outputs):
            return model_outputs["logits"].shape[1]

    stock, _ = pipelines()
    assert Shapes(stock.model, stock.tokenizer, device="cpu")(TEXTS) == [3, 13, 3, 1, 6]


@pytest.mark.filterwarnings("ignore")
def test_a_dynamically_quantized_model_gives_stocks_answers():
    stock, _ = pipelines()
    model = torch.ao.quantization.quantize_dynamic(stock.model)
    stock, fast = (kind(model, stock.tokenizer, device="cpu") for kind in (FillMaskPipeline, FastFillMaskPipeline))
    assert_same(fast(TEXTS), stock(TEXTS))


@not_on_5_0("no pipeline can be saved")
def test_install_and_pipeline_class_both_give_the_fast_pipeline(tmp_path):
    stock, _ = pipelines()
    parts = dict(model=stock.model, tokenizer=stock.tokenizer)
    assert type(pipeline("fill-mask", **parts, pipeline_class=FastFillMaskPipeline)) is FastFillMaskPipeline
    with hf_fastgen.install():
        fast = pipeline("fill-mask", **parts)
        fast.save_pretrained(tmp_path)
    assert type(fast) is FastFillMaskPipeline
    assert type(pipeline("fill-mask", model=str(tmp_path))) is FillMaskPipeline
    assert "custom_pipelines" not in (tmp_path / "config.json").read_text()


@pytest.mark.checkpoint
def test_a_real_model():
    stock = pipeline("fill-mask", model="distilbert/distilbert-base-uncased")
    fast = FastFillMaskPipeline(stock.model, stock.tokenizer)
    texts = ["Paris is the [MASK] of France.", "[MASK] a [MASK]!", "She poured a cup of [MASK] and sat by the window."]
    assert fast(texts[0])[0]["token_str"] == "capital"
    for options in ({}, {"targets": ["tea", "Capital", "snowplough"]}):
        assert_same(fast(texts, **options), stock(texts, **options))
