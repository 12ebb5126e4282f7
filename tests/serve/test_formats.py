"""An agent's two turns under the chat templates of real models, which trl ships."""

import pytest

from hf_fastgen.protocol.requests import RequestReader
from tests.serve.helpers import HI, serving
from tests.serve.test_chat import calls_in, streamed
from tests.support.models import tiny_model
from tests.support.spies import calls_to
from tests.support.templates import ending_ids, tokenizer_for, turn_of, with_ids
from tests.support.tools import NOTE, call_of

pytestmark = [pytest.mark.any_version, pytest.mark.slow]
ARGUMENTS = {"text": "a b", "is_done": True}


@pytest.mark.parametrize("name", ["gptoss", "qwen3_8", "gemma4", "llama3_1"])
def test_a_call_streams_and_can_be_answered(name):
    pytest.importorskip("trl")
    tokenizer = tokenizer_for(name)
    model = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=8192)
    model.generation_config.eos_token_id = ending_ids(tokenizer)
    turns = turn_of(tokenizer, with_ids([call_of("get", **ARGUMENTS)])), turn_of(tokenizer, content="the end")
    with serving(model, tokenizer) as served, served.wishing(*turns), calls_to(RequestReader, "ids_of") as prompts:
        (first,) = streamed(served, tools=[NOTE], max_tokens=400)[0].choices
        assert calls_in(first.message) == [("get", ARGUMENTS)] and first.finish_reason == "tool_calls"
        result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "the result"}
        (second,) = served.chat([*HI, first.message, result], tools=[NOTE], max_tokens=400).choices
    assert "the result" in prompts[1][1] and "a b" in prompts[1][1] and '\\"' not in prompts[1][1].rpartition("sat")[2]
    assert (second.message.content.strip(), second.finish_reason) == ("the end", "stop")
