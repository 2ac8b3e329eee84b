"""dra.py ROUNDS: times a real kube-scheduler on a backlog of pods with claims.

It runs inside the lab.
"""

import json
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack
from typing import NamedTuple

import claims
from cluster import STATE, create, get, kubectl, node_without_kubelet, restart_scheduler, until
from throughput import (
    API_SERVER_PORT,
    PODS_PATH,
    SERVICE_PORT,
    SIZES,
    Call,
    is_listening,
    running_tightknit,
    sample_until_all_scheduled,
    send,
    steady_rate,
)

NODES = 250
PODS = 750
API_PATH = "/apis/resource.k8s.io/v1"

WITH_US = "Tightknit, then kube-scheduler"
ALONE = "kube-scheduler alone"


class Result(NamedTuple):
    pods_per_second: float
    # Of the pods with two GPUs, the part that got an NVLink pair.
    linked_pairs: float


def create_backlog(is_gated: bool) -> None:
    """Creates the pods, as the webhook would leave them, and waits until each has its claim."""
    gates = [{"name": "tightknit/claims"}] if is_gated else []
    calls = []
    for index in range(PODS):
        template = f"gpus-{SIZES[index % len(SIZES)]}"
        pod = claims.claiming_pod(
            f"p{index}", template, schedulerName="timed", schedulingGates=gates
        )
        calls.append(Call("POST", PODS_PATH, pod))
    send(API_SERVER_PORT, calls)
    named = "get pods -o jsonpath={.items[*].status.resourceClaimStatuses[*].name}"
    until(lambda: len(kubectl(named).split()) == PODS, 600, pause=3)


def linked_pairs(must_be_pinned: bool) -> float:
    """Also checks that every pod has its GPUs, and that no GPU was given twice."""
    allocated = [it for it in get("resourceclaims")["items"] if it["status"].get("allocation")]
    if len(allocated) != PODS:
        raise RuntimeError(f"{len(allocated)} claims are allocated, for {PODS} pods")
    taken = defaultdict(list)
    links = []
    for claim in allocated:
        if must_be_pinned and not claim["metadata"]["name"].startswith("tightknit-"):
            raise RuntimeError("a pod got first fit, so this run proves nothing")
        results = claim["status"]["allocation"]["devices"]["results"]
        gpus = [claims.MINORS.index(int(it["device"].removeprefix("gpu-"))) for it in results]
        taken[results[0]["pool"]].extend(gpus)
        if len(gpus) == 2:
            links.append(claims.LINKS[gpus[0]][gpus[1]])
    if any(len(set(gpus)) < len(gpus) for gpus in taken.values()):
        raise RuntimeError("a GPU was given twice")
    return links.count("NV4") / len(links)


def measure(with_us: bool) -> Result:
    # The backlog waits, since the profile `timed` does not exist until the second restart.
    restart_scheduler("")
    create_backlog(is_gated=with_us)
    restart_scheduler("profiles: [{schedulerName: timed}]")
    with ExitStack() as running:
        # The controller starts last, so that none of its work on the pods is done beforehand.
        if with_us:
            running.enter_context(running_tightknit("kube", "controller", "--dra"))
        samples = sample_until_all_scheduled(PODS, interval=0.5)
    result = Result(steady_rate(samples, PODS), linked_pairs(must_be_pinned=with_us))

    at_once = {"gracePeriodSeconds": 0}
    send(API_SERVER_PORT, [Call("DELETE", f"{PODS_PATH}/p{it}", at_once) for it in range(PODS)])
    until(lambda: not kubectl("get resourceclaims -o name"), 600, pause=3)
    return result


def add_nodes() -> None:
    """Gives Kubernetes the nodes and their slices, and the service what our node pods report."""
    names = [f"node-{index:04}" for index in range(NODES)]
    send(API_SERVER_PORT, [Call("POST", "/api/v1/nodes", node_without_kubelet(it)) for it in names])
    slices = [Call("POST", f"{API_PATH}/resourceslices", claims.gpu_slice(it)) for it in names]
    send(API_SERVER_PORT, slices)
    send(SERVICE_PORT, [Call("PUT", f"/v1/nodes/{it}", claims.topology(it)) for it in names])
    report = json.dumps({"instance": "bench", "owner": "kubelet"})
    send(SERVICE_PORT, [Call("PUT", f"/v1/nodes/{it}/report", report) for it in names])


def print_table(results: dict[str, list[Result]]) -> None:
    baseline = statistics.median(result.pods_per_second for result in results[ALONE])
    print("| Claims go to | Pods a second | Lowest to highest | Ratio | Pairs on NVLink |")
    print("|---|---|---|---|---|")
    for case, rounds in results.items():
        rates = [result.pods_per_second for result in rounds]
        rate = statistics.median(rates)
        spread = f"{min(rates):.0f} to {max(rates):.0f}"
        linked = min(result.linked_pairs for result in rounds)
        print(f"| {case} | {rate:.0f} | {spread} | {rate / baseline:.2f} | {linked:.0%} |")


def main() -> None:
    templates = [claims.template(f"gpus-{size}", claims.claim_spec(size)) for size in set(SIZES)]
    create(*claims.device_classes(), *templates)
    results: dict[str, list[Result]] = {WITH_US: [], ALONE: []}
    with running_tightknit("serve", f"--data-dir={STATE}/service"):
        until(lambda: is_listening(SERVICE_PORT))
        add_nodes()
        for _ in range(int(sys.argv[1])):
            for case, rounds in results.items():
                rounds.append(measure(with_us=case == WITH_US))
                print(case, rounds[-1], file=sys.stderr)
    print_table(results)


if __name__ == "__main__":
    main()
