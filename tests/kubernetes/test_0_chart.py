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
