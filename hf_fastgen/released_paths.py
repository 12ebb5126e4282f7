"""Opens the pickles of earlier releases, which name classes by files that have moved since."""

import sys
import types

from hf_fastgen.options.settings import Shared

# The modules that 0.1.0 and 0.2.0 named in a config's pickle, with their packages. 0.3.0 named the package itself.
_MOVED = (
    *("decoding", "decoding.merging", "decoding.scorer", "beam", "beam.merging", "beam.scorer"),
    *("cache", "cache.prefix_cache", "options", "utils.options"),
)


def register(package: types.ModuleType) -> None:
    public = {name: getattr(package, name) for name in package.__all__}
    for path in (f"{package.__name__}.{path}" for path in _MOVED):
        module = sys.modules.setdefault(path, types.ModuleType(path))
        vars(module).update(public, Shared=Shared)
