"""Installs on clusters as they are run. Each test builds on the last."""

from cluster import get, kubectl, until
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
