"""The manual's examples run, and its indexes are complete."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import reroll

ROOT = Path(__file__).parents[1]
README, PAGES = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
STRICT = "import warnings, reroll.errors; warnings.simplefilter('error', reroll.errors.RewriteWarning)"


def script_of(page):
    """The page's examples, each on the lines that it has there, so that tracebacks point into the page."""
    text, script = page.read_text(encoding="utf-8"), STRICT
    for example in EXAMPLE.finditer(text):
        script += "\n" * (text.count("\n", 0, example.start(1)) - script.count("\n")) + example[1]
    return script


@pytest.mark.parametrize(
    "page", [page for page in (README, *PAGES) if script_of(page) != STRICT], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(script_of(page), encoding="utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_readme_links_to_every_page_and_to_nothing_missing():
    targets = {ROOT / target for target in re.findall(r"\]\(([\w./-]+)", README.read_text(encoding="utf-8"))}
    assert set(PAGES) <= targets
    assert [target for target in targets if not target.exists()] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^::: reroll\.(\w+)$", reference, re.MULTILINE)) == set(reroll.__all__)
