"""Tightknit in its default settings: a service on redb, and an agent for each node."""

import json
from collections.abc import Iterator
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from contestant import ENVIRONMENT, GPUS, TIMEOUT_SECONDS, Contestant, Job, wait_until

PORT = 7450


def nvswitch_matrix() -> str:
    """What `nvidia-smi topo -m` prints for GPUs that share an NVSwitch."""
    names = [f"GPU{gpu}" for gpu in range(GPUS)]
    rows = [["", *names]]
    for name in names:
        rows.append([name, *("X" if other == name else "NV18" for other in names)])
    return "".join("\t".join(row) + "\n" for row in rows)


class Tightknit(Contestant):
    """Submits with a `tightknit submit` for each job, as one would with sbatch."""

    gpus_variable = "CUDA_VISIBLE_DEVICES"
    index_variable = "TIGHTKNIT_ARRAY_INDEX"

    def __init__(self, folder: Path, binary: Path) -> None:
        super().__init__(folder)
        self.binary = binary
        self.environment["TIGHTKNIT_URL"] = f"http://127.0.0.1:{PORT}"
        self.connection = HTTPConnection("127.0.0.1", PORT, timeout=TIMEOUT_SECONDS)
        self.cleanup.callback(self.connection.close)

    def start(self) -> None:
        self.start_daemon("service", self.binary, "serve", "--data-dir", self.folder / "store")
        self.add_node("a")

    def add_node(self, name: str) -> None:
        topology = self.folder / f"{name}.txt"
        topology.write_text(nvswitch_matrix())
        wait_until("the service answers", lambda: "items" in self.get_afresh("/v1/nodes"))
        flags = ["--node", name, "--topology", str(topology), "--launch-as", "nobody"]
        self.start_daemon(name, self.binary, "agent", *flags, "--state-dir", self.folder / name)
        wait_until("the agent reports", lambda: self.has_agent(name))

    def has_agent(self, node: str) -> bool:
        return self.get_afresh(f"/v1/nodes/{node}").get("agent") == "reporting"

    def submit(self, job: Job) -> None:
        self.submit_with_flags(job)

    def submit_array(self, job: Job, count: int) -> None:
        self.submit_with_flags(job, "--array", f"0-{count - 1}")

    def submit_with_flags(self, job: Job, *flags: str) -> str:
        """Returns the job's id."""
        command = ["submit", "--gpus", str(job.gpus), "--per", "container", *flags]
        if job.output:
            command += ["--output", str(job.output)]
        return self.call(self.binary, *command, "--", "/bin/sh", "-c", job.script).strip()

    def count_succeeded(self) -> int:
        count = 0
        for job in self.jobs():
            if job.get("array"):
                count += job["array"]["succeeded"]
            elif job["state"] == "succeeded":
                count += 1
        return count

    def jobs(self) -> Iterator[dict[str, Any]]:
        page = self.get_afresh("/v1/jobs")
        yield from page["items"]
        while page["next"]:
            page = self.request("GET", f"/v1/jobs?cursor={page['next']}")
            yield from page["items"]

    def get_afresh(self, path: str) -> dict[str, Any]:
        """Asks on a new connection, since the last may have failed or been idle for too long."""
        self.connection.close()
        return self.request("GET", path)

    def request(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        encoded = None if body is None else json.dumps(body).encode()
        self.connection.request(method, path, encoded, {"Content-Type": "application/json"})
        response = self.connection.getresponse()
        reply: dict[str, Any] = json.load(response)
        if response.status >= 300:
            raise RuntimeError(f"{method} {path}: {reply}")
        return reply


class TightknitOverRest(Tightknit):
    """Submits from this process over one connection, as HyperQueue's Python client does."""

    def submit(self, job: Job) -> None:
        self.request("POST", "/v1/jobs", self.body_of(job))

    def submit_array(self, job: Job, count: int) -> None:
        self.request("POST", "/v1/jobs", self.body_of(job) | {"array": f"0-{count - 1}"})

    def body_of(self, job: Job) -> dict[str, object]:
        return {
            "request": {"gpus": job.gpus},
            "command": ["/bin/sh", "-c", job.script],
            "per": "container",
            "env": ENVIRONMENT,
            "directory": str(self.folder),
            "output": job.output and str(job.output),
        }
