import json
import re
from pathlib import Path

import pytest

import recurrent_jax as rj
from benchmarks import report

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path for folder in (ROOT, ROOT / "docs") for path in sorted(folder.glob("*.md"))
}
TEXT = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
RESULTS = json.loads(report.RESULTS.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", [name for name, text in TEXT.items() if "```python" in text])
def test_examples_run(page):
    """A page's examples share one namespace, and hold their own assertions."""
    examples = re.findall(r"^```python\n(.*?)^```", TEXT[page], re.DOTALL | re.MULTILINE)
    assert len(examples) == TEXT[page].count("```python")
    exec(compile("\n".join(examples), page, "exec"), {})


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", TEXT[page])
    assert [link for link in links if not (PAGES[page].parent / link).exists()] == []


def test_the_api_reference_lists_every_public_name_once():
    listed = re.findall(r"^\.\. auto\w+:: recurrent_jax\.(\S+)", TEXT["api.md"], re.MULTILINE)
    names = {*rj.__all__, *(f"layers.{name}" for name in rj.layers.__all__)}
    assert sorted(listed) == sorted(names - {"layers", "Backend", "CHECKPOINT_ALIGNMENT"})


def test_the_performance_page_shows_the_recorded_results():
    assert TEXT["performance.md"] == report.page(RESULTS)
