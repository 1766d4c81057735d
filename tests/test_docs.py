import re

import pytest

from tests.support.cases import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", ["README.md", "docs/tuner.md", "docs/block.md", "docs/linear.md"])
def test_the_complete_example_runs(name, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)
    (example,) = (block for block in blocks if "import torch" in block)
    assert run_python("-c", example, cwd=tmp_path).strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w/.]+\.md)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / target).read_text().lower().replace("-", " ")
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in text
