"""throughput.py ROUNDS: times a real kube-scheduler on a backlog of GPU pods. It runs inside the lab."""

import base64
import http.client
import json
import re
import ssl
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import yaml
from cluster import BINARY, CHART, STATE, node_without_kubelet, pod, restart_scheduler, run, until

NODES, PODS, SIZES = 1000, 3000, [1, 2, 1, 4]
WITH, WITHOUT, SAMPLING = "With the extender", "Without it", "Without it, scoring a sample of nodes"
# Everything here is on the lab's own loopback.
UNCHECKED = ssl._create_unverified_context()


def send(port: int, calls: list[tuple[str, str, Any]]) -> None:
    """To the API server on 443, or else to the service."""
    token = yaml.safe_load((STATE / "admin.conf").read_text())["users"][0]["user"]["token"]

    def some(part: list[tuple[str, str, Any]]) -> None:
        server = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
        headers = {"Content-Type": "application/json"}
        if port == 443:
            server = http.client.HTTPSConnection("127.0.0.1", port, timeout=600, context=UNCHECKED)
            headers["Authorization"] = f"Bearer {token}"
        for method, path, body in part:
            server.request(
                method, path, body if isinstance(body, str) else json.dumps(body), headers
            )
            reply = server.getresponse()
            text = reply.read()
            if reply.status >= 300:
                raise RuntimeError(f"{method} {path}: {text!r}")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(some, [calls[start::8] for start in range(8)]))


@contextmanager
def tightknit(*words: str) -> Iterator[None]:
    with open(STATE / f"log/tightknit-{words[0]}.log", "a") as log:
        process = subprocess.Popen([BINARY, *words], stderr=log)
    try:
        yield
    finally:
        process.terminate()
        process.wait(30)


def chart_settings() -> str:
    """The chart's extender settings. Its certificates go to files for the controller."""
    objects = yaml.safe_load_all(run("helm", "template", "tightknit", CHART, "-n", "gpu"))
    for secret in (it for it in objects if it and it["kind"] == "Secret"):
        for key, value in secret["data"].items():
            (STATE / f"{secret['metadata']['name']}.{key}").write_bytes(base64.b64decode(value))
    settings = (STATE / "tightknit-extender.extender.yaml").read_text()
    return settings.replace("https://tightknit-controller.gpu.svc", "https://127.0.0.1")


def is_listening(port: int) -> bool:
    return bool(run("ss", "-Hltn", f"sport = :{port}"))


def scheduled() -> int:
    scheduler = http.client.HTTPSConnection("127.0.0.1", 10259, timeout=60, context=UNCHECKED)
    scheduler.request("GET", "/metrics")
    reply = scheduler.getresponse()
    if reply.status != 200:
        raise RuntimeError(f"kube-scheduler refuses its metrics: {reply.read()!r}")
    counts = re.findall(
        r'attempts_total\{profile="timed",result="scheduled"\} (\d+)',
        reply.read().decode(),
    )
    return sum(map(int, counts))


def measure(settings: str, with_extender: bool) -> tuple[float, float]:
    """Pods a second between a tenth and nine tenths of the backlog, and the nodes that were used."""
    restart_scheduler("")
    backlog = [pod(f"p{index}", SIZES[index % 4], schedulerName="timed") for index in range(PODS)]
    send(443, [("POST", "/api/v1/namespaces/default/pods", it) for it in backlog])
    with ExitStack() as running:
        if with_extender:
            files = [
                f"--tls-cert={STATE}/tightknit-tls.tls.crt",
                f"--tls-key={STATE}/tightknit-tls.tls.key",
            ]
            files.append(f"--client-ca={STATE}/tightknit-extender-client.ca.crt")
            running.enter_context(tightknit("kube", "controller", *files))
            until(lambda: is_listening(7451))
        time.sleep(5)
        restart_scheduler(f"{settings}\nprofiles: [{{schedulerName: timed}}]")
        samples: list[tuple[float, int]] = []
        deadline = time.monotonic() + 600
        while not samples or samples[-1][1] < PODS:
            if time.monotonic() > deadline:
                raise TimeoutError(f"only {samples[-1][1]} pods were scheduled")
            time.sleep(1)
            samples.append((time.monotonic(), scheduled()))
    if "ignorable" in (STATE / "log/kube-scheduler.log").read_text():
        raise RuntimeError("kube-scheduler skipped the extender, so this run proves nothing")
    (start, first), *_, (end, last) = [it for it in samples if PODS * 0.1 <= it[1] <= PODS * 0.9]
    used = set(run("kubectl", "get", "pods", "-o", "jsonpath={..nodeName}").split())
    send(
        443,
        [
            ("DELETE", f"/api/v1/namespaces/default/pods/p{index}", {"gracePeriodSeconds": 0})
            for index in range(PODS)
        ],
    )
    return (last - first) / (end - start), len(used)


def main() -> None:
    names = [f"node-{index:04}" for index in range(NODES)]
    cases = {WITH: chart_settings(), WITHOUT: "percentageOfNodesToScore: 100", SAMPLING: ""}
    results: dict[str, list[tuple[float, float]]] = {case: [] for case in cases}
    send(443, [("POST", "/api/v1/nodes", node_without_kubelet(name)) for name in names])
    with tightknit("serve", f"--data-dir={STATE}/service"):
        until(lambda: is_listening(7450))
        topology = (CHART / "files/pairs.txt").read_text()
        send(7450, [("PUT", f"/v1/nodes/{name}", topology) for name in names])
        send(
            7450,
            [
                ("PUT", f"/v1/nodes/{name}/report", {"instance": "bench", "owner": "kubelet"})
                for name in names
            ],
        )
        for _ in range(int(sys.argv[1])):
            for case, settings in cases.items():
                results[case].append(measure(settings, case == WITH))
                print(case, results[case][-1], file=sys.stderr)
    baseline = statistics.median(rate for rate, _ in results[WITHOUT])
    print(
        "| kube-scheduler | Pods a second | Lowest to highest | Ratio | Nodes used |\n|---|---|---|---|---|"
    )
    for case, runs in results.items():
        rates, used = zip(*runs)
        rate = statistics.median(rates)
        print(
            f"| {case} | {rate:.0f} | {min(rates):.0f} to {max(rates):.0f} | {rate / baseline:.2f} | {max(used)} |"
        )


if __name__ == "__main__":
    main()
