"""The table of options. Whatever the rest of the code knows about one is a field here."""

import re
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from hf_fastgen.options import values
from hf_fastgen.options.values import COUNT, FLAG, FRACTION, NATURAL, PENALTY, Values


@dataclass(frozen=True)
class Option:
    name: str
    values: Values
    # The value that asks for nothing of ours, so that it conflicts with nothing.
    off: float | str | None = None
    # What serves it: any loop, either of our loops, or just one of them.
    loop: Literal["any", "ours", "sampling", "beams"] = "any"
    # Where it may be set. Those for a row alone are also settings of stock, but for `logit_bias`.
    scope: Literal["call", "row", "both"] = "call"
    needs_tokenizer: bool = False
    # It has an effect only where one of these is on.
    modifies: tuple[str, ...] = ()
    # The attributes that it adds to an output, and to a pipeline's result.
    outputs: tuple[str, ...] = ()
    # A long list, which a config saves as a list and does not copy.
    is_list: bool = False

    def check(self, value: Any) -> None:
        self.values.check(self.name, value)

    def require(self, value: Any) -> None:
        self.values.require(self.name, value)

    def is_on(self, value: Any) -> bool:
        is_off = isinstance(value, Real | str) and value == self.off
        return value is not None and not is_off


_WORDS = values.collection("a string or a list of strings")
_SCOPES = values.one_of("all", "generated")
_REPETITION = "repetition_penalty", "no_repeat_ngram_size", "dry_multiplier"
_DRY, _SAMPLING = ("dry_multiplier",), ("do_sample",)

_WORD_OPTIONS = (
    Option("bad_words", _WORDS, needs_tokenizer=True, is_list=True),
    Option("bad_words_match", values.one_of("word", "substring"), modifies=("bad_words",)),
    Option("bad_words_ignore_case", FLAG, modifies=("bad_words",)),
    Option(
        "choices",
        values.collection("a list of strings or of lists of token ids"),
        scope="both",
        needs_tokenizer=True,
        is_list=True,
    ),
)
_STRUCTURE_OPTIONS = (
    Option("json_schema", values.SCHEMA, scope="both", needs_tokenizer=True),
    Option(
        "regex", values.instance("a string or a compiled pattern", str | re.Pattern), scope="both", needs_tokenizer=True
    ),
    Option("grammar", values.instance("a string in Lark or GBNF syntax", str), scope="both", needs_tokenizer=True),
    Option(
        "tools",
        values.instance("a list of JSON schemas or functions", list | tuple | str),
        scope="both",
        needs_tokenizer=True,
    ),
    Option("tool_choice", values.TOOL_CHOICE, scope="both"),
    Option("parallel_tool_calls", FLAG, scope="both"),
    Option("thinking_budget", NATURAL, scope="both", needs_tokenizer=True),
    Option("thinking_tags", values.TAGS, needs_tokenizer=True, is_list=True),
)
_REPETITION_OPTIONS = (
    Option("presence_penalty", PENALTY, off=0, scope="both"),
    Option("frequency_penalty", PENALTY, off=0, scope="both"),
    Option("repetition_scope", _SCOPES, modifies=_REPETITION),
    Option("repetition_window", COUNT, modifies=_REPETITION),
    Option(
        "dry_multiplier",
        values.number("a number from 0 up that fits float32", 0),
        off=0,
        scope="both",
        needs_tokenizer=True,
    ),
    Option("dry_base", values.number("a number from 1 up that fits float32", 1), scope="both", modifies=_DRY),
    Option("dry_allowed_length", values.integer("an integer from 1 to 256", 1, 256), scope="both", modifies=_DRY),
    Option("dry_sequence_breakers", _WORDS, modifies=_DRY, is_list=True),
    Option("stop_on_loop", FLAG, off=False, scope="both"),
)
_SAMPLING_OPTIONS = (
    Option("seed", values.SEED, loop="ours", scope="both", modifies=_SAMPLING),
    Option(
        "top_n_sigma",
        values.number("a number that fits float32, 0 or less for no cut"),
        off=0,
        scope="both",
        modifies=_SAMPLING,
    ),
    Option("xtc_probability", FRACTION, off=0, scope="both", modifies=_SAMPLING),
    Option("xtc_threshold", FRACTION, scope="both", modifies=("xtc_probability",)),
    Option(
        "per_row",
        values.instance("a list with one dict per prompt", list | tuple),
        loop="sampling",
        needs_tokenizer=True,  # its entries may
    ),
)
_OUTPUT_OPTIONS = (
    Option("stop_scope", _SCOPES, off="all", modifies=("stop_strings",)),
    Option("skip_special_tokens", FLAG, off=True, loop="ours"),
    Option("output_logprobs", values.one_of("raw", "processed"), loop="ours", outputs=("logprobs",)),
    Option("top_logprobs", COUNT, loop="ours", outputs=("top_logprobs", "top_token_ids")),
    Option("prompt_logprobs", FLAG, off=False, loop="ours", outputs=("prompt_logprobs",)),
)
_BEAM_OPTIONS = (
    Option("beam_scorer", values.BEAM_SCORER, loop="beams"),
    Option("brevity_penalty", values.one_of("hf", "t5"), off="hf", loop="beams", modifies=("length_penalty",)),
    Option("beam_merge", values.BEAM_MERGE, loop="beams"),
    Option("beam_finish", values.one_of("top_k", "all"), off="top_k", loop="beams"),
    Option(
        "force_words",
        values.collection("a list of strings, or of lists of strings"),
        loop="beams",
        needs_tokenizer=True,
        is_list=True,
    ),
)
_SPEED_OPTIONS = (
    Option("fast_matmul", FLAG, off=False),
    Option("speculate", FLAG, off=False, loop="ours"),
    Option("replay", values.REPLAY, off=False, loop="ours"),
    Option("share_passes", FLAG, off=False, loop="ours"),
    Option("exact", FLAG, off=True, loop="ours"),  # every path keeps that promise, stock's too
    Option("prefix_cache", values.PREFIX_CACHE, off=False, loop="ours", outputs=("cached_tokens",)),
)
_ROW_OPTIONS = (
    Option("do_sample", FLAG, off=False, scope="row"),
    Option(
        "temperature",
        values.number("a number that fits float32, 0 for greedy search", 0),
        scope="row",
        modifies=_SAMPLING,
    ),
    Option("top_k", values.integer("an integer that fits int64, 0 for no cut", 0), scope="row", modifies=_SAMPLING),
    Option("top_p", FRACTION, scope="row", modifies=_SAMPLING),
    Option("min_p", FRACTION, scope="row", modifies=_SAMPLING),
    Option("repetition_penalty", values.POSITIVE, off=1, scope="row"),
    Option("logit_bias", values.BIASES, scope="row"),
    Option("max_new_tokens", COUNT, scope="row"),
    Option("stop_strings", values.STRINGS, scope="row", is_list=True),
)

TABLE = {
    option.name: option
    for group in (
        _ROW_OPTIONS,
        _WORD_OPTIONS,
        _STRUCTURE_OPTIONS,
        _REPETITION_OPTIONS,
        _SAMPLING_OPTIONS,
        _OUTPUT_OPTIONS,
        _BEAM_OPTIONS,
        _SPEED_OPTIONS,
    )
    for option in group
}
OPTIONS = {name: option for name, option in TABLE.items() if option.scope != "row"}  # keywords that we add
ROW_OPTIONS = {name: option for name, option in TABLE.items() if option.scope != "call"}  # keys in `per_row`
GRAMMARS = ("json_schema", "regex", "grammar")
TOOL_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls")


def is_on(name: str, value: Any) -> bool:
    """A setting of stock that is not in the table is off where it is 0 or unset."""
    return TABLE[name].is_on(value) if name in TABLE else bool(value)
