"""Check that every relative link and anchor in the manual resolves."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
URL_ATTRIBUTES = {"link_open": "href", "image": "src"}


@cache
def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def list_relative_links(page):
    """Return the URLs of the links and images in `page` that have no scheme or host."""
    urls = []
    for block in parse_page(page):
        for token in block.children or []:
            if token.type in URL_ATTRIBUTES:
                urls.append(urlsplit(token.attrs[URL_ATTRIBUTES[token.type]]))
    return [url for url in urls if not url.scheme and not url.netloc]


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    tokens = parse_page(page)
    slug_counts = Counter()
    anchors = []
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            children = tokens[index + 1].children
            title = "".join(child.content for child in children if child.type in ("text", "code_inline"))
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            anchors.append(f"{slug}-{slug_counts[slug]}" if slug_counts[slug] else slug)
            slug_counts[slug] += 1
    return anchors


def resolve_target(page, url):
    return (page.parent / unquote(url.path)).resolve() if url.path else page


def find_broken_links(page):
    """Return the relative links in `page` whose file, or whose anchor in a Markdown file, does not exist."""
    broken_links = []
    for url in list_relative_links(page):
        target = resolve_target(page, url)
        has_anchor = bool(url.fragment) and target.suffix == ".md"
        if not target.exists() or (has_anchor and unquote(url.fragment) not in list_anchors(target)):
            broken_links.append(url.geturl())
    return broken_links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_readme_links_to_every_page():
    readme = ROOT / "README.md"
    linked_pages = {resolve_target(readme, url) for url in list_relative_links(readme)}
    assert {page.resolve() for page in PAGES if page != readme} - linked_pages == set()


@pytest.mark.parametrize(
    ("markdown", "expected_links"),
    [
        ("[text](missing.md)", ["missing.md"]),
        ("![text](missing.png)", ["missing.png"]),
        ("[text](#missing)", ["#missing"]),
        ("| column |\n|---|\n| [text](page.md#missing) |", ["page.md#missing"]),
        ("```sh\n# Comment\n```\n[text](#comment)", ["#comment"]),
        ("# The paper's `fast` preset\n[text](#the-papers-fast-preset)", []),
        ("# Title\n# Title\n[text](#title-1)", []),
        ("[text](https://example.com/missing.md)", []),
    ],
)
def test_link_check_reports_only_broken_links(tmp_path, markdown, expected_links):
    page = tmp_path / "page.md"
    page.write_text(markdown)
    assert find_broken_links(page) == expected_links
