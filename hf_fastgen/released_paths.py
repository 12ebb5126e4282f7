"""The names in pickles. New ones name `hf_fastgen.Name`, so that files can move. Older ones still open."""

import sys
import types

from hf_fastgen.options.settings import Shared

# The modules that 0.1.0 and 0.2.0 named in a config's pickle, and that are gone or no longer have the name.
_MOVED = "decoding", "decoding.merging", "decoding.scorer", "options", "utils.options"


def register(package: types.ModuleType) -> None:
    public = {name: getattr(package, name) for name in package.__all__}
    for value in public.values():
        value.__module__ = package.__name__
    for path in (f"{package.__name__}.{path}" for path in _MOVED):
        vars(sys.modules.setdefault(path, types.ModuleType(path))).update(public, Shared=Shared)
