"""Tells objects apart over time. An `id` cannot, since a new object often gets that of a dead one."""

import itertools
import weakref
from collections.abc import Hashable

_serials: dict[int, tuple[int, weakref.ref]] = {}  # by the `id` of a live object
_counter = itertools.count()


def identity_of(value: object) -> Hashable:
    """A number that no other object ever gets. It does not keep `value` alive.

    Never pass a tensor: `torch.utils.swap_tensors` refuses one that has a weak reference.
    """
    key = id(value)
    if key not in _serials:
        try:
            reference = weakref.ref(value, lambda _, forget=_serials.pop: forget(key, None))  # type: ignore[misc]
        except TypeError:  # such as a dtype or a device
            return repr(value)
        _serials.setdefault(key, (next(_counter), reference))
    return _serials[key][0]
