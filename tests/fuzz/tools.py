"""Random tools, choices and formats: calls are valid, and a row gets in a batch what it gets alone in stock's loop."""

import random
from unittest import mock

import jsonschema
import torch

import hf_fastgen
from hf_fastgen.utils import device
from tests.support.compare import fast
from tests.support.models import EOS, tiny_model
from tests.support.tools import CHAT, STYLES, chat_tokenizer, encoded, tool_of, written

_TOKENIZERS = [chat_tokenizer(style) for style in STYLES]
_MODELS = [tiny_model(family, vocab_size=310).double() for family in ("gpt2", "llama")]
_VALUES = [
    {"type": "boolean"},
    {"type": "string", "maxLength": 3},
    {"type": "integer", "minimum": -5, "maximum": 50},
    {"enum": ["é", 1.5, None, '"}']},
    {"type": "array", "items": {"type": "null"}, "maxItems": 2},
]


def _row(pick, tokenizer):
    names = pick.sample(["a", "ab", "b.c", "é"], pick.randint(1, 3))
    keys = ["x", "name"]
    tools = [tool_of(name, **{key: pick.choice(_VALUES) for key in keys[: pick.randint(0, 2)]}) for name in names]
    row = {"tools": tools, "tool_choice": pick.choice(["auto", "auto", "required", "none", names[0]])}
    added = [token for token in tokenizer.get_added_vocab().values() if token > 3]
    row["logit_bias"] = {EOS: 2, **dict.fromkeys(added, pick.choice([0, 4]))}  # so that calls open, and rows end
    row |= {"parallel_tool_calls": False} if pick.random() < 0.3 else {}
    return row | ({"thinking_budget": 2} if pick.random() < 0.3 else {})


def _check(row, calls, reason, tokenizer):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in row["tools"]}
    choice, names = row["tool_choice"], [call["function"]["name"] for call in calls]
    for name, call in zip(names, calls, strict=True):
        jsonschema.validate(call["function"]["arguments"], {**schemas[name], "additionalProperties": False})
    assert len(calls) <= (0 if choice == "none" else 99 if row.get("parallel_tool_calls", True) else 1)
    assert choice in ("auto", "none") or reason == "length" or calls
    assert choice not in schemas or names in ([], [choice])
    assert not calls or written(tokenizer, calls)


def compare(seed):
    """Returns whether there was a call to check."""
    pick = random.Random(seed)
    model, tokenizer = pick.choice(_MODELS), pick.choice(_TOKENIZERS)
    rows = [_row(pick, tokenizer) for _ in range(pick.randint(1, 3))]
    chats = [[{**CHAT[0], "content": "the cat " * pick.randint(1, 3)}] for _ in rows]
    options = dict(tokenizer=tokenizer, max_new_tokens=110, do_sample=pick.random() < 0.5, return_dict_in_generate=True)
    torch.manual_seed(seed)
    with mock.patch.object(device, "HOST_TYPES", pick.choice([{"cpu"}, set()])):
        output = fast(model, **(inputs := encoded(tokenizer, chats)), **options, per_row=rows)
    for place, row in enumerate(rows):
        assert not output.invalid_tool_calls[place]
        _check(row, output.tool_calls[place], output.finish_reasons[place], tokenizer)
        tokens = output.sequences[place, inputs["input_ids"].shape[1] :][: output.generated_lengths[place]]
        biases = [[[token], float(bias)] for token, bias in row.pop("logit_bias").items()]
        with (
            hf_fastgen.install("processors"),
            mock.patch.object(torch, "multinomial", side_effect=tokens[:, None, None]),
        ):
            alone = model.generate(
                **encoded(tokenizer, [chats[place]]), **options, **row, sequence_bias=biases, output_scores=True
            )
        assert alone.sequences[0, -len(alone.scores) :].tolist() == tokens.tolist()
        assert torch.cat(alone.scores).gather(1, tokens[:, None]).isfinite().all()
    return any(output.tool_calls)
