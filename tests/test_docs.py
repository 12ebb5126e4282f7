import re
from pathlib import Path

import pytest

import hf_fastgen
from hf_fastgen.options.declarations import OPTIONS, ROW_OPTIONS
from tests.support.cases import slow

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The other pages' examples continue from the first one in usage.md.
SELF_CONTAINED = "README.md", "usage.md", "recipes.md", "fill-mask.md", "serving.md", "speech-and-images.md"


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


FIRST_PAGES = [ROOT / "README.md", ROOT / "docs/usage.md"]
AFTER_A_COMMAND = [ROOT / "docs/server.md", ROOT / "docs/batch.md"]  # whose own tests run these examples
LATER_PAGES = [page for page in PAGES if examples(page) and page not in FIRST_PAGES + AFTER_A_COMMAND]
WITH_EXAMPLES = [*FIRST_PAGES, *slow(*LATER_PAGES)]


@pytest.mark.checkpoint
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    if page.name == "quantized.md":
        pytest.importorskip("torchao")
    monkeypatch.chdir(tmp_path)
    shared_start = [] if page.name in SELF_CONTAINED else examples(ROOT / "docs/usage.md")[:1]
    exec("\n".join(shared_start + examples(page)), {"__name__": "example"})


def test_the_reference_has_every_public_name_and_option():
    text = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert [name for name in (*hf_fastgen.__all__, *OPTIONS, *ROW_OPTIONS) if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
