"""MIG instances and time slices, under the names of NVIDIA's plugin."""

import json

from cluster import GPU, STATE, create, get, kubectl, pod, until
from release import described, gpus_inside, helm, in_plugin

SMALL = "nvidia.com/mig-1g.10gb"
LARGE = "nvidia.com/mig-3g.40gb"
NODE = """
gpus:
- {uuid: GPU-a}
- {uuid: GPU-b}
- mig_instances:
  - {profile: 3g.40gb, uuid: MIG-large, memory_mib: 40448}
  - {profile: 1g.10gb, uuid: MIG-faulty, memory_mib: 9984}
  - {profile: 1g.10gb, uuid: MIG-small, memory_mib: 9984}
links: [[X, NV4, SYS], [NV4, X, SYS], [SYS, SYS, X]]
"""


def offered():
    allocatable = get("node lab")["status"]["allocatable"]
    return [allocatable.get(name) for name in (GPU, SMALL, LARGE)]


def test_pods_get_instances_and_replicas_and_no_queue_counts_them(service):
    slicing = {"resources": [{"name": GPU, "replicas": 2}], "failRequestsGreaterThanOne": True}
    values = {"migStrategy": "mixed", "sharing": {"timeSlicing": slicing}}
    (STATE / "sharing.json").write_text(json.dumps(values | {"simulated": {"topology": NODE}}))
    helm(f"upgrade --values={STATE}/sharing.json")
    until(lambda: offered() == ["4", "2", "1"])
    in_plugin('echo "{faulty_instances: [MIG-faulty]}" > /simulated/state.yaml')
    until(lambda: offered() == ["4", "1", "1"])

    create(pod("greedy", 2))
    described("greedy", "is time-sliced, so a container may ask for 1")
    on_instance = pod("instance", 0)
    on_instance["spec"]["containers"][0]["resources"]["limits"] = {SMALL: 1}
    create(on_instance, *(pod(name, 1) for name in ["first", "second"]))
    assert gpus_inside("instance") == [2]
    assert gpus_inside("first") == gpus_inside("second")
    assert "MIG-small" in kubectl("-n gpu logs daemonset/tightknit-device-plugin")

    audit = json.loads(in_plugin("tightknit audit --format json"))
    assert (audit["items"], audit["warnings"]) == ([], [])
    until(lambda: service.node()["gpu_count"] == 3)
    node = service.node()
    assert not (node["free"] or node.get("tenants") or node.get("mig_instances"))
    create(pod("queued", 1, None, {"tightknit/queue": "small"}))
    described("queued", "time-sliced")

    kubectl("delete pods --all --force")
    helm("upgrade --reset-values")
    until(lambda: offered() == ["8", "0", "0"])
