"""Ordinary pods: the device plugin and the extender."""

import json
import ssl
import subprocess
import urllib.request

import pytest
from cluster import STATE, create, get, kubectl, pod, restart_scheduler, run, until
from release import allocatable, described, gpus_inside, in_plugin, node_of, secret


def await_node(name):
    """This pod can go nowhere until the controller knows the node."""
    selector = {"kubernetes.io/hostname": name}
    create(pod("probe", 1, None, {"tightknit/require": "nvlink"}, nodeSelector=selector))
    node_of("probe")


def test_helm_test_passes(service):
    assert "Succeeded" in run("helm", "test", "tightknit", "-n", "gpu")
    assert "lab" in kubectl("-n gpu exec deployment/tightknit-controller -- tightknit nodes")


def test_rest_answers_through_a_port_forward(service):
    (STATE / "served.crt").write_text(secret("tls", "ca.crt"))
    command = "kubectl -n gpu port-forward service/tightknit 8450:7450"
    header = f"Authorization: Bearer {secret('token-admin', 'token')}"
    curl = [
        "curl",
        "--cacert",
        STATE / "served.crt",
        "-H",
        header,
        "https://127.0.0.1:8450/v1/nodes",
    ]
    with subprocess.Popen(command.split()) as forward:
        try:
            until(lambda: '"name":"lab"' in run(*curl, check=False))
        finally:
            forward.kill()


def test_small_pods_leave_a_socket_whole(service):
    given = {}
    for name, gpus in [("one", 1), ("two", 2), ("three", 1), ("four", 4)]:
        create(pod(name, gpus))
        given[f"default/{name}"] = gpus_inside(name)
    assert list(given.values()) == [[0], [2, 3], [1], [4, 5, 6, 7]]
    until(lambda: service.tenants() == given)
    cost = next(it["cost"] for it in service.node()["tenants"] if it["name"] == "default/two")
    described("two", "simulated GPUs 2,3 of lab; 1.0 × ideal")
    until(
        lambda: get("pod two")["metadata"].get("annotations", {}).get("tightknit/cost") == str(cost)
    )


@pytest.mark.parametrize("cached", ["false", "true"])
def test_a_pod_goes_to_the_cheapest_node_or_is_told_why_not(service, cached):
    extender = secret("extender", "extender.yaml")
    restart_scheduler(extender.replace("nodeCacheCapable: true", f"nodeCacheCapable: {cached}"))
    nodes = {"a-slow": "SYS", "m-fast": "NV12", "z-middling": "NV6"}
    for name, link in nodes.items():
        service.add_node(name, link)
    await_node("z-middling")
    burst = [f"burst-{index}" for index in range(4)]
    create(*(pod(name, 4) for name in burst))
    assert sorted(map(node_of, burst)) == ["lab", "m-fast", "m-fast", "z-middling"]
    create(pod("linked", 4, None, {"tightknit/require": "nvlink"}))
    described(
        "linked",
        "Tightknit: even on the empty node, no 4 of the 8 free GPUs are connected over NVLink",
    )
    create(pod("typo", 1, None, {"tightknit/require": "nvlnk"}))
    described("typo", 'tightknit/require "nvlnk": give nvlink')
    kubectl("delete pod --force", next(name for name in burst if node_of(name) == "m-fast"))
    assert node_of("linked") == "m-fast"
    for name in nodes:
        service.remove_node(name)


def test_a_pods_wish_chooses_only_among_the_cheapest_nodes(service):
    nodes = {"a-fast": "NV12", "b-fast": "NV12", "c-slow": "NV6"}
    for name, link in nodes.items():
        service.add_node(name, link)
    await_node("c-slow")
    rule = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["b-fast", "c-slow"]}
    wishes = [{"weight": 100, "preference": {"matchExpressions": [rule]}}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wishes}}
    for name, expected in [("first", "b-fast"), ("second", "a-fast")]:
        create(pod(name, 6, affinity=affinity))
        assert node_of(name) == expected
    for name in nodes:
        service.remove_node(name)


def test_a_failed_gpu_is_not_allocatable_until_it_recovers(service):
    in_plugin('echo "{faulty: [1]}" > /simulated/state.yaml')
    until(lambda: allocatable() == "7")
    assert [fault["gpu"] for fault in service.node()["faults"]] == [1]
    create(pod("pair", 2))
    assert gpus_inside("pair") == [2, 3]
    in_plugin("rm /simulated/state.yaml")
    until(lambda: allocatable() == "8")


def test_a_refused_pod_is_tried_again_when_the_ledger_changes(service):
    assert service.call("PATCH", "nodes/lab", {"state": "cordoned"})[0] == 200
    create(pod("patient", 1))
    described("patient", "Tightknit: the node is cordoned")
    service.call("PATCH", "nodes/lab", {"state": "open"})
    assert node_of("patient") == "lab"


def test_the_extender_wants_a_certificate(service):
    binding = json.dumps({"PodName": "p", "PodNamespace": "default", "PodUID": "u", "Node": "lab"})
    with pytest.raises((ssl.SSLError, OSError), match="CERTIFICATE_REQUIRED|reset|EOF|pipe"):
        url = "https://tightknit-controller.gpu.svc:7451/bind"
        urllib.request.urlopen(url, binding.encode(), timeout=30, context=service.tls)


def test_a_nodes_token_speaks_for_that_node_alone(service):
    own = in_plugin("cat /access/token")
    assert service.call("GET", "nodes/lab", token=own)[0] == 200
    assert service.call("PUT", "nodes/other/report", {"instance": "x"}, token=own)[0] == 403
    assert service.call("POST", "allocations", {"gpus": 1}, token=own)[0] == 403
    for flags in [
        "tightknit-node",
        "tightknit-node --audience tightknit",
        "default --audience tightknit",
    ]:
        stranger = kubectl(f"-n gpu create token {flags}").strip()
        assert service.call("GET", "nodes/lab", token=stranger)[0] == 401
