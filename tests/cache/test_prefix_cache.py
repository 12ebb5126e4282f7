import contextlib
import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import hf_fastgen
from hf_fastgen import PrefixCache
from hf_fastgen.planning import plan
from hf_fastgen.runtime.cache.prefix_tree import PrefixTree
from hf_fastgen.runtime.cache.shared import SharedCache
from tests.support.cases import pairwise
from tests.support.compare import EOS_IDS, EVERYTHING, assert_close, fast, paths, skip_if_it_has_its_own_cache
from tests.support.models import inputs_for, left_padded, random_ids, tiny_model
from tests.support.spies import tokens_fed

SYSTEM = random_ids(40, 0)


def cached(model, cache, *prompts, **options):
    """Checks the answer against stock's. Returns the sequences, and how much of each prompt was reused."""
    options = {**left_padded(list(prompts), model.device), "max_new_tokens": 6, "min_new_tokens": 6, **options}
    output, expected = fast(model, **options, **EVERYTHING, prefix_cache=cache), model.generate(**options, **EVERYTHING)
    assert torch.equal(output.sequences, expected.sequences)
    assert_close(output.logits[0], expected.logits[0])
    return output.sequences.tolist(), output.cached_tokens.tolist()


@pairwise
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("mistral", {"sliding_window": 8}),
        ("llama", {"attn_implementation": "eager"}),
        ("lfm2", {}),
    ],
    ids=str,
)
def test_a_chat_computes_only_what_is_new(device, either_path, family, overrides):
    model, cache, prompt = tiny_model(family, device, **overrides), PrefixCache("1MB"), SYSTEM
    skip_if_it_has_its_own_cache(family)
    for turn in range(3):
        (whole,), reused = cached(model, cache, prompt)
        assert reused == [len(prompt) - 5 if turn else 0]
        prompt = whole + random_ids(4, turn)
    with tokens_fed(model) as fed:
        fast(model, **left_padded([prompt], device), max_new_tokens=1, prefix_cache=cache)
    assert fed == [5]
    # A template rewrites the last reply, and another conversation has the same system prompt.
    assert cached(model, cache, whole[:-6] + [4, 5])[1] == [len(whole) - 6]
    assert cached(model, cache, SYSTEM[:30] + [4])[1] == [0 if family == "lfm2" else 30]
    assert cached(model, cache, SYSTEM[:30] + [5])[1] == [30]


@pytest.mark.parametrize(
    "options", [{}, dict(num_beams=3), dict(do_sample=True, top_k=1, num_return_sequences=2)], ids=str
)
def test_batches_beams_and_samples(options):
    model, cache = tiny_model("llama"), PrefixCache(2**20)
    assert cached(model, cache, SYSTEM + [4, 9], SYSTEM + [5] * 9, [6, 7], **options)[1] == [0, 0, 0]
    prompts = SYSTEM + [5] * 9, [7] * 60, SYSTEM[:20] + [4] * 30, SYSTEM[:20] + [4] * 31, SYSTEM + [5] * 9
    assert cached(model, cache, *prompts, **options)[1] == [48, 0, 20, 20, 48]


def test_rows_that_leave_early_keep_their_replies():
    model, cache = tiny_model("llama"), PrefixCache("1MB")
    prompts = [random_ids(5 + row, row) for row in range(8)]
    output = fast(
        model, **left_padded(prompts), eos_token_id=EOS_IDS, max_new_tokens=20, prefix_cache=cache, **EVERYTHING
    )
    lengths = output.generated_lengths.tolist()
    again = [prompt + output.sequences[row, 12 : 12 + lengths[row]].tolist() for row, prompt in enumerate(prompts)]
    assert len(set(lengths)) > 3 and cached(model, cache, *again)[1] == [len(prompt) - 1 for prompt in again]


def test_the_least_recently_used_makes_room():
    model, cache = tiny_model("llama"), PrefixCache(30_000)  # a token takes 264 bytes
    first, second, third = ([4 + n, *random_ids(39, n)] for n in range(3))
    for prompt in first, second, first, third:
        cached(model, cache, prompt)
        assert 0 < cache.nbytes <= 30_000
    assert cached(model, cache, [9, *random_ids(200, 0)])[1] == [0]  # too large, so it drops nothing
    assert cached(model, cache, first, second, third, max_new_tokens=1, min_new_tokens=1)[1] == [39, 0, 39]
    cache.clear()
    assert cache.nbytes == 0


@pytest.mark.slow
def test_memory_stays_flat_on_a_full_cache():
    model, cache, sizes = tiny_model("llama"), PrefixCache(50_000), []
    for call in range(100):
        fast(model, **left_padded([SYSTEM[: call % 40] + random_ids(20, call)]), max_new_tokens=1, prefix_cache=cache)
        if call in (30, 99):
            gc.collect()
            tensors = (one for one in gc.get_objects() if type(one) is torch.Tensor)
            sizes.append(sum(one.untyped_storage().nbytes() for one in tensors))
    assert sizes[1] - sizes[0] < 20_000


def _step(model):
    model(torch.tensor([SYSTEM]), labels=torch.tensor([SYSTEM])).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def _edit_one_value(model):
    model.model.layers[0].self_attn.v_proj.weight.data[3, 5] += 9


@pytest.mark.parametrize(
    "change",
    [
        _step,
        _edit_one_value,
        lambda model: model.load_state_dict({name: value.flip(0) for name, value in model.state_dict().items()}),
        lambda model: model.model.embed_tokens.weight.data.mul_(-1),
        lambda model: model.to(torch.float64),
        lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.01),
    ],
    ids=["optimizer", "one value", "load_state_dict", ".data", ".to", "attribute"],
)
def test_it_is_never_stale(change):
    model, cache = tiny_model("llama"), PrefixCache("1MB")
    cached(model, cache, SYSTEM)
    change(model)
    assert [cached(model, cache, SYSTEM)[1] for _ in range(2)] == [[0], [39]]


@pytest.mark.parametrize("factor", [2, 0.5, -1])
def test_scaled_rows_are_a_miss(factor):
    model, cache = tiny_model("llama", hidden_size=512, initializer_range=0.05), PrefixCache("1MB")
    cached(model, cache, SYSTEM)
    model.model.layers[0].self_attn.v_proj.weight.data[1:15] *= factor
    assert [cached(model, cache, SYSTEM)[1] for _ in range(2)] == [[0], [39]]


def test_what_a_miss_stores_does_not_outlive_an_edit():
    model, cache = tiny_model("llama"), PrefixCache("1MB")
    weight, other = model.model.layers[0].self_attn.v_proj.weight, [4, *SYSTEM]
    before = weight.data.clone()
    cached(model, cache, SYSTEM)
    _edit_one_value(model)
    assert cached(model, cache, other)[1] == [0]
    weight.data.copy_(before)
    assert [cached(model, cache, other)[1] for _ in range(2)] == [[0], [40]]


def test_autocast_and_other_models_have_entries_of_their_own():
    model, cache = tiny_model("llama"), PrefixCache("1MB")
    with torch.autocast("cpu"):
        fast(model, **left_padded([SYSTEM]), max_new_tokens=2, prefix_cache=cache)
    assert cached(model, cache, SYSTEM)[1] == [0] == cached(copy.deepcopy(model), cache, SYSTEM)[1]
    del model
    gc.collect()
    assert cache.nbytes == 0


def test_adapters():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
    model, cache = peft.get_peft_model(tiny_model("llama"), config), PrefixCache("1MB")
    model.add_adapter("other", copy.deepcopy(config))
    assert [cached(model.eval(), cache, SYSTEM)[1] for _ in range(2)] == [[0], [39]]
    with model.disable_adapter():
        assert cached(model, cache, SYSTEM)[1] == [0]
    for change in (lambda: model.set_adapter("other"), model.merge_adapter):
        change()
        assert cached(model, cache, SYSTEM)[1] == [0]


def test_what_it_cannot_serve():
    model, t5 = tiny_model("llama"), tiny_model("t5")
    embeds = {"inputs_embeds": torch.randn(1, 5, 32)}
    for one, inputs, reason in (model, embeds, "not token ids"), (t5, inputs_for(t5), "encoder"):
        with pytest.raises(ValueError, match=f"Cannot use `prefix_cache`.*{reason}"):
            fast(one, **inputs, max_new_tokens=2, prefix_cache=PrefixCache(1000))
        with hf_fastgen.install(prefix_cache="1 MiB"):
            assert torch.equal(
                one.generate(**inputs, max_new_tokens=2), one.generate(**inputs, max_new_tokens=2, fastgen=False)
            )
            assert reason in hf_fastgen.explain(one, **inputs).stock[plan.PREFIX_CACHE]
    assert plan.PREFIX_CACHE not in paths(model, **inputs_for(model)).stock


@pytest.mark.parametrize(
    ("size", "count"), [("2GiB", 2**31), (" 1.5 mb", 1_500_000), ("512M", 512_000_000), (2e9, 2 * 10**9), ("99", 99)]
)
def test_sizes(size, count):
    assert pickle.loads(pickle.dumps(PrefixCache(size))).size == count


@pytest.mark.parametrize("size", [0, -1, "lots", "2 GiGs", True, float("nan"), float("inf"), [1], "1" * 400])
def test_a_bad_size(size):
    with pytest.raises(ValueError, match="size of a `prefix_cache`"):
        hf_fastgen.install(prefix_cache=size)


@pytest.mark.slow
def test_eight_threads_share_one():
    model, cache = tiny_model("llama"), PrefixCache(60_000)
    prompts = [SYSTEM[: 10 + job % 5 * 6] + random_ids(9, job % 3) for job in range(32)]

    def run(prompt):
        return model.generate(torch.tensor([prompt]), max_new_tokens=12).tolist()

    expected = list(map(run, prompts))
    with hf_fastgen.install(prefix_cache=cache), ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, prompts)) == expected
    assert 0 < cache.nbytes <= 60_000


@pytest.mark.parametrize(
    ("owner", "name"), [(SharedCache, "prepare"), (SharedCache, "run"), (SharedCache, "load"), (PrefixTree, "_place")]
)
def test_an_interruption_leaves_it_right(monkeypatch, owner, name):
    model, cache, original = tiny_model("llama"), PrefixCache(30_000), getattr(owner, name)
    for calls in range(6):
        left = iter(range(calls))

        def failing(*args, left=left, **kwargs):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return original(*args, **kwargs)

        prompts = SYSTEM[: 20 + calls] + [4] * 20, SYSTEM + [5 + calls]
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(owner, name, failing)
            cached(model, cache, *prompts)
        cached(model, cache, *prompts)


@pytest.mark.checkpoint
def test_a_chat_through_the_pipeline_and_a_stream():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    generator, options = (
        pipeline("text-generation", model, tokenizer=tokenizer),
        dict(do_sample=False, max_new_tokens=6),
    )
    with hf_fastgen.install(prefix_cache="100MB"):
        chat = generator([{"role": "user", "content": "Name a fruit."}], **options)[0]["generated_text"]
        chat += [{"role": "user", "content": "Another?"}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        with tokens_fed(model) as fed:
            reply = generator(chat, **options)[0]["generated_text"][-1]["content"]
        assert "".join(text for _, text in hf_fastgen.stream(model, **inputs, **options, tokenizer=tokenizer)) == reply
    assert fed[0] < 16 and reply == generator(chat, **options)[0]["generated_text"][-1]["content"]
