"""One Chromium, and for each test a service and a page whose console must stay clean."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from service import Service

WAIT_MS = 30_000
expect.set_options(timeout=WAIT_MS)


@pytest.fixture(scope="session")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH; tests/web/run installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def start(tmp_path):
    """Starts the binary with some arguments, and kills it at the end."""
    started = []

    def start(*arguments, **options):
        started.append(Service(tmp_path / f"{len(started)}.log", *arguments, **options))
        return started[-1]

    yield start
    for each in started:
        each.stop()


@pytest.fixture
def serve(start, tmp_path):
    def serve(*flags, listen="127.0.0.1:0", **options):
        return start(
            "serve", "--listen", listen, "--data-dir", tmp_path / "data", *flags, **options
        )

    return serve


@pytest.fixture
def service(serve):
    return serve()


@pytest.fixture
def provoked():
    """Chromium itself logs each failed request. A test lists here those that it brings about."""
    return []


@pytest.fixture
def page(browser, start, provoked):
    """It depends on `start` so that it is closed before the service stops."""
    page, complaints, requested = browser.new_page(), [], []
    page.set_default_timeout(WAIT_MS)

    def on_console(message):
        failed = re.match(r"Failed to load resource: (.*)", message.text)
        is_provoked = failed and any(str(cause) in failed[1] for cause in provoked)
        if message.type in ("error", "warning") and not is_provoked:
            complaints.append(message.text)

    page.on("console", on_console)
    page.on("pageerror", lambda error: complaints.append(error.stack))
    page.on("request", lambda request: requested.append(request.url))
    yield page
    page.close()
    assert complaints == []
    assert [url for url in requested if not url.startswith("http://127.0.0.1:")] == []
