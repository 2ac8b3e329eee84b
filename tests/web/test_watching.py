"""What an operator sees: the cluster, a node, the queues and the jobs."""

import json
import re
from urllib.error import HTTPError
from urllib.parse import quote

import pytest
from finding import (
    button,
    cells,
    expect_counts,
    expect_marks,
    fact,
    first_column,
    heading,
    node_names,
    region,
    row,
    style,
    tile,
)
from playwright.sync_api import expect
from service import EXAMPLES, PAIRS, eventually

DOMAINS = """
domains:
- {name: left, level: rack, nodes: [a, b]}
- {name: right, level: rack, nodes: [c, d]}
- {name: top, level: spine, domains: [left, right]}
"""
MARKUP = "<img src=x onerror=alert(1)></text></svg><b>&amp;"


def test_an_empty_service_says_what_to_do(page, service):
    page.goto(service.url)
    expect(page.get_by_text("No node is registered yet")).to_be_visible()
    for tab, words in [
        ("Health", "No node is silent"),
        ("Queues", "Nothing waits"),
        ("Jobs", "There is no job"),
        ("Allocations", "Nothing is allocated"),
        ("Usage", "Nothing was held"),
    ]:
        page.get_by_role("link", name=tab).click()
        expect(page.get_by_text(words)).to_be_visible()
        expect(page).to_have_title(f"{tab} · Tightknit")


def test_gpus_are_counted_by_state_and_domain(page, service):
    service.add("a", "b", "c", "d")
    service.call("PUT", "domains", DOMAINS)
    service.allocate(1, node="a")
    service.report("c", faults=[{"gpu": 2, "reason": "Xid 79"}])
    service.call("PATCH", "nodes/d", {"state": "cordoned"})
    page.goto(service.url)
    expect_counts(page, free=7, stranded=3, busy=1, faulty=1, closed=4)

    page.get_by_role("link", name="top", exact=True).click()
    expect(cells(page, "left")).to_have_text(["left", "rack", "2", "", "4", "3", "1", "0", "0"])
    expect(cells(page, "right")).to_have_text(["right", "rack", "2", "", "3", "0", "0", "1", "4"])
    tile(page, "Faulty").click()
    expect(node_names(page)).to_have_text(["c"])
    expect(page.get_by_role("img", name="3 free, 1 faulty", exact=True)).to_be_visible()
    page.go_back()
    # Until the earlier view is back, the links on the page keep the filter.
    expect(node_names(page)).to_have_text(["a", "b", "c", "d"])
    page.get_by_role("link", name="left", exact=True).click()
    expect_counts(page, free=4, stranded=3, busy=1)
    expect(node_names(page)).to_have_text(["a", "b"])


def test_a_node_shows_its_jobs_on_its_links_and_its_findings(page, service):
    service.add("a", topology=PAIRS.replace("GPU1\tNV4", "GPU1\tNV2"))
    pair, single = service.allocate(2), service.allocate(1)
    service.report("a", faults=[{"gpu": 1, "reason": "Xid 79"}])
    page.goto(service.url)
    node_names(page).click()
    expect_marks(
        page, {0: f"…{single[-6:]}", 1: "✕ faulty", 2: f"…{pair[-6:]}", 3: f"…{pair[-6:]}"}
    )
    boxes = [style(page.locator(f"rect.gpu-{gpu}"), "stroke") for gpu in range(4)]
    assert boxes[2] == boxes[3] == style(page.locator(".nvlink.gpu-2.gpu-3"), "stroke")
    assert len({*boxes, style(page.locator(".nvlink.gpu-0.gpu-1"), "stroke")}) == 4
    expect(row(region(page, "Faulty GPUs"), "GPU1")).to_contain_text("Xid 79")
    findings = service.call("GET", "nodes/a/inspection")["findings"]
    assert "fewer_nvlinks" in [finding["check"] for finding in findings]
    for finding in findings:
        fix = finding["fix"].replace("`", "")
        expect(region(page, "findings")).to_contain_text(fix, ignore_case=True)

    page.get_by_role("link", name=pair).click()
    expect(heading(page, f"Allocation {pair}")).to_be_visible()
    expect(cells(region(page, "Containers"), "2,3")).to_have_text(["a", "2,3"])
    expect(page.get_by_text("proven best")).to_be_visible()


def test_a_gang_shows_its_nics_and_what_limits_it(page, service):
    service.add("a", "b", topology="GPU0 mlx5_0\nGPU0 X PIX\nmlx5_0 PIX X\n")
    gang = service.allocate(1, containers=2)
    page.goto(f"{service.url}/#/job/{gang}")
    expect(fact(page, "Link cost")).to_contain_text("1.0 × ideal, proven best")
    expect(fact(page, "Bottleneck")).to_contain_text("reaches 1 NIC")
    expect(region(page, "Containers").get_by_role("cell", name="mlx5_0")).to_have_count(2)


def test_a_node_of_another_owner_shows_its_tenants(page, service):
    for owner, words in [("kubelet", "kubelet"), ("node_manager", "NodeManager")]:
        service.add(owner)
        service.report(owner, owner=owner, tenants={"ml/train-0": [0, 2]})
        page.goto(f"{service.url}/#/node/{owner}")
        expect(page.get_by_text(f"owned by its {words}")).to_be_visible()
        expect_marks(page, {0: "ml/train-0", 1: "free", 2: "ml/train-0", 3: "free"})
        [tenant] = service.call("GET", f"nodes/{owner}")["tenants"]
        cost = f"{tenant['cost'] / tenant['ideal_cost']:.1f} × ideal"
        expect(cells(page, "ml/train-0")).to_have_text(["ml/train-0", "0,2", cost])


def test_queues_show_their_limits(page, service):
    service.add("a")
    team = {"name": "team", "max_run_seconds": 60, "max_priority": 0, "model_limits": {"H100": 2}}
    org = {"name": "org", "guaranteed": 3, "usage_half_life_seconds": 60, "queues": [team]}
    service.call("PUT", "queues", {"queues": [org]})
    page.goto(f"{service.url}/#/queues")
    expect(row(page, "team").locator(".badge")).to_contain_text(
        ["0 GPU-hours", "claim up to 3", "0 of 2 H100", "time limit 60 s", "priority up to 0"]
    )


def test_queues_show_their_shares_and_why_each_job_waits(page, service):
    service.add(*"abcde")
    service.call("PUT", "queues", (EXAMPLES / "queues.yaml").read_text())
    holders = [service.allocate(4, queue="serving") for _ in range(2)]
    vision = service.allocate(4, containers=2, queue="vision")
    waiting = service.allocate(4, queue="serving", wait=True)
    page.goto(f"{service.url}/#/queues")
    shares = page.get_by_role("table").first
    expect(cells(shares, "vision")).to_have_text(
        ["vision", "", "8", "6", "20", "none", re.compile("borrows 2")]
    )
    expect(cells(shares, "serving")).to_contain_text(["serving", "8", "8", "10", "1 job, 4 GPUs"])
    reason = service.call("GET", f"allocations/{waiting}")["reason"]
    expect(row(region(page, "Waiting"), waiting)).to_contain_text(reason, ignore_case=True)
    expect(region(page, "Waiting").get_by_role("link")).to_have_text([waiting])

    jobs = first_column(page)
    page.get_by_role("link", name="serving").click()
    expect(jobs).to_have_text([*holders, waiting])
    page.get_by_label("State").select_option("Holding GPUs")
    expect(jobs).to_have_text(holders)
    page.get_by_role("combobox", name="Queue", exact=True).select_option("All")
    expect(jobs).to_have_text([*holders, vision])


def test_names_like_html_stay_text(page, service, provoked):
    gpus = [{"index": index, "model": MARKUP} for index in range(2)]
    service.add(
        "a", "b", topology=json.dumps({"gpus": gpus, "links": [["X", "NV2"], ["NV2", "X"]]})
    )
    service.report(
        "b", owner="kubelet", tenants={MARKUP: [0]}, faults=[{"gpu": 1, "reason": MARKUP}]
    )
    job = service.allocate(2, user=MARKUP)
    service.allocate(2, user=MARKUP, wait=True)
    service.call("PATCH", "nodes/b", {"state": "cordoned", "note": MARKUP})

    def expect_text(times):
        expect(page.get_by_text(MARKUP).locator("visible=true")).to_have_count(times)
        expect(page.locator("main img, dialog img")).to_have_count(0)

    # On a node: the caption and the details have its model, and the rest is its holders'.
    for view, times in [
        ("allocations", 2),
        ("queues", 1),
        ("health", 2),
        ("usage", 2),
        ("node/b", 5),
        ("node/a", 3),
        (f"job/{job}", 1),
    ]:
        page.goto(f"{service.url}/#/{view}")
        expect_text(times)
    button(page, "Release").click()
    expect_text(2)
    page.keyboard.press("Escape")

    # The service refuses a node of such a name, but a link can still ask for one.
    with pytest.raises(HTTPError, match="422"):
        service.add(quote(MARKUP, safe=""))
    provoked.extend([404, 422])
    for view in ["node/", "job/", "cluster?domain=", "%/"]:
        page.goto(f"{service.url}/#/playground")
        expect(heading(page, "Playground")).to_be_visible()
        page.goto(f"{service.url}/#/{view}{MARKUP}")
        expect(heading(page, "Not found")).to_be_visible()
        expect(page.locator("main img")).to_have_count(0)


def test_states_differ_without_colour_in_light_and_dark(page, service):
    service.add("a")
    page.goto(service.url)
    expect_counts(page, free=4)
    brightness = {}
    for scheme in ["light", "dark"]:
        page.emulate_media(color_scheme=scheme)
        colours = [
            style(page.locator("html"), "backgroundColor"),
            style(page.locator("h1"), "color"),
        ]
        brightness[scheme] = [
            "bright" if sum(map(int, re.findall(r"\d+", colour))) > 384 else "dim"
            for colour in colours
        ]
        patterns = [style(swatch, "backgroundImage") for swatch in page.locator(".tile i").all()]
        shapes = [re.sub(r"rgba?\(.*?\)", "", pattern) for pattern in patterns]
        # Free is hollow, busy is solid and silent is dashed. The others have a pattern each.
        assert shapes[0] == shapes[3] == shapes[7] == "none"
        assert len(set(shapes)) == 7
        assert style(tile(page, "Silent").locator("i"), "borderStyle") == "dashed"
    assert brightness["light"] == ["bright", "dim"] and brightness["dark"] == ["dim", "bright"]


def test_a_node_shows_its_slices_and_cores(page, service):
    instances = [{"profile": "1g.10gb", "uuid": "MIG-1", "memory_mib": 10240}]
    gpus = [{"index": 0}, {"index": 1, "mig_instances": instances}]
    service.add("a", topology=json.dumps({"gpus": gpus, "links": [["X", "SYS"], ["SYS", "X"]]}))
    service.call("PATCH", "nodes/a", {"cpus": 16})
    service.allocate(1, gpu_fraction=0.25)
    service.allocate(0, cpus=1.5)
    page.goto(f"{service.url}/#/node/a")
    expect_marks(page, {0: "25% booked", 1: "MIG 0 of 1"})
    expect(row(region(page, "MIG instances"), "1g.10gb")).to_contain_text("free")
    expect(region(page, "Details")).to_contain_text("14.5 of 16 free")
    page.get_by_role("link", name="Cluster").first.click()
    expect_counts(page, sliced=2)
    expect(page.get_by_text("Booked: 1.5 of 16 cores")).to_be_visible()
    page.get_by_role("link", name="Queues").click()
    expect(row(page, "default")).to_contain_text("holds 1.5 cores")


def test_the_waiting_are_listed_by_position_across_pages_and_queues(page, service):
    service.add("a")
    service.call("PUT", "queues", {"queues": [{"name": name} for name in ("default", "x", "y")]})
    service.allocate(4, priority=100)
    # Neither age nor any one queue gives the order.
    for index in range(141):
        service.allocate(4, wait=True, priority=index // 10, queue=["default", "x", "y"][index % 3])
    page.goto(f"{service.url}/#/queues")
    waiting = region(page, "Waiting")
    expect(waiting).to_contain_text("50 of 141 allocations")
    for first, last in [(1, 50), (51, 100), (101, 141)]:
        positions = [f"Position {position}." for position in range(first, last + 1)]
        expect(waiting.locator("td b")).to_have_text(positions)
        if last < 141:
            page.get_by_role("link", name="Next page").click()
    expect(page.get_by_role("link", name="Next page")).to_have_count(0)
    with pytest.raises(HTTPError, match="422"):
        service.call("GET", "allocations?by_position=true&queue=x")


def test_reserved_gpus_are_not_shown_as_free(page, service):
    service.add("a", "b")
    service.allocate(4, node="a")
    service.allocate(4, containers=2, wait=True)
    page.goto(service.url)
    expect_counts(page, busy=4, reserved=4)
    tile(page, "Reserved").click()
    expect(node_names(page)).to_have_text(["b"])
    node_names(page).click()
    expect_marks(page, dict.fromkeys(range(4), "reserved"))
    # Clients of release 0.1.0 know only five states.
    counts = service.call("GET", "overview")["total"]["gpus"]
    assert counts == {"free": 4, "stranded": 0, "busy": 4, "faulty": 0, "closed": 0}


def test_idle_gpus_are_shown_on_the_cluster_the_node_and_the_allocation(page, service):
    service.add("a")
    service.report("a")
    allocation = service.allocate(2)
    samples = [
        {"gpu": 0, "percent": 0, "idle_seconds": 600},
        {"gpu": 1, "percent": 90, "idle_seconds": 0},
    ]
    page.goto(service.url)

    def report_until_idle():
        service.report("a", utilization=samples)
        return service.call("GET", "nodes/a").get("idle")

    eventually(report_until_idle)
    expect_counts(page, stranded=2, busy=1, idle=1)
    node_names(page).click()
    label = f"…{allocation[-6:]}"
    expect_marks(page, {0: (label, "idle"), 1: label, 2: "free", 3: "free"})
    expect(row(page, allocation)).to_contain_text("1 idle GPU")
    page.get_by_role("link", name=allocation).click()
    expect(fact(page, "GPU utilization")).to_have_text("45%")


def test_a_lost_gpu_is_faulty_and_a_fault_does_not_hide_its_holder(page, service):
    gpus = [{"index": 0}, {"index": 1, "withheld": "lost"}]
    service.add("a", topology=json.dumps({"gpus": gpus, "links": [["X", "SYS"], ["SYS", "X"]]}))
    allocation = service.allocate(1)
    service.report("a", faults=[{"gpu": 0, "reason": "Xid 79"}])
    page.goto(f"{service.url}/#/node/a")
    expect_marks(page, {0: (f"…{allocation[-6:]}", "✕ faulty"), 1: "✕ faulty"})
    faults = region(page, "Faulty GPUs")
    expect(cells(faults, "GPU0")).to_have_text(["GPU0", "Xid 79", allocation])
    expect(row(faults, "GPU1")).to_contain_text("lost")


def test_a_withheld_gpu_says_why(page, service):
    gpus = [{"index": 0, "withheld": "mig"}, {"index": 1, "withheld": "time_sliced"}]
    service.add("a", topology=json.dumps({"gpus": gpus, "links": [["X", "SYS"], ["SYS", "X"]]}))
    page.goto(f"{service.url}/#/node/a")
    expect_marks(page, {0: "MIG mode", 1: "time-sliced"})


def test_a_silent_node_does_not_look_healthy(page, falling_silent):
    page.goto(falling_silent.url)
    eventually(lambda: falling_silent.call("GET", "nodes/full")["agent"] == "silent")
    expect_counts(page, free=4, silent=4)
    tile(page, "Silent").click()
    expect(node_names(page)).to_have_text(["full"])
    expect(page.locator(".node .badge")).to_have_text(["silent"])
    node_names(page).click()
    expect(page.locator("[data-key=heading] .badge")).to_have_text(["silent"])
    expect(page.locator("svg .warning")).to_have_text(["silent"] * 4)
    page.get_by_role("link", name="Allocations").click()
    expect(row(page, "at risk")).to_contain_text("silent")
    page.get_by_role("link", name="Health").click()
    expect(first_column(page)).to_have_text(["full"])
    expect(row(page, "full")).to_contain_text("Its agent does not report")
