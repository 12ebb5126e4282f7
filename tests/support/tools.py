"""Chat templates with tool calls, tokenizers for them, and tools."""

from typing import Literal

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AddedToken, PreTrainedTokenizerFast

from tests.support.compare import fast
from tests.support.models import EOS, tiny_model
from tests.support.tokenizers import SPECIAL, tokenizer_of


def template_of(calls, reply="{{ m.content }}", before="", prompt=""):
    """A template whose assistant writes `calls`, a piece of Jinja about the message `m`."""
    return (
        "{% if tools %}<|turn|>tools\n{% for t in tools %}{{ t.function.name }} {% endfor %}</s>\n{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role + '\\n' }}"
        f"{{% if m.role == 'assistant' %}}{before}{{% endif %}}"
        f"{{% if m.tool_calls %}}{calls}{{% elif m.role == 'assistant' %}}{reply}"
        "{% else %}{{ m.content }}{% endif %}</s>\n{% endfor %}"
        f"{{% if add_generation_prompt %}}<|turn|>assistant\n{prompt}{{% endif %}}"
    )


def each_call(body, separator=""):
    between = f"{{% if not loop.last %}}{{{{ {separator!r} }}}}{{% endif %}}"
    return f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{body}{between}{{% endfor %}}"


_NAMED = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
_TAGGED = "{{ m.content + '\\n' if m.content else '' }}" + each_call(f"<tool_call>\n{_NAMED}}}\n</tool_call>", "\n")
_ONLY_ONE = "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time.') }}{% endif %}"
_NINE = "{% if c.id is undefined or c.id | length != 9 %}{{ raise_exception('An id has 9 characters.') }}{% endif %}"
_THOUGHT = "{% if '</think>' not in (m.content or '') %}<think>\n\n</think>\n\n{% endif %}"
_TAGS = ["<tool_call>", "</tool_call>"]
# Each style's template, its special tokens, and its other added tokens.
STYLES = {
    "qwen": (template_of(_TAGGED), [], _TAGS),
    "thinking": (template_of(_TAGGED, before=_THOUGHT), [], [*_TAGS, "<think>", "</think>"]),
    "spelt thinking": (template_of(_TAGGED, before=_THOUGHT), [], []),
    "spelt": (template_of(_TAGGED), [], []),
    "llama": (template_of(_ONLY_ONE + each_call(_NAMED.replace('"arguments"', '"parameters"') + "}")), ["<|py|>"], []),
    "mistral": (
        template_of("[TOOL_CALLS] [" + each_call(_NINE + _NAMED + ', "id": "{{ c.id }}"}', ", ") + "]"),
        ["[TOOL_CALLS]"],
        [],
    ),
    "tekken": (
        template_of("{{ m.content or '' }}" + each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
        ["[TOOL_CALLS]", "[ARGS]"],
        [],
    ),
}


def chat_tokenizer(style, family="byte_level"):
    tokenizer = tokenizer_of(family) if isinstance(family, str) else family
    tokenizer.chat_template, special, others = STYLES[style]
    tokenizer.add_tokens([AddedToken(text, special=True) for text in ["<|turn|>", *special]], special_tokens=True)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in others])
    tokenizer.padding_side = "left"
    return tokenizer


def get_weather(city: Literal["Paris", "Rome"], days: Literal[1, 7] | None = None):
    """Gives the weather.

    Args:
        city: Where.
        days: How far ahead.
    """


def tool_of(name, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def call_of(name, /, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


NOTE = tool_of("get", text={"type": "string", "maxLength": 4}, is_done={"type": "boolean"})
TOOLS = [get_weather, NOTE, {"type": "function", "function": {"name": "stop"}}]
CHAT = [{"role": "user", "content": "the cat sat"}]


def encoded(tokenizer, chats=(CHAT,), tools=TOOLS, **options):
    options = {"add_generation_prompt": "continue_final_message" not in options, **options}
    return tokenizer.apply_chat_template(
        list(chats), tools=tools, return_dict=True, return_tensors="pt", padding=True, **options
    )


def forced_call():
    """A float32 model, and the arguments of `generate` with which it has to write a call of about 30 tokens.

    Its tokenizer has a token for each word and for JSON's punctuation. Like a trained model, and unlike a random one,
    it prefers the longest of the tokens that fit.
    """
    properties = {"city": {"enum": ["Paris", "Rome"]}, "unit": {"enum": ["celsius", "kelvin"]}}
    tool = tool_of("get_current_weather", **properties)
    call = '\n{"name": "get_current_weather", "arguments": {"city": "Paris", "unit": "celsius"}}\n'
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = dict(special_tokens=list(SPECIAL.values()), initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    texts = [call, call.replace("Paris", "Rome").replace("celsius", "kelvin")]
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=400, show_progress=False, **options))
    words = PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **SPECIAL
    )
    tokenizer = chat_tokenizer("qwen", words)
    model = tiny_model("llama", vocab_size=len(tokenizer))
    lengths = torch.tensor([len(token) for token in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))])
    model.lm_head.bias = torch.nn.Parameter(20.0 * lengths)
    inputs = encoded(tokenizer, tools=[tool])
    return model, dict(inputs, tokenizer=tokenizer, tools=[tool], tool_choice="get_current_weather", max_new_tokens=60)


def written(tokenizer, calls):
    """What the template writes for a turn with these calls."""
    chat = [*CHAT, {"role": "assistant", "tool_calls": calls}]
    text = tokenizer.apply_chat_template(chat, tools=TOOLS, tokenize=False)
    return text.rpartition("<|turn|>assistant\n")[2].removesuffix("</s>\n")


def wishing(scripts, prompt_length):
    """A processor under which each row writes its script and then EOS, as far as it is allowed to."""

    def wish(input_ids, scores):
        step = input_ids.shape[1] - prompt_length
        tokens = torch.tensor([[script[step] if step < len(script) else EOS] for script in scripts])
        return scores.scatter_add(1, tokens, torch.full(tokens.shape, 1e3))

    return wish


def calls_for(style, *calls):
    calls = calls[:1] if style == "llama" else calls
    return [{**call, "id": f"abcdefgh{n}"} if style == "mistral" else call for n, call in enumerate(calls)]


def replies(tokenizer, *wishes, chat=CHAT, template=(), **options):
    """The output of a model that would like to write each of `wishes`, and whether it could."""
    inputs = encoded(tokenizer, [chat] * len(wishes), **dict(template))
    scripts = [tokenizer.encode(wish) if isinstance(wish, str) else wish for wish in wishes]
    options = {"tools": TOOLS, "max_new_tokens": max(map(len, scripts)) + 1, **options}
    output = fast(
        tiny_model("gpt2", vocab_size=len(tokenizer)),
        **inputs,
        **options,
        logits_processor=[wishing(scripts, start := inputs["input_ids"].shape[1])],
        tokenizer=tokenizer,
        return_dict_in_generate=True,
    )
    rows = zip(output.sequences[:, start:].tolist(), scripts, strict=True)
    return output, [ids[: len(script) + 1] == [*script, EOS] for ids, script in rows]
