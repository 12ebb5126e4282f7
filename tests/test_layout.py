import ast
import graphlib
import inspect
from pathlib import Path

import pytest

import hf_fastgen

pytestmark = pytest.mark.any_version
LAYERS = """__main__ batch serve cli lm_eval protocol __init__ released_paths config api tasks engine planning
    runtime controls text options utils""".split()  # noqa: SIM905
ROOT = Path(hf_fastgen.__file__).parent


def upward_imports(layer, source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "a relative import"
            for alias in node.names:
                package, *parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                target = parts[0] if parts and parts[0] in LAYERS else "__init__"
                if package == "hf_fastgen" and LAYERS.index(target) < LAYERS.index(layer):
                    yield target


def test_imports_point_downward():
    for path in ROOT.rglob("*.py"):
        layer = path.relative_to(ROOT).parts[0].removesuffix(".py")
        assert not list(upward_imports(layer, path.read_text(encoding="utf-8"))), path


def test_an_upward_import_is_found():
    source = "from hf_fastgen import engine, utils\ndef f():\n    import hf_fastgen.engine.beam.loop"
    assert list(upward_imports("runtime", source)) == ["engine", "engine"]


def test_each_folder_is_small_and_says_what_it_is_for():
    for folder in {path.parent for path in ROOT.rglob("*.py")}:
        assert ast.get_docstring(ast.parse((folder / "__init__.py").read_text(encoding="utf-8"))), folder
        assert len(list(folder.glob("[a-z]*.py"))) <= 14, folder


def test_editors_find_the_source_of_each_public_name():
    for name in hf_fastgen.__all__:
        assert f" {name}" in inspect.getsource(getattr(hf_fastgen, name))


def imported_modules(source, modules):
    for node in ast.walk(ast.parse(source)):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            names = f"{getattr(node, 'module', '')}.{alias.name}".strip("."), getattr(node, "module", "")
            yield from [name for name in names if name in modules][:1]


def check_for_circles(sources):
    """Imports within functions count too."""
    graphlib.TopologicalSorter({name: set(imported_modules(text, sources)) for name, text in sources.items()}).prepare()


def test_no_imports_form_a_circle():
    paths = [path for path in ROOT.rglob("*.py") if path.name != "__init__.py"]
    names = [".".join(path.relative_to(ROOT.parent).with_suffix("").parts) for path in paths]
    check_for_circles({name: path.read_text(encoding="utf-8") for name, path in zip(names, paths, strict=True)})


def test_a_circle_within_a_folder_is_found():
    with pytest.raises(graphlib.CycleError):
        check_for_circles({"top.a": "from top.b import name", "top.b": "def f():\n    from top import a"})
