"""A single service under kills and on a full disk."""

import random
import signal
import time
from pathlib import Path

from conftest import BINARY, IS_LONG, Daemon, MakeDaemon, eventually, shell
from history import Api, History, Tenure, node, violations_in

URLS = ["http://127.0.0.1:7450"]


def start(daemon: MakeDaemon, folder: Path) -> tuple[Daemon, Api, History]:
    service = daemon("service", BINARY, "serve", "--data-dir", folder).start()
    api = Api(URLS)
    for name in "abcd":
        assert api.call("PUT", f"/v1/nodes/{name}", node())[0] == 201
    return service, api, History([Api(URLS) for _ in range(8)])


def test_the_checker_finds_each_kind_of_violation() -> None:
    gpu = {("a", 0)}
    tenures = [Tenure("x", gpu, 0, 2), Tenure("y", gpu, 1), Tenure("z", {("a", 1)}, 0, 1)]
    live = [{"id": "z", "containers": []}]
    assert violations_in(tenures, live) == [
        "two owners of ('a', 0): x and y",
        "lost: y",
        "leaked: z",
    ]


def test_kills(daemon: MakeDaemon, tmp_path: Path) -> None:
    service, api, history = start(daemon, tmp_path / "data")
    rng = random.Random(1)
    kills = 1000 if IS_LONG else 100
    for _ in range(kills):
        # Every fifth kill strikes while the service starts.
        if rng.randrange(5):
            history.seconds_without_service(time.monotonic())
        time.sleep(rng.uniform(0, 0.02))
        service.stop(signal.SIGKILL)
        service.start()
    history.finish(api)
    print(f"{kills} kills")


def test_a_full_disk(daemon: MakeDaemon, tmp_path: Path) -> None:
    disk = tmp_path / "disk"
    shell(f"mkdir {disk} && mount -t tmpfs -o size=64m tmpfs {disk}")
    service, api, history = start(daemon, disk / "data")
    for is_killed in [False, True, False]:
        history.seconds_without_service(time.monotonic())
        shell(f"cat /dev/zero >{disk}/filler || true")
        eventually(
            lambda: "could not use its store" in str(api.attempt("GET", "/v1/queues")[1]), 240
        )
        # The writer logs the cause just after it has failed the call.
        eventually(lambda: "No space left" in service.log.read_text(), 30)
        assert api.attempt("GET", "/healthz")[0] == 200
        time.sleep(1)
        if is_killed:
            service.stop(signal.SIGKILL)
        (disk / "filler").unlink()
        if is_killed:
            service.start()
    history.seconds_without_service(time.monotonic())
    history.finish(api)
