"""`FastGenerationConfig`."""

import copy
import json
import warnings
from collections.abc import Collection
from typing import Any

from transformers import GenerationConfig

from hf_fastgen.api import plugin
from hf_fastgen.controls.constraints.grammar.source import source_of
from hf_fastgen.options.declarations import GRAMMARS, OPTIONS, TABLE, TOOL_OPTIONS
from hf_fastgen.options.settings import CURRENT_FORMAT, FORMAT, LEVEL, check, unshared
from hf_fastgen.options.tools import schemas_of
from hf_fastgen.text.entries import as_entries, plain

_LISTS = [name for name, option in TABLE.items() if option.is_list]


def _stored(name: str, entries: Any) -> list:
    """A list that may be a set, an array or a column. So may its entries: token ids, or words to choose from."""
    entries = sorted(entries, key=repr) if isinstance(entries, set | frozenset) else entries
    is_nested = name == "force_words"
    return [
        _stored("an entry of force_words", entry)
        if is_nested and isinstance(entry, Collection) and not isinstance(entry, str)
        else plain(entry)
        for entry in as_entries(name, entries)
    ]


class FastGenerationConfig(GenerationConfig):
    """A `GenerationConfig` that turns hf_fastgen on for the calls that use it, and holds the new options.

    `fastgen` is True (the default), "processors" or False.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> "FastGenerationConfig":
        plugin.attach(permanently=True)  # here, so that unpickling in a new process attaches too
        return super().__new__(cls)

    def __init__(self, **kwargs: Any) -> None:
        for name, default in {FORMAT: CURRENT_FORMAT, LEVEL: True, **dict.fromkeys(OPTIONS)}.items():
            setattr(self, name, kwargs.pop(name, default))
        super().__init__(**kwargs)
        # While this is true, transformers drops every entry that it does not know when it loads the saved config.
        self._from_model_config = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An option that is newer than the pickle is unset."""
        self.__dict__.update(dict.fromkeys(OPTIONS), **state)

    def validate(self, *args: Any, **kwargs: Any) -> None:
        check(vars(self))
        if isinstance(vars(self).get("per_row"), list | tuple):
            raise ValueError("`per_row` belongs to one batch. Pass it to `generate`, not to a config.")
        super().validate(*args, **kwargs)

    def _objects(self) -> dict[str, Any]:
        """The options that JSON cannot hold."""
        values = {name: vars(self).get(name) for name in OPTIONS if name not in (*_LISTS, *GRAMMARS, *TOOL_OPTIONS)}
        return {name: value for name, value in values.items() if not isinstance(value, int | float | str | None)}

    def __deepcopy__(self, memo: dict[int, Any]) -> "FastGenerationConfig":
        # Pipelines copy the config for every call, and a copied `torch.Generator` would never move on.
        # A tool may be a method, whose object would be copied with it.
        memo.update({id(value): value for value in (*self._objects().values(), vars(self).get("tools"))})
        duplicate = copy.copy(self)
        duplicate.__dict__.update(copy.deepcopy(vars(self), memo))
        return duplicate

    def to_diff_dict(self) -> dict[str, Any]:
        return {
            name: value for name, value in super().to_diff_dict().items() if name not in OPTIONS or value is not None
        }

    def to_json_string(self, *args: Any, **kwargs: Any) -> str:
        storable = copy.copy(self)
        storable.__dict__.update(dict.fromkeys(self._objects()))
        for name in _LISTS:
            if not isinstance(entries := unshared(vars(self).get(name)), str | None):
                setattr(storable, name, _stored(name, entries))
        for name in GRAMMARS:  # as text, since a saved dict has its keys sorted, and their order is the answer's
            if not isinstance(value := unshared(vars(self).get(name)), str | None):
                setattr(storable, name, source_of(name, value))
        if not isinstance(tools := unshared(vars(self).get("tools")), str | None):  # as text for the same reason
            storable.tools = json.dumps(schemas_of(tools), ensure_ascii=False, default=dict)
        return GenerationConfig.to_json_string(storable, *args, **kwargs)

    def to_json_file(self, *args: Any, **kwargs: Any) -> None:
        if left_out := [name for name, value in self._objects().items() if unshared(value) is not None]:
            warnings.warn(f"These options are Python objects, and are not saved: {', '.join(left_out)}.", stacklevel=3)
        super().to_json_file(*args, **kwargs)
