"""Runs a script or a module as the interpreter would."""

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType


def run(command: list[str], is_module: bool) -> None:
    # Not `runpy.run_path`: the program has to stay `__main__` after its last line, for its threads and its pickles.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    target = command[0]
    sys.argv[:] = command
    try:
        if is_module:
            sys.argv[0] = "-m"
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        elif pkgutil.get_importer(target) is not None:  # a folder or a zip file
            replaced = 0 if _has_safe_path() else 1
            sys.path[:replaced] = [os.path.abspath(target)]
            runpy._run_module_as_main("__main__", False)  # type: ignore[attr-defined]
        else:
            if not _has_safe_path():
                sys.path[0] = str(Path(target).resolve().parent)
            path = os.path.abspath(target)
            vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except BaseException as error:
        _show_from(error.__traceback__.tb_next if error.__traceback__ else None)
        raise


def _has_safe_path() -> bool:
    """Whether Python was told to put no folder at the front of `sys.path`, as by -P or -I."""
    return bool(getattr(sys.flags, "safe_path", sys.flags.isolated))


def _show_from(start: TracebackType | None) -> None:
    """The interpreter reports the error and sets the exit code. Its hook gets the traceback without our frames."""
    hook = sys.excepthook
    sys.excepthook = lambda kind, error, _: hook(kind, error.with_traceback(start), start)
