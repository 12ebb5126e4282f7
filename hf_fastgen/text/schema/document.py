"""A schema as a document: its parts by JSON pointer, and what its references lead to."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

_DATA = ("const", "enum", "default", "examples")  # keywords whose values are no schemas
# Keywords whose values map names to schemas, so that a key in them is no keyword.
_MAPS = ("properties", "patternProperties", "definitions", "$defs", "dependencies", "dependentSchemas")
_BASE = "file:///"  # any address will do, since nothing is fetched


class SchemaError(ValueError):
    def __init__(self, pointer: str, problem: str) -> None:
        super().__init__(f"at {pointer}, {problem}.")


class TooComplex(SchemaError):
    """The schema is sound, but its grammar would be too large."""


def below(pointer: str, key: str | int) -> str:
    return f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}"


class Document:
    def __init__(self, schema: Any) -> None:
        self.parts: dict[str, Any] = {}
        self._bases: dict[str, str] = {}
        self._pointers = {_BASE: "#"}  # by address
        self._index(schema, "#", _BASE, is_map=False)

    def _index(self, part: Any, pointer: str, base: str, is_map: bool) -> None:
        if isinstance(part, dict) and not is_map:
            if isinstance(name := part.get("$id", part.get("id")), str):
                address, anchor = urldefrag(urljoin(base, name))
                if anchor:
                    self._pointers.setdefault(f"{address}#{anchor}", pointer)
                if not anchor or pointer == "#":
                    base = address
                    self._pointers.setdefault(address, pointer)
            if isinstance(name := part.get("$anchor"), str):
                self._pointers[f"{base}#{name}"] = pointer
        self.parts[pointer], self._bases[pointer] = part, base
        if isinstance(part, dict | list):
            for key, inner in part.items() if isinstance(part, dict) else enumerate(part):
                if is_map or key not in _DATA:
                    self._index(inner, below(pointer, key), base, is_map=not is_map and key in _MAPS)

    def target(self, pointer: str) -> str:
        """Where the `$ref` at `pointer` leads."""
        reference, base = self.parts[pointer], self._bases[pointer]
        address, _, fragment = reference.partition("#")
        address = urljoin(base, address) if address else base
        fragment = unquote(fragment)
        if fragment and not fragment.startswith("/"):
            candidates = [self._pointers.get(f"{address}#{fragment}", "")]
        else:
            candidates = [self._pointers.get(address, "") + fragment]
            if reference.startswith("#"):  # many schemas have an `id` on each part, and still mean the root
                candidates.append(f"#{fragment}")
        for candidate in candidates:
            if candidate in self.parts:
                return candidate
        raise SchemaError(pointer, f"the schema has no part {reference!r}, and other documents are not fetched")
