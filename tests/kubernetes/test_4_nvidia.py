"""Pods get their GPUs from NVIDIA's real container toolkit. Each test builds on the last.

The lab's default runtime is runc. Where NVIDIA's would be the default, pods name its RuntimeClass.
"""

import json

import nvidia
import pytest
from cluster import create, define_kinds, get, kubectl, node_without_kubelet, pod, until
from release import allocatable, check, gpus_inside, helm, helm_test, running
from rival import rival_plugin

NOT_SIMULATED = "simulated.enabled=false"
# The node has no channel 5.
UNDER_THE_OPERATOR = f"{NOT_SIMULATED},node.toolkitDir={nvidia.TOOLKIT},node.imexChannels={{0,5}}"
WITH_RUNTIME = "node.runtimeClassName=nvidia"


@pytest.fixture(scope="module", autouse=True)
def toolkit(installed):
    nvidia.install()
    kubectl("label node lab nvidia.com/gpu.present=true")
    header = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
    create(header | {"metadata": {"name": "nvidia"}, "handler": "nvidia"})
    define_kinds("nvidia.com/v1", "Cluster", ClusterPolicy="clusterpolicies")


def set_policy(cdi):
    spec = {
        "cdi": {"enabled": cdi},
        "devicePlugin": {"enabled": False},
        "toolkit": {"installDir": str(nvidia.TOOLKIT.parent)},
    }
    header = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy"}
    policy = header | {"metadata": {"name": "cluster-policy"}, "spec": spec}
    kubectl("apply -f -", stdin=json.dumps(policy))


def upgrade(*values):
    helm("upgrade", *values)
    kubectl("-n gpu rollout status --timeout=120s daemonset/tightknit-device-plugin")
    log = "-n gpu logs daemonset/tightknit-device-plugin -c device-plugin"
    until(lambda: "registered with the kubelet" in kubectl(log, check=False))


def devices_of_a_pod(name, **spec):
    """Starts a pod. Returns the device nodes that it should have, and those that it has."""
    create(pod(name, 2, nodeName="lab", **spec))
    # The fake's minor numbers run against the indices.
    charged = {f"/dev/nvidia{7 - gpu}" for gpu in gpus_inside(name)}
    seen = kubectl(f"exec {name} -- find /dev -name nvidia[0-9] -o -name channel*").split()
    kubectl(f"delete pod {name}")
    return charged, set(seen)


def test_the_operators_old_default_passes_gpus_by_variable_and_device_node():
    nvidia.as_the_operator_without_cdi()
    set_policy(cdi=False)
    upgrade(UNDER_THE_OPERATOR, WITH_RUNTIME, "node.deviceNodes=true")
    for name, spec in [("old", {"runtimeClassName": "nvidia"}), ("only-device-nodes", {})]:
        charged, seen = devices_of_a_pod(name, **spec)
        assert seen == charged | {f"{nvidia.CHANNELS}/channel0"}
    # Under runc nothing acts on the variable, so a pod has no driver, and the test must say so.
    assert "tightknit-test-gpu failed" in helm_test()
    assert "cannot see it" in kubectl("-n gpu logs tightknit-test-gpu")
    kubectl("-n gpu delete pod tightknit-test-gpu")


def test_the_operators_new_default_works_with_the_values_that_the_check_names():
    nvidia.as_the_operator_with_cdi()
    set_policy(cdi=True)
    helm("upgrade", UNDER_THE_OPERATOR, wait=False)
    until(lambda: "libnvidia-ml" in str(check().get("not-ready")))
    upgrade(UNDER_THE_OPERATOR, *check()["runtime-class"]["set"])
    until(lambda: not check())
    charged, seen = devices_of_a_pod("new")
    assert seen == charged | {f"{nvidia.CHANNELS}/channel0"}
    assert helm_test().count("Succeeded") == 2


def test_bottlerockets_settings_work_with_the_values_that_the_check_names():
    kubectl("delete crd clusterpolicies.nvidia.com")
    nvidia.as_bottlerocket()
    helm("upgrade", NOT_SIMULATED, WITH_RUNTIME, wait=False)
    until(lambda: "libnvidia-ml" in str(check().get("not-ready")))

    # The kubelet reports the system that it runs on, so another node has to show this one.
    node = node_without_kubelet("rocket")
    node["metadata"]["labels"]["tightknit/role"] = "device-plugin"
    node["status"]["nodeInfo"] = {"osImage": "Bottlerocket OS 1.42.0 (aws-k8s-1.33-nvidia)"}
    kubectl("create --validate=false -f -", stdin=json.dumps(node))
    fix = check()["bottlerocket"]["set"]
    kubectl("delete node rocket")
    kubectl("-n gpu delete pods --force --field-selector spec.nodeName=rocket")

    upgrade(NOT_SIMULATED, WITH_RUNTIME, *fix)
    charged, seen = devices_of_a_pod("bottled", runtimeClassName="nvidia")
    assert seen == charged


def test_the_audit_rates_the_device_ids_of_gkes_plugin():
    kubectl("label node lab nvidia.com/gpu.present- cloud.google.com/gke-accelerator=nvidia-l4")
    assert check("--set=mode=audit")["gke"]["set"] == ["node.driverDir=/home/kubernetes/bin/nvidia"]
    helm("upgrade", NOT_SIMULATED, f"mode=audit,node.driverDir={nvidia.LIBRARIES.parent}")
    until(lambda: not get("-n gpu pods -l app.kubernetes.io/component=device-plugin")["items"])
    with rival_plugin([b"nvidia7", b"nvidia2"]):
        until(lambda: allocatable() == "2")
        create(pod("on-gke", 2))
        running("on-gke")
        audit = "-n gpu exec daemonset/tightknit-audit -- tightknit audit --format json"
        (found,) = json.loads(kubectl(audit))["items"]
        assert (found["pod"], found["gpus"]) == ("default/on-gke", [0, 5])
