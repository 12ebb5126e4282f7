"""Chat templates of each kind, ours and those of trl, with small tokenizers, and what a model would write there."""

import contextlib
import functools
import importlib.util
import itertools
import json
import os
import re
from pathlib import Path

import torch
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AddedToken, PreTrainedTokenizerFast

from tests.constraints.schemas import object_with_value
from tests.support.compare import fast
from tests.support.models import tiny_model
from tests.support.tokenizers import SPECIAL
from tests.support.tools import CHAT, NOTE, call_of, each_call, template_of, tool_of, wishing

_TRL = importlib.util.find_spec("trl")  # importing it takes seconds
_FILES = sorted(Path(_TRL.origin).with_name("chat_templates").glob("*.jinja")) if _TRL else []
OF_TRL = {path.stem: text for path in _FILES if "tool_calls" in (text := path.read_text(encoding="utf-8"))}


def _each_argument(body, separator=""):
    between = f"{{{{ {separator!r} if not loop.last else '' }}}}"
    return f"{{% for k, v in f.arguments.items() %}}{body}{between}{{% endfor %}}"


_TAGGED = _each_argument("<arg {{ k }}>\n{{ v if v is string else v | tojson }}\n</arg>")
_QUOTED = _each_argument("{{ k }}:{{ '<|q|>' + v + '<|q|>' if v is string else v | tojson }}", ";")
TAGGED_CALLS = each_call(f"<tool_call>{{{{ f.name }}}}\n{_TAGGED}</tool_call>", "\n")
OURS = {
    "tags": template_of(TAGGED_CALLS),
    "python": template_of(
        f"[{each_call('{{ f.name }}(' + _each_argument('{{ k }}={{ v | tojson }}', ', ') + ')', ', ')}]"
    ),
    "quotes": template_of(each_call(f"<|call|>{{{{ f.name }}}}({_QUOTED})<|done|>")),
    "channels": template_of(
        each_call("<|to|>{{ f.name }}<|body|>{{ f.arguments | tojson }}", "<|next|>"),
        "<|to|>user<|body|>{{ m.content }}",
    ),
}
TEMPLATES = OURS | OF_TRL

_CONTROL = r"<\|[^\s<>]+>|<[^\s<>]+\|>|<\uff5c[^\s<>]+\uff5c>|\[/?[A-Z_]{4,}\]|</assistant>"
_MARKUP = r"\uff5cDSML\uff5c|</?(?:arg_key|arg_value|function_calls)>|<tool_call>"
_OTHER = "</tool_call>|</?think>"  # which the strings below hold
# Real tokenizers differ on which tags are special tokens, which are other added tokens, and which have to be spelt.
VOCABULARIES = {
    "usual": (_CONTROL, f"{_MARKUP}|{_OTHER}"),
    "special": (f"{_CONTROL}|{_MARKUP}", _OTHER),
    "spelt": (_CONTROL, "</?think>"),
}
STRINGS = [
    "",
    " two\n\nlines \n",
    'it\'s "so" (a), \\n \\ \t\r\n',
    "<b>&amp;</b> </tool_call> </param </parameter",
    "7",
    "None",
    '{"a": [1]}',
    "é世😀\x7f\xa0",
]


@functools.cache
def _backend():
    """Like a real one, it has tokens that reach across the end of a value."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    members = {"id": True, "name": None, "query": "https://a.org/?b&c", "type": [], "text": {"z": False}}
    texts = [json.dumps(members), repr(members), *STRINGS, '{"name": "f", "arguments": {"', "2.5e-07"]
    texts += [f'"\n</parameter>\n<parameter={key}>\n<parameter name="{key}" string="' for key in members]
    options = dict(special_tokens=list(SPECIAL.values()), initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=400, show_progress=False, **options))
    return backend.to_str()


def tokenizer_for(name, vocabulary="usual"):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_backend()),
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        chat_template=TEMPLATES[name],
        bos_token=SPECIAL["mask_token"],
        **SPECIAL,
    )
    for pattern, is_special in zip(VOCABULARIES[vocabulary], (True, False), strict=True):
        tags = sorted(set(re.findall(pattern, TEMPLATES[name])))
        tokenizer.add_tokens([AddedToken(tag, special=is_special, normalized=False) for tag in tags], is_special)
    return tokenizer


def prompt_of(tokenizer):
    return tokenizer.apply_chat_template(CHAT, tools=[NOTE], tokenize=False, add_generation_prompt=True)


def _chat_with(tokenizer, message):
    return tokenizer.apply_chat_template([*CHAT, {"role": "assistant", **message}], tools=[NOTE], tokenize=False)


def _chat_with_calls(tokenizer, calls, message):
    """Templates differ on whether they take an empty content, and on whether the arguments are a dict or its JSON."""
    texts = [{**call["function"], "arguments": json.dumps(call["function"]["arguments"])} for call in calls]
    as_text = [{**call, "function": text} for call, text in zip(calls, texts, strict=True)]
    chats = []
    for given, empty in itertools.product([calls, as_text], [{}, {"content": ""}]):
        with contextlib.suppress(TypeError, TemplateError):
            chats.append(_chat_with(tokenizer, {**empty, **message, "tool_calls": given}))
            if re.search(rf"\b{calls[0]['function']['name']}\b", chats[-1].rpartition(CHAT[0]["content"])[2]):
                break
    if not chats:
        raise TemplateError("It takes no message with calls.")
    return chats[-1]


def turn_of(tokenizer, calls=(), **message):
    """What the template writes for that message, as it would go on from the prompt. It has the turn's last token."""
    chat = _chat_with_calls(tokenizer, calls, message) if calls else _chat_with(tokenizer, message)
    prompt, chat = (text.rpartition(CHAT[0]["content"])[2] for text in (prompt_of(tokenizer), chat))
    if chat.startswith(prompt):
        return chat.removeprefix(prompt).rstrip()
    # The prompt begins a thought, or has an empty one, and a past turn has not.
    prompt_words, words = (re.findall(r"(?s)<[^<>]+>|.", text) for text in (prompt, chat))
    turn = "".join(words[len(os.path.commonprefix([prompt_words, words])) :]).rstrip()
    turn = re.sub(r"^(<think>)?\s*(</think>)?", "", turn)
    return "</think>" * prompt.rstrip().endswith("<think>") + turn


def ending_ids(tokenizer):
    """The EOS tokens that such a model's config would list."""
    turns = turn_of(tokenizer, content="a"), turn_of(tokenizer, with_ids([call_of("f")]))
    last = {tokenizer.encode(turn)[-1] for turn in turns}
    ends = {token for token in last if re.fullmatch(_CONTROL, tokenizer.decode(token))}
    return [tokenizer.eos_token_id, *sorted(ends)]


def with_ids(calls):
    return [{**call, "id": f"abcdefgh{number}"} for number, call in enumerate(calls)]


def writes_calls(tokenizer):
    """Some templates mention `tool_calls`, but refuse them or leave them out."""
    try:
        return "zebra" in turn_of(tokenizer, with_ids([call_of("zebra")]))
    except TemplateError:
        return False


def functions(calls):
    """As JSON, which tells 1 from 1.0 and from true."""
    return json.dumps([call["function"] for call in calls], sort_keys=True)


def arguments_for(tokenizer, texts, begun=""):
    """A model that would like to write each of those texts after the prompt, and the arguments of its `generate`."""
    ids = torch.tensor([tokenizer.encode(prompt_of(tokenizer)[-200:] + begun)] * len(texts))
    scripts = list(map(tokenizer.encode, texts))
    options = dict(input_ids=ids, attention_mask=torch.ones_like(ids), tokenizer=tokenizer, replay=False)
    options |= dict(eos_token_id=ending_ids(tokenizer), max_new_tokens=max(map(len, scripts)) + 1, speculate=False)
    options |= dict(logits_processor=[wishing(scripts, ids.shape[1])], return_dict_in_generate=True)
    return model_for(tokenizer), options


def model_for(tokenizer):
    return tiny_model("gpt2", vocab_size=len(tokenizer), n_positions=2048, n_layer=1)


def wanting(tokenizer, *texts, begun="", **options):
    """The output of that model, and whether it could write each text."""
    model, arguments = arguments_for(tokenizer, texts, begun)
    output = fast(model, **arguments | options)
    written = tokenizer.batch_decode(output.sequences[:, arguments["input_ids"].shape[1] :])
    return output, [got.startswith(text) for got, text in zip(written, texts, strict=True)]


def drawn_call(pick):
    """A tool and a valid call of it."""
    if pick.random() < 0.4:
        text, nested = pick.sample(STRINGS, 2)
        tool = tool_of("f", text={"type": "string"}, q={"type": "object"}, id={"type": "boolean"})
        return tool, call_of("f", text=text, q={"a b": [nested, None, -1.5]}, id=pick.random() < 0.5)
    schema, arguments = object_with_value(pick, 1, definitions := {})
    tool = {"type": "function", "function": {"name": "f", "parameters": {**schema, "$defs": definitions}}}
    return tool, call_of("f", **arguments)
