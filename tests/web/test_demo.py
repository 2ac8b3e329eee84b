"""`tightknit demo --serve`, at its usual size and at the largest."""

import signal

from finding import heading, node_names, open_tab, region, tile
from playwright.sync_api import expect


def test_the_demo_is_shown_as_simulated_and_its_jobs_come_and_go(page, start):
    demo = start("demo", "--serve", "--port", 0)
    page.goto(demo.url)
    expect(page.get_by_text("48 nodes, 384 GPUs")).to_be_visible()
    expect(page.get_by_text("simulated", exact=True)).to_be_visible()
    expect(tile(page, "Faulty").locator("strong")).to_have_text("1")

    open_tab(page, "Allocations")
    jobs = page.locator("td:first-child")
    expect(jobs).to_have_count(50)
    expect(jobs).not_to_have_text(jobs.all_text_contents())
    page.get_by_role("link", name="Queues").click()
    expect(region(page, "Waiting")).to_contain_text("Position 1.")

    page.goto("about:blank")
    demo.process.send_signal(signal.SIGINT)
    assert demo.process.wait(30) == 0


def test_12500_nodes_take_small_replies_and_a_small_page(page, start):
    demo = start("demo", "--serve", "--port", 0, "--nodes", 12_500)
    with page.expect_response("**/v1/overview*") as overview:
        page.goto(demo.url)
    assert len(overview.value.body()) < 20_000
    expect(page.get_by_text("12,500 nodes, 100,000 GPUs")).to_be_visible()
    assert page.locator("*").count() < 2000
    # The service counts a portion of nodes at a time, and must miss none between portions.
    counts = overview.value.json()
    assert sum(domain["nodes"] for domain in counts["domains"]) == 12_500

    page.get_by_role("link", name="Next page").click()
    expect(node_names(page).first).to_have_text("sim-00061")
    page.get_by_label("Find by name").fill("12499")
    expect(node_names(page)).to_have_text(["sim-12499"])
    node_names(page).click()
    expect(heading(page, "sim-12499")).to_be_visible()
    page.get_by_role("link", name="rack-391").click()
    expect(node_names(page)).to_have_count(20)
