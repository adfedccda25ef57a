"""The examples in the docs run, and their links lead somewhere."""

import copy
import importlib.util
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FRONT = ROOT / "docs" / "index.md"  # The site's copy of the README.
# Pages show these beside our own code. A block that imports one runs only where it is installed.
PEERS = ("higher", "learn2learn")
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


def run_examples(page):
    missing = [peer for peer in PEERS if not importlib.util.find_spec(peer)]
    namespace = {"__name__": "__main__"}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for example in examples(page):
            if not any(f"import {peer}" in example for peer in missing):
                exec(compile(example, page, "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.parametrize("version", ["task_by_task", "with_higher"])
def test_each_version_of_the_migration_gives_the_same_meta_gradient(version):
    if version == "with_higher":
        pytest.importorskip("higher")
    page = run_examples(ROOT / "docs" / "migrating.md")

    def meta_gradient(function):
        model = copy.deepcopy(page["model"]).double()
        model.zero_grad()
        page[function](model, page["xs"].double(), page["ys"], page["xq"].double(), page["yq"])
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    ours = meta_gradient("all_at_once")
    assert ours.norm() > 0.1
    torch.testing.assert_close(meta_gradient(version), ours, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_resolve(page):
    assert not list(broken_links(page))


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(
        r"`((?:maml|tests|configs|scripts|examples|benchmarks)/[a-z_0-9/.]*)`",
        page.read_text(encoding="utf-8"),
    )
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_the_readme_leads_to_every_page_and_a_page_to_every_example():
    readme, *_ = texts = [page.read_text(encoding="utf-8") for page in PAGES]
    assert not [name(page) for page in PAGES[1:] if f"]({name(page)})" not in readme and page != FRONT]
    assert not [name(file) for file in ROOT.glob("examples/*.py") if f"{name(file)})" not in "".join(texts)]


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n[1](#a-b-c) [2](page.md#d) ![3](gone.png) `[4](code)` [5](https://x.test)")
    assert list(broken_links(page)) == ["page.md#d", "gone.png"]


def test_the_readmes_first_example_fails_without_its_policy():
    stock = examples(ROOT / "README.md")[0].replace("maml.Policy()", "torch.enable_grad()")
    with torch.random.fork_rng(devices=[]), pytest.raises(RuntimeError, match="is not implemented"):
        exec(stock, {})


def test_the_api_reference_has_every_public_name():
    """Those of `maml.data` and `maml.models` come from their `__all__`."""
    reference = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/api/*.rst"))
    listed = set(re.findall(r"^\.\. auto\w+:: (?:\w+\.)*(\w+)", reference, re.M))
    snapshot = (ROOT / "tests" / "public_names.txt").read_text(encoding="utf-8").partition("# Commands")[0]
    paths = [path.split(".") for path in re.findall(r"^(?:class )?(\w[\w.]*)", snapshot, re.M)]
    assert {"meta_backward", "Adapted"} <= {path[-1] for path in paths}
    assert not [path for path in paths if not listed & set(path[-2:])]
