"""The examples in the docs run, and their links lead somewhere."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MarkdownIt = pytest.importorskip("markdown_it").MarkdownIt


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def examples(page):
    """Each Python block, padded so that a traceback gives its line on the page."""
    blocks = [token for token in tokens(page) if token.type == "fence" and token.info.strip() == "python"]
    return ["\n" * (block.map[0] + 1) + block.content for block in blocks]


def anchors(page):
    parsed = tokens(page)
    titles = [parsed[i + 1].content for i, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    for link in filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline)):
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        names_a_heading = parts.fragment and target.suffix == ".md"
        if not target.exists() or (names_a_heading and unquote(parts.fragment) not in anchors(target)):
            yield link


def name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for example in examples(page):
            exec(compile(example, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_resolve(page):
    assert not list(broken_links(page))


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n[1](#a-b-c) [2](page.md#d) ![3](gone.png) `[4](code)` [5](https://x.test)")
    assert list(broken_links(page)) == ["page.md#d", "gone.png"]


def test_the_readme_has_an_example():
    assert examples(ROOT / "README.md")
