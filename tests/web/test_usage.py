"""The plot of usage over time, and its tables."""

import pytest
from finding import cells, first_column, region
from playwright.sync_api import expect

HOUR_MS = 3_600_000


def test_usage_is_plotted_by_queue_and_can_be_narrowed(page, service):
    service.add("a")
    service.call("PATCH", "nodes/a", {"cpus": 16})
    service.call("PUT", "queues", {"queues": [{"name": "x"}, {"name": "y"}]})
    service.allocate(3, queue="y", user="user-a")
    service.allocate(1, queue="x", user="user-b", cpus=2)
    page.goto(f"{service.url}/#/usage")
    legend = page.locator(".legend > span")
    expect(legend).to_have_text(["y", "x"])
    expect(page.locator(".columns > div")).to_have_count(7 * 24)
    expect(first_column(region(page, "By user"))).to_have_text(["user-a", "user-b"])

    page.get_by_label("Period").select_option("Last 30 days")
    expect(page.locator(".columns > div")).to_have_count(30)
    page.get_by_label("Plot").select_option("Cores")
    expect(legend).to_have_text(["x"])
    page.get_by_role("link", name="user-a").click()
    expect(page.get_by_text("None of this was booked")).to_be_visible()


def test_columns_are_means_and_the_lightest_queues_are_drawn_as_one(page, service):
    """The service's clock cannot be set, so this reply stands in for one after hours of use."""
    nothing = {"simulated_gpu_seconds": 0, "cpu_seconds": 0, "host_memory_mib_seconds": 0}

    def queue(gpus):
        # It holds its GPUs for the whole first hour, and for the half of the second that has passed.
        series = [
            {"from_ms": 0, "gpu_seconds": gpus * 3600},
            {"from_ms": HOUR_MS, "gpu_seconds": gpus * 1800},
        ]
        return {"name": f"q{gpus}", "gpu_seconds": gpus * 5400, "series": series, **nothing}

    def reply(route):
        is_second_page = "cursor" in route.request.url
        items = [queue(gpus) for gpus in (range(6, 11) if is_second_page else range(1, 6))]
        cursor = None if is_second_page else "q6"
        route.fulfill(
            json={"items": items, "next": cursor, "since_ms": 0, "until_ms": 1.5 * HOUR_MS}
        )

    page.route("**/v1/usage?*", reply)
    page.goto(f"{service.url}/#/usage?period=1d")
    expect(page.locator(".legend > span")).to_have_text(
        [*(f"q{n}" for n in range(10, 3, -1)), "3 other queues"]
    )
    expect(page.locator(".values span")).to_have_text(["0", "15", "30", "45", "60"])
    for column in page.locator(".columns > div").all():
        heights = [part.bounding_box()["height"] for part in column.locator("i").all()]
        gpus = [60 * height / column.bounding_box()["height"] for height in heights]
        assert gpus == pytest.approx([10, 9, 8, 7, 6, 5, 4, 6], abs=0.1)
    expect(cells(region(page, "By queue"), "q10")).to_have_text(["q10", "15", "18%", "0", "0"])
