"""The chart as installed in the lab, and what tests ask of it."""

import base64
import json
import re
import shutil
import ssl
import urllib.error
import urllib.request
from pathlib import Path

from cluster import (
    BINARY,
    CHART,
    STATE,
    create,
    get,
    kubectl,
    lab,
    node_without_kubelet,
    run,
    until,
)

HOST = "tightknit.gpu.svc"
IMAGE = "localhost/tightknit:lab"
VALUES = [
    "image.repository=localhost/tightknit,image.tag=lab,image.pullPolicy=Never",
    "simulated.enabled=true,hostNetwork=true,networkPolicy.enabled=true",
    "controller.bindSeconds=15,scheduler.image=localhost/kube-scheduler:lab",
]
QUEUES = """
grace_seconds: 1
queues:
- {name: default}
- {name: urgent, guaranteed: 100%}
- {name: small, maximum: 2}
- {name: roomy, maximum: 16}
"""


def import_image(name, program):
    """As the Dockerfile lays it out: the program, the C library and a shell."""
    root = STATE / "image"
    shutil.copytree(STATE / "busybox", root, symlinks=True)
    # For a Go program ldd leaves out the loader, which ours names.
    libraries = re.findall(r"(/\S+) \(0x", run("ldd", program, BINARY))
    places = {
        library: library if library.startswith("/lib") else f"/lib/{Path(library).name}"
        for library in libraries
    }
    for source, place in (places | {program: f"/usr/local/bin/{name}"}).items():
        (root / place[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / place[1:])
    lab("image", f"localhost/{name}:lab", root, name)
    shutil.rmtree(root)


def helm(verb, *values, chart=CHART, wait=True):
    (STATE / "queues.yaml").write_text(QUEUES)
    settings = [f"--set={value}" for value in [*VALUES, *values]]
    settings.append(f"--set-file=service.queues={STATE}/queues.yaml")
    return run(
        "helm",
        *verb.split(),
        "tightknit",
        chart,
        "-n",
        "gpu",
        "--create-namespace",
        "--wait" if wait else "--wait=hookOnly",
        "--timeout=150s",
        *settings,
    )


def helm_test():
    return run("helm", "test", "tightknit", "-n", "gpu", "--timeout=120s", check=False)


def check(*flags, env=None):
    """The problems that `kube check` finds, by name."""
    printed = run(BINARY, "kube", "check", "--format=json", *flags, check=False, env=env)
    report, _ = json.JSONDecoder().raw_decode(printed)
    return {problem["name"]: problem for problem in report["problems"]}


def secret(name, key):
    return base64.b64decode(get(f"-n gpu secret tightknit-{name}")["data"][key]).decode()


class Service:
    def __init__(self, host=HOST):
        self.host = host
        self.token = secret("token-admin", "token")
        self.tls = ssl.create_default_context(cadata=secret("tls", "ca.crt"))

    def call(self, method, path, body=None, token=None):
        data = body.encode() if isinstance(body, str) else body and json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {token or self.token}"}
        request = urllib.request.Request(
            f"https://{self.host}:7450/v1/{path}", data, headers, method=method
        )
        try:
            reply = urllib.request.urlopen(request, timeout=30, context=self.tls)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        return reply.status, json.loads(reply.read() or "null")

    def node(self, name="lab"):
        return self.call("GET", f"nodes/{name}")[1]

    def tenants(self):
        return {tenant["name"]: tenant["gpus"] for tenant in self.node().get("tenants", [])}

    def allocations(self):
        return self.call("GET", "allocations")[1]["items"]

    def add_node(self, name, link):
        """A node with no kubelet, whose eight GPUs have this link between any two."""
        links = [["X" if a == b else link for a in range(8)] for b in range(8)]
        create(node_without_kubelet(name))
        assert self.call("PUT", f"nodes/{name}", {"links": links, "simulated": True})[0] in (
            200,
            201,
        )
        report = {"instance": "test", "owner": "kubelet"}
        assert self.call("PUT", f"nodes/{name}/report", report)[0] < 300

    def remove_node(self, name):
        kubectl(f"delete --ignore-not-found node {name}")
        until(lambda: self.call("DELETE", f"nodes/{name}")[0] in (204, 404))


def allocatable():
    return get("node lab")["status"]["allocatable"].get("nvidia.com/gpu")


def pods(selector=""):
    return {item["metadata"]["name"]: item for item in get(f"pods {selector}")["items"]}


def running(name):
    return until(lambda: get(f"pod {name}")["status"]["phase"] == "Running")


def gpus_inside(name):
    running(name)
    listed = kubectl(f"exec {name} -- sh -c", "echo $TIGHTKNIT_GPUS")
    return [int(gpu) for gpu in listed.split(",")]


def node_of(name):
    return until(lambda: get(f"pod {name}")["spec"].get("nodeName"))


def described(name, text):
    return until(lambda: text in kubectl(f"describe pod {name}"))


def in_plugin(script):
    return kubectl("-n gpu exec daemonset/tightknit-device-plugin -- sh -c", script)
