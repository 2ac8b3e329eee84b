"""The real binary on a loopback port of its own choosing, and calls to it past the page."""

import json
import os
import re
import subprocess
import time
import urllib.request
from pathlib import Path

BINARY = Path(os.environ["TIGHTKNIT_BUILD"]) / "tightknit"
EXAMPLES = Path(__file__).parents[2] / "examples"
PAIRS = (EXAMPLES / "pairs.txt").read_text()
START_SECONDS = 120


def tightknit(*arguments):
    command = [BINARY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def make_token(file, name, role, *flags):
    return tightknit("token", name, "--role", role, "--file", file, *flags).strip()


def eventually(condition):
    deadline = time.monotonic() + START_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


class Agent:
    """A real agent with four simulated GPUs."""

    def __init__(self, service, node, folder):
        folder.mkdir()
        command = [BINARY, "agent", "--node", node, "--service", service.url]
        command += ["--topology", EXAMPLES / "pairs.txt", "--state-dir", folder / "state"]
        command += ["--launch-as", "root", "--allow-root", "--no-cgroups"]
        token = {"TIGHTKNIT_TOKEN": service.token} if service.token else {}
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, env=os.environ | token, stderr=log)

        def can_start_jobs():
            nodes = service.call("GET", "nodes")["items"]
            return any(each["name"] == node and each["launcher"] for each in nodes)

        eventually(can_start_jobs)

    def stop(self):
        self.process.kill()
        self.process.wait(30)


class Service:
    def __init__(self, log, *arguments, token=None):
        self.token = token
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [BINARY, *map(str, arguments)], stdout=output, stderr=output
            )
        deadline = time.monotonic() + START_SECONDS
        while not (found := re.search(r"127\.0\.0\.1:\d+(?=\D)", log.read_text())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise AssertionError(f"it did not start: {log.read_text()}")
            time.sleep(0.02)
        self.address = found[0]
        self.url = f"http://{self.address}"

    def stop(self):
        self.process.kill()
        self.process.wait(30)

    def call(self, method, route, body=None):
        text = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        request = urllib.request.Request(
            f"{self.url}/v1/{route}", text and text.encode(), headers, method=method
        )
        with urllib.request.urlopen(request, timeout=60) as reply:
            return json.loads(reply.read() or "null")

    def add(self, *names, topology=PAIRS):
        for name in names:
            self.call("PUT", f"nodes/{name}", topology)

    def report(self, node, **report):
        self.call("PUT", f"nodes/{node}/report", {"instance": "test", **report})

    def allocate(self, gpus, **request):
        return self.call("POST", "allocations", {"gpus": gpus, **request})["id"]

    def submit(self, name, script="true", request=None, **options):
        body = {
            "name": name,
            "command": ["sh", "-c", script],
            "request": {"gpus": 1, **(request or {})},
        }
        return self.call("POST", "jobs", body | options)["id"]

    def state(self, route):
        return self.call("GET", route)["state"]
