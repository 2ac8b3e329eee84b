"""The dry run and the playground."""

import json

from finding import button, cells, expect_marks, fact, heading, open_tab, region
from playwright.sync_api import expect
from service import EXAMPLES, PAIRS, tightknit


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


def test_a_dry_run_within_a_guarantee_names_whom_it_would_preempt(page, service):
    service.add("a")
    service.call(
        "PUT", "queues", {"queues": [{"name": "default"}, {"name": "team", "guaranteed": 4}]}
    )
    held = service.allocate(4, user="user-a")
    page.goto(f"{service.url}/#/dry-run")
    page.locator("[name=queue]").select_option("team")
    button(page, "Try it").click()
    expect(heading(page, "It would preempt 1 allocation, and then start")).to_be_visible()
    victim = cells(region(page, "Would be preempted"), held)
    expect(victim).to_have_text([held, "user-a", "default", "0", "4"])
    expect_marks(page, {0: "chosen", 1: "chosen"})


def test_a_dry_run_names_a_job_that_it_would_preempt(page, service, start_agent):
    start_agent(service, "a")
    service.call("PUT", "queues", {"queues": [{"name": "default"}]})
    service.submit("train", "exec sleep 600", request={"gpus": 4})
    page.goto(f"{service.url}/#/dry-run")
    page.get_by_label("Priority").fill("1")
    button(page, "Try it").click()
    region(page, "Would be preempted").get_by_role("link", name="train").click()
    expect(heading(page, "train")).to_be_visible()


def test_a_dry_run_of_a_gang_draws_all_its_nodes(page, service):
    service.add("a", "b", "c")
    page.goto(f"{service.url}/#/dry-run")
    page.get_by_label("GPUs per container").fill("4")
    page.get_by_label("Containers").fill("3")
    button(page, "Try it").click()
    expect(page.locator("figcaption")).to_contain_text(["a: ", "b: ", "c: "])
    expect(page.locator("rect[data-tone=chosen]")).to_have_count(12)


def test_a_dry_run_takes_cores_memory_and_a_fraction(page, service):
    service.add("a")
    service.call("PATCH", "nodes/a", {"cpus": 16, "host_memory_mib": 65536})
    page.goto(f"{service.url}/#/dry-run")
    for label, value in [("GPUs per", "1"), ("Cores", "2.5"), ("GiB", "8"), ("Fraction", "0.25")]:
        page.get_by_label(label).fill(value)
    button(page, "Try it").click()
    expect(fact(page, "GPUs")).to_have_text("0.25")
    expect(fact(page, "Per container")).to_have_text("2.5 cores, 8 GiB")


def test_the_input_of_both_forms_outlasts_a_visit_to_another_view(page, service):
    service.add("a")
    page.goto(f"{service.url}/#/dry-run")
    page.get_by_label("GPUs per container").fill("3")
    button(page, "Try it").click()
    region(page, "Containers").get_by_role("link").click()
    expect(heading(page, "a")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("GPUs per container")).to_have_value("3")
    expect(heading(page, "It would start now")).to_be_visible()

    open_tab(page, "Playground")
    page.get_by_label("nvidia-smi").fill(PAIRS)
    button(page, "Find the best set").click()
    page.get_by_role("checkbox", name="GPU0").check()
    open_tab(page, "Cluster")
    expect(heading(page, "Cluster")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("nvidia-smi")).to_have_value(PAIRS)

    page.get_by_label("nvidia-smi").fill(PAIRS + "\n")
    page.get_by_label("GPUs wanted").fill("3")
    button(page, "Find the best set").click()
    expect(heading(page, "Best set: GPU 1-3")).to_be_visible()
    expect(page.get_by_role("checkbox", name="GPU0")).to_be_checked()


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
