"""throughput.py ROUNDS: times a real kube-scheduler on a backlog of GPU pods.

It runs inside the lab.
"""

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
from typing import Any, NamedTuple

import yaml
from cluster import BINARY, CHART, STATE, node_without_kubelet, pod, restart_scheduler, run, until

NODES = 1000
PODS = 3000
# The pods take these numbers of GPUs in turn.
SIZES = [1, 2, 1, 4]
CONNECTIONS = 8

API_SERVER_PORT = 443
SERVICE_PORT = 7450
EXTENDER_PORT = 7451
SCHEDULER_PORT = 10259
PODS_PATH = "/api/v1/namespaces/default/pods"

WITH_EXTENDER = "With the extender"
WITHOUT_EXTENDER = "Without it"
SAMPLING = "Without it, scoring a sample of nodes"

# Certificates are not checked, since everything here is on the lab's own loopback.
UNCHECKED = ssl._create_unverified_context()


class Call(NamedTuple):
    method: str
    path: str
    # A string is sent as it is, and anything else as JSON.
    body: Any


class Sample(NamedTuple):
    seconds: float
    scheduled_pods: int


class Result(NamedTuple):
    pods_per_second: float
    nodes_used: int


def send(port: int, calls: list[Call]) -> None:
    """Makes the calls to the API server or to the service, over several connections."""
    token = yaml.safe_load((STATE / "admin.conf").read_text())["users"][0]["user"]["token"]

    def send_in_order(share: list[Call]) -> None:
        headers = {"Content-Type": "application/json"}
        server: http.client.HTTPConnection
        if port == API_SERVER_PORT:
            server = http.client.HTTPSConnection("127.0.0.1", port, timeout=600, context=UNCHECKED)
            headers["Authorization"] = f"Bearer {token}"
        else:
            server = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
        for call in share:
            body = call.body if isinstance(call.body, str) else json.dumps(call.body)
            server.request(call.method, call.path, body, headers)
            reply = server.getresponse()
            text = reply.read()
            if reply.status >= 300:
                raise RuntimeError(f"{call.method} {call.path}: {text!r}")

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        shares = [calls[start::CONNECTIONS] for start in range(CONNECTIONS)]
        futures = [pool.submit(send_in_order, share) for share in shares]
        for future in futures:
            future.result()


@contextmanager
def running_tightknit(*words: str) -> Iterator[None]:
    with open(STATE / f"log/tightknit-{words[0]}.log", "a") as log:
        process = subprocess.Popen([BINARY, *words], stderr=log)
    try:
        yield
    finally:
        process.terminate()
        process.wait(30)


def chart_settings() -> str:
    """Returns the chart's extender settings, and writes its certificates for the controller."""
    manifests = yaml.safe_load_all(run("helm", "template", "tightknit", CHART, "-n", "gpu"))
    for manifest in manifests:
        if manifest and manifest["kind"] == "Secret":
            name = manifest["metadata"]["name"]
            for key, value in manifest["data"].items():
                (STATE / f"{name}.{key}").write_bytes(base64.b64decode(value))
    settings = (STATE / "tightknit-extender.extender.yaml").read_text()
    return settings.replace("https://tightknit-controller.gpu.svc", "https://127.0.0.1")


def is_listening(port: int) -> bool:
    return bool(run("ss", "-Hltn", f"sport = :{port}"))


def count_scheduled_pods() -> int:
    scheduler = http.client.HTTPSConnection(
        "127.0.0.1", SCHEDULER_PORT, timeout=60, context=UNCHECKED
    )
    scheduler.request("GET", "/metrics")
    reply = scheduler.getresponse()
    if reply.status != 200:
        raise RuntimeError(f"kube-scheduler refuses its metrics: {reply.read()!r}")
    counts = re.findall(
        r'attempts_total\{profile="timed",result="scheduled"\} (\d+)',
        reply.read().decode(),
    )
    return sum(map(int, counts))


def sample_until_all_scheduled(pods: int, interval: float) -> list[Sample]:
    samples: list[Sample] = []
    deadline = time.monotonic() + 600
    while not samples or samples[-1].scheduled_pods < pods:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {samples[-1].scheduled_pods} pods were scheduled")
        time.sleep(interval)
        samples.append(Sample(time.monotonic(), count_scheduled_pods()))
    return samples


def steady_rate(samples: list[Sample], pods: int) -> float:
    """The pods scheduled in a second, between a tenth and nine tenths of the backlog."""
    steady = [sample for sample in samples if pods * 0.1 <= sample.scheduled_pods <= pods * 0.9]
    first, *_, last = steady
    return (last.scheduled_pods - first.scheduled_pods) / (last.seconds - first.seconds)


def measure(settings: str, with_extender: bool) -> Result:
    # The backlog waits, since the profile `timed` does not exist until the second restart.
    restart_scheduler("")
    backlog = [
        pod(f"p{index}", SIZES[index % len(SIZES)], schedulerName="timed") for index in range(PODS)
    ]
    send(API_SERVER_PORT, [Call("POST", PODS_PATH, manifest) for manifest in backlog])
    with ExitStack() as running:
        if with_extender:
            flags = [
                f"--tls-cert={STATE}/tightknit-tls.tls.crt",
                f"--tls-key={STATE}/tightknit-tls.tls.key",
                f"--client-ca={STATE}/tightknit-extender-client.ca.crt",
            ]
            running.enter_context(running_tightknit("kube", "controller", *flags))
            until(lambda: is_listening(EXTENDER_PORT))
        time.sleep(5)
        restart_scheduler(f"{settings}\nprofiles: [{{schedulerName: timed}}]")
        samples = sample_until_all_scheduled(PODS, interval=1)
    if "ignorable" in (STATE / "log/kube-scheduler.log").read_text():
        raise RuntimeError("kube-scheduler skipped the extender, so this run proves nothing")
    rate = steady_rate(samples, PODS)
    used_nodes = set(run("kubectl", "get", "pods", "-o", "jsonpath={..nodeName}").split())

    at_once = {"gracePeriodSeconds": 0}
    deletions = [Call("DELETE", f"{PODS_PATH}/p{index}", at_once) for index in range(PODS)]
    send(API_SERVER_PORT, deletions)
    return Result(rate, len(used_nodes))


def register_nodes(names: list[str]) -> None:
    """Tells the service of the nodes, as their device plugins would."""
    topology = (CHART / "files/pairs.txt").read_text()
    send(SERVICE_PORT, [Call("PUT", f"/v1/nodes/{name}", topology) for name in names])
    report = {"instance": "bench", "owner": "kubelet"}
    send(SERVICE_PORT, [Call("PUT", f"/v1/nodes/{name}/report", report) for name in names])


def print_table(results: dict[str, list[Result]]) -> None:
    baseline = statistics.median(result.pods_per_second for result in results[WITHOUT_EXTENDER])
    print("| kube-scheduler | Pods a second | Lowest to highest | Ratio | Nodes used |")
    print("|---|---|---|---|---|")
    for case, rounds in results.items():
        rates = [result.pods_per_second for result in rounds]
        rate = statistics.median(rates)
        spread = f"{min(rates):.0f} to {max(rates):.0f}"
        nodes_used = max(result.nodes_used for result in rounds)
        print(f"| {case} | {rate:.0f} | {spread} | {rate / baseline:.2f} | {nodes_used} |")


def main() -> None:
    names = [f"node-{index:04}" for index in range(NODES)]
    cases = {
        WITH_EXTENDER: chart_settings(),
        WITHOUT_EXTENDER: "percentageOfNodesToScore: 100",
        SAMPLING: "",
    }
    results: dict[str, list[Result]] = {case: [] for case in cases}
    nodes = [node_without_kubelet(name) for name in names]
    send(API_SERVER_PORT, [Call("POST", "/api/v1/nodes", node) for node in nodes])
    with running_tightknit("serve", f"--data-dir={STATE}/service"):
        until(lambda: is_listening(SERVICE_PORT))
        register_nodes(names)
        for _ in range(int(sys.argv[1])):
            for case, settings in cases.items():
                result = measure(settings, with_extender=case == WITH_EXTENDER)
                results[case].append(result)
                print(case, result, file=sys.stderr)
    print_table(results)


if __name__ == "__main__":
    main()
