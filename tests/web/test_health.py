"""The nodes that need attention: slow ones, and those with faults or findings."""

import re

import pytest
from finding import first_column, region, row
from playwright.sync_api import expect
from service import PAIRS
from throttled_cluster import Cluster


@pytest.fixture
def throttled():
    """Five nodes that have been measured, of which `n01` has a throttled link."""
    with Cluster(5) as cluster:
        cluster.throttle("n01")
        cluster.cli("measure")
        yield cluster


def test_a_slow_node_is_found_from_the_cluster_view(throttled, page):
    page.goto(throttled.env["TIGHTKNIT_URL"])
    expect(page.locator(".node").filter(has_text="slow")).to_contain_text("n01")
    page.get_by_role("link", name="1 slow node").click()
    expect(first_column(page)).to_have_text(["n01"])
    figures = re.compile(r"To another node: ([\d.]+) MB/s, where the median is ([\d.]+) MB/s")
    own, median = figures.search(row(page, "n01").inner_text()).groups()
    stored = throttled.nodes()[1]["measured"]["network"]
    assert 1e3 * float(own) == pytest.approx(stored["kilobytes_per_second"], rel=0.01)
    assert 1e3 * float(median) == pytest.approx(stored["median"], rel=0.01)

    first_column(page).click()
    bandwidths = region(page, "Measured bandwidth")
    expect(row(bandwidths, "To another node").locator(".badge")).to_have_text("slow")
    expect(bandwidths).to_contain_text("simulated")


def test_health_lists_faults_findings_and_cordons_and_no_healthy_node(page, service):
    service.add("cordoned", "faulty", "healthy")
    service.add("weak", topology=PAIRS.replace("GPU1\tNV4", "GPU1\tNV2"))
    service.call("PATCH", "nodes/cordoned", {"state": "cordoned", "note": "new fans"})
    service.report("faulty", faults=[{"gpu": 2, "reason": "Xid 79"}])
    page.goto(service.url)
    page.get_by_role("link", name="1 node with findings").click()
    expect(first_column(page)).to_have_text(["cordoned", "faulty", "weak"])
    expect(page.locator(".problem")).to_contain_text(["new fans", "GPU2: Xid 79", "fewer NVLinks"])

    service.call("PATCH", "nodes/cordoned", {"state": "open"})
    expect(first_column(page)).to_have_text(["faulty", "weak"])
