"""One Chromium, and for each test a service and a page whose console must stay clean."""

import re
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright
from service import Agent, Service, make_token

WAIT_MS = 30_000
# The second is the service of `throttled_cluster`, on a bridge in this network namespace.
OWN_URLS = ("http://127.0.0.1:", "http://10.0.0.254:")
expect.set_options(timeout=WAIT_MS)


@pytest.fixture(scope="session")
def browser():
    chromium = shutil.which("chromium-headless-shell")
    assert chromium, "chromium-headless-shell is not on PATH; tests/web/run installs it"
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
def start_agent(start, tmp_path):
    """Starts an agent that runs jobs. It depends on `start` so that it stops before the service."""
    with ExitStack() as stack:

        def start_agent(service, node):
            agent = Agent(service, node, tmp_path / f"agent-{node}")
            stack.callback(agent.stop)
            return agent

        yield start_agent


@pytest.fixture
def tokens(tmp_path):
    roles = {"root": "admin", "user-a": "user", "watcher": "reader", "a": "node"}
    return {name: make_token(tmp_path / "tokens", name, role) for name, role in roles.items()}


@pytest.fixture
def secured(serve, tokens, tmp_path):
    service = serve("--tokens", tmp_path / "tokens", token=tokens["root"])
    service.add("a")
    return service


@pytest.fixture(scope="session", autouse=True)
def falling_silent(tmp_path_factory):
    """A service whose node `full` is fully used, and has reported for the last time.

    It starts with the first test, so that the others run during the 30 s until the node is silent.
    """
    folder = tmp_path_factory.mktemp("silent")
    service = Service(
        folder / "log", "serve", "--listen", "127.0.0.1:0", "--data-dir", folder / "data"
    )
    service.add("full", "other")
    service.report("full")
    service.allocate(4, node="full")
    yield service
    service.stop()


@pytest.fixture
def provoked():
    """Chromium itself logs each failed request. A test lists here those that it brings about."""
    return []


@pytest.fixture
def page(browser, start, start_agent, provoked):
    """It depends on the fixtures that start processes, so that it is closed before they stop."""
    context = browser.new_context()
    context.set_default_timeout(WAIT_MS)
    complaints = []
    requested = []

    def on_console(message):
        failed = re.match(r"Failed to load resource: (.*)", message.text)
        is_provoked = failed and any(str(cause) in failed[1] for cause in provoked)
        if message.type in ("error", "warning") and not is_provoked:
            complaints.append(message.text)

    context.on("console", on_console)
    context.on("weberror", lambda error: complaints.append(error.error.stack))
    context.on("request", lambda request: requested.append(request.url))
    yield context.new_page()
    context.close()
    assert complaints == []
    assert [url for url in requested if not url.startswith(OWN_URLS)] == []
