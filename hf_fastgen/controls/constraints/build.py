"""Adds the processors for `choices`, grammars, tools, thinking and `bad_words` to a call's list."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import GenerationConfig, PreTrainedModel

from hf_fastgen.controls.constraints.choices.processor import ChoicesLogitsProcessor, RowChoices
from hf_fastgen.controls.constraints.choices.tokens import wants_space_after
from hf_fastgen.controls.constraints.constraint import Constraint, eos_ids_of
from hf_fastgen.controls.constraints.grammar.processor import GrammarLogitsProcessor, RowGrammars
from hf_fastgen.controls.constraints.grammar.source import source_of
from hf_fastgen.controls.constraints.thinking import ENDLESS, ThinkingBudgetLogitsProcessor
from hf_fastgen.controls.constraints.tools.processor import ToolCallLogitsProcessor
from hf_fastgen.controls.constraints.tools.reply_grammar import tool_source
from hf_fastgen.controls.constraints.words.bad_words import BadWordsLogitsProcessor
from hf_fastgen.controls.processors.controls import RowOptions, add_controls
from hf_fastgen.controls.processors.replacements import are_token_ids
from hf_fastgen.controls.processors.rows import first_warper
from hf_fastgen.controls.processors.suppression import RowForcedEos
from hf_fastgen.controls.stopping.stop_set import as_strings
from hf_fastgen.options.per_row import PerRow, answer_forms, thinking_rows
from hf_fastgen.options.settings import TURN_END
from hf_fastgen.options.tools import ToolUse
from hf_fastgen.text.calls.call_format import call_format_of
from hf_fastgen.text.entries import can_spell
from hf_fastgen.text.thoughts import TAGS, Thoughts, spelled
from hf_fastgen.text.token_text import TokenText
from hf_fastgen.text.turns import begun_answers, mentions_thoughts, reply_header


def add_constraints(
    processors: list,
    arguments: dict[str, Any],
    options: dict[str, Any],
    per_row: PerRow,
    model: PreTrainedModel,
    given: dict[str, Any],
) -> None:
    """`bad_words` comes just before the warpers, where nothing can lift it. The others come before the caller's own."""
    tokenizer: Any = given.get("tokenizer")  # `given` has the arguments of `generate`
    config, length = arguments["generation_config"], arguments["input_ids_seq_length"]
    rows = RowOptions(options, per_row, arguments.get("device"))
    add_controls(processors, arguments, rows, model, tokenizer)
    own = arguments.get("logits_processor") or []
    place = first_warper(processors, own)
    if "bad_words" in options:
        match, ignore_case = options.get("bad_words_match", "word"), options.get("bad_words_ignore_case", True)
        stops = _stop_strings(given.get("stopping_criteria") or [], config, per_row)
        ban = BadWordsLogitsProcessor(options["bad_words"], tokenizer, match, ignore_case, length, stops)
        processors.insert(place, ban)
    while place and any(processors[place - 1] is other for other in own):
        place -= 1
    processors[place:place] = _Answers(processors, arguments, rows, model, tokenizer, "eos_token_id" in given).build()


def _stop_strings(own: list, config: GenerationConfig, per_row: PerRow) -> list[str]:
    """All at which a row's text may be cut."""
    lists = [item.stop_strings for item in own if isinstance(item, transformers.StopStringCriteria)]
    lists += per_row.values("stop_strings", config.stop_strings) or [config.stop_strings]
    return [string for strings in lists if strings is not None for string in as_strings(strings)]


def _repeated(values: list, count: int) -> list:
    """A list by row, with `count` entries in place of a single one for all."""
    return [value for value in values for _ in range(count // len(values))]


def _is_answer_only(form: tuple[str, Any] | None, closing_tag: str) -> bool:
    """False for a free row, and for a regex or grammar that writes the end of the thought itself."""
    if form is None:
        return False
    option, value = form
    return option not in ("regex", "grammar") or closing_tag not in source_of(option, value).replace("\\", "")


@dataclass
class _Answers:
    """Builds what shapes each row's answer. A list by row has a single entry if there is no `per_row`."""

    processors: list
    arguments: dict[str, Any]
    rows: RowOptions
    model: PreTrainedModel
    tokenizer: Any
    has_own_eos: bool

    def __post_init__(self) -> None:
        config, self.length = self.arguments["generation_config"], self.arguments["input_ids_seq_length"]
        self.start = self.length + int(config.forced_bos_token_id is not None and self.length == 1)
        self.eos: Any = [] if config._eos_token_tensor is None else config._eos_token_tensor
        self.forms = answer_forms(self.rows.options, self.rows.per_row)
        self.limits = self.rows.each("max_new_tokens", config.max_length - self.length)
        self.budgets = self.rows.each("thinking_budget")
        self.thinks = thinking_rows(self.rows.options, self.rows.per_row)
        self.tags = tuple(self.rows.options.get("thinking_tags", TAGS))
        self.turn_end = self._add_turn_end(config) if any(self.forms) and not self.has_own_eos else None
        self._compile_tools()
        self.closing_lengths = [0] * len(self.forms)  # of the tag that is forced before a row's answer
        self._close_open_thoughts()
        self.waits = list(self.thinks)  # whether a row's answer may come after a thought

    def _compile_tools(self) -> None:
        """Puts a grammar's source in place of each row's tools. If the template has thoughts, the row may think."""
        uses = {row: form[1] for row, form in enumerate(self.forms) if form and form[0] == "tools"}
        if not any(self.rows.each("tools")):
            if "auto" in self.rows.each("tool_choice"):  # "none" is met, and the others have raised
                self.rows.warn_unused("tool_choice", "`tools`")
            self.rows.warn_unused("parallel_tool_calls", "`tools`, and in a pipeline `tool_choice`")
        if not uses:
            return
        call_format, special_ids = call_format_of(self.tokenizer, self.tags), TokenText(self.tokenizer).special_ids
        eos_ids = eos_ids_of(self.eos, self.tokenizer, "`tools`")

        @functools.cache
        def source(use: ToolUse) -> str:
            return tool_source(use, call_format, special_ids, eos_ids)

        for row, use in uses.items():
            self.thinks[row] |= call_format.has_thoughts
            self.forms[row] = "tools", source(use)

    def _close_open_thoughts(self) -> None:
        """A template may open a thought. Without a thinking option, it is closed at once, so the answer is outside."""
        template = getattr(self.tokenizer, "chat_template", None)
        if not mentions_thoughts(template, self.tags) or (prompts := self._prompts()) is None:
            return
        pairs = zip(self.forms, self.thinks, strict=True)
        closes = [not thinks and _is_answer_only(form, self.tags[1]) for form, thinks in pairs]
        if not any(closes):
            return
        is_open = Thoughts(self.tokenizer, self.tags, prompts.shape[1]).is_left_open(prompts)[:, 0].tolist()
        is_open = is_open[:1] if len(set(is_open)) == 1 else self._for_each_copy(is_open)
        count = max(len(is_open), len(closes))
        self.forms, self.limits = _repeated(self.forms, count), _repeated(self.limits, count)
        self.thinks, self.budgets = _repeated(self.thinks, count), _repeated(self.budgets, count)
        self.closing_lengths, closes = [0] * count, _repeated(closes, count)
        for row, has_thought in enumerate(_repeated(is_open, count)):
            if has_thought and closes[row]:
                self.thinks[row], self.budgets[row] = True, 0
                self.closing_lengths[row] = len(spelled(self.tags[1], self.tokenizer))

    def _prompts(self) -> torch.Tensor | None:
        """The tokens that each prompt's reply continues, if they are known."""
        prompts = self.arguments.get("encoder_input_ids")
        return prompts if not self.model.config.is_encoder_decoder and are_token_ids(prompts) else None

    def _for_each_copy(self, by_prompt: list) -> list:
        config = self.arguments["generation_config"]
        return _repeated(by_prompt, len(by_prompt) * max(config.num_beams, config.num_return_sequences))

    def _add_turn_end(self, config: GenerationConfig) -> int | None:
        """A chat model may end its turn with the tokenizer's EOS, though its config names another."""
        token = getattr(self.tokenizer, "eos_token_id", None)
        size = getattr(self.model.config.get_text_config(decoder=True), "vocab_size", 0)
        if token is None or token >= size or not len(self.eos) or token in self.eos.tolist():
            return None
        self.eos = torch.cat([self.eos, self.eos.new_tensor([token])])
        if all(self.forms):
            config._eos_token_tensor = self.eos
        else:  # a free row goes on past it, as it would alone
            setattr(config, TURN_END, token)
        return token

    def build(self) -> list:
        answer = [item for item in (self._choices(), self._grammars()) if item is not None]
        self._spare_from_forced_eos()
        if not any(self.thinks):
            return answer
        has_budget = any(budget is not None for budget in self.budgets)
        if not (has_budget or answer):
            self.rows.warn_unused("thinking_tags", "`thinking_budget`, `choices` or a grammar")
            return []
        budgets = [ENDLESS if budget is None else budget for budget in self.budgets]
        budget = self.rows.column(budgets, torch.long) if len(set(budgets)) > 1 else self.budgets[0]
        waits = None if all(self.waits) else self.rows.column(self.waits, torch.bool)
        return [ThinkingBudgetLogitsProcessor(budget, self.tokenizer, self.start, self.tags, answer, waits)]

    def _numbered(self, is_choices: bool) -> tuple[list[tuple[str, Any]], list[int]]:
        """The distinct forms of one kind, and each row's place among them or -1."""
        forms, numbers = list[tuple[str, Any]](), list[int]()
        places: dict[tuple[str, int], int] = {}
        for form in self.forms:
            if form is None or (form[0] == "choices") != is_choices:
                numbers.append(-1)
                continue
            option, value = form
            if (option, id(value)) not in places:
                places[option, id(value)] = len(forms)
                forms.append(form)
            numbers.append(places[option, id(value)])
        return forms, numbers

    def _grammars(self) -> Constraint | None:
        forms, numbers = self._numbered(is_choices=False)
        if not forms:
            return None
        begun = self._begun_answers()
        count = max(len(numbers), len(begun))
        numbers, begun = _repeated(numbers, count), _repeated(begun, count)
        pairs = list(zip(numbers, begun, strict=True))
        places = {pair: place for place, pair in enumerate(dict.fromkeys(pair for pair in pairs if pair[0] >= 0))}
        numbers, forms = [places.get(pair, -1) for pair in pairs], [forms[number] for number, _ in places]
        rest = self.tokenizer, self.start, self.eos
        column = self.rows.column(numbers, torch.long) if any(numbers) else None
        processor: GrammarLogitsProcessor
        if any(option == "tools" for option, _ in forms):
            call_format = call_format_of(self.tokenizer, self.tags)
            processor = ToolCallLogitsProcessor(forms, column, *rest, call_format, closing_tag=self.tags[1])
        elif column is not None:
            processor = RowGrammars(forms, column, *rest)
        else:
            processor = GrammarLogitsProcessor(*rest, **dict(forms))
        processor.turn_end = self.turn_end
        resumed = {place for (_, text), place in places.items() if text and processor.resume(place, text)}
        if resumed:
            waits = _repeated(self.waits, count)
            self.waits = [one and number not in resumed for one, number in zip(waits, numbers, strict=True)]
        return processor

    def _begun_answers(self) -> list[str]:
        """For each row, or once for all: what a chat's prompt holds of the answer."""
        if (prompts := self._prompts()) is None or not (header := reply_header(self.tokenizer, self.tags[0])):
            return [""]
        answers = begun_answers(self.tokenizer, prompts.tolist(), header, self.tags)
        return self._for_each_copy(answers) if any(answers) else [""]

    def _spare_from_forced_eos(self) -> None:
        """Where an answer may not fit, a forced EOS would pass it off as a whole one."""
        own = self.arguments.get("logits_processor") or []
        ends = [
            -1 if form and (form[0] != "choices" or thinks) else self.length + limit
            for form, thinks, limit in zip(self.forms, self.thinks, self.limits, strict=True)
        ]
        for place, item in enumerate(self.processors if -1 in ends else ()):
            if type(item) is transformers.ForcedEOSTokenLogitsProcessor and not any(item is other for other in own):
                max_lengths = self.rows.column(ends, torch.float32)
                eos = item.eos_token_id.to(max_lengths.device).reshape(-1)
                self.processors[place] = RowForcedEos(max_lengths if len(ends) > 1 else max_lengths[0, 0], eos)

    def _choices(self) -> Constraint | None:
        forms, numbers = self._numbered(is_choices=True)
        if not forms:
            return None
        common = self._common_space() if can_spell(self.tokenizer) else None
        spaces = [False if thinks else common for thinks in self.thinks]
        rest = self.start, self.eos, self.tokenizer
        if not any(numbers) and len(set(spaces)) == 1:
            processor = ChoicesLogitsProcessor(forms[0][1], *rest, spaces[0], bans=self.processors)
        else:  # a list has other tokens in a row that thinks
            pairs = list(zip(numbers, spaces, strict=True))
            places = {pair: place for place, pair in enumerate(dict.fromkeys(pair for pair in pairs if pair[0] >= 0))}
            numbers, lists = [places.get(pair, -1) for pair in pairs], [(forms[n][1], space) for n, space in places]
            processor = RowChoices(lists, self.rows.column(numbers, torch.long), *rest, self.processors)
        forces_eos = any(isinstance(item, transformers.ForcedEOSTokenLogitsProcessor) for item in self.processors)
        spare = self.start - self.length + forces_eos
        for number, room, closing in zip(numbers, self.limits, self.closing_lengths, strict=True):
            if number >= 0 and room < (needed := closing + processor.longest_of[number] + spare):
                raise ValueError(
                    f"The longest of the `choices` takes {needed} new tokens, but the call allows {room}. "
                    "Raise `max_new_tokens`."
                )
        return processor

    def _common_space(self) -> bool | None:
        """Whether choices get a leading space, if it is known that all rows agree. That halves the compilation."""
        if self.model.config.model_type == "whisper":
            return True
        if self.model.config.is_encoder_decoder:
            return False if self.length == 1 else None
        prompts: Any = self.arguments.get("encoder_input_ids")
        if not are_token_ids(prompts) or prompts.shape[1] != self.length:
            return None
        token_text = TokenText(self.tokenizer)
        wanted = {wants_space_after(token_text, token) for token in prompts[:, -1].tolist()}
        return wanted.pop() if len(wanted) == 1 else None
