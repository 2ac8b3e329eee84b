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
    heading,
    node_names,
    region,
    row,
    style,
    tile,
)
from playwright.sync_api import expect
from service import EXAMPLES, PAIRS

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
    for tab, words in [("Queues", "No job waits"), ("Jobs", "There is no job")]:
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
    expect(page.get_by_role("img", name="3 free, 1 faulty")).to_be_visible()
    page.go_back()
    page.get_by_role("link", name="left", exact=True).click()
    expect_counts(page, free=4, stranded=3, busy=1)
    expect(node_names(page)).to_have_text(["a", "b"])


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
    expect(page.locator("#trouble")).to_be_empty()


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
        expect(region(page, "findings")).to_contain_text(finding["fix"], ignore_case=True)

    page.get_by_role("link", name=pair).click()
    expect(heading(page, f"Job {pair}")).to_be_visible()
    expect(cells(region(page, "Containers"), "2,3")).to_have_text(["a", "2,3"])
    expect(page.get_by_text("proven best")).to_be_visible()


def test_a_gang_shows_its_nics_and_what_limits_it(page, service):
    service.add("a", "b", topology="GPU0 mlx5_0\nGPU0 X PIX\nmlx5_0 PIX X\n")
    gang = service.allocate(1, containers=2)
    page.goto(f"{service.url}/#/job/{gang}")
    expect(page.locator("[data-key=Cost]")).to_contain_text("1.0 × ideal, proven best")
    expect(page.locator("[data-key=Limit]")).to_contain_text("reaches 1 NIC")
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
        ["claim up to 3", "0 of 2 H100", "runs up to 60 s", "priority up to 0", "0 GPU-hours"]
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
    expect(row(region(page, "Waiting jobs"), waiting)).to_contain_text(reason, ignore_case=True)
    expect(region(page, "Waiting jobs").get_by_role("link")).to_have_text([waiting])

    jobs = page.locator("td:first-child")
    page.get_by_role("link", name="serving").click()
    expect(jobs).to_have_text([*holders, waiting])
    page.get_by_label("State").select_option("Holding GPUs")
    expect(jobs).to_have_text(holders)
    page.get_by_label("Queue").select_option("All")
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
        ("jobs", 2),
        ("queues", 1),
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
        # Free is hollow and busy is solid; the other three have a pattern each.
        assert shapes[0] == shapes[2] == "none" and len(set(shapes)) == 4
    assert brightness["light"] == ["bright", "dim"] and brightness["dark"] == ["dim", "bright"]


def test_a_node_shows_its_slices_and_cores(page, service):
    instances = [{"profile": "1g.10gb", "uuid": "MIG-1", "memory_mib": 10240}]
    gpus = [{"index": 0}, {"index": 1, "mig_instances": instances}]
    service.add("a", topology=json.dumps({"gpus": gpus, "links": [["X", "SYS"], ["SYS", "X"]]}))
    service.call("PATCH", "nodes/a", {"cpus": 16})
    service.allocate(1, gpu_fraction=0.25)
    service.allocate(0, cpus=1.5)
    page.goto(f"{service.url}/#/node/a")
    expect_marks(page, {0: "25% booked", 1: "MIG"})
    expect(row(region(page, "MIG instances"), "1g.10gb")).to_contain_text("free")
    expect(region(page, "Details")).to_contain_text("14.5 of 16 free")
    page.get_by_role("link", name="Queues").click()
    expect(row(page, "default")).to_contain_text("holds 1.5 cores")
