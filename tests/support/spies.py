import contextlib
from unittest import mock


@contextlib.contextmanager
def calls_to(owner, name="__call__"):
    """Lets a function run, and yields the list of each call's positional arguments."""
    calls, original = [], getattr(owner, name)

    def spy(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    spy.__wrapped__ = original  # `LogitsProcessorList` reads the signature
    with mock.patch.object(owner, name, spy):
        yield calls
