"""What an operator does: cordons and releases, and what the page says of their outcomes."""

import pytest
from finding import button, expect_marks, heading, open_tab, region, row
from playwright.sync_api import expect
from service import eventually


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"Tab never reaches {target}")


def test_a_node_is_cordoned_by_keyboard_after_a_confirmation(page, service):
    service.add("a")
    page.goto(service.url)
    tab_to(page, region(page, "Nodes").get_by_role("link"))
    page.keyboard.press("Enter")
    tab_to(page, button(page, "Cordon"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog", name="Cordon a?")).to_be_visible()
    page.keyboard.press("Escape")
    expect(button(page, "Cordon")).to_be_focused()
    assert service.state("nodes/a") == "open"

    page.keyboard.press("Enter")
    page.keyboard.type("new fans\n")
    expect(button(page, "Uncordon")).to_be_focused()
    node = service.call("GET", "nodes/a")
    assert (node["state"], node["note"]) == ("cordoned", "new fans")
    expect_marks(page, dict.fromkeys(range(4), "closed"))

    page.keyboard.press("Enter")
    tab_to(page, button(page.get_by_role("dialog"), "Uncordon"))
    page.keyboard.press("Enter")
    expect_marks(page, dict.fromkeys(range(4), "free"))
    assert service.state("nodes/a") == "open"


def test_an_allocation_is_released_after_a_confirmation(page, service):
    service.add("a")
    first, second, third = (service.allocate(1) for _ in range(3))
    page.goto(f"{service.url}/#/allocations")
    # The focus stays with its job when a row above it goes.
    button(page, f"Release allocation {second}").focus()
    service.call("DELETE", f"allocations/{first}")
    expect(row(page, first)).to_have_count(0)
    page.keyboard.press("Enter")
    dialog = page.get_by_role("dialog", name=f"Release allocation {second}?")
    expect(button(dialog, "Cancel")).to_be_focused()
    page.keyboard.press("Enter")
    expect(dialog).to_have_count(0)
    assert service.state(f"allocations/{second}") == "granted"

    button(page, f"Release allocation {second}").click()
    button(dialog, "Release").click()
    expect(row(page, second)).to_have_count(0)
    states = [service.state(f"allocations/{job}") for job in (second, third)]
    assert states == ["released", "granted"]


def test_a_refused_change_is_shown_in_its_dialog(page, service, provoked):
    provoked.append(404)
    service.add("a")
    page.goto(f"{service.url}/#/node/a")
    button(page, "Cordon").click()
    service.call("DELETE", "nodes/a")
    button(page.get_by_role("dialog"), "Cordon").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("node")


def confirm_release_and_hold_it(page, service):
    """Returns the allocation, and the intercepted request, which has not reached the service."""
    service.add("a")
    allocation = service.allocate(1)
    page.goto(service.url)
    open_tab(page, "Allocations")
    held = []
    page.route(f"**/v1/allocations/{allocation}", lambda route: held.append(route))
    button(page, "Release").click()
    button(page.get_by_role("dialog"), "Release").click()
    expect(page.get_by_text("Waiting for the service…")).to_be_visible()
    # Playwright calls the route's handler only while the test is inside one of its calls.
    eventually(lambda: page.title() and held)
    return allocation, held[0]


@pytest.mark.parametrize("reply", ["lost", "503"])
def test_a_release_on_its_way_cannot_be_cancelled_and_an_unknown_outcome_is_said(
    page, service, provoked, reply
):
    provoked.extend([503, "net::ERR_"])
    allocation, request = confirm_release_and_hold_it(page, service)
    dialog = page.get_by_role("dialog")
    expect(button(dialog, "Cancel")).to_be_disabled()
    page.keyboard.press("Escape")

    service.call("DELETE", f"allocations/{allocation}")
    if reply == "lost":
        request.abort()
    else:
        request.fulfill(status=503)
    expect(dialog.get_by_role("alert")).to_contain_text("may or may not have been made")
    expect(dialog.get_by_role("button")).to_have_text(["Close", "Release"])


def test_back_closes_a_dialog_and_its_outcome_is_still_shown(page, service):
    allocation, request = confirm_release_and_hold_it(page, service)
    page.go_back()
    expect(heading(page, "Cluster")).to_be_visible()
    expect(page.locator("dialog")).to_have_count(0)
    request.continue_()
    expect(page.get_by_role("alert")).to_contain_text(f"Release allocation {allocation}: done")


def test_a_confirmation_does_not_overwrite_another_change(page, service, provoked):
    provoked.append(409)
    service.add("a")
    service.allocate(1)
    page.goto(f"{service.url}/#/node/a")
    dialog = page.get_by_role("dialog")
    button(page, "Cordon").click()
    service.call("PATCH", "nodes/a", {"state": "draining", "grace_seconds": 600, "note": "bad fan"})
    button(dialog, "Cordon").click()
    expect(dialog.get_by_role("alert")).to_contain_text(
        "it is now draining, with the note `bad fan`"
    )
    expect(dialog.get_by_role("button")).to_have_text(["Close"])
    button(dialog, "Close").click()

    # A new note alone is a change too.
    button(page, "Uncordon").click()
    expect(dialog).to_contain_text("This ends the node's drain")
    expect(dialog).to_contain_text("bad fan")
    service.call("PATCH", "nodes/a", {"note": "two bad fans"})
    button(dialog, "Uncordon").click()
    expect(dialog.get_by_role("alert")).to_contain_text("has changed")
    node = service.call("GET", "nodes/a")
    assert (node["state"], node["note"]) == ("draining", "two bad fans")
