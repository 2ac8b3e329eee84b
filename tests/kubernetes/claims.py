"""The objects of NVIDIA's DRA driver, and pods that claim its GPUs. The benchmark uses them too.

The GPUs are simulated. They have the links of the chart's pairs.txt.
"""

import json
from typing import Any

from cluster import CHART, pod

DRIVER = "gpu.nvidia.com"
ATTRIBUTES = f"device.attributes['{DRIVER}']"
CHANNEL_DRIVER = "compute-domain.nvidia.com"
CHANNEL_CLASS = "compute-domain-default-channel.nvidia.com"
# The minor number of each GPU. The driver names devices by it, and it need not follow the links.
MINORS = [0, 2, 4, 6, 1, 3, 5, 7]
ROWS = (CHART / "files/pairs.txt").read_text().splitlines()[1:]
LINKS = [row.split()[1:9] for row in ROWS]

Manifest = dict[str, Any]


def uuid(node: str, index: int) -> str:
    return f"GPU-{node}-{index}"


def topology(node: str) -> str:
    gpus = [{"uuid": uuid(node, index), "minor": minor} for index, minor in enumerate(MINORS)]
    return json.dumps({"simulated": True, "gpus": gpus, "links": LINKS})


def manifest(kind: str, name: str, spec: object) -> Manifest:
    metadata = {"name": name}
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec}


def selectors(*expressions: str) -> list[object]:
    return [{"cel": {"expression": expression}} for expression in expressions]


def device_classes() -> list[Manifest]:
    expressions = {
        DRIVER: f"device.driver == '{DRIVER}' && {ATTRIBUTES}.type == 'gpu'",
        CHANNEL_CLASS: f"device.driver == '{CHANNEL_DRIVER}'",
    }
    return [
        manifest("DeviceClass", name, {"selectors": selectors(expression)})
        for name, expression in expressions.items()
    ]


def resource_slice(node: str, driver: str, devices: list[Manifest]) -> Manifest:
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": devices}
    return manifest("ResourceSlice", f"{node}-{driver}", spec)


def gpu_slice(node: str) -> Manifest:
    devices = []
    for minor in sorted(MINORS):
        index = MINORS.index(minor)
        attributes = {
            "type": {"string": "gpu"},
            "uuid": {"string": uuid(node, index)},
            "productName": {"string": "Simulated GPU"},
            "cudaComputeCapability": {"version": "9.0.0"},
            "resource.kubernetes.io/numaNode": {"int": index // 4},
        }
        capacity = {"memory": {"value": "80Gi"}}
        devices.append({"name": f"gpu-{minor}", "attributes": attributes, "capacity": capacity})
    return resource_slice(node, DRIVER, devices)


def claim_spec(count: int | None, *expressions: str, **fields: object) -> Manifest:
    exactly = {"deviceClassName": DRIVER, "count": count, "selectors": selectors(*expressions)}
    return {"devices": {"requests": [{"name": "gpus", "exactly": exactly | fields}]}}


def template(name: str, spec: Manifest) -> Manifest:
    return manifest("ResourceClaimTemplate", name, {"spec": spec})


def claiming_pod(name: str, *templates: str, **more: Any) -> Manifest:
    entries = [{"name": it, "resourceClaimTemplateName": it} for it in templates]
    made = pod(name, 0, resourceClaims=entries, **more)
    made["spec"]["containers"][0]["resources"] = {"claims": [{"name": it} for it in templates]}
    return made


def rival(name: str, spec: Manifest, **more: Any) -> list[Manifest]:
    """A pod with a claim of its own name. That is no template's, so kube-scheduler has it alone."""
    made = claiming_pod(name, name, **more)
    made["spec"]["resourceClaims"] = [{"name": name, "resourceClaimName": name}]
    return [made, manifest("ResourceClaim", name, spec)]
