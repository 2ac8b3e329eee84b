"""What the chart renders. These tests install nothing."""

from cluster import CHART, run


def rendered(*arguments):
    return run("helm", "template", CHART, "--kube-version=1.34.0", *arguments, check=False)


def test_imex_channels_reach_the_device_plugin_only_when_set():
    by_default = rendered()
    assert "- device-plugin\n" in by_default
    assert "- --imex-channels" not in by_default
    assert "- --imex-channels=0,7\n" in rendered("--set=node.imexChannels={0,7}")
    assert "minimum" in rendered("--set=node.imexChannels={-1}")


def test_dra_replaces_the_device_plugin_and_needs_its_api():
    with_dra = rendered("--set=mode=dra,scheduler.enabled=true")
    assert "- dra-node\n" in with_dra
    assert "- device-plugin\n" not in with_dra
    assert "scheduler.tightknit.internal" not in with_dra
    assert "resource.k8s.io" not in rendered()
    assert "needs Kubernetes 1.34" in rendered("--set=mode=dra", "--kube-version=1.33.0")


def test_the_service_and_the_controller_get_the_same_domain_labels():
    for values, flag in [
        ([], "default"),
        (["--set=domainLabels={rack=example.com/tor,default}"], "rack=example.com/tor,default"),
        (["--set-json=domainLabels=[]"], "none"),
        (["--set=domainLabels=null"], "default"),
    ]:
        assert rendered(*values).count(f"- --domain-labels={flag}\n") == 2
    assert "pattern" in rendered("--set=domainLabels={example.com/tor}")


def test_nvidias_values_for_sharing_become_flags_and_only_mig_adds_a_capability():
    slicing = '{"resources": [{"name": "nvidia.com/gpu", "replicas": 4}], "renameByDefault": true}'
    sliced = rendered(f"--set-json=sharing.timeSlicing={slicing}")
    assert "- --time-slicing=nvidia.com/gpu=4\n" in sliced
    assert "- --rename-shared\n" in sliced
    assert "SYS_ADMIN" not in sliced
    with_mig = rendered("--set=migStrategy=single")
    for part in ["- --mig-strategy=single\n", "add: [SYS_ADMIN]", "NVIDIA_MIG_MONITOR_DEVICES"]:
        assert with_mig.count(part) == 1
    assert "- device-plugin\n" in rendered("--set=migStrategy=null,sharing=null")
