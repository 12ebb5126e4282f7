"""Which shortcuts are exact for each masked language model. `python -m tests.fill_mask.measure` writes the table."""

import functools
from dataclasses import dataclass
from pathlib import Path

from hf_fastgen.utils import compat

TABLE = Path(__file__).with_name("tested.json")  # the traits, by transformers' version and the model's class


@dataclass(frozen=True)
class Traits:
    head: bool = False  # its `forward` is the base model, and then a head that treats positions apart
    columns: bool = False  # the head ends with the output layer, which can then run for some tokens alone
    padding: bool = False  # padding at the right changes no answer
    # The base model's linear layers after which positions no longer mix. In a path, -1 is a list's last entry.
    tail: tuple[str, ...] = ()


@functools.cache
def _traits_of(name: str) -> Traits:
    below, above = (table.get(name, {}) for table in compat.nearest_tables(TABLE))
    shared = {trait: value for trait, value in below.items() if above.get(trait) == value}
    return Traits(**{**shared, "tail": tuple(shared.get("tail", ()))})


def traits_of(model: object) -> Traits:
    kind = type(model)
    return _traits_of(kind.__name__) if kind.__module__.startswith("transformers.models.") else Traits()
