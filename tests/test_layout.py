import ast
from pathlib import Path

import hf_fastgen

LAYERS = """__main__ cli __init__ released_paths config integration fill_mask beam engine drafts runner planning
    replay cache kernels sampling constraints processors stopping text utils""".split()  # noqa: SIM905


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
    root = Path(hf_fastgen.__file__).parent
    for path in root.rglob("*.py"):
        layer = path.relative_to(root).parts[0].removesuffix(".py")
        assert not list(upward_imports(layer, path.read_text(encoding="utf-8"))), path


def test_an_upward_import_is_found():
    source = "from hf_fastgen import engine, utils\ndef f():\n    import hf_fastgen.beam.loop"
    assert list(upward_imports("cache", source)) == ["engine", "beam"]
