"""Tokens, roles, and the policy under which the page runs."""

import signal

import pytest
from finding import button, expect_counts, heading, node_names, open_tab, row, sign_in
from playwright.sync_api import expect
from service import EXAMPLES, make_token


def test_nothing_shows_without_a_token_that_may_read(page, secured, tokens):
    page.goto(secured.url)
    for token, words in [("guess", "does not know"), ("é", "ASCII"), (tokens["a"], "may not read")]:
        sign_in(page, token)
        expect(page.locator("main").get_by_role("alert")).to_contain_text(words)
    sign_in(page, f" {tokens['watcher']} ")
    expect_counts(page, free=4)
    secured.allocate(4)
    expect_counts(page, free=0, busy=4)

    page.reload()
    button(page, "Sign out").click()
    expect(heading(page, "Sign in")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length + document.cookie") == "0"


def test_each_role_gets_only_the_buttons_that_it_may_use(page, secured, tokens):
    own, other = secured.allocate(1, user="user-a"), secured.allocate(1, user="user-b")
    page.goto(f"{secured.url}/#/node/a")
    for name, buttons in [
        ("watcher", []),
        ("root", ["Cordon", "Release", "Release"]),
        ("user-a", ["Release"]),
    ]:
        sign_in(page, tokens[name])
        expect(row(page, other)).to_be_visible()
        expect(page.locator("main").get_by_role("button")).to_have_text(buttons)
        if name != "user-a":
            button(page, "Sign out").click()
    button(page, "Release").click()
    button(page.get_by_role("dialog"), "Release").click()
    expect(row(page, own)).to_have_count(0)
    assert secured.call("GET", "events?after=0")["items"][-1]["by"] == "user-a"


@pytest.mark.parametrize("view", ["dry-run", "node/a"])
def test_a_revoked_token_is_named_and_leaves_nothing_behind(
    page, secured, tokens, tmp_path, provoked, view
):
    provoked.append(401)
    page.goto(f"{secured.url}/#/{view}")
    sign_in(page, tokens["root"])
    button(page, "Try it" if view == "dry-run" else "Cordon").click()
    lines = (tmp_path / "tokens").read_text().splitlines(keepends=True)
    (tmp_path / "tokens").write_text("".join(line for line in lines if "root" not in line))
    secured.process.send_signal(signal.SIGHUP)

    expect(page.locator("main").get_by_role("alert")).to_contain_text("This token was revoked")
    expect(page.locator("dialog")).to_have_count(0)
    expect(page.locator("body")).not_to_contain_text("Live")
    expect(page.locator("body")).not_to_contain_text("TIGHTKNIT_TOKEN")
    sign_in(page, tokens["watcher"])
    expect(page.get_by_role("status")).to_have_text("Live")


def test_seven_tabs_share_one_sign_in_and_all_stay_live(page, secured, tokens):
    page.goto(secured.url)
    sign_in(page, tokens["watcher"])
    with page.context.expect_page() as opened:
        node_names(page).click(modifiers=["Control"])
    expect(heading(opened.value, "a")).to_be_visible()

    tabs = [page, *(page.context.new_page() for _ in range(6))]
    for tab in tabs[1:]:
        tab.goto(secured.url)
        expect_counts(tab, free=4)
    secured.allocate(4)
    for tab in tabs:
        expect_counts(tab, busy=4)

    button(tabs[-1], "Sign out").click()
    for tab in tabs:
        expect(heading(tab, "Sign in")).to_be_visible()
        assert tab.evaluate("sessionStorage.length + localStorage.length") == 0


def test_a_dry_run_offers_only_the_queues_of_the_token(page, serve, tokens, tmp_path):
    one = make_token(tmp_path / "tokens", "user-b", "user", "--queues", "research.vision")
    two = make_token(tmp_path / "tokens", "user-c", "user", "--queues", "research")
    service = serve("--tokens", tmp_path / "tokens", token=tokens["root"])
    service.add("a")
    service.call("PUT", "queues", (EXAMPLES / "queues.yaml").read_text())
    page.goto(service.url)
    for token, offered in [(one, ["vision"]), (two, ["vision", "speech"])]:
        sign_in(page, token)
        open_tab(page, "Dry run")
        expect(page.locator("[name=queue] option")).to_have_text(offered)
        button(page, "Try it").click()
        expect(heading(page, "It would start now")).to_be_visible()
        button(page, "Sign out").click()


def test_the_policy_allows_nothing_from_elsewhere_or_inline(page, service):
    policy = page.goto(service.url).headers["content-security-policy"]
    rules = dict(rule.strip().split(" ", 1) for rule in policy.split(";"))
    assert rules["default-src"] == rules["frame-ancestors"] == "'none'"
    assert {rules[name] for name in rules if name.endswith("-src")} == {"'none'", "'self'"}
    assert rules["require-trusted-types-for"] == "'script'"
