"""What an operator does: dry runs, cordons, releases and the playground."""

import json

from finding import button, expect_marks, heading, region, row
from playwright.sync_api import expect
from service import EXAMPLES, PAIRS, tightknit


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"Tab never reaches {target}")


def test_a_dry_run_starts_waits_or_is_refused_and_allocates_nothing(page, service, provoked):
    service.add("a")
    held = service.allocate(1)
    page.goto(f"{service.url}/#/dry-run")
    button(page, "Try it").click()
    expect(heading(page, "It would start now")).to_be_visible()
    expect_marks(page, {2: "chosen", 3: "chosen"})

    page.get_by_label("GPUs per container").fill("4")
    button(page, "Try it").click()
    expect(heading(page, "It would wait")).to_be_visible()
    expect(page.get_by_text("0 of 1 node")).to_be_visible()

    provoked.append(409)
    page.get_by_label("Required links").select_option("NVLink")
    button(page, "Try it").click()
    expect(heading(page, "It would be refused")).to_be_visible()
    assert [job["id"] for job in service.call("GET", "allocations")["items"]] == [held]


def test_a_dry_run_names_whom_it_would_preempt(page, service):
    service.add("a")
    service.call("PUT", "queues", "queues: [{name: default}]")
    held = service.allocate(4, user="ann")
    page.goto(f"{service.url}/#/dry-run")
    page.get_by_label("Priority").fill("1")
    button(page, "Try it").click()
    expect(page.get_by_text("4 GPUs in queue default, of ann")).to_be_visible()
    expect(page.get_by_role("link", name=held)).to_be_visible()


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


def test_a_job_is_released_after_a_confirmation(page, service):
    service.add("a")
    first, second, third = (service.allocate(1) for _ in range(3))
    page.goto(f"{service.url}/#/jobs")
    # The focus stays with its job when a row above it goes.
    button(page, f"Release job {second}").focus()
    service.call("DELETE", f"allocations/{first}")
    expect(row(page, first)).to_have_count(0)
    page.keyboard.press("Enter")
    dialog = page.get_by_role("dialog", name=f"Release job {second}?")
    expect(button(dialog, "Cancel")).to_be_focused()
    page.keyboard.press("Enter")
    expect(dialog).to_have_count(0)
    assert service.state(f"allocations/{second}") == "granted"

    button(page, f"Release job {second}").click()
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


def test_the_playground_lights_the_set_that_place_gives(page, service):
    page.goto(f"{service.url}/#/playground")
    page.get_by_label("nvidia-smi").fill(PAIRS)
    # A paste is answered at once.
    for keys in ["Control+a", "Control+x", "Control+v"]:
        page.keyboard.press(keys)
    expect_marks(page, {0: "chosen", 1: "chosen"})

    page.get_by_role("checkbox", name="GPU0").check()
    expect_marks(page, {0: "taken", 2: "chosen", 3: "chosen"})
    page.get_by_label("Weights").select_option("hadoop")
    flags = ["--gpus", 2, "--free", "1-3", "--weights", "hadoop", "--format", "json"]
    placed = json.loads(tightknit("place", EXAMPLES / "pairs.txt", *flags))
    assert placed["gpus"] == [2, 3]
    expect(page.get_by_text(f"{placed['cost']}, proven optimal; 1.0 × ideal")).to_be_visible()

    page.get_by_label("GPUs wanted").fill("4")
    page.keyboard.press("Enter")
    expect(heading(page, "No set fits")).to_be_visible()
    button(page, "Use the example").click()
    expect(heading(page, "Best set: GPU 0-3")).to_be_visible()
    expect(page.locator(".nvlink[data-tone=chosen]")).to_have_count(6)
    assert service.call("GET", "nodes")["items"] == []


def test_the_playground_says_what_is_wrong_with_a_paste(page, service, provoked):
    provoked.append(422)
    page.goto(f"{service.url}/#/playground")
    for text, words in [
        (PAIRS.replace("NV4", "NVX", 1), "unknown link label `NVX`"),
        ("x" * 512_001, "over 500 KiB"),
    ]:
        page.get_by_label("nvidia-smi").fill(text)
        button(page, "Find the best set").click()
        expect(page.locator("main").get_by_role("alert")).to_contain_text(words)

    page.get_by_label("nvidia-smi").fill(PAIRS.replace("GPU1\tNV4", "GPU1\tNV2"))
    button(page, "Find the best set").click()
    expect(heading(page, "Best set: GPU 2,3")).to_be_visible()
    expect(page.get_by_text("GPU0 and GPU1 disagree on their link")).to_be_visible()
    expect(region(page, "findings")).to_contain_text("The matrix is asymmetric")
