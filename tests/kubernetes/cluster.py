"""Drives the lab's Kubernetes and a Tightknit service in it. The benchmark uses it too."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "charts/tightknit"
STATE = Path(os.environ["KUBE_LAB_DIR"]) / "state"
BINARY = os.environ["TIGHTKNIT_BINARY"]
GPU = "nvidia.com/gpu"
SCHEDULER_HEADER = "apiVersion: kubescheduler.config.k8s.io/v1\nkind: KubeSchedulerConfiguration\n"


def run(
    *command: object,
    stdin: str | None = None,
    check: bool = True,
    env: dict[str, str] | None = None,
) -> str:
    """What it printed; if it may fail, its errors too."""
    done = subprocess.run(
        [str(word) for word in command],
        input=stdin,
        text=True,
        capture_output=True,
        timeout=300,
        env=os.environ | (env or {}),
        check=False,
    )
    assert done.returncode == 0 or not check, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout if check else done.stdout + done.stderr


def lab(*words: object, env: dict[str, str] | None = None) -> str:
    return run(ROOT / "tests/kubernetes/lab", *words, env=env)


def kubectl(line: str, *more: str, **options: Any) -> str:
    return run("kubectl", *line.split(), *more, **options)


def get(line: str) -> Any:
    return json.loads(kubectl(f"get -o json {line}"))


def create(*objects: object) -> None:
    kubectl("create -f -", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))


def define_kinds(api_version: str, scope: str, **plural_by_kind: str) -> None:
    """Adds CRDs that take any fields, in place of those of a program that the lab lacks."""
    group, version = api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind, plural in plural_by_kind.items():
        spec = {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        }
        header = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        create(header | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec})
    last = list(plural_by_kind.values())[-1]
    until(lambda: last in kubectl(f"get --raw /apis/{api_version}", check=False))


def until(condition: Callable[[], object], seconds: int = 120, pause: float = 0.4) -> Any:
    """Returns the first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(pause)
    return value


def restart_scheduler(settings: str) -> None:
    path = STATE / "scheduler-settings.yaml"
    path.write_text(SCHEDULER_HEADER + settings)
    lab("restart", "kube-scheduler", env={"KUBE_LAB_SCHEDULER_CONFIG": str(path)})


def node_without_kubelet(name: str) -> dict[str, Any]:
    room = {"cpu": "64", "memory": "512Gi", "pods": "110", GPU: "8"}
    labels = {"tightknit/role": "none", "kubernetes.io/hostname": name, "kind": "made"}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "status": {"capacity": room, "allocatable": room},
    }


def pod(
    name: str, gpus: int, labels: object = None, annotations: object = None, **spec: Any
) -> dict[str, Any]:
    container = {
        "name": "main",
        "image": "localhost/busybox:lab",
        "command": ["sleep", "inf"],
        "resources": {"limits": {GPU: gpus}},
    }
    usual = {"hostNetwork": True, "terminationGracePeriodSeconds": 1, "restartPolicy": "Never"}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": "default",
            "labels": labels,
            "annotations": annotations,
        },
        "spec": usual | {"automountServiceAccountToken": False, "containers": [container]} | spec,
    }
