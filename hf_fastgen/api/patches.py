"""Attaches our hooks to transformers, and keeps them there for as long as anything needs them."""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from transformers.pipelines import PIPELINE_REGISTRY

from hf_fastgen.planning.call import HELD, HOOK_MARK, Defaults, Installed
from hf_fastgen.utils import compat


@dataclass
class Patch:
    """Patches go on classes: the decoding method is looked up on the type, and PEFT passes an instance's by."""

    owner: Any
    name: str
    hook: Callable
    parameters: str  # what the function has to take first, after `self`
    wrapper: Any = None
    stock: Any = None

    def check(self) -> None:
        stock = getattr(self.owner, self.name, None)
        expected = self.parameters.split()
        found = list(inspect.signature(stock).parameters)[1:] if callable(stock) else None
        if found is None or found[: len(expected)] != expected:
            change = "is missing" if found is None else f"takes {found}, where {expected} is expected"
            raise RuntimeError(
                f"hf_fastgen cannot attach to transformers {compat.installed_version()}: "
                f"`{self.owner.__name__}.{self.name}` {change}. Nothing was patched. Upgrade hf_fastgen, or install "
                f"transformers {compat.OLDEST_TESTED} to {compat.NEWEST_TESTED}."
            )

    def apply(self) -> None:
        if self.wrapper is None:
            self.stock = getattr(self.owner, self.name)
            self.wrapper = _wrapped(self.stock, self.hook)
            setattr(self.wrapper, HOOK_MARK, True)
            setattr(self.owner, self.name, self.wrapper)

    def revert(self) -> None:
        # Under somebody else's later patch ours has to stay, and then passes every call through.
        if self.wrapper is not None and getattr(self.owner, self.name) is self.wrapper:
            setattr(self.owner, self.name, self.stock)
            self.wrapper = None


def _wrapped(stock: Any, hook: Callable) -> Callable:
    """`hook` around `stock`, inside a copy of its `deprecate_kwarg`, whose warning names the frame that calls it."""
    if getattr(stock, "__globals__", {}).get("__name__") != "transformers.utils.deprecation":
        return functools.wraps(stock)(lambda *args, **kwargs: hook(stock, *args, **kwargs))
    inner = types.CellType(_wrapped(stock.__wrapped__, hook))
    cells = tuple(inner if cell.cell_contents is stock.__wrapped__ else cell for cell in stock.__closure__)
    return functools.wraps(stock)(types.FunctionType(stock.__code__, stock.__globals__, closure=cells))


class State:
    patches: list[Patch] = []  # `plugin` lists them
    lock = threading.RLock()
    users: set[object] = set()  # one for each call, in any thread, that needs the hooks to stay
    is_permanent = False  # a `FastGenerationConfig` may be alive, and has to outlast `uninstall`
    set_within: Installed | None = None  # the defaults of the call whose own code last changed the present ones


def is_attached() -> bool:
    return all(patch.wrapper is not None for patch in State.patches)


def attach(permanently: bool = False) -> None:
    """Attach the hooks, all or none. They change only the calls that ask for hf_fastgen."""
    with State.lock:
        if not is_attached():
            for patch in State.patches:
                patch.check()
            if "impl" not in PIPELINE_REGISTRY.supported_tasks.get("fill-mask", {}):
                raise RuntimeError("hf_fastgen cannot find the fill-mask task in transformers. Nothing was patched.")
        compat.warn_if_untested(compat.installed_version())
        for patch in State.patches:
            patch.apply()
        State.is_permanent |= permanently


def detach_if_unused() -> None:
    if Defaults.level is None and not (State.is_permanent or State.users):
        for patch in State.patches:
            patch.revert()


@contextlib.contextmanager
def pinned() -> Iterator[None]:
    """Keeps the hooks attached, whatever another thread installs or uninstalls."""
    user = object()
    try:
        with State.lock:
            State.users.add(user)
        yield
    finally:
        with State.lock:
            State.users.discard(user)
            detach_if_unused()


@contextlib.contextmanager
def held(defaults: Installed | None = None) -> Iterator[None]:
    """Keeps the hooks and a call's defaults to its end.

    Without `defaults`, a call within a call has the outer one's, unless it is under an `install` of its own.
    """
    with pinned():
        with State.lock:
            outer = HELD.get()
            has_own_install = outer is State.set_within and Defaults.level is not None
            inherited = None if has_own_install else outer
            token = HELD.set(defaults or inherited or Installed(Defaults.level, Defaults.speed))
        try:
            yield
        finally:
            HELD.reset(token)


@contextlib.contextmanager
def attached(defaults: Installed | None = None) -> Iterator[None]:
    """Does what `held` does, and attaches the hooks first if they are off."""
    with held(defaults):
        attach()
        yield
