"""The manual's pages, parsed."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {
    page: MarkdownIt("commonmark").enable("table").parse(page.read_text())
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
