"""All that the grammar of a reply with tools is compiled from."""

import json
from dataclasses import dataclass

from hf_fastgen.controls.constraints.schema.compiler import lark_of
from hf_fastgen.controls.constraints.tools.argument_grammar import ListSyntax, lark_of_arguments


@dataclass(frozen=True)
class ToolSource:
    """It is cheap to make and to compare, so a grammar that has been compiled before is found again."""

    of_reply: str
    of_thought: str  # from the first call in a thought that is still open
    schemas: tuple[tuple[str, str], ...]  # each tool's name and JSON
    syntax: ListSyntax | None
    answer_schema: str | None

    def inner_grammars(self) -> dict[str, str]:
        """By name, the grammars that the other two refer to."""
        grammars = {}
        for number, (tool, schema) in enumerate(self.schemas):
            try:
                grammars[f"arguments{number}"] = lark_of_arguments(json.loads(schema), self.syntax)
            except ValueError as error:
                raise ValueError(f"in the parameters of {tool!r}, {error}") from None
        if self.answer_schema is not None:
            try:
                grammars["answer"] = lark_of(json.loads(self.answer_schema))
            except ValueError as error:
                raise ValueError(f"in `json_schema`, {error}") from None
        return grammars
