import re
from pathlib import Path

import pytest

import hf_fastgen

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.checkpoint
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared_start = [] if page.name in ("README.md", "usage.md") else examples(ROOT / "docs/usage.md")[:1]
    exec("\n".join(shared_start + examples(page)), {"__name__": "example"})


def test_every_public_name_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in hf_fastgen.__all__ if name not in text] == []
