import asyncio
import functools
import pickle
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import pipeline

import hf_fastgen
from hf_fastgen import stream
from hf_fastgen.api import patches
from tests.support.compare import fast, rows_fed
from tests.support.models import inputs_for, tiny_model
from tests.support.scripted import scripted
from tests.support.tokenizers import FAMILIES, tokenizer_of

texts = st.lists(st.sampled_from(["a", "b", "ab", " ", " the", "é", "世", "<mask>"]), min_size=1, max_size=6).map(
    "".join
)
shared_tokenizer = functools.cache(tokenizer_of)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25)
@given(st.lists(texts, min_size=1, max_size=3), st.lists(texts, max_size=2), st.sampled_from(["all", "generated"]))
def test_pieces_add_up_to_texts(family, continuations, stop_strings, scope):
    model, options = scripted(shared_tokenizer(family), "the a", continuations)
    options.update(stop_strings=[*stop_strings, "ba"], stop_scope=scope)
    joined = [""] * len(continuations)
    for piece in stream(model, **options):
        assert piece.text or piece.finish_reason
        joined[piece.row] += piece.text
    assert joined == fast(model, **options).texts
    assert not any("ba" in text for text in joined)


def test_holds_back_half_a_character_and_what_may_become_a_stop_string(device):
    model, options = scripted(tokenizer_of("byte_level"), "Q:", ["q🙂xyqxyzq", "qx"], device)
    pieces = list(stream(model, **options, stop_strings="xyz"))
    assert pieces == [(0, "q"), (1, "q"), (1, "x"), (0, "🙂"), (0, "xyq"), (0, "")]
    assert not patches.is_attached()


def test_an_error_reaches_the_reader_after_the_text_before_it():
    model, options = scripted(tokenizer_of("byte_level"), "Q", ["xyz"])
    options["logits_processor"].append(lambda ids, scores: scores if ids.shape[1] < 3 else 1 / 0)
    pieces = stream(model, **options)
    assert [next(pieces), next(pieces)] == [(0, "x"), (0, "y")]
    with pytest.raises(ZeroDivisionError):
        next(pieces)


def test_closing_stops_the_generation():
    model, options = scripted(tokenizer_of("byte_level"), "Q", ["x" * 60])
    threads = threading.active_count()
    with rows_fed(model) as steps:
        pieces = stream(model, **options)
        next(pieces)
        pieces.close()
    assert len(steps) < 12 and threading.active_count() == threads


def test_keeps_the_readers_autocast():
    model, options = scripted(tokenizer_of("byte_level"), "Q", ["x"])
    dtypes = []
    model.register_forward_hook(lambda module, args, output: dtypes.append(output.logits.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        assert list(stream(model, **options)) == [(0, "x"), (0, "")]
    assert set(dtypes) == {torch.bfloat16}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "`stream`.*beam search"),
        ({"fastgen": False}, "`stream`.*False"),
        ({"tokenizer": None}, "tokenizer="),
    ],
)
def test_conflicts(options, message):
    model = tiny_model("gpt2")
    with pytest.raises(ValueError, match=message):
        list(stream(model, **inputs_for(model), **{"tokenizer": tokenizer_of("byte_level"), **options}))


def by_row(pieces):
    rows = {}
    for piece in pieces:
        rows.setdefault(piece.row, []).append(piece)
    return [rows[row] for row in range(len(rows))]


@pytest.mark.parametrize("kind", ["raw", "processed", None])
def test_pieces_hold_the_ids_logprobs_and_finish_reason(device, kind):
    model = tiny_model("gpt2", device, vocab_size=300)
    options = dict(inputs_for(model), tokenizer=tokenizer_of("byte_level"), output_logprobs=kind, max_new_tokens=12)
    options.update(
        do_sample=True, seed=0, num_return_sequences=6, eos_token_id=list(range(1, 30)), stop_strings=list("abcdefg")
    )
    expected = fast(model, **options, return_dict_in_generate=True)
    rows = by_row(stream(model, **options))
    assert len(rows) == 18 and set(expected.finish_reasons) == {"eos", "stop_string", "length"}
    for row, pieces in enumerate(rows):
        length = int(expected.generated_lengths[row])
        assert sum((piece.token_ids for piece in pieces), []) == expected.sequences[row, 7 : 7 + length].tolist()
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [expected.finish_reasons[row]]
        if kind is None:
            assert {piece.logprobs for piece in pieces} == {None}
        else:
            logprobs = sum((piece.logprobs for piece in pieces), [])
            assert logprobs == pytest.approx(expected.logprobs[row, :length].tolist(), abs=1e-4)
    piece = rows[0][-1]
    copied = pickle.loads(pickle.dumps(piece))
    assert copied == (0, piece.text) and vars(copied) == vars(piece)


def test_the_calls_output_is_there_at_the_end():
    model, options = scripted(tokenizer_of("byte_level"), "Q", ["xy"])
    pieces = stream(model, **options, top_logprobs=2)
    assert pieces.output is None and len(list(pieces)) == 3 and list(pieces) == []
    assert pieces.output.texts == ["xy"] and pieces.output.top_logprobs.shape == (1, 3, 2)


def test_pieces_have_the_likeliest_tokens(either_path):
    tokenizer = tokenizer_of("byte_level")
    model = tiny_model("llama", vocab_size=len(tokenizer))
    options = dict(inputs_for(model), tokenizer=tokenizer, max_new_tokens=5, output_logprobs="raw", top_logprobs=2)
    pieces, expected = list(stream(model, **options)), fast(model, **options, return_dict_in_generate=True)
    for row, (ids, values) in enumerate(zip(expected.top_token_ids, expected.top_logprobs, strict=True)):
        found = torch.tensor([top for piece in pieces if piece.row == row for top in piece.top_logprobs])
        torch.testing.assert_close(found, torch.stack([ids, values], 2), atol=1e-4, rtol=0)


def test_dropping_a_stream_stops_the_generation():
    model, options = scripted(tokenizer_of("byte_level"), "Q", ["x" * 60])
    threads = threading.active_count()
    for _ in stream(model, **options):
        break
    assert threading.active_count() == threads and not patches.is_attached()


class Gate:
    """A processor that holds the generating thread at one step until it is opened."""

    def __init__(self, step):
        self.step, self.steps, self.thread = step, 0, None
        self.is_reached, self.is_open = threading.Event(), threading.Event()

    def __call__(self, input_ids, scores):
        self.steps, self.thread = self.steps + 1, threading.current_thread()
        if self.steps == self.step:
            self.is_reached.set()
            assert self.is_open.wait(30), "the event loop was blocked"
        return scores


def gated(step):
    model, options = scripted(tokenizer_of("byte_level"), "Q", ["x" * 50])
    options["logits_processor"].append(gate := Gate(step))
    return stream(model, **options), gate


def test_async_for_gives_the_same_pieces_while_the_event_loop_goes_on():
    async def read(pieces):
        return [piece async for piece in pieces]

    async def main():
        pieces, gate = gated(3)
        reading = asyncio.create_task(read(pieces))
        await asyncio.to_thread(gate.is_reached.wait)
        gate.is_open.set()
        return await reading

    assert asyncio.run(main()) == [(0, "x")] * 50 + [(0, "")]


@pytest.mark.parametrize("way", ["waiting", "in the body", "break", "aclose"])
def test_an_async_reader_that_leaves_stops_the_generation_without_waiting_for_it(way):
    pieces, gate = gated(3)

    async def read():
        async for _ in pieces:
            if way == "break":
                await asyncio.to_thread(gate.is_reached.wait)
                break
            if way == "in the body":
                await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(read())
        await asyncio.to_thread(gate.is_reached.wait)
        closing = asyncio.create_task(pieces.aclose()) if way == "aclose" else None
        if way in ("waiting", "in the body"):
            task.cancel()
        await asyncio.wait([task], timeout=0 if closing else None)
        del task
        for _ in range(3):  # the event loop closes a generator that was left
            await asyncio.sleep(0)
        assert gate.thread.is_alive()
        gate.is_open.set()
        await (closing or asyncio.to_thread(gate.thread.join, 30))
        assert not gate.thread.is_alive() and gate.steps == 3

    asyncio.run(main())


def test_an_error_reaches_an_async_reader():
    async def main():
        model, options = scripted(tokenizer_of("byte_level"), "Q", ["xyz"])
        return [piece async for piece in stream(model, **options, num_beams=2)]

    with pytest.raises(ValueError, match="`stream`.*beam search"):
        asyncio.run(main())


@pytest.fixture
def generator():
    tokenizer = tokenizer_of("wordpiece")
    tokenizer.padding_side = "left"
    return pipeline("text-generation", tiny_model("gpt2", vocab_size=len(tokenizer)), tokenizer=tokenizer)


@pytest.mark.parametrize("batch_size", [None, 1, 2])
def test_a_pipelines_rows_are_numbered_by_the_whole_list(generator, batch_size):
    prompts = ["the", "the cat sat on", "a b"]
    options = dict(seed=1, num_return_sequences=2, max_new_tokens=5, min_new_tokens=5, batch_size=batch_size)
    with hf_fastgen.install():
        expected = generator(prompts, **options, return_tensors=True)
    pieces = stream(generator, prompts, **options, return_tensors=True)
    for rows in (by_row(pieces), by_row(stream(generator, (text for text in prompts), **options))):
        ids = [sum((piece.token_ids for piece in row), []) for row in rows]
        assert ids == [result["generated_token_ids"][-5:] for results in expected for result in results]
    assert pieces.output == expected and not patches.is_attached()


def test_a_pipeline_streams_a_chat_and_may_keep_special_tokens(generator):
    generator.tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    options = dict(max_new_tokens=2, do_sample=False, forced_eos_token_id=1, skip_special_tokens=False)
    pieces = list(stream(generator, [{"role": "user", "content": "the cat"}], **options))
    assert pieces == list(stream(generator, "the cat", **options)) and pieces[-1].text.endswith("</s>")
