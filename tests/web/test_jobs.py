"""What a researcher sees: the jobs by name, their attempts, and their output."""

from finding import button, fact, first_column, heading, open_tab, region, row, sign_in
from playwright.sync_api import expect


def test_jobs_are_found_by_user_name_id_and_state_with_a_total(page, secured, tokens, start_agent):
    start_agent(secured, "a")
    secured.allocate(4, user="user-b")
    own = secured.submit("Train-ResNet", request={"user": "user-a"})
    for index in range(59):
        secured.submit(f"sweep-{index}", request={"user": "user-b"})
    page.goto(f"{secured.url}/#/jobs")
    sign_in(page, tokens["user-a"])
    expect(page.get_by_text("50 of 60 jobs")).to_be_visible()
    page.get_by_role("link", name="Next page").click()
    expect(page.get_by_text("10 of 60 jobs")).to_be_visible()

    page.get_by_label("Mine").check()
    expect(first_column(page)).to_have_text(["Train-ResNet"])
    expect(row(page, "Train-ResNet")).to_contain_text("Position 1.")
    page.get_by_label("Mine").uncheck()
    for text, names in [
        ("resnet", ["Train-ResNet"]),
        ("60", ["sweep-58"]),
        ("USER-A", ["Train-ResNet"]),
    ]:
        page.get_by_label("Search").fill(text)
        expect(first_column(page)).to_have_text(names)

    button(page, f"Cancel job {own}").click()
    button(page.get_by_role("dialog"), "Cancel job").click()
    expect(row(page, "Train-ResNet").locator(".badge")).to_have_text("cancelled")
    page.get_by_label("State").select_option("Queued")
    expect(page.get_by_text("No job matches")).to_be_visible()


def test_allocations_are_found_by_user_and_id_with_a_total(page, service):
    service.add("a")
    ids = [service.allocate(1, user=user) for user in ("user-a", "user-b", "user-b")]
    page.goto(f"{service.url}/#/jobs")
    page.get_by_role("link", name="3 allocations").click()
    expect(first_column(page)).to_have_text(ids)
    page.get_by_label("User").fill("user-b")
    expect(page.get_by_text("2 allocations")).to_be_visible()
    page.get_by_label("Search").fill(ids[2][-8:].swapcase())
    expect(first_column(page)).to_have_text([ids[2]])


def test_output_is_shown_as_it_comes_and_each_attempt_keeps_its_own(
    page, service, start_agent, tmp_path
):
    start_agent(service, "a")
    # The two bytes of "é" are written on either side of the wait.
    script = rf"""
        printf 'try %s <b>\n10%%\r\033[1m99%%\033[0m\ncaf\303' "$TIGHTKNIT_ATTEMPT"
        until [ -e {tmp_path}/go ]; do sleep 0.1; done
        printf '\251\n'
        exit 3
    """
    service.submit("train", script, retries=1)
    page.goto(f"{service.url}/#/jobs")
    page.get_by_role("link", name="train").click()
    log = page.get_by_role("log")
    expect(log).to_contain_text("try 0 <b> 99%")

    (tmp_path / "go").touch()
    expect(log).to_have_text("try 1 <b> 99% café")
    expect(fact(page, "Exit code")).to_have_text("3")
    expect(region(page, "Output")).to_contain_text("The attempt has ended")
    reasons = [attempt["reason"] for attempt in service.call("GET", "jobs/1")["attempts"]]
    outcomes = region(page, "Attempts").locator("td:last-child")
    expect(outcomes).to_contain_text(reasons, ignore_case=True)
    page.get_by_role("link", name="Attempt 0").click()
    expect(log).to_have_text("try 0 <b> 99% café")
    expect(row(page, "Attempt 0")).to_contain_text("simulated")


def test_an_attempt_shows_its_overuse_of_gpu_memory(page, service, start_agent):
    """The job is real, and the overuse is added to the service's reply."""
    start_agent(service, "a")
    service.submit("train")

    def add_overuse(route):
        job = service.call("GET", "jobs/1")
        job["attempts"][0]["overuse"] = {
            "node": "a",
            "gpu": 0,
            "used_mib": 3072,
            "booked_mib": 2048,
        }
        route.fulfill(json=job)

    page.route("**/v1/jobs/1", add_overuse)
    page.goto(f"{service.url}/#/job/1")
    expect(row(page, "Attempt 0")).to_contain_text("used 3 GiB of GPU 0 on a, and had booked 2 GiB")


def test_a_long_log_of_two_nodes_keeps_its_end(page, service, start_agent):
    for node in "ab":
        start_agent(service, node)
    service.submit("count", "seq 30000", request={"gpus": 4, "containers": 2}, per="container")
    page.goto(f"{service.url}/#/job/1")
    expect(region(page, "Output")).to_contain_text("The attempt has ended. Only the last 200,000")
    lines = page.get_by_role("log").inner_text().splitlines()
    assert lines[-1].endswith("] 30000")
    assert all(len(line.split()) == 2 for line in lines)
    assert sum(map(len, lines)) <= 200_000


def test_an_array_leads_to_its_failed_job_whose_output_only_its_user_reads(
    page, secured, tokens, start_agent
):
    start_agent(secured, "a")
    script = 'echo "seed $TIGHTKNIT_ARRAY_INDEX"; test "$TIGHTKNIT_ARRAY_INDEX" != 2'
    secured.submit("sweep", script, request={"user": "user-a"}, array="0-3")
    page.goto(f"{secured.url}/#/jobs")
    sign_in(page, tokens["user-a"])
    expect(row(page, "sweep")).to_contain_text("3 succeeded, 1 failed")
    page.get_by_role("link", name="sweep").click()
    expect(heading(page, "Jobs of the array")).to_be_visible()
    page.get_by_label("State").select_option("Failed")
    expect(first_column(page)).to_have_count(1)
    first_column(page).click()
    expect(page.locator("[data-key=heading]")).to_contain_text("job 1_2")
    expect(page.get_by_role("log")).to_have_text("seed 2")

    button(page, "Sign out").click()
    sign_in(page, tokens["watcher"])
    expect(region(page, "Output")).to_contain_text("Only the job's user and admins")
    open_tab(page, "Usage")
    expect(first_column(region(page, "By user"))).to_have_text(["user-a"])
