"""`per_row`: the options of each row."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from hf_fastgen.options.declarations import GRAMMARS, TOOL_OPTIONS
from hf_fastgen.options.settings import Settings
from hf_fastgen.options.tools import ToolUse


@dataclass(frozen=True)
class PerRow:
    """`per_row`, with each prompt's entry repeated for its samples."""

    rows: list[Mapping[str, Any]]

    @classmethod
    def of(cls, settings: Settings, prompts: int, samples: int) -> "PerRow":
        entries = settings.options.get("per_row")
        if entries is None:
            return cls([])
        cls.require_prompts(entries, prompts, "batch")
        rows = [entry or {} for entry in entries]
        rows = [
            {**row, "do_sample": False, "temperature": None} if row.get("temperature") == 0 else row for row in rows
        ]
        return cls([row for row in rows for _ in range(samples)])

    @staticmethod
    def require_prompts(entries: Collection[Any], prompts: int, owner: str) -> None:
        if len(entries) != prompts:
            fault = f"row {len(entries)} has no entry" if len(entries) < prompts else f"row {prompts} has no prompt"
            raise ValueError(f"`per_row` has {len(entries)} entries, but the {owner} has {prompts} prompts: {fault}.")

    def values(self, name: str, default: Any) -> list[Any] | None:
        """Each row's value, or None if no row has its own."""
        if all(row.get(name) is None for row in self.rows):
            return None
        return [default if row.get(name) is None else row[name] for row in self.rows]


def thinking_rows(options: Mapping[str, Any], per_row: PerRow) -> list[bool]:
    """For each row, or once for all: whether it has a thinking option."""
    is_common = "thinking_budget" in options or "thinking_tags" in options
    return [is_common or row.get("thinking_budget") is not None for row in per_row.rows] or [is_common]


class Form(NamedTuple):
    """What an answer has to look like: one of `choices`, a match of a grammar, or a reply with tool calls."""

    option: str  # "choices", "tools" or one of GRAMMARS
    value: Any  # the option's value, which for "tools" is a ToolUse


def answer_forms(options: Mapping[str, Any], per_row: PerRow) -> list[Form | None]:
    """For each row, or once for all: the form that the row sets, or else the call's. None for a free answer."""
    uses: dict[tuple, ToolUse] = {}  # rows with the same options share one, which is then compiled once

    def tools_of(entries: Mapping[str, Any], owner: str) -> ToolUse | None:
        tools, choice, is_parallel, schema = (
            options.get(name) if entries.get(name) is None else entries[name] for name in (*TOOL_OPTIONS, "json_schema")
        )
        use = ToolUse(tools, "auto" if choice is None else choice, is_parallel is not False, schema)
        if not tools and use.must_call:
            raise ValueError(f"Cannot use `tool_choice`: it asks for a call, but {owner} has no `tools`.")
        return uses.setdefault((id(tools), id(choice), is_parallel, id(schema)), use) if tools else None

    def own_form(entries: Mapping[str, Any], owner: str) -> Form | None:
        """That of the choices or the grammar among these entries. A `json_schema` leaves room for calls."""
        names = [name for name in ("choices", *GRAMMARS) if entries.get(name) is not None]
        if not names:
            return None
        has_tools = entries.get("tools") or entries.get("tool_choice") is not None
        use = tools_of(entries, owner) if has_tools or options.get("tools") else None
        if use and names == ["json_schema"] and (use.mode == "auto" or (has_tools and use.must_call)):
            return Form("tools", use)
        if use and has_tools and use.mode != "none":
            names.insert(0, "tools")
        if len(names) > 1:
            raise ValueError(f"Cannot use `{names[0]}`: {owner} also has `{names[1]}`, and an answer has one form.")
        return Form(names[0], entries[names[0]])

    def form_of(row: Mapping[str, Any], owner: str) -> Form | None:
        if form := own_form(row, owner):
            return form
        use = tools_of(row, owner)
        if use is None or (common and use.mode == "none"):
            return common
        return Form("tools", use)

    if (common := own_form(options, "the call")) and common.option == "tools":  # for the rows that make no calls
        common = Form("json_schema", options["json_schema"])
    return [form_of(row, "that entry of `per_row`") for row in per_row.rows] or [form_of({}, "the call")]
