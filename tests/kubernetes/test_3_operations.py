"""Outages, upgrades, a node's change of role, the uninstall, and the audit. Each builds on the last."""

import json
import urllib.request

from cluster import BINARY, CHART, create, get, kubectl, lab, pod, restart_scheduler, run, until
from release import (
    Service,
    allocatable,
    described,
    gpus_inside,
    helm,
    in_plugin,
    node_of,
    pods,
    running,
    secret,
)
from rival import rival_plugin
from test_2_gangs import gang, is_gated, with_gpus_in_a_sidecar


def replace_pods(component, kind, name):
    kubectl(f"-n gpu delete pods -l app.kubernetes.io/component={component}")
    kubectl(f"-n gpu rollout status --timeout=120s {kind}/{name}")


def lives():
    return {
        name: (it["metadata"]["uid"], it["status"].get("containerStatuses", [{}])[0].get("state"))
        for name, it in pods().items()
    }


def test_restarts_and_an_upgrade_disturb_no_pod(service):
    create(pod("plain", 1), *gang("steady", 2, 1))
    given = {f"default/{name}": gpus_inside(name) for name in ["plain", "steady-0", "steady-1"]}
    before, token = lives(), secret("token-admin", "token")
    (allocation,) = service.allocations()

    def check(name):
        """A pod that comes after the restart shows that the ledger is fresh, and not merely unchanged."""
        create(pod(name, 1))
        given[f"default/{name}"] = gpus_inside(name)
        until(lambda: service.tenants() == given)
        assert before.items() <= lives().items()
        assert [it["id"] for it in service.allocations()] == [allocation["id"]]

    lab("restart", "kubelet")
    until(
        lambda: (
            kubectl("-n gpu logs daemonset/tightknit-device-plugin", check=False).count(
                "registered with the kubelet"
            )
            > 1
        )
    )
    check("after-kubelet")
    replace_pods("device-plugin", "daemonset", "tightknit-device-plugin")
    until(
        lambda: (
            "registered with the kubelet"
            in kubectl("-n gpu logs daemonset/tightknit-device-plugin", check=False)
        )
    )
    check("after-plugin")

    kubectl("-n gpu scale --replicas=0 statefulset/tightknit deployment/tightknit-controller")
    kubectl(
        "-n gpu wait --for=delete --timeout=120s pods -l",
        "app.kubernetes.io/component in (service,controller)",
    )
    create(pod("in-outage", 2))
    given["default/in-outage"] = gpus_inside("in-outage")
    assert given["default/in-outage"] in ([4, 5], [6, 7])
    kubectl("-n gpu scale --replicas=1 statefulset/tightknit deployment/tightknit-controller")

    restart_scheduler("")
    helm(
        "upgrade --install",
        "scheduler.enabled=true",
        "service.users.vision.role=user",
        "service.users.vision.queues={small}",
    )
    assert secret("token-admin", "token") == token
    check("after-upgrade")
    assert get("pod after-upgrade")["spec"]["schedulerName"] == "tightknit"
    aside = json.dumps(with_gpus_in_a_sidecar(pod("aside", 1)))
    admitted = json.loads(kubectl("create --dry-run=server -o json -f -", stdin=aside))
    assert admitted["spec"]["schedulerName"] == "tightknit"
    assert sorted(gpu for gpus in given.values() for gpu in gpus) == list(range(8))
    kubectl("delete pod after-upgrade")
    create(pod("typo", 1, None, {"tightknit/require": "nvlnk"}))
    described("typo", "Tightknit: tightknit/require")
    in_another_queue = {"gpus": 1, "queue": "default"}
    user_token = secret("token-vision", "token")
    assert service.call("POST", "allocations", in_another_queue, token=user_token)[0] == 403


def test_rest_grants_land_only_on_a_node_in_agent_mode(service):
    status, refusal = service.call("POST", "allocations", {"gpus": 2})
    assert status in (409, 422) and "kubelet" in refusal["detail"]
    kubectl("label node lab tightknit/role=agent")
    until(lambda: service.node()["owner"] == "service" and allocatable() == "0")
    status, grant = service.call("POST", "allocations", {"gpus": 2})
    assert (status, grant["containers"][0]["node"]) == (201, "lab")
    service.call("DELETE", f"allocations/{grant['id']}")


def test_an_uninstall_leaves_no_pod_gated(installed):
    create(gang("half", 2, 1, schedulerName="default-scheduler")[0])
    create(pod("queued", 1, None, {"tightknit/queue": "nowhere"}))
    assert all(map(is_gated, pods().values()))
    run("helm", "uninstall", "tightknit", "-n", "gpu", "--wait")
    assert not any(map(is_gated, pods().values()))
    kubectl("delete pod half-0 queued")
    assert ":tightknit" not in kubectl("get clusterroles,clusterrolebindings -o name").replace(
        "/", " "
    )
    kubectl("label node lab tightknit/role-")


def test_the_audit_reports_a_poor_set_of_another_plugin(installed):
    with rival_plugin():
        until(lambda: allocatable() == "2")
        create(pod("unlucky", 2))
        running("unlucky")
        helm("install", "mode=audit")
        audit = "-n gpu exec daemonset/tightknit-audit -- tightknit audit"
        (found,) = json.loads(kubectl(f"{audit} --format json"))["items"]
        assert (found["pod"], found["gpus"]) == ("default/unlucky", [0, 4])
        assert found["cost"] > found["best_cost"] == found["ideal_cost"] > 0
        assert "Costlier than the ideal: 1 of 1 container with simulated GPUs" in kubectl(audit)
        metrics = (
            urllib.request.urlopen("http://127.0.0.1:7453/metrics", timeout=30).read().decode()
        )
        labels = 'gpu_namespace="default",gpu_pod="unlucky",gpu_container="main",simulated="true"'
        assert f"tightknit_audit_cost{{{labels}}} {found['cost']}\n" in metrics

        refusal = run(
            BINARY, "kube", "device-plugin", "--topology", CHART / "files/pairs.txt", check=False
        )
        assert "another device plugin already serves nvidia.com/gpu" in refusal
        assert allocatable() == "2"
    kubectl("delete pod unlucky")


def test_from_the_audit_to_scheduling_with_the_state_in_etcd(installed):
    helm(
        "upgrade",
        "service.etcd.url=etcd://127.0.0.1:2379/tightknit",
        "service.etcd.compactSeconds=0",
        "node.cdi=example.com/gpu",
    )
    service = Service()
    until(lambda: service.node().get("agent") == "reporting")
    assert "/tightknit" in run("etcdctl", "get", "--prefix", "--keys-only", "/tightknit")
    devices = [
        {"name": str(gpu), "containerEdits": {"env": [f"CDI_GPU_{gpu}=yes"]}} for gpu in range(8)
    ]
    run("mkdir", "-p", "/run/cdi")
    with open("/run/cdi/gpus.json", "w") as specification:
        json.dump(
            {"cdiVersion": "0.5.0", "kind": "example.com/gpu", "devices": devices}, specification
        )
    create(*gang("last", 1, 2))
    assert (node_of("last-0"), gpus_inside("last-0")) == ("lab", [0, 1])
    assert kubectl("exec last-0 -- sh -c", "env | grep ^CDI_ | sort").split() == [
        "CDI_GPU_0=yes",
        "CDI_GPU_1=yes",
    ]
    until(lambda: "default/last-0" in in_plugin("tightknit audit"))
