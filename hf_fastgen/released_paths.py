"""The modules that pickles of earlier releases name, and where they are now."""

import sys

from hf_fastgen import beam
from hf_fastgen.beam import merging, scorer
from hf_fastgen.utils import options

_MOVED = {"decoding": beam, "decoding.merging": merging, "decoding.scorer": scorer, "options": options}


def register() -> None:
    sys.modules.update({f"hf_fastgen.{path}": module for path, module in _MOVED.items()})
