import re

import pytest

import autotune
import moe_gemm
from tests.support.cases import ROOT, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "name", ["README.md", "docs/internals/tuner.md", "docs/guide/block.md", "docs/guide/linear.md"]
)
def test_the_complete_example_runs(name, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)
    (example,) = (block for block in blocks if "import torch" in block)
    assert run_python("-c", example, cwd=tmp_path).strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("package", [moe_gemm, autotune], ids=lambda package: package.__name__)
def test_the_reference_has_every_public_name(package):
    named = re.findall(r"`(?:autotune\.)?(\w+)", (ROOT / "docs/guide/api.md").read_text())
    assert set(package.__all__) - set(named) == set()


def test_the_guide_stays_short():
    words = {page.name: len(page.read_text().split()) for page in ROOT.glob("docs/guide/*.md")}
    assert 0 < sum(words.values()) < 20_000, words
