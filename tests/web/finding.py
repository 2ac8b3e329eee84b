"""Finds the parts of the page as a visitor would: by their roles and words."""

import re

from playwright.sync_api import expect


def heading(page, name):
    return page.get_by_role("heading", name=name, exact=True)


def button(within, name):
    return within.get_by_role("button", name=name)


def region(page, name):
    return page.get_by_role("region", name=name)


def row(within, text):
    return within.get_by_role("row").filter(has_text=text)


def cells(within, text):
    return row(within, text).get_by_role("cell")


def tile(page, state):
    return page.get_by_role("navigation", name="GPUs by state").get_by_role("link", name=state)


def node_names(page):
    return region(page, "Nodes").locator(".node b")


def expect_counts(page, *, free, stranded=0, busy=0, faulty=0, closed=0):
    counts = [f"{count:,}" for count in (free, stranded, busy, faulty, closed)]
    expect(page.locator(".tile strong")).to_have_text(counts)


def expect_marks(page, labels):
    """The labels of the picture's GPUs, by index, both as drawn and as spoken."""
    picture = page.get_by_role("img", name="Links of")
    spoken = ", ".join(f"GPU{gpu} {label}" for gpu, label in labels.items())
    expect(picture).to_have_attribute("aria-label", re.compile(re.escape(spoken) + "$"))
    expect(picture.locator(".label")).to_have_count(len(labels))
    for gpu, label in labels.items():
        expect(picture.locator(f".label.gpu-{gpu}")).to_contain_text(label[-10:])


def style(locator, name):
    return locator.evaluate("(element, name) => getComputedStyle(element)[name]", name)
