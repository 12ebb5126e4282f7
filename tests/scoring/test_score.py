"""`score` against plain passes, and the work that it leaves out."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from bench.measure import peak_bytes
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_fastgen
from hf_fastgen import explain, score
from hf_fastgen.api import patches
from hf_fastgen.planning.plan import PREFIX_CACHE, PREFIX_ONCE
from hf_fastgen.runtime.cache.shared import SharedCache
from hf_fastgen.tasks.scoring.plan import BATCHING, ENCODED_ONCE, HEAD
from hf_fastgen.tasks.scoring.scorer import Scorer
from hf_fastgen.utils import compat, iterables
from tests.fuzz.scoring import assert_right, logits_of, random_pairs, small_limits
from tests.support.device_checks import runs_on_mps, watching
from tests.support.forcing import cheap_passes
from tests.support.models import random_ids, tiny_model
from tests.support.quantized import quantized
from tests.support.spies import calls_to, fed_to, tokens_fed
from tests.support.two_devices import two_devices
from tests.sweep.tiny import candidates

IS_OLD = compat.installed_version().startswith("4.")


def questions(count=6, header=40, length=20, endings=3, ending=5):
    """Contexts part right after the header, and endings at their first token."""
    contexts = [[*random_ids(header, 0), 4 + i % 44, 4 + i // 44, *random_ids(length - 2, i)] for i in range(count)]
    pairs = [(ids, [4 + j, *random_ids(ending - 1, j)]) for ids in contexts for j in range(endings)]
    return [list(side) for side in zip(*pairs, strict=True)]


def head_rows(model):
    head = model.get_output_embeddings()
    return fed_to(head, lambda states: states.shape[:-1].numel() * states.is_floating_point())


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("group_tokens", [50, 10_000])
def test_each_token_is_fed_once_and_the_head_runs_only_where_it_is_scored(device, family, group_tokens):
    model, pairs = tiny_model(family, device), questions()
    with small_limits(group_tokens, places=7, keys=10_000), tokens_fed(model) as fed, head_rows(model) as rows:
        scores = score(model, *pairs)
    assert_right(scores, model, *pairs)
    assert sum(fed) == 40 + 6 * 20 + 18 * 4
    assert sum(rows) == 6 + 18 * 4 and max(rows) == 7
    assert {BATCHING, PREFIX_ONCE, HEAD} <= set(explain(score, model, *pairs).fast)


def test_short_contexts_are_shared_although_none_pays_for_a_pass(either_path):
    model, pairs = tiny_model("llama"), questions(40, header=0, length=6, endings=3, ending=3)
    with tokens_fed(model) as fed:
        score(model, *pairs)
    assert fed == [40 * 6, 120 * 2]


def test_endings_of_one_token_take_no_pass():
    model, pairs = tiny_model("llama"), questions(1, header=0, length=3, endings=4, ending=1)
    with tokens_fed(model) as fed:
        scores = score(model, *pairs)
    assert_right(scores, model, *pairs)
    assert fed == [3]


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_reads_each_context_once(device, family):
    model, pairs = tiny_model(family, device), questions()
    with tokens_fed(model.get_encoder()) as encoded, small_limits(places=7), head_rows(model) as rows:
        scores = score(model, *pairs)
    assert sum(encoded) == 6 * 60 and sum(rows) == 18 * 5 and max(rows) <= 7
    assert ENCODED_ONCE in explain(score, model, *pairs).fast
    for context, continuation, found in zip(*pairs, scores.logprobs, strict=True):
        loss = model(torch.tensor([context], device=device), labels=torch.tensor([continuation], device=device)).loss
        assert found.item() == pytest.approx(-5 * loss.item(), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 1.5, "sliding_window": 6}),
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {"logit_scale": 0.3}),
        ("opt", {}),
        ("marian", {}),
        ("mixtral", {"output_router_logits": True}),
    ],
)
def test_what_forward_does_around_the_head_is_kept(device, family, settings):
    model, pairs = tiny_model(family, device, **settings), random_pairs(random.Random(1), 4)
    getattr(model, "final_logits_bias", torch.zeros(1)).normal_()
    with small_limits(), head_rows(model) as rows:
        scores = score(model, *pairs)
    assert_right(scores, model, *pairs)
    assert max(rows) == 3


@pytest.mark.skipif(IS_OLD, reason="hybrids have caches of their own there")
def test_recurrent_layers_share_their_states_across_groups(device):
    model, pairs = tiny_model("lfm2", device), questions(12)
    with small_limits(100, keys=10_000), tokens_fed(model) as fed:
        scores = score(model, *pairs)
    assert_right(scores, model, *pairs)
    assert sum(fed) == 40 + 12 * 20 + 36 * 4


def test_is_greedy_holds_for_what_generate_gives():
    model, context = tiny_model("llama", eos_token_id=None), random_ids(9, 0)
    best = model.generate(torch.tensor([context]), max_new_tokens=5)[0, 9:].tolist()
    scores = score(model, [context] * 3, [best, best[:2], [*best[:4], (best[4] + 1) % 48]])
    assert scores.is_greedy.tolist() == [True, True, False]


def test_a_prefix_cache_serves_score_and_generate_alike(device):
    model, (contexts, endings), cache = tiny_model("llama", device), questions(), hf_fastgen.PrefixCache("1MB")
    score(model, contexts[:3], endings[:3], prefix_cache=cache)
    with hf_fastgen.install(prefix_cache=cache), tokens_fed(model) as fed:
        scores = score(model, contexts[:6], endings[:6])
        assert sum(fed) == 3 * 5 + 20 + 3 * 4 and PREFIX_CACHE in explain(score, model, contexts, endings).fast
        fed.clear()
        model.generate(torch.tensor(contexts[3:4], device=device), max_new_tokens=1)
        assert fed == [1]
        score(model, contexts[:1], endings[:1], prefix_cache=False)
        assert fed == [1, 64]
    assert_right(scores, model, contexts[:6], endings[:6])
    assert not cache._claims
    model.model.layers[0].mlp.up_proj.weight.data *= 2
    assert_right(score(model, contexts, endings, prefix_cache=cache), model, contexts, endings)


def test_an_option_that_cannot_serve_is_refused_unless_it_is_a_default():
    model, pairs, cache = tiny_model("t5"), questions(1), hf_fastgen.PrefixCache("1MB")
    with pytest.raises(ValueError, match="Cannot use `prefix_cache`: the decoder's keys"):
        score(model, *pairs, prefix_cache=cache)
    with pytest.raises(ValueError, match="`prefix_cache` has to be a PrefixCache"):
        score(model, *pairs, prefix_cache="1MB")
    with hf_fastgen.install(prefix_cache=cache):
        assert_right(score(model, *pairs), model, *pairs)
    assert explain(score, model, *pairs, fast_matmul=False).stock["fast_matmul"] == "`fast_matmul` is False"
    with pytest.raises(TypeError, match="num_beams"):
        explain(score, model, *pairs, num_beams=2)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_hook_sees_a_plain_pass_for_each_pair(family):
    model, pairs, seen = tiny_model(family), questions(2), []
    model.register_forward_hook(lambda _, __, output: seen.append(len(output.logits)))
    explanation = explain(score, model, *pairs)
    assert "has a forward hook" in explanation.stock[BATCHING] and "Remove the hook" in explanation and not seen
    scores = score(model, *pairs)
    assert seen == [1] * 6
    assert_right(scores, model, *pairs)


@pytest.mark.parametrize(
    ("model_type", "variant", "reason"),
    [
        ("roberta", "plain", "pad id"),
        ("llama", "rope", "RoPE"),
        ("rwkv", "plain", ""),
        ("bart", "plain", "padding"),
    ],
)
def test_models_whose_paths_are_closed(model_type, variant, reason):
    model, pairs = next(candidates("causal", model_type, variant))(), questions(2, header=0, length=4)
    pairs[0][0] = random_ids(20, 1)  # beyond where RoPE changes
    scores = score(copy.deepcopy(model), *pairs)
    for index, (context, continuation) in enumerate(zip(*pairs, strict=True)):
        expected = logits_of(copy.deepcopy(model), context, continuation).log_softmax(1)[range(5), continuation]
        torch.testing.assert_close(scores.token_logprobs[index], expected, atol=2e-4, rtol=0)
    assert reason in explain(score, model, *pairs).stock[BATCHING]


@pytest.mark.parametrize("kind", ["lora", "prompt tuning"])
def test_adapters(kind):
    peft, pairs = pytest.importorskip("peft"), questions(2)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, target_modules=["q_proj", "lm_head"])
    if kind == "prompt tuning":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(tiny_model("llama"), config).eval()
    assert_right(score(model, *pairs), model, *pairs)
    assert ({PREFIX_ONCE, HEAD} <= set(explain(score, model, *pairs).fast)) == (kind == "lora")


def test_a_model_with_a_device_map_keeps_every_path():
    model, pairs = tiny_model("llama"), questions(2)
    for module in (model, model.lm_head, *model.model.layers):
        add_hook_to_module(module, AlignDevicesHook("cpu", io_same_device=module is model))
    with small_limits(), head_rows(model) as rows:
        scores = score(model, *pairs)
    assert_right(scores, model, *pairs)
    assert max(rows) == 3 and sum(rows) == 2 + 6 * 4


def test_a_wrapped_forward_gets_passes_with_few_logits():
    model, pairs = tiny_model("llama"), questions(2, ending=30)
    model.forward = model.forward
    with small_limits(places=20), head_rows(model) as rows:
        scores = score(model, *pairs)
    assert_right(scores, model, *pairs)
    assert max(rows) <= 20 and "wrapped" in explain(score, model, *pairs).stock[HEAD]


def test_ten_times_the_pairs_take_no_more_room():
    model, sizes = tiny_model("llama"), []
    for count in (8, 80):
        with small_limits(100, 50, 1000), calls_to(SharedCache, "load") as caches:
            score(model, *questions(count))
        sizes.append(max(len(store[0]) for cache, _ in caches for store in cache.cache.layers[0].stores))
    assert sizes[1] <= sizes[0] + 2 < 250


def test_memory_does_not_grow_with_length_times_vocabulary():
    """Heads are not grouped, since torch 2.6 would then hold all attention weights."""
    model, ids = tiny_model("llama", vocab_size=8000, num_key_value_heads=4), random_ids(1000, 0)
    with small_limits(places=20, vocabulary=8000):
        peak = peak_bytes(lambda: score(model, [[2]], [ids]), model.device)
    assert peak < 1000 * 8000 * 4 / 8


@pytest.mark.parametrize("family", ["llama", "bart"])
def test_an_accelerator_is_read_once_for_a_group(family, monkeypatch):
    model, pairs = tiny_model(family).bfloat16(), questions()
    with cheap_passes(), two_devices(), calls_to(Scorer, "read") as reads, calls_to(Scorer, "run") as passes:
        score(model, *pairs, fast_matmul=False)
    assert len(reads) == 1 and len(passes) == (3 if family == "llama" else 1)
    with watching("cpu") as watch:
        score(model, *pairs, fast_matmul=False)
    assert not {op for op in watch.ops if not runs_on_mps(op) and "for_cpu" not in op} and not watch.float64


def test_threads_share_a_model_and_leave_no_trace():
    model, lists = tiny_model("llama"), [random_pairs(random.Random(seed)) for seed in range(6)]
    before = [(dict(vars(module)), dict(module._modules)) for module in model.modules()]
    with small_limits(), ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda pairs: score(model, *pairs), lists))
    assert before == [(vars(module), module._modules) for module in model.modules()] and not patches.is_attached()
    for scores, pairs in zip(pickle.loads(pickle.dumps(results)), lists, strict=True):
        assert_right(scores, model, *pairs)


def test_a_long_list_shows_progress(monkeypatch):
    bars, tqdm = [], iterables.logging.tqdm
    monkeypatch.setattr(
        iterables.logging, "tqdm", lambda **options: bars.append(tqdm(**options | {"disable": False})) or bars[-1]
    )
    model = tiny_model("llama")
    score(model, *questions(2))
    score(model, *questions(40))
    assert [(bar.n, bar.total) for bar in bars] == [(120, 120)]


@pytest.mark.checkpoint
@pytest.mark.slow
def test_a_checkpoint_as_it_loads_is_as_near_to_float32_as_plain_passes():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]
    replies = ["The capital of France is Paris.", "The capital of Spain is Rome.", "I have never eaten a green banana."]
    scores = score(model, [chat] * 3, replies, tokenizer)
    assert scores.logprobs.argmax() == 0 and tokenizer.batch_decode(scores.token_ids) == replies

    def plain():
        context = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        rows = [logits_of(model, context, ids).log_softmax(1)[range(len(ids)), ids] for ids in scores.token_ids]
        return torch.cat(rows)

    stock = plain()
    model.float()
    exact = plain()
    assert (torch.cat(scores.token_logprobs) - exact).abs().mean() <= 1.5 * (stock - exact).abs().mean() + 1e-4


@pytest.mark.slow
def test_a_quantized_model_that_has_not_run_yet():
    model, (contexts, continuations) = quantized("compressed-tensors W4A16"), questions(2)
    assert model._forward_pre_hooks
    first = score(model, contexts, continuations)
    with torch.no_grad():
        logits = model(torch.tensor([contexts[0] + continuations[0]])).logits[0, len(contexts[0]) - 1 : -1]
    expected = logits.log_softmax(1)[range(len(logits)), continuations[0]].sum()
    assert float(first.logprobs[0]) == pytest.approx(float(expected), abs=1e-3)
