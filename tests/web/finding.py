"""Finds the parts of the page as a visitor would: by their roles and words."""

import re

from playwright.sync_api import expect

GPU_STATES = [
    "free",
    "stranded",
    "reserved",
    "busy",
    "idle",
    "sliced",
    "faulty",
    "silent",
    "closed",
]


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def open_tab(page, name):
    page.get_by_role("navigation", name="Views").get_by_role("link", name=name).click()


def fact(page, term):
    return page.locator(f".facts [data-key='{term}'] dd")


def first_column(within):
    return within.locator("td:first-child a")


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
    return page.get_by_role("navigation", name="GPUs by state").get_by_role(
        "link", name=re.compile(f"^{state}")
    )


def node_names(page):
    return region(page, "Nodes").locator(".node b")


def expect_counts(page, **counts):
    """The numbers of GPUs on the tiles. A state that is not named must have none."""
    assert set(counts) <= set(GPU_STATES)
    expect(page.locator(".tile strong")).to_have_text(
        [f"{counts.get(state, 0):,}" for state in GPU_STATES]
    )


def expect_marks(page, labels):
    """The labels of the picture's GPUs, by index, both as drawn and as spoken.

    A pair is a label and the warning below it.
    """
    lines = {gpu: [text] if isinstance(text, str) else text for gpu, text in labels.items()}
    picture = page.get_by_role("img", name="Links of")
    spoken = ", ".join(" ".join([f"GPU{gpu}", *texts]) for gpu, texts in lines.items())
    expect(picture).to_have_attribute("aria-label", re.compile(re.escape(spoken) + "$"))
    expect(picture.locator(".label")).to_have_count(len(labels))
    for gpu, texts in lines.items():
        drawn = picture.locator(f":is(.label, .warning).gpu-{gpu}")
        expect(drawn).to_contain_text([text[-10:] for text in texts])


def style(locator, name):
    return locator.evaluate("(element, name) => getComputedStyle(element)[name]", name)
