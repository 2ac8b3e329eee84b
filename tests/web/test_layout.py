"""Nothing is cut off: not long names, not a wide node, and not on a phone."""

from finding import button, heading, node_names
from playwright.sync_api import expect

PHONE = {"width": 375, "height": 700}
LONG_NAMES = [
    f"gke-prod-us-central1-a3-highgpu-pool-7f3c9a1e-{end}" for end in ("b4xq", "k2mz", "w9tl")
]

CUT_OFF = """() => [...document.querySelectorAll("html, header, main *:not(svg *, input, textarea, select)")]
    .filter((each) => each.scrollWidth > each.clientWidth + 1 && each.clientWidth > 0)
    .map((each) => each.outerHTML.slice(0, 100))"""


def node_with_many_nics():
    names = [f"GPU{index}" for index in range(8)] + [f"mlx5_{index}" for index in range(16)]
    # Each GPU shares a PCIe switch with two NICs.
    switches = [*range(8), *(index // 2 for index in range(16))]

    def link(a, b):
        if a == b:
            return "X"
        if a < 8 and b < 8:
            return "NV18"
        return "PIX" if switches[a] == switches[b] else "SYS"

    rows = [" ".join([name, *(link(a, b) for b in range(24))]) for a, name in enumerate(names)]
    return "\n".join([" ".join(names), *rows, ""])


def test_a_search_ignores_case_and_long_names_show_their_ends(page, service):
    service.add("DGX-H100-01", *LONG_NAMES)
    page.goto(service.url)
    expect(node_names(page)).to_have_text(["DGX-H100-01", *LONG_NAMES])
    assert page.evaluate(CUT_OFF) == []
    page.get_by_label("Find by name").fill("dgx")
    expect(node_names(page)).to_have_text(["DGX-H100-01"])


def test_a_node_with_many_nics_is_drawn_whole_and_can_be_enlarged(page, service):
    service.add("a", topology=node_with_many_nics())
    page.goto(f"{service.url}/#/node/a")
    picture = page.get_by_role("img", name="Links of")
    expect(picture).to_contain_text("mlx5_14")
    assert page.evaluate(CUT_OFF) == []
    button(page, "Zoom in").click()
    assert picture.bounding_box()["width"] > page.viewport_size["width"]


def test_every_view_fits_a_phone(page, service, start_agent):
    node = LONG_NAMES[0]
    service.add("wide", topology=node_with_many_nics())
    service.call(
        "PUT", "domains", {"domains": [{"name": "rack-1", "level": "rack", "nodes": ["wide"]}]}
    )
    start_agent(service, node)
    held = service.allocate(8, user="user-a")
    service.allocate(8, user="user-b", wait=True)
    service.report("wide", faults=[{"gpu": 1, "reason": "Xid 79: the GPU has fallen off the bus"}])
    service.submit("a_long_name_" * 8, "echo " + "x" * 200)
    page.set_viewport_size(PHONE)
    for view, words in [
        ("cluster", "rack-1"),
        ("node/wide", "Xid 79"),
        (f"node/{node}", "Details"),
        ("health", "Xid 79"),
        ("queues", "Position 1."),
        ("jobs", "succeeded"),
        ("job/1", "The attempt has ended"),
        ("allocations", "Position 1."),
        (f"allocation/{held}", "Containers"),
        ("usage", "GPU-hours"),
        ("playground", "Weights"),
        ("dry-run", "Try it"),
    ]:
        page.goto(f"{service.url}/#/{view}")
        expect(page.locator("main")).to_contain_text(words)
        assert page.evaluate(CUT_OFF) == [], view
    button(page, "Try it").click()
    expect(heading(page, "It would start now")).to_be_visible()
    assert page.evaluate(CUT_OFF) == []
