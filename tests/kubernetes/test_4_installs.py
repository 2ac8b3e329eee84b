"""Installs on clusters as they are run. Each test builds on the last."""

import json

from cluster import get, kubectl, pod, until
from release import allocatable


def plugin_pods():
    return get("-n gpu pods -l app.kubernetes.io/component=device-plugin")["items"]


def test_the_node_pods_leave_while_the_operator_upgrades_the_driver(installed):
    label = "label --overwrite node lab nvidia.com/gpu.deploy.device-plugin"
    assert plugin_pods()
    kubectl(f"{label}=paused-for-driver-upgrade")
    until(lambda: not plugin_pods() and allocatable() == "0")
    kubectl(f"{label}=true")
    until(lambda: allocatable() == "8")


def try_pod(namespace, spec):
    """The API server's answer to a dry run."""
    trial = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
    return kubectl(
        f"-n {namespace} create --dry-run=server -f -", stdin=json.dumps(trial), check=False
    )


def test_only_the_charts_quota_admits_a_critical_pod(installed):
    spec = pod("critical", 0, priorityClassName="system-node-critical")["spec"]
    assert "insufficient quota to match these scopes" in try_pod("default", spec)
    assert "created" in try_pod("gpu", spec)


def test_only_the_node_pods_need_a_privileged_namespace(installed):
    kubectl("label namespace gpu pod-security.kubernetes.io/enforce=restricted")
    answers = {}
    for workload in [
        "statefulset/tightknit",
        "deployment/tightknit-controller",
        "daemonset/tightknit-device-plugin",
    ]:
        spec = get(f"-n gpu {workload}")["spec"]["template"]["spec"]
        spec["hostNetwork"] = False
        # The StatefulSet adds this volume to its pods.
        spec["volumes"].append({"name": "data", "emptyDir": {}})
        answers[workload] = try_pod("gpu", spec)
    kubectl("label --overwrite namespace gpu pod-security.kubernetes.io/enforce=privileged")
    assert "violates PodSecurity" in answers.pop("daemonset/tightknit-device-plugin")
    assert all("created" in answer for answer in answers.values()), answers
