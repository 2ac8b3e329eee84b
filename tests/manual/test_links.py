import re
from itertools import pairwise

import pytest
from pages import PAGES, ROOT


def links(page):
    parts = [part for token in PAGES[page] for part in token.children or []]
    targets = [part.attrs.get("href") or part.attrs.get("src") for part in parts]
    for target in filter(lambda target: target and "://" not in target, targets):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    titles = [text.content for mark, text in pairwise(PAGES[page]) if mark.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), path


@pytest.mark.parametrize("name", ["README.md", "docs/README.md"])
def test_each_table_of_contents_leads_to_every_page(name):
    contents = ROOT / name
    assert set(PAGES) - {path for path, _ in links(contents)} <= {contents, ROOT / "README.md"}
