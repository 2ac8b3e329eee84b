"""A stand-in for the kubelet plugin of NVIDIA's DRA driver.

It puts GPU_<index>=<UUID> into a container for each GPU that the kubelet has it prepare, by CDI.
"""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from claims import DRIVER, MINORS, uuid
from cluster import get

SOCKET = f"/var/lib/kubelet/plugins_registry/{DRIVER}-reg.sock"
CDI_FOLDER = Path("/run/cdi")
CDI_KIND = "k8s.gpu.nvidia.com/claim"


def field(number, content):
    """Encodes a length-delimited protobuf field of under 16 KiB."""
    content = content.encode() if isinstance(content, str) else content
    size = len(content)
    length = [size] if size < 128 else [size & 127 | 128, size >> 7]
    return bytes([number << 3 | 2, *length]) + content


def fields(message):
    """The contents of a message whose fields are all of that kind, in order."""
    while message:
        size, start = message[1], 2
        if size >= 128:
            size, start = size & 127 | message[2] << 7, 3
        yield message[start : start + size]
        message = message[start + size :]


def claims_in(request):
    """The namespace, UID and name of each claim."""
    return [[text.decode() for text in fields(claim)] for claim in fields(request)]


class Driver:
    def __init__(self):
        # The indices of the GPUs that were prepared for each pod, by the pod's name.
        self.prepared = {}
        # The name of the claim that each of those pods had.
        self.claim_names = {}
        # The pods that were to get a GPU which another claim still had.
        self.overlaps = []
        self.held = {}
        self.lock = threading.Lock()
        info = (
            field(1, "DRAPlugin") + field(2, DRIVER) + field(3, SOCKET) + field(4, "v1.DRAPlugin")
        )
        services = {
            "pluginregistration.Registration": {
                "GetInfo": lambda *_: info,
                "NotifyRegistrationStatus": lambda *_: b"",
            },
            "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
                "NodePrepareResources": self.prepare,
                "NodeUnprepareResources": self.unprepare,
            },
        }
        self.server = grpc.server(ThreadPoolExecutor(8))
        for service, methods in services.items():
            unary = {name: grpc.unary_unary_rpc_method_handler(it) for name, it in methods.items()}
            handler = grpc.method_handlers_generic_handler(service, unary)
            self.server.add_generic_rpc_handlers([handler])
        self.server.add_insecure_port(f"unix://{SOCKET}")
        self.server.start()

    def prepare(self, request, _context):
        reply = b""
        for namespace, uid, name in claims_in(request):
            status = get(f"-n {namespace} resourceclaim {name}")["status"]
            results = status["allocation"]["devices"]["results"]
            indices = [MINORS.index(int(it["device"].removeprefix("gpu-"))) for it in results]
            if not results[0].get("adminAccess"):
                pod = status["reservedFor"][0]["name"]
                self.claim_names[pod] = name
                self.hold(uid, pod, indices)
            devices = b""
            for index in indices:
                device = f"gpu-{MINORS[index]}"
                write_cdi_device(f"{uid}-{device}", index)
                cdi_id = f"{CDI_KIND}={uid}-{device}"
                devices += field(1, field(2, "lab") + field(3, device) + field(4, cdi_id))
            reply += field(1, field(1, uid) + field(2, devices))
        return reply

    def hold(self, uid, pod, indices):
        with self.lock:
            self.held.pop(uid, None)
            if any(set(indices) & set(other) for other in self.held.values()):
                self.overlaps.append(pod)
            self.held[uid] = indices
            self.prepared[pod] = sorted(indices)

    def unprepare(self, request, _context):
        reply = b""
        for _, uid, _ in claims_in(request):
            with self.lock:
                self.held.pop(uid, None)
            reply += field(1, field(1, uid) + field(2, b""))
        return reply


def write_cdi_device(name, index):
    device = {"name": name, "containerEdits": {"env": [f"GPU_{index}={uuid('lab', index)}"]}}
    CDI_FOLDER.mkdir(exist_ok=True)
    draft = CDI_FOLDER / f"{name}.draft"
    draft.write_text(json.dumps({"cdiVersion": "0.5.0", "kind": CDI_KIND, "devices": [device]}))
    draft.rename(CDI_FOLDER / f"{name}.json")
