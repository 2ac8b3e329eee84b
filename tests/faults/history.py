"""Clients that allocate and release through any fault, and the checks on what they were told."""

import http.client
import itertools
import json
import random
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from urllib.parse import urlsplit


class Api:
    """One connection at a time to some replica. It moves on to the next when one fails."""

    def __init__(self, urls, patience=60.0, token=None, tls=None):
        self.urls, self.patience, self.tls = itertools.cycle(urls), patience, tls
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.connection = None

    def attempt(self, method, path, body=None, key=None):
        """The status and reply, or (None, cause) if the outcome is unknown."""
        if self.connection is None:
            address = urlsplit(next(self.urls)).netloc
            if self.tls:
                self.connection = http.client.HTTPSConnection(
                    address, timeout=self.patience, context=self.tls
                )
            else:
                self.connection = http.client.HTTPConnection(address, timeout=self.patience)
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
            text = str(error)
        self.connection.close()
        self.connection = None
        return None, text

    def call(self, method, path, body=None, key=None, answered=lambda _sent: None):
        """Repeats the request until its outcome is known."""
        deadline = time.monotonic() + 120
        while (sent := time.monotonic()) < deadline:
            status, reply = self.attempt(method, path, body, key)
            if status:
                answered(sent)
                return status, reply
            time.sleep(0.01)
        raise AssertionError(f"no answer to {method} {path}: {reply}")

    def allocations(self):
        status, page = self.call("GET", "/v1/allocations?limit=1000")
        assert status == 200 and page["next"] is None, page
        return page["items"]


def node(gpus=8, uuids=None):
    links = [["X" if a == b else "NV12" for b in range(gpus)] for a in range(gpus)]
    facts = [{"uuid": f"GPU-{uuids}-{gpu:012}"} if uuids else {} for gpu in range(gpus)]
    return {"simulated": True, "gpus": facts, "links": links}


def gpus_of(allocation):
    return {(each["node"], gpu) for each in allocation["containers"] for gpu in each["gpus"]}


@dataclass
class Tenure:
    """From the reply that granted some GPUs to the first request that released them."""

    id: str
    gpus: set
    start: float
    end: float = float("inf")


class History:
    """Runs a client on each `Api` until `finish`. Each holds up to two allocations at a time."""

    def __init__(self, apis):
        self.tenures, self.violations, self.writes = [], [], []
        self.stopping = threading.Event()
        self.threads = []
        for api in apis:
            self.start(self.run_client, api)

    def start(self, client, api):
        def run(number):
            try:
                client(number, api)
            except Exception as error:  # noqa: BLE001
                self.violations.append(f"client {number} broke down: {error!r}")

        self.threads.append(threading.Thread(target=run, args=[len(self.threads)], daemon=True))
        self.threads[-1].start()

    def run_client(self, number, api):
        rng, held = random.Random(number), []
        for count in itertools.takewhile(lambda _: not self.stopping.is_set(), itertools.count()):
            self.allocate(api, rng, f"{number}-{count}", held)
            if len(held) > rng.randrange(2):
                self.release(api, *held.pop(0))
        for each in held:
            self.confirm(api, *each)

    def run_straggler(self, number, api):
        """Makes one allocation, and gives any false leader time to stand down before it asks again."""
        self.allocate(api, random.Random(number), str(number), held := [])
        time.sleep(1)
        for each in held:
            self.release(api, *each)

    def allocate(self, api, rng, key, held):
        request = {"gpus": rng.choice([1, 2, 4]), "containers": rng.choice([1, 1, 2])}
        status, reply = api.call("POST", "/v1/allocations", request, key)
        if status == 201 and len(gpus_of(reply)) == request["gpus"] * request["containers"]:
            self.tenures.append(tenure := Tenure(reply["id"], gpus_of(reply), time.monotonic()))
            held.append((tenure, request, key))
        elif status != 409:
            self.violations.append(f"{request} got {status} {reply}")

    def confirm(self, api, tenure, request, key):
        _, reply = api.call("POST", "/v1/allocations", request, key)
        if reply.get("id") != tenure.id or gpus_of(reply) != tenure.gpus:
            self.violations.append(f"lost: {tenure} is now {reply}")

    def release(self, api, tenure, request, key):
        self.confirm(api, tenure, request, key)
        tenure.end = time.monotonic()
        status, _ = api.call(
            "DELETE",
            f"/v1/allocations/{tenure.id}",
            answered=lambda sent: self.writes.append((sent, time.monotonic())),
        )
        if status != 204:
            self.violations.append(f"lost: releasing {tenure} got {status}")

    def seconds_without_service(self, since):
        """Until a release that was sent after `since` is acknowledged."""
        seen = max(0, len(self.writes) - 100)
        while time.monotonic() < since + 30:
            ends = [end for sent, end in self.writes[seen:] if sent > since]
            if ends:
                return min(ends) - since
            time.sleep(0.002)
        raise AssertionError(summary([*self.violations, *shared_gpus(self.tenures), "no service"]))

    def finish(self, api):
        self.stopping.set()
        for thread in self.threads:
            thread.join()
        violations = self.violations + violations_in(self.tenures, api.allocations())
        assert not violations, summary(violations)
        print(f"{len(self.tenures)} grants, and no violation")


def summary(violations):
    return f"{len(violations)} violations: " + "; ".join(violations[:5])


def shared_gpus(tenures):
    violations, by_gpu = [], defaultdict(list)
    for tenure in sorted(tenures, key=lambda tenure: tenure.start):
        for gpu in tenure.gpus:
            if by_gpu[gpu] and by_gpu[gpu][-1].end > tenure.start:
                violations.append(f"two owners of {gpu}: {by_gpu[gpu][-1].id} and {tenure.id}")
            by_gpu[gpu].append(tenure)
    return violations


def violations_in(tenures, live):
    """`live` is what the service lists once every request has had its answer."""
    violations = shared_gpus(tenures)
    held = {tenure.id: tenure.gpus for tenure in tenures if tenure.end == float("inf")}
    listed = {allocation["id"]: gpus_of(allocation) for allocation in live}
    violations += [f"lost: {each}" for each in held if listed.get(each) != held[each]]
    return violations + [f"leaked: {each}" for each in listed if each not in held]
