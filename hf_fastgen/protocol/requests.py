"""`RequestReader`: makes a request's prompts, and the arguments of `generate` for each of its choices."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

from hf_fastgen.controls.sampling.rng import as_integer, seed_at
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.protocol.errors import TooLong, blaming
from hf_fastgen.protocol.fields import THINKING_BUDGETS
from hf_fastgen.protocol.messages import without_nulls
from hf_fastgen.protocol.parameters import Parameters
from hf_fastgen.text.calls.learning.formats import known_format
from hf_fastgen.text.turns import thought_format_of

COMPLETION_TOKENS = 16  # for a request that names no limit
_OPENAI_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
_LONG_TOKEN = 8  # characters, which few texts' tokens have on average
Ids = tuple[int, ...]


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: Ids
    adds_special_tokens: bool = False  # whether `text` gives `ids` only with `add_special_tokens=True`


@dataclass(frozen=True)
class Row:
    """One choice of a request, which is one row of a call."""

    prompt: Prompt
    options: dict[str, Any]  # its entry of `per_row`


@dataclass(frozen=True, eq=False)
class Request:
    parameters: Parameters
    prompts: list[Prompt]
    rows: list[Row]

    @property
    def generates(self) -> bool:
        """It does not if it asks only for the echo of its prompts."""
        return self.parameters.row.get("max_new_tokens") != 0


class RequestReader:
    def __init__(self, model: Any, tokenizer: Any, chat_tokens: int) -> None:
        """A chat that names no limit gets up to `chat_tokens`."""
        self._tokenizer, self._chat_tokens = tokenizer, chat_tokens
        facts = ModelFacts(model)
        self._positions, self._vocabulary = facts.positions, min(len(tokenizer), facts.fed_vocabulary)
        self._thoughts = thought_format_of(tokenizer, {})
        # What the checkpoint recommends comes before OpenAI's defaults.
        recommended = without_nulls(model.generation_config.to_diff_dict())
        self._sampling = {name: recommended.get(name, default) for name, default in _OPENAI_SAMPLING.items()}
        # A chat model may end its turn with the tokenizer's EOS, though its config names another.
        ends = model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        self._eos_ids = sorted({token for token in ends if token is not None and token < facts.vocabulary})

    def read(self, parameters: Parameters, seed: int) -> Request:
        """`seed` serves a request that has none."""
        with blaming(parameters.source):
            if parameters.is_chat:
                prompts = [self.chat(parameters.prompts[0], parameters.template_options)]
            else:
                prompts = list(map(self._plain, parameters.prompts))
            if not all(prompt.ids for prompt in prompts):
                raise ValueError("The prompt is empty.")
        seed = as_integer(parameters.row.get("seed", seed))
        rows = [
            Row(prompt, self._row_options(parameters, prompt, seed_at(seed, sample)))
            for prompt in prompts
            for sample in range(parameters.samples)
        ]
        return Request(parameters, prompts, rows)

    def may_think(self, parameters: Parameters) -> bool:
        return parameters.is_chat and self._thoughts.is_in_template

    def chat(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> Prompt:
        if self._tokenizer.chat_template is None:
            raise ValueError("The model has no chat template, so it takes only plain completions.")
        options = {"add_generation_prompt": True, **options, "tokenize": False}
        if isinstance(effort := options.get("reasoning_effort"), str):
            options["reasoning_effort"] = self._effort_for_template.get(effort, effort)
        messages = list(map(self._as_template_takes, messages))
        try:
            text = self._tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # a template may raise any kind
            raise ValueError(f"The model's chat template cannot take this chat: {error}") from error
        return Prompt(text, self.ids_of(text))

    @functools.cached_property
    def _effort_for_template(self) -> dict[str, str]:
        """Many templates refuse some of OpenAI's efforts. They get the next higher one, or else their highest."""
        efforts, taken = list(THINKING_BUDGETS), []
        for effort in efforts:
            with contextlib.suppress(Exception):
                chat = [{"role": "user", "content": "Hi"}]
                self._tokenizer.apply_chat_template(chat, tokenize=False, reasoning_effort=effort)
                taken.append(effort)
        return {
            effort: next((higher for higher in efforts[rank:] if higher in taken), taken[-1])
            for rank, effort in enumerate(efforts if taken else ())
        }

    def _as_template_takes(self, message: dict[str, Any]) -> dict[str, Any]:
        calls, thought = message.get("tool_calls"), message.get("reasoning_content")
        if thought and self._thoughts.key and not (calls and message["content"]):  # some templates refuse all three
            message = {self._thoughts.key: thought, **message}
        if calls and (call_format := known_format(self._tokenizer, self._thoughts.tags)):
            content = {"content": message["content"]} if message["content"] else {}
            message = message | call_format.style.message(calls) | content
        return message

    def _plain(self, given: str | list[int]) -> Prompt:
        if isinstance(given, str):
            return Prompt(given, self.ids_of(given, adds_special_tokens=True), adds_special_tokens=True)
        self._refuse_if_far_too_long(given)
        if not all(0 <= token < self._vocabulary for token in given):
            raise ValueError(f"The token ids of `prompt` have to be from 0 to {self._vocabulary - 1}.")
        return Prompt(self._tokenizer.decode(given, clean_up_tokenization_spaces=False), tuple(given))

    def ids_of(self, text: str, adds_special_tokens: bool = False) -> Ids:
        text.encode()  # raises a clear error for half a surrogate pair, which the tokenizer would call a wrong type
        encode = functools.partial(self._tokenizer, add_special_tokens=adds_special_tokens, verbose=False)
        if len(text) > (enough := 2 * _LONG_TOKEN * self._positions):  # all of it may take seconds
            self._refuse_if_far_too_long(encode(text[: int(enough)]).input_ids)
        return tuple(encode(text).input_ids)

    def _refuse_if_far_too_long(self, ids: list[int]) -> None:
        if len(ids) > 2 * self._positions:
            raise TooLong(f"The model takes {self._positions} tokens, but the prompt has over twice as many.")

    def _row_options(self, parameters: Parameters, prompt: Prompt, seed: int) -> dict[str, Any]:
        row = {**self._sampling, **parameters.row, "max_new_tokens": self._max_new_tokens(parameters, prompt)}
        if parameters.effort and self.may_think(parameters):
            row.setdefault("thinking_budget", THINKING_BUDGETS[parameters.effort])
        if row["temperature"] == 0:  # OpenAI's requests often have these anyway, and `generate` would warn of them
            return {name: value for name, value in row.items() if name not in (*_OPENAI_SAMPLING, "min_p", "seed")}
        return {**row, "do_sample": True, "seed": seed}

    def _max_new_tokens(self, parameters: Parameters, prompt: Prompt) -> int:
        asked = parameters.row.get("max_new_tokens")
        needed, room = 1 if asked is None else asked, self._positions - len(prompt.ids)
        if room < needed:
            raise TooLong(
                f"The model takes {self._positions} tokens, but the prompt has {len(prompt.ids)} and the reply needs "
                f"{needed}. Shorten the prompt, or lower `max_tokens`.",
                parameters.source,
            )
        default = self._chat_tokens if parameters.is_chat else COMPLETION_TOKENS
        return int(min(default, room)) if asked is None else asked

    def call_options(self, parameters: Parameters, rows: list[Row]) -> dict[str, Any]:
        """The keywords of `generate` for `rows`, which have stop strings and log-probabilities if these do."""
        options = {
            "per_row": [row.options for row in rows],
            "max_new_tokens": max(row.options["max_new_tokens"] for row in rows),
            "do_sample": False,
            "num_beams": 1,
            "num_return_sequences": 1,
        }
        if self._eos_ids:
            options["eos_token_id"] = self._eos_ids
        if "stop_strings" in parameters.row:
            options["stop_scope"] = "generated"
        if parameters.top_logprobs is not None:
            options["output_logprobs"] = "raw"
        if parameters.top_logprobs:
            options["top_logprobs"] = parameters.top_logprobs
        return options
