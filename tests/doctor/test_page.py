import os
import re
import runpy
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from reroll.doctor import examine

MARKUP = "</pre></code><script>document.title = 'ran'</script><img src=x> &amp; {{ 7 * 7 }} θ"
SCRIPT = f"""\
import functools, jax, jax.numpy as jnp
@functools.partial(jax.jit, static_argnums=1)
def spread(x, label):
    return jnp.sin(x[:, None] - x) @ jnp.stack([x, x], 1)
for i in range(5):
    spread(jnp.ones(600), f"<b>{{i}}")  # {MARKUP}
"""


class Document(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    (folder / "a&b.py").write_text(SCRIPT, encoding="utf-8")
    with examine() as report:
        runpy.run_path(str(folder / "a&b.py"))
    (folder / "report.html").write_text(report.to_html(), encoding="utf-8")
    return folder / "report.html"


def check(document):
    assert document.text.count(MARKUP) == 2  # in the finding, and in the listing
    assert "'<b>0', '<b>1'" in document.text
    assert "static-arg-churn at a&b.py:6" in document.text
    assert re.search(r"a&b.py:4\s*float32\[600,600\]\s*1.4 MB", document.text)
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in document.elements}
    attributes = [attributes for _, attributes in document.elements]
    assert sum(item.get("title", "").startswith("compile spread") for item in attributes) == 5
    targets = {f"#{item['id']}" for item in attributes if "id" in item}
    assert set() < {item["href"] for item in attributes if "href" in item} <= targets


def test_the_page_is_self_contained_and_source_stays_text(page):
    check(Document(page.read_text(encoding="utf-8")))


@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs chromium on PATH")
def test_the_page_in_a_browser(page, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"  # Chromium refuses to start as root without it
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=60).stdout
    assert "<title>reroll doctor: the examined block</title>" in dom
    check(Document(dom))
