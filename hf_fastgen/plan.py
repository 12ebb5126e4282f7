"""Which paths a call takes, and why."""

from typing import Any

from hf_fastgen.call import Call
from hf_fastgen.options import Settings
from hf_fastgen.processors.replacements import is_ours


def note_classes(call: Call | None, items: list, own: list | None, settings: Settings) -> None:
    if call is None or not call.is_dry_run:
        return
    for item in items:
        reason: Any = None
        if not is_ours(item):
            if any(item is other for other in own or ()):
                reason = "passed by the caller, so it runs as it is"
            else:
                reason = "there is no faster version" if settings.level else "`fastgen` is False"
        call.paths[type(item).__name__] = reason
