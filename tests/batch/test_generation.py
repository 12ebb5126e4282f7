"""What each parameter of a request does, against stock."""

import json
from unittest import mock

import jsonschema
import pytest
import torch

import hf_fastgen
from hf_fastgen.batch import generation
from hf_fastgen.engine.sampling_loop import SamplingLoop
from hf_fastgen.planning.call import installed
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.protocol.fields import CHAT
from hf_fastgen.protocol.parameters import parameters_of
from hf_fastgen.runtime.kernels import matmul
from hf_fastgen.runtime.kernels.library import library
from hf_fastgen.tasks.text_generation import batcher
from hf_fastgen.utils import compat
from tests.batch.helpers import SYSTEM, TEXTS, answers, chat, entries_of, task_of
from tests.support.forcing import early_recordings, small_products
from tests.support.models import tiny_model
from tests.support.spies import calls_to, jobs_per_pass, replays, tokens_fed
from tests.support.tools import NOTE, chat_tokenizer, tool_of

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}


@pytest.fixture(scope="module")
def task():
    return task_of()


def stock(task, body, **options):
    """The prompt's length, the new tokens, and their log-probabilities [tokens, vocabulary]."""
    model, tokenizer = task.pipeline.model, task.pipeline.tokenizer
    text = body.get("prompt") or tokenizer.apply_chat_template(
        body["messages"], add_generation_prompt=True, tokenize=False
    )
    inputs = tokenizer(text, return_tensors="pt")
    options = {"do_sample": False, "max_new_tokens": body.get("max_tokens", 8), **options}
    output = model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    length = inputs.input_ids.shape[1]
    return length, output.sequences[0, length:].tolist(), torch.cat(output.logits).log_softmax(1)


def texts_of(result):
    return [one["text"] if "text" in one else one["message"]["content"] for one in result.body["choices"]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_greedy_replies_are_stocks(dtype):
    task = task_of(dtype, eos_token_id=list(range(1, 20)))
    bodies = [{"prompt": text, "max_tokens": 3 + 2 * i} for i, text in enumerate(TEXTS)]
    bodies += [chat(text, "Be brief.", max_tokens=12) for text in TEXTS]
    reasons = set()
    for body, result in zip(bodies, answers(task, [{**body, "temperature": 0} for body in bodies]), strict=True):
        length, ids, _ = stock(task, body)
        reasons.add(reason := "stop" if 1 <= ids[-1] < 20 else "length")
        assert texts_of(result) == [task.pipeline.tokenizer.decode(ids, skip_special_tokens=True)]
        assert result.body["choices"][0]["finish_reason"] == reason
        assert list(result.body["usage"].values()) == [length, len(ids), length + len(ids)]
    assert reasons == {"stop", "length"}


def test_logprobs_are_the_models(task):
    body = chat("the cat", temperature=0, logprobs=True)
    bodies = [{**body, "top_logprobs": 3}, body, {"prompt": "the cat", "temperature": 0, "logprobs": 2}, chat("a")]
    top, plain, older, none = (result.body["choices"][0]["logprobs"] for result in answers(task, bodies))
    _, ids, expected = stock(task, body)
    found = torch.tensor([[one["logprob"] for one in step["top_logprobs"]] for step in top["content"]])
    torch.testing.assert_close(found, expected.topk(3).values, atol=1e-4, rtol=0)
    assert [step["logprob"] for step in plain["content"]] == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
    written = b"".join(bytes(step["bytes"]) for step in top["content"])
    assert written.decode(errors="replace") == task.pipeline.tokenizer.decode(ids)
    assert older["token_logprobs"] == pytest.approx(stock(task, bodies[2])[2].amax(1).tolist(), abs=1e-4)
    assert set(map(len, older["top_logprobs"])) == {2} and older["text_offset"][0] == 0 and none is None


def test_a_stop_string_ends_the_text_and_is_left_out(task):
    body = {"prompt": "the cat", "regex": "one, two; three", "max_tokens": 30, "logprobs": 0}
    stopped, unstopped = answers(task, [{**body, "stop": ["; "]}, {**body, "stop": "cato"}])
    (choice,) = stopped.body["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("one, two", "stop")
    assert "".join(choice["logprobs"]["tokens"]) == "one, two"
    assert texts_of(unstopped) == ["one, two; three"]  # a stop string does not begin in the prompt


def test_samples_go_by_their_seed_or_their_id(task):
    bodies = [chat("a", seed=5.0, n=3.0), chat("a", seed=5), chat("a", seed=-6), chat("a"), chat("a")]
    results = answers(task, bodies)
    three, *singles = map(texts_of, results)
    assert len(set(three)) == 3 and singles[0] == three[:1] and len({text for (text,) in singles}) == 4
    assert [choice["index"] for choice in results[0].body["choices"]] == [0, 1, 2]
    assert results[0].body["usage"]["prompt_tokens"] == results[1].body["usage"]["prompt_tokens"]
    assert list(task(entries_of(bodies)[4:])) == results[4:]


@pytest.mark.parametrize(
    "parameters",
    [{}, {"temperature": 0.4}, {"top_p": 0.3}, {"top_k": 2}, {"frequency_penalty": -2}, {"presence_penalty": -2}],
    ids=str,
)
def test_sampling_parameters_mean_what_they_mean_to_generate(task, parameters):
    body = {"prompt": "the cat", "max_tokens": 24}
    (result,) = answers(task, [{**body, **parameters, "seed": 1}])
    with hf_fastgen.install():
        ids = stock(task, body, do_sample=True, per_row=[{"seed": 1}], **{"top_k": 0, **parameters})[1]
    assert texts_of(result) == [task.pipeline.tokenizer.decode(ids, skip_special_tokens=True)]


def test_the_checkpoints_sampling_is_the_default():
    model, tokenizer = (getattr(task_of().pipeline, name) for name in ("model", "tokenizer"))
    model.generation_config.update(do_sample=True, top_k=1)
    task = generation.Generation(model, tokenizer, "tiny", {})
    sampled, greedy, free = answers(task, [{"prompt": "a", **more} for more in ({}, {"temperature": 0}, {"top_k": 0})])
    assert texts_of(sampled) == texts_of(greedy) != texts_of(free) and greedy.body["usage"]["completion_tokens"] == 16


def test_a_response_format_holds_for_its_request(task):
    forms = format_of(SCHEMA), {"type": "json_object"}, {"type": "text"}
    strict, loose, free = answers(task, [chat("a", response_format=form, max_tokens=30) for form in forms])
    jsonschema.validate(json.loads(texts_of(strict)[0]), SCHEMA)
    assert texts_of(loose)[0].startswith("{") and not texts_of(free)[0].startswith("{")


def test_a_prompt_may_be_a_list_or_token_ids(task):
    ids = task.pipeline.tokenizer.encode("the cat")
    prompts = "the cat", "a", ["the cat", "a"], ids, [ids]
    cat, a, both, *as_ids = map(texts_of, answers(task, [{"prompt": one, "temperature": 0} for one in prompts]))
    assert both == cat + a and as_ids == [cat, cat]


def test_openais_messages_become_a_templates():
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "kind."}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    ((system, assistant),) = parameters_of(CHAT, {"messages": messages, "seed": None}, {}).prompts
    assert system == {"role": "system", "content": "Be\nkind."}
    assert assistant["content"] == "" and assistant["tool_calls"][0]["function"]["arguments"] == {"a": 1}


def past_turn(**message):
    return parameters_of(CHAT, {"messages": [{"role": "assistant", **message}]}, {}).prompts[0][0]


@pytest.mark.parametrize("function", [{}, *({"arguments": value} for value in ("", " ", None, "null", "{}", {}))])
def test_a_past_call_may_have_no_arguments(function):
    call = {"id": "1", "index": None, "function": {"name": "now", "parsed_arguments": None, **function}}
    expected = [{"type": "function", "id": "1", "function": {"name": "now", "arguments": {}}}]
    assert past_turn(tool_calls=[call]) == {"role": "assistant", "content": "", "tool_calls": expected}


@pytest.mark.parametrize(
    ("message", "content"),
    [
        ({"content": "Hi", "tool_calls": None, "function_call": None, "refusal": None, "audio": None}, "Hi"),
        ({"content": "Hi", "tool_calls": []}, "Hi"),
        ({"content": None, "tool_calls": None}, ""),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "No."),
        ({"role": "tool", "content": None}, ""),
    ],
)
def test_a_past_turn_without_calls_is_plain_text(message, content):
    assert past_turn(**message) == {"role": message.get("role", "assistant"), "content": content}


def test_refusals_and_the_older_form_of_calls_reach_the_template():
    assert past_turn(content=None, refusal="No.")["content"] == "No."
    (call,) = past_turn(content=None, function_call={"name": "add", "arguments": '{"a": 1}'})["tool_calls"]
    assert call["function"] == {"name": "add", "arguments": {"a": 1}}
    assert past_turn(role="function", name="add", content="2")["role"] == "tool"


def test_empty_arguments_give_the_reply_of_an_empty_object():
    tokenizer = chat_tokenizer("qwen")
    task = generation.Generation(tiny_model("llama", vocab_size=len(tokenizer)), tokenizer, "tiny", {"max_tokens": 3})

    def body(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": arguments}}
        turns = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "Noon"}]
        return {"messages": chat("a")["messages"] + turns, "temperature": 0}

    empty, full = answers(task, [body(""), body("{}")])
    assert empty.error is None and empty.body == full.body


BAD = {
    "`tool_calls` has to be a list": {"messages": [{"role": "assistant", "tool_calls": "add"}]},
    "with a `name`": {"messages": [{"role": "assistant", "tool_calls": [{"function": {}}]}]},
    "are not JSON": {"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": '{"a'}}]},
    "`frobnicate` is unknown": chat("a", frobnicate=1),
    "`top_logprobs` is unknown": {"prompt": "a", "top_logprobs": 1},
    "needs `prompt`": {},
    "`max_tokens` has to be": chat("a", max_tokens=0),
    "`temperature` has to be": chat("a", temperature="hot"),
    "`n` has to be": chat("a", n=10**9),
    "`stream` has to be false": chat("a", stream=True),
    "needs `logprobs`": chat("a", top_logprobs=2),
    "`response_format` needs": chat("a", response_format={"type": "json_schema"}),
    "`json_schema`": chat("a", response_format=format_of({"type": "nothing"})),
    "Entry 0 of `tools`": chat("a", tools=[{"type": "web_search"}]),
    "one form": chat("a", response_format={"type": "json_object"}, regex="a"),
    "The longest of the `choices`": {"prompt": "a", "choices": ["xyz" * 20]},
    "`logit_bias`": chat("a", logit_bias={"999": 1}),
    "has no `tools`": chat("a", tool_choice="required"),
    "chat template": chat("a", tools=[NOTE]),
    "`tools` is unknown": {"prompt": "a", "tools": [NOTE]},
    "only text": chat([{"type": "image_url", "image_url": {"url": "cat.png"}}]),
    "`role`": {"messages": ["hi"]},
    "`content`": {"messages": [{"role": "user"}]},
    "is empty": {"prompt": ""},
    "surrogates": {"prompt": "\ud83d"},
    "from 0 to": {"prompt": [10**6]},
    "The model takes 512 tokens": {"prompt": "x" * 600},
    "the reply needs 600": {"prompt": "x", "max_tokens": 600},
}


def test_a_bad_request_costs_no_other(task):
    good = {"prompt": "the cat", "seed": 1}
    results = answers(task, [one for bad in BAD.values() for one in (bad, good)])
    for i, (cause, result) in enumerate(zip(BAD, results[::2], strict=True)):
        assert cause in result.error["message"] and result.error["message"].startswith(f"Line {2 * i + 1}: ")
    assert results[-2].error["code"] == "context_length_exceeded" and results[0].error["code"] == "invalid_request"
    assert all(result.body == answers(task, [good])[0].body for result in results[1::10]) and results[-1].body


def test_an_error_within_a_call_costs_no_other_request(task):
    bodies = [{"prompt": text, "choices": ["xyz" * 4], "max_tokens": 20} for text in TEXTS]
    bodies[3]["max_tokens"] = 2
    results = answers(task, bodies)
    assert "longest of the `choices`" in results.pop(3).error["message"]
    assert [texts_of(result) for result in results] == [["xyz" * 4]] * 5


def test_logit_bias_forces_and_bans(task):
    body, (token,) = {"prompt": "the cat", "temperature": 0}, task.pipeline.tokenizer.encode("x")
    first = stock(task, body)[1][0]
    forced, banned, plain = answers(task, [{**body, "logit_bias": bias} for bias in ({token: 100}, {first: -100}, {})])
    assert texts_of(forced) == ["x" * 8]
    for result, options in ((banned, {"suppress_tokens": [first]}), (plain, {})):
        ids = stock(task, body, **options)[1]
        assert texts_of(result) == [task.pipeline.tokenizer.decode(ids, skip_special_tokens=True)]


@pytest.mark.parametrize("style", ["qwen", "mistral"])
def test_tool_calls_have_openais_form_and_can_be_answered(style):
    types = pytest.importorskip("openai.types.chat")
    tokenizer, tools = chat_tokenizer(style), [NOTE, tool_of("add", x={"const": 1})]
    model = tiny_model("llama", vocab_size=len(tokenizer))
    task = generation.Generation(model, tokenizer, "tiny", {"max_tokens": 120})
    named = chat("a", tools=tools, tool_choice={"type": "function", "function": {"name": "add"}})
    bodies = [{**named, "n": 2}, {**named, "tool_choice": "required", "parallel_tool_calls": False}]
    bodies += [{**named, "max_tokens": 5}, {**named, "tool_choice": "none", "max_tokens": 5}, chat("a", max_tokens=5)]
    if style == "qwen":  # with no `tool_choice`, the model may open a call
        opener = tokenizer.convert_tokens_to_ids("<tool_call>")
        bodies.append(chat("a", tools=tools[1:], parallel_tool_calls=False, logit_bias={opener: 100}))
    replies = [{"id": "", "created": 0, **result.body} for result in answers(task, bodies)]
    two, required, cut, none, plain, *auto = (types.ChatCompletion.model_validate(one, strict=True) for one in replies)
    for choice in (*two.choices, *(one.choices[0] for one in auto)):
        (call,) = choice.message.tool_calls
        assert (call.function.name, call.function.arguments, choice.finish_reason) == ("add", '{"x": 1}', "tool_calls")
        assert choice.message.content is None
    assert len({choice.message.tool_calls[0].id for choice in two.choices}) == 2
    assert len(required.choices[0].message.tool_calls) == 1
    assert all(one.choices[0].message.tool_calls is None for one in (cut, none))
    assert cut.choices[0].finish_reason == "length" and none.usage.prompt_tokens > plain.usage.prompt_tokens
    answer = {"role": "tool", "tool_call_id": two.choices[0].message.tool_calls[0].id, "content": "2"}
    messages = [*named["messages"], replies[0]["choices"][0]["message"], answer]
    assert answers(task, [{"messages": messages, "tools": tools, "max_tokens": 2}])[0].error is None


def test_the_servers_parameters_work_in_a_batch_too(task):
    parts = [{"type": "text", "text": "the cat"}]
    idle = {"verbosity": "low", "modalities": ["text"], "prompt_cache_retention": "24h", "reasoning_effort": "low"}
    scored = {"prompt": "the cat sat", "echo": True, "logprobs": 1}
    bodies = [chat("the cat"), chat(parts, **idle), {"input": "the cat"}, scored, {**scored, "max_tokens": 0}]
    plain, in_parts, response, echoed, alone = answers(task, [{"temperature": 0, **body} for body in bodies])
    assert in_parts.body == plain.body and [response.body["output"][0]["content"][0]["text"]] == texts_of(plain)

    ids = task.pipeline.tokenizer.encode(scored["prompt"])
    table = task.pipeline.model(torch.tensor([ids])).logits[0].log_softmax(1)
    expected = [None, *(pytest.approx(row[token].item(), abs=1e-4) for row, token in zip(table, ids[1:], strict=False))]
    with_reply, without = (result.body["choices"][0]["logprobs"]["token_logprobs"] for result in (echoed, alone))
    assert with_reply[: len(ids)] == without == expected and len(with_reply) == len(ids) + 8
    assert texts_of(alone) == ["the cat sat"] and texts_of(echoed)[0].startswith("the cat sat")


def test_a_thought_is_bounded_by_the_effort_and_kept_apart():
    tokenizer = chat_tokenizer("thinking")
    tokenizer.chat_template += "<think>"
    task = generation.Generation(tiny_model("llama", vocab_size=len(tokenizer)), tokenizer, "tiny", {"max_tokens": 140})
    bias = {tokenizer.convert_tokens_to_ids("x"): 100}
    results = answers(
        task, [chat("a", reasoning_effort=one, logit_bias=bias, regex="y") for one in ("minimal", "none")]
    )
    some, none = (result.body["choices"][0]["message"] for result in results)
    assert (some["reasoning_content"], some["content"]) == ("x" * 128, "y")
    assert none == {"role": "assistant", "content": "y", "refusal": None}


def test_tools_may_be_narrowed_and_go_with_a_response_format():
    tokenizer, tools = chat_tokenizer("qwen"), [NOTE, tool_of("add", x={"const": 1})]
    task = generation.Generation(tiny_model("llama", vocab_size=len(tokenizer)), tokenizer, "tiny", {"max_tokens": 120})
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "add"}}]}
    options = {"tools": tools, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    options |= {"response_format": format_of(SCHEMA), "parallel_tool_calls": False}
    opener = tokenizer.convert_tokens_to_ids("<tool_call>")
    called, answered = answers(task, [chat("a", **options, logit_bias={opener: bias}) for bias in (100, -100)])
    assert [call["function"]["name"] for call in called.body["choices"][0]["message"]["tool_calls"]] == ["add"]
    jsonschema.validate(json.loads(texts_of(answered)[0]), SCHEMA)


def test_a_default_limit_shrinks_to_the_room_that_is_left():
    task = generation.Generation(*(getattr(task_of().pipeline, name) for name in ("model", "tokenizer")), "tiny", {})
    (result,) = answers(task, [{"prompt": "x" * 509, "temperature": 0}])
    assert result.body["usage"]["total_tokens"] == 512


def test_ordinary_requests_cause_no_warning(task, recwarn):
    bodies = [chat("a", temperature=0, top_p=0.9, seed=1), chat("a", stop="."), chat("a", stop=[], tools=[])]
    bodies.append(chat("a", tool_choice="auto", parallel_tool_calls=True))
    assert all(result.body for result in answers(task, bodies))
    assert [str(one.message) for one in recwarn if "no effect" in str(one.message)] == []


def test_a_result_comes_before_its_batch_has_ended(task):
    bodies = [{"prompt": "a", "regex": "x{200}", "max_tokens": 200}, {"prompt": "b", "max_tokens": 2}]
    with calls_to(SamplingLoop, "_deliver") as steps:
        assert [(result.position, len(steps) < 50) for result in task(entries_of(bodies))] == [(1, True), (0, False)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_waiting_request_takes_the_place_of_one_that_has_ended(our_order, monkeypatch, dtype):
    task, limits = task_of(dtype), [40 if place % 8 == 0 else 2 + place % 3 for place in range(40)]
    bodies = [{"prompt": f"{n:02} on", "max_tokens": limit, "logit_bias": {1: -100}} for n, limit in enumerate(limits)]
    expected = answers(task, bodies)
    monkeypatch.setattr(batcher, "MOST_ROWS", 8)
    with small_products(), early_recordings(), jobs_per_pass() as passes:
        results = answers(task, bodies)
    assert list(map(texts_of, results)) == list(map(texts_of, expected))
    assert 39 <= len(passes) < 70 and max(passes) > 1  # five batches that drain take 195


@pytest.mark.parametrize(
    ("family", "overrides", "positions"),
    [
        ("mpt", dict(d_model=32, n_heads=4, n_layers=1, max_seq_len=40), 40),
        ("llama", dict(max_position_embeddings=20, rope_scaling={"rope_type": "yarn", "factor": 2.0}), 40),
    ],
    ids=["mpt", "yarn"],
)
def test_the_limit_on_positions_is_the_models_own(family, overrides, positions):
    tokenizer = task_of().pipeline.tokenizer
    task = generation.Generation(tiny_model(family, vocab_size=len(tokenizer), **overrides), tokenizer, "tiny", {})
    fits, too_long = answers(task, [{"prompt": "x" * (positions - 4), "max_tokens": count} for count in (4, 5)])
    assert fits.body and too_long.error["code"] == "context_length_exceeded"


def test_the_reader_of_results_finds_the_plugin_as_it_left_it(task):
    before, bodies = vars(installed()), [{"prompt": "a", "max_tokens": count} for count in (1, 30, 40)]
    expected, results = answers(task, bodies), task(entries_of(bodies))
    first = next(results)
    assert vars(installed()) == before
    hf_fastgen.install("processors", exact=False)
    own = vars(installed())
    assert [first, *results] == expected and vars(installed()) == own


def bodies_behind(*systems):
    options = {"logprobs": True, "max_tokens": 10}
    return [chat(text, system, temperature=i % 2, **options) for system in systems for i, text in enumerate(TEXTS)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides", "uses_onednn"),
    [("llama", {}, True), ("llama", {}, False), ("mistral", {"sliding_window": 17}, False), ("lfm2", {}, False)],
    ids=str,
)
def test_in_half_precision_no_bit_depends_on_other_requests(family, overrides, uses_onednn, monkeypatch):
    """Without oneDNN, torch sums as we do even on an x86 CPU with bfloat16 instructions."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", uses_onednn)
    bodies = bodies_behind(SYSTEM, SYSTEM + "Or more.", None)
    task = task_of(torch.bfloat16, family, **overrides)
    with small_products(), early_recordings():
        can_share = library() is not None and matmul.other_bits(task.pipeline.model.modules()) is None
        with replays() as served:
            together = answers(task_of(torch.bfloat16, family, **overrides), bodies)
        alone = [result for entry in entries_of(bodies)[::-2] for result in task([entry])]
    assert alone == together[::-2] and all(result.body for result in together)
    # transformers 4 builds a window's mask under vmap, and gives hybrids their own cache. Neither can be replayed.
    can_replay = family == "llama" or not compat.installed_version().startswith("4.")
    assert (max(served, default=0) > 1) == (can_share and can_replay)


@pytest.mark.parametrize("exact", [True, False])
def test_a_system_prompt_is_computed_once(exact):
    task, bodies = task_of(torch.bfloat16, exact=exact), [chat(text, SYSTEM, max_tokens=1) for text in TEXTS]
    with tokens_fed(task.pipeline.model) as fed:
        lengths = [result.body["usage"]["prompt_tokens"] for result in answers(task, bodies)]
    shared = len(task.pipeline.tokenizer.encode(f"system: {SYSTEM}</s>user: "))
    assert shared > 64 and sum(fed) <= 1.2 * (sum(lengths) - (len(bodies) - 1) * shared)


def test_a_split_prompt_gives_stocks_reply_and_few_system_prompts_are_held():
    with mock.patch.object(ModelFacts, "half_precision", "float16"):  # float32 can be compared
        task = task_of()
    bodies = [chat(text, system, temperature=0) for text in TEXTS[:2] for system in (SYSTEM, SYSTEM + "Or more.")]
    with mock.patch.object(generation, "_MOST_PREFIX_TOKENS", 150):
        results = answers(task, bodies)
    expected = [[task.pipeline.tokenizer.decode(stock(task, body)[1], skip_special_tokens=True)] for body in bodies]
    assert list(map(texts_of, results)) == expected and len(task._system_prompts._hits) == 1
