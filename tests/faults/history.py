"""Clients that allocate and release through any fault, and the checks on what they were told."""

import http.client
import itertools
import json
import random
import ssl
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]
# A node's name and a GPU's index.
Gpu = tuple[str, int]


class Api:
    """One connection at a time to some replica. After a failure it moves on to the next replica."""

    def __init__(
        self,
        urls: list[str],
        timeout: float = 60.0,
        token: str | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.urls = itertools.cycle(urls)
        self.timeout = timeout
        self.tls = tls
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.connection: http.client.HTTPConnection | None = None

    def attempt(
        self, method: str, path: str, body: object = None, key: str | None = None
    ) -> tuple[int | None, Any]:
        """The status and reply, or (None, cause) if the outcome is unknown."""
        if self.connection is None:
            address = urlsplit(next(self.urls)).netloc
            if self.tls:
                self.connection = http.client.HTTPSConnection(
                    address, timeout=self.timeout, context=self.tls
                )
            else:
                self.connection = http.client.HTTPConnection(address, timeout=self.timeout)
        headers = self.headers | ({"Idempotency-Key": key} if key else {})
        try:
            self.connection.request(
                method, path, None if body is None else json.dumps(body), headers
            )
            response = self.connection.getresponse()
            text = response.read()
            if response.status != 503:
                is_json = "json" in response.getheader("Content-Type", "")
                return response.status, json.loads(text) if is_json else text.decode()
        except (OSError, http.client.HTTPException) as error:
            text = str(error).encode()
        self.connection.close()
        self.connection = None
        return None, text.decode()

    def call(
        self,
        method: str,
        path: str,
        body: object = None,
        key: str | None = None,
        on_answer: Callable[[float], None] = lambda _sent: None,
    ) -> tuple[int, Any]:
        """Repeats the request until its outcome is known. `on_answer` gets the last try's time."""
        deadline = time.monotonic() + 120
        while (sent := time.monotonic()) < deadline:
            status, reply = self.attempt(method, path, body, key)
            if status:
                on_answer(sent)
                return status, reply
            time.sleep(0.01)
        raise AssertionError(f"no answer to {method} {path}: {reply}")

    def allocations(self) -> list[Json]:
        status, page = self.call("GET", "/v1/allocations?limit=1000")
        assert status == 200 and page["next"] is None, page
        return list(page["items"])


def node(gpus: int = 8, uuids: str | None = None) -> Json:
    """The topology of a node. With `uuids`, each GPU has a UUID that begins with that text."""
    links = [["X" if a == b else "NV12" for b in range(gpus)] for a in range(gpus)]
    facts = [{"uuid": f"GPU-{uuids}-{gpu:012}"} if uuids else {} for gpu in range(gpus)]
    return {"simulated": True, "gpus": facts, "links": links}


def gpus_of(allocation: Json) -> set[Gpu]:
    return {(each["node"], gpu) for each in allocation["containers"] for gpu in each["gpus"]}


@dataclass
class Tenure:
    """From the reply that granted some GPUs to the first request that released them."""

    id: str
    gpus: set[Gpu]
    start: float
    end: float = float("inf")


@dataclass
class Grant:
    """An allocation that a client holds, with what it takes to ask for the same one again."""

    tenure: Tenure
    request: Json
    key: str


class History:
    """Runs a client on each `Api` until `finish`. Each holds up to two allocations at a time."""

    def __init__(self, apis: list[Api]) -> None:
        self.tenures: list[Tenure] = []
        self.violations: list[str] = []
        # When each release was last sent, and when it was acknowledged.
        self.writes: list[tuple[float, float]] = []
        self.stopping = threading.Event()
        self.threads: list[threading.Thread] = []
        for api in apis:
            self.start(self.run_client, api)

    def start(self, client: Callable[[int, Api], None], api: Api) -> None:
        def run(number: int) -> None:
            try:
                client(number, api)
            except Exception as error:  # noqa: BLE001
                self.violations.append(f"client {number} broke down: {error!r}")

        self.threads.append(threading.Thread(target=run, args=[len(self.threads)], daemon=True))
        self.threads[-1].start()

    def run_client(self, number: int, api: Api) -> None:
        rng = random.Random(number)
        held: list[Grant] = []
        for count in itertools.count():
            if self.stopping.is_set():
                break
            if grant := self.allocate(api, rng, f"{number}-{count}"):
                held.append(grant)
            if len(held) > rng.randrange(2):
                self.release(api, held.pop(0))
        for grant in held:
            self.confirm(api, grant)

    def run_straggler(self, number: int, api: Api) -> None:
        """Allocates once, and gives a replaced leader time to stand down before asking again."""
        grant = self.allocate(api, random.Random(number), str(number))
        time.sleep(1)
        if grant:
            self.release(api, grant)

    def allocate(self, api: Api, rng: random.Random, key: str) -> Grant | None:
        request = {"gpus": rng.choice([1, 2, 4]), "containers": rng.choice([1, 1, 2])}
        status, reply = api.call("POST", "/v1/allocations", request, key)
        if status == 201 and len(gpus_of(reply)) == request["gpus"] * request["containers"]:
            tenure = Tenure(reply["id"], gpus_of(reply), time.monotonic())
            self.tenures.append(tenure)
            return Grant(tenure, request, key)
        if status != 409:
            self.violations.append(f"{request} got {status} {reply}")
        return None

    def confirm(self, api: Api, grant: Grant) -> None:
        """Repeats the grant's request with its key, which must give the same allocation."""
        tenure = grant.tenure
        _, reply = api.call("POST", "/v1/allocations", grant.request, grant.key)
        if reply.get("id") != tenure.id or gpus_of(reply) != tenure.gpus:
            self.violations.append(f"lost: {tenure} is now {reply}")

    def release(self, api: Api, grant: Grant) -> None:
        self.confirm(api, grant)
        tenure = grant.tenure
        tenure.end = time.monotonic()
        status, _ = api.call(
            "DELETE",
            f"/v1/allocations/{tenure.id}",
            on_answer=lambda sent: self.writes.append((sent, time.monotonic())),
        )
        if status != 204:
            self.violations.append(f"lost: releasing {tenure} got {status}")

    def seconds_without_service(self, since: float) -> float:
        """Until a release that was sent after `since` is acknowledged."""
        seen = max(0, len(self.writes) - 100)
        while time.monotonic() < since + 30:
            ends = [end for sent, end in self.writes[seen:] if sent > since]
            if ends:
                return min(ends) - since
            time.sleep(0.002)
        raise AssertionError(summary([*self.violations, *shared_gpus(self.tenures), "no service"]))

    def finish(self, api: Api) -> None:
        self.stopping.set()
        for thread in self.threads:
            thread.join()
        violations = self.violations + violations_in(self.tenures, api.allocations())
        assert not violations, summary(violations)
        print(f"{len(self.tenures)} grants, and no violation")


def summary(violations: list[str]) -> str:
    return f"{len(violations)} violations: " + "; ".join(violations[:5])


def shared_gpus(tenures: list[Tenure]) -> list[str]:
    violations = []
    by_gpu: dict[Gpu, list[Tenure]] = defaultdict(list)
    for tenure in sorted(tenures, key=lambda tenure: tenure.start):
        for gpu in tenure.gpus:
            if by_gpu[gpu] and by_gpu[gpu][-1].end > tenure.start:
                violations.append(f"two owners of {gpu}: {by_gpu[gpu][-1].id} and {tenure.id}")
            by_gpu[gpu].append(tenure)
    return violations


def violations_in(tenures: list[Tenure], live: list[Json]) -> list[str]:
    """`live` is what the service lists once every request has had its answer."""
    violations = shared_gpus(tenures)
    held = {tenure.id: tenure.gpus for tenure in tenures if tenure.end == float("inf")}
    listed = {allocation["id"]: gpus_of(allocation) for allocation in live}
    violations += [f"lost: {each}" for each in held if listed.get(each) != held[each]]
    return violations + [f"leaked: {each}" for each in listed if each not in held]
