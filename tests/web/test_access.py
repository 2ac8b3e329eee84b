"""Tokens, roles, and the policy under which the page runs."""

import signal

import pytest
from finding import button, expect_counts, heading, row
from playwright.sync_api import expect
from service import tightknit


@pytest.fixture
def tokens(tmp_path):
    roles = {"root": "admin", "audio": "user", "watcher": "reader", "a": "node"}
    return {
        name: tightknit("token", name, "--role", role, "--file", tmp_path / "tokens").strip()
        for name, role in roles.items()
    }


@pytest.fixture
def secured(serve, tokens, tmp_path):
    service = serve("--tokens", tmp_path / "tokens", token=tokens["root"])
    service.add("a")
    return service


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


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
    own, other = secured.allocate(1, user="audio"), secured.allocate(1, user="bio")
    page.goto(f"{secured.url}/#/node/a")
    for name, buttons in [
        ("watcher", []),
        ("root", ["Cordon", "Release", "Release"]),
        ("audio", ["Release"]),
    ]:
        sign_in(page, tokens[name])
        expect(row(page, other)).to_be_visible()
        expect(page.locator("main button")).to_have_text(buttons)
        if name != "audio":
            button(page, "Sign out").click()
    button(page, "Release").click()
    button(page.get_by_role("dialog"), "Release").click()
    expect(row(page, own)).to_have_count(0)
    assert secured.call("GET", "events?after=0")["items"][-1]["by"] == "audio"


def test_a_revoked_token_leads_back_to_signing_in(page, secured, tokens, tmp_path, provoked):
    provoked.append(401)
    page.goto(secured.url)
    sign_in(page, tokens["watcher"])
    expect_counts(page, free=4)
    lines = (tmp_path / "tokens").read_text().splitlines(keepends=True)
    (tmp_path / "tokens").write_text("".join(line for line in lines if "watcher" not in line))
    secured.process.send_signal(signal.SIGHUP)
    secured.allocate(1)
    expect(heading(page, "Sign in")).to_be_visible()


def test_the_policy_allows_nothing_from_elsewhere_or_inline(page, service):
    policy = page.goto(service.url).headers["content-security-policy"]
    rules = dict(rule.strip().split(" ", 1) for rule in policy.split(";"))
    assert rules["default-src"] == rules["frame-ancestors"] == "'none'"
    assert {rules[name] for name in rules if name.endswith("-src")} == {"'none'", "'self'"}
    assert rules["require-trusted-types-for"] == "'script'"
