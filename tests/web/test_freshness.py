"""The page follows the service, and says so only while it does."""

import re
import signal
import time

from finding import button, expect_counts, heading, node_names, open_tab
from playwright.sync_api import expect


def test_the_page_follows_events_without_losing_the_focus(page, service):
    service.add("a1", "a2", "b1")
    page.goto(service.url)
    page.get_by_label("Find by name").press_sequentially("a")
    expect(node_names(page)).to_have_text(["a1", "a2"])
    service.allocate(4)
    expect_counts(page, free=8, busy=4)
    page.keyboard.type("2")
    expect(node_names(page)).to_have_text(["a2"])

    button(page, "Pause").click()
    expect(page.get_by_role("status")).to_have_text("Paused")
    service.allocate(4)
    button(page, "Resume").click()
    expect_counts(page, free=4, busy=8)


def test_the_page_says_when_the_service_is_gone_and_recovers(page, serve, provoked):
    provoked.append("net::ERR_")
    service = serve()
    service.add("a")
    page.goto(service.url)
    expect(page.get_by_role("status")).to_have_text("Live")
    service.stop()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    serve(listen=service.address).allocate(4)
    expect_counts(page, free=0, busy=4)
    expect(page.locator("#warning")).to_be_empty()


def test_a_slow_service_is_asked_less_and_the_view_is_then_called_delayed(page, service):
    page.goto(service.url)
    expect(page.get_by_role("status")).to_have_text("Live")

    def answer_late(route):
        time.sleep(2)
        route.continue_()

    page.route("**/v1/events", answer_late, times=1)
    expect(page.get_by_role("status")).to_have_text("Delayed")
    expect(page.get_by_role("status")).to_have_text("Live")


def test_a_frozen_service_is_not_called_live_and_a_notice_still_counts_down(page, service):
    service.add("a")
    service.allocate(4)
    service.call("PATCH", "nodes/a", {"state": "draining", "grace_seconds": 100})
    page.goto(f"{service.url}/#/allocations")
    expect(page.get_by_role("status")).to_have_text("Live")

    service.process.send_signal(signal.SIGSTOP)
    notice = page.get_by_text("must leave in")
    seconds = int(re.search(r"\d+", notice.inner_text())[0])
    # "Not updating" would show if the page had waited until its request timed out.
    expect(page.get_by_role("status")).to_have_text("Loading")
    later = "|".join(str(left) for left in range(seconds - 1))
    expect(notice).to_have_text(re.compile(f"must leave in ({later}) s"))
    open_tab(page, "Queues")
    expect(page.locator("main")).to_have_attribute("aria-busy", "true")
    expect(page.get_by_role("alert")).to_contain_text("may be out of date")
    expect(page.get_by_text(re.compile(r"updated \d+ s ago"))).to_be_visible()

    service.process.send_signal(signal.SIGCONT)
    expect(heading(page, "Queues")).to_be_visible()
    expect(page.get_by_role("status")).to_have_text("Live")
