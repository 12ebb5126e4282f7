"""Adds the processors for `choices`, grammars, tools, thinking and `bad_words` to a call's list."""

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
from hf_fastgen.controls.processors.rows import first_warper, is_among
from hf_fastgen.controls.processors.suppression import RowForcedEos
from hf_fastgen.controls.stopping.stop_set import as_strings
from hf_fastgen.options.per_row import Form, PerRow, answer_forms, thinking_rows
from hf_fastgen.options.settings import TURN_END
from hf_fastgen.text.calls.learning.formats import call_format_of, known_format
from hf_fastgen.text.entries import can_spell
from hf_fastgen.text.thoughts import Thoughts, spelled
from hf_fastgen.text.token_text import TokenText
from hf_fastgen.text.turns import begun_answers, reply_header, thought_format_of
from hf_fastgen.utils.rows import renumbered


def add_constraints(
    processors: list,
    arguments: dict[str, Any],
    options: dict[str, Any],
    per_row: PerRow,
    model: PreTrainedModel,
    given: dict[str, Any],
) -> None:
    """`arguments` are those of stock's `_get_logits_processor`, and `given` those of `generate`.

    `bad_words` goes just before the warpers, where nothing can lift it. The others go before the caller's processors.
    """
    tokenizer: Any = given.get("tokenizer")
    rows = RowOptions(options, per_row, arguments.get("device"))
    add_controls(processors, arguments, rows, model, tokenizer)
    custom = arguments.get("logits_processor") or []
    place = first_warper(processors, custom)
    if "bad_words" in options:
        ban = BadWordsLogitsProcessor(
            options["bad_words"],
            tokenizer,
            match=options.get("bad_words_match", "word"),
            ignore_case=options.get("bad_words_ignore_case", True),
            prompt_length=arguments["input_ids_seq_length"],
            stop_strings=_stop_strings(given.get("stopping_criteria") or [], arguments["generation_config"], per_row),
        )
        processors.insert(place, ban)
    while place and is_among(processors[place - 1], custom):
        place -= 1
    processors[place:place] = _Answers(processors, arguments, rows, model, tokenizer, "eos_token_id" in given).build()


def _stop_strings(criteria: list, config: GenerationConfig, per_row: PerRow) -> list[str]:
    """Every stop string at which some row's text may be cut."""
    lists = [item.stop_strings for item in criteria if isinstance(item, transformers.StopStringCriteria)]
    lists += per_row.values("stop_strings", config.stop_strings) or [config.stop_strings]
    return [string for strings in lists if strings is not None for string in as_strings(strings)]


def _repeated(values: list, count: int) -> list:
    """Repeats each value in place, so that there are `count` in all."""
    return [value for value in values for _ in range(count // len(values))]


def _numbered(forms: list[Form | None], variants: list) -> tuple[list[tuple[Form, Any]], list[int]]:
    """The distinct pairs of a row's form and variant, and each row's place among them, or -1 if it has no form."""
    pairs = list(zip(forms, variants, strict=True))
    keys = [(form.option, id(form.value), variant) if form else None for form, variant in pairs]
    numbers = [number - 1 for number in renumbered([None, *keys])[1:]]  # None comes first, so it gets -1
    distinct = {number: (form, variant) for number, (form, variant) in zip(numbers, pairs, strict=True) if form}
    return list(distinct.values()), numbers


def _is_answer_only(form: Form | None, closing_tag: str) -> bool:
    """False for a row without a form, and for a regex or grammar that writes the end of the thought itself."""
    if form and form.option in ("regex", "grammar"):
        return closing_tag not in source_of(form.option, form.value).replace("\\", "")
    return form is not None


@dataclass
class _Answers:
    """Builds the processors that hold each row's answer to its form, and its thought to its budget.

    Each list here has an entry for each row, or a single one for all rows if there is no `per_row`.
    """

    processors: list
    arguments: dict[str, Any]
    rows: RowOptions
    model: PreTrainedModel
    tokenizer: Any
    is_eos_given: bool

    def __post_init__(self) -> None:
        self.config = config = self.arguments["generation_config"]
        self.length = self.arguments["input_ids_seq_length"]
        forces_bos = config.forced_bos_token_id is not None and self.length == 1
        self.start = self.length + int(forces_bos)  # where the answers begin
        self.eos: Any = [] if config._eos_token_tensor is None else config._eos_token_tensor
        self.forms = answer_forms(self.rows.options, self.rows.per_row)
        self.limits = self.rows.each("max_new_tokens", config.max_length - self.length)
        self.budgets = self.rows.each("thinking_budget")
        self.thinks = thinking_rows(self.rows.options, self.rows.per_row)
        self.thoughts = thought_format_of(self.tokenizer if any(self.forms + self.thinks) else None, self.rows.options)
        self.tags = self.thoughts.tags
        self.opening_tag, self.closing_tag = self.tags
        self.forms = [None if self._is_free(form) else form for form in self.forms]
        self.turn_end = self._add_turn_end() if any(self.forms) and not self.is_eos_given else None
        self._compile_tools()
        self.closing_lengths = [0] * len(self.forms)  # the tokens of the tag that is forced before a row's answer
        self._close_open_thoughts()
        self.waits = list(self.thinks)  # whether a row's answer may come after a thought

    def _is_free(self, form: Form | None) -> bool:
        """Where no call can be read, "none" has nothing to rule out."""
        is_none = form is not None and form.option == "tools" and form.value.mode == "none"
        return is_none and known_format(self.tokenizer, self.tags) is None

    def _compile_tools(self) -> None:
        """Puts a grammar's source in place of each row's tools. If the template has thoughts, the row may think."""
        uses = {row: form.value for row, form in enumerate(self.forms) if form and form.option == "tools"}
        if not any(self.rows.each("tools")):
            if "auto" in self.rows.each("tool_choice"):  # "none" is met, and the others have raised
                self.rows.warn_unused("tool_choice", "`tools`")
            self.rows.warn_unused("parallel_tool_calls", "`tools`, and in a pipeline `tool_choice`")
        if not uses:
            return
        call_format = call_format_of(self.tokenizer, self.tags)
        special_ids = TokenText(self.tokenizer).special_ids
        eos_ids = eos_ids_of(self.eos, self.tokenizer, "`tools`")
        sources = {use: tool_source(use, call_format, special_ids, eos_ids) for use in dict.fromkeys(uses.values())}
        for row, use in uses.items():
            self.thinks[row] |= self.thoughts.is_in_template
            self.forms[row] = Form("tools", sources[use])

    def _close_open_thoughts(self) -> None:
        """Closes at once a thought that the template has opened, in each row with a form and no thinking option."""
        if not self.thoughts.is_in_template or (prompts := self._prompts()) is None:
            return
        pairs = zip(self.forms, self.thinks, strict=True)
        closes = [not thinks and _is_answer_only(form, self.closing_tag) for form, thinks in pairs]
        if not any(closes):
            return
        is_open = Thoughts(self.tokenizer, self.tags, prompts.shape[1]).is_left_open(prompts)[:, 0].tolist()
        is_open = is_open[:1] if len(set(is_open)) == 1 else self._for_each_copy(is_open)
        count = max(len(is_open), len(closes))
        self.forms, self.limits, self.thinks, self.budgets, closes, is_open = (
            _repeated(values, count) for values in (self.forms, self.limits, self.thinks, self.budgets, closes, is_open)
        )
        self.closing_lengths = [0] * count
        for row in range(count):
            if is_open[row] and closes[row]:
                self.thinks[row] = True
                self.budgets[row] = 0
                self.closing_lengths[row] = len(spelled(self.closing_tag, self.tokenizer))

    def _prompts(self) -> torch.Tensor | None:
        """The tokens that each prompt's reply continues, if they are known."""
        prompts = self.arguments.get("encoder_input_ids")
        return prompts if not self.model.config.is_encoder_decoder and are_token_ids(prompts) else None

    def _for_each_copy(self, by_prompt: list) -> list:
        """Repeats each prompt's value for its beams or samples."""
        return _repeated(by_prompt, len(by_prompt) * max(self.config.num_beams, self.config.num_return_sequences))

    def _add_turn_end(self) -> int | None:
        """Adds and returns the tokenizer's EOS, with which a chat model may end its turn, if the config lacks it."""
        token = getattr(self.tokenizer, "eos_token_id", None)
        size = getattr(self.model.config.get_text_config(decoder=True), "vocab_size", 0)
        if token is None or token >= size or not len(self.eos) or token in self.eos.tolist():
            return None
        self.eos = torch.cat([self.eos, self.eos.new_tensor([token])])
        if all(self.forms):
            self.config._eos_token_tensor = self.eos
        else:  # a row without a form goes on past it, as it would alone
            setattr(self.config, TURN_END, token)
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
        lead = self.thoughts.lead
        return [ThinkingBudgetLogitsProcessor(budget, self.tokenizer, self.start, self.tags, answer, waits, lead)]

    def _grammars(self) -> Constraint | None:
        forms = [form if form and form.option != "choices" else None for form in self.forms]
        if not any(forms):
            return None
        has_tools = any(form and form.option == "tools" for form in forms)
        call_format = call_format_of(self.tokenizer, self.tags) if has_tools else None
        begun = self._begun_answers(call_format.markup if call_format else [])
        count = max(len(forms), len(begun))
        distinct, numbers = _numbered(_repeated(forms, count), _repeated(begun, count))
        grammars = [form for form, _ in distinct]
        column = self.rows.column(numbers, torch.long) if any(numbers) else None
        common = self.tokenizer, self.start, self.eos
        processor: GrammarLogitsProcessor
        if call_format:
            processor = ToolCallLogitsProcessor(grammars, column, *common, call_format, self.closing_tag)
        elif column is not None:
            processor = RowGrammars(grammars, column, *common)
        else:
            processor = GrammarLogitsProcessor(*common, **dict(grammars))
        processor.turn_end = self.turn_end
        resumed = {number for number, (_, text) in enumerate(distinct) if text and processor.resume(number, text)}
        if resumed:  # no thought can come before an answer that has begun
            pairs = zip(_repeated(self.waits, count), numbers, strict=True)
            self.waits = [waits and number not in resumed for waits, number in pairs]
        return processor

    def _begun_answers(self, markup: list[int]) -> list[str]:
        """For each row, or once for all: what a chat's prompt holds of the answer."""
        if (prompts := self._prompts()) is None or not (header := reply_header(self.tokenizer, self.opening_tag)):
            return [""]
        answers = begun_answers(self.tokenizer, prompts.tolist(), header, self.tags, markup)
        return self._for_each_copy(answers) if any(answers) else [""]

    def _spare_from_forced_eos(self) -> None:
        """Keeps `forced_eos_token_id` from the rows whose answer may not fit. It would pass a cut one off as whole."""
        ends = []
        for form, thinks, limit in zip(self.forms, self.thinks, self.limits, strict=True):
            may_not_fit = form is not None and (form.option != "choices" or thinks)
            ends.append(-1 if may_not_fit else self.length + limit)
        if -1 not in ends:
            return
        custom = self.arguments.get("logits_processor") or []
        for place, item in enumerate(self.processors):
            if type(item) is transformers.ForcedEOSTokenLogitsProcessor and not is_among(item, custom):
                max_lengths = self.rows.column(ends, torch.float32)
                eos = item.eos_token_id.to(max_lengths.device).reshape(-1)
                self.processors[place] = RowForcedEos(max_lengths if len(ends) > 1 else max_lengths[0, 0], eos)

    def _choices(self) -> Constraint | None:
        forms = [form if form and form.option == "choices" else None for form in self.forms]
        if not any(forms):
            return None
        common_space = self._common_space() if can_spell(self.tokenizer) else None
        # A choice after a thought gets no leading space, so one list may have two sets of tokens.
        distinct, numbers = _numbered(forms, [False if thinks else common_space for thinks in self.thinks])
        lists = [(form.value, space) for form, space in distinct]
        common = self.start, self.eos, self.tokenizer
        processor: ChoicesLogitsProcessor
        if any(numbers):
            processor = RowChoices(lists, self.rows.column(numbers, torch.long), *common, self.processors)
        else:
            [(choices, space)] = lists
            processor = ChoicesLogitsProcessor(choices, *common, space, bans=self.processors)
        forces_eos = any(isinstance(item, transformers.ForcedEOSTokenLogitsProcessor) for item in self.processors)
        forced_tokens = self.start - self.length + forces_eos
        for number, room, closing in zip(numbers, self.limits, self.closing_lengths, strict=True):
            if number >= 0 and room < (needed := closing + processor.longest_of[number] + forced_tokens):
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
