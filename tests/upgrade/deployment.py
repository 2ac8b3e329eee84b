"""A service of either version on one data folder, with agents and commands of either."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

OLD = os.environ["TIGHTKNIT_RELEASED_BINARY"]
NEW = os.environ["TIGHTKNIT_BINARY"]
# Eight GPUs in NVLink pairs.
TOPOLOGY = Path("charts/tightknit/files/pairs.txt").resolve()
ADDRESS = "127.0.0.1:7450"
ENVIRONMENT = {"PATH": os.environ["PATH"], "USER": "ann", "TIGHTKNIT_URL": f"http://{ADDRESS}"}
DEADLINE_SECONDS = 60


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def run(binary: str, line: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [binary, *line.split()],
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        check=False,
        timeout=DEADLINE_SECONDS,
    )


def old_cli(line: str) -> str:
    """The output of a released command, which must succeed."""
    done = run(OLD, line)
    assert done.returncode == 0, done.stderr
    return done.stdout


def old_json(line: str) -> Any:
    return json.loads(old_cli(f"{line} --format json"))


def node(name: str) -> dict[str, Any]:
    """A node as the released command lists it, which is empty if there is no such node."""
    return next((each for each in old_json("nodes")["items"] if each["name"] == name), {})


@dataclass
class Process:
    """A process in the background, whose output and log go to one file."""

    child: subprocess.Popen[bytes]
    log: Path

    def output(self) -> str:
        return self.log.read_text()

    def exit_code(self) -> int:
        return self.child.wait(DEADLINE_SECONDS)

    def stop(self) -> int:
        self.child.send_signal(signal.SIGTERM)
        return self.exit_code()


class Deployment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.data = folder / "data"
        self.processes: list[Process] = []

    def start(self, binary: str, line: str, *last_words: str) -> Process:
        log = self.folder / f"{len(self.processes)}.log"
        with log.open("w") as output:
            command = [binary, *line.split(), *last_words]
            child = subprocess.Popen(command, env=ENVIRONMENT, stdout=output, stderr=output)
        self.processes.append(Process(child, log))
        return self.processes[-1]

    def serve(self, binary: str) -> Process:
        service = self.start(binary, f"serve --listen {ADDRESS} --data-dir {self.data}")
        eventually(lambda: "listening" in service.output() or service.child.poll() is not None)
        assert service.child.poll() is None, service.output()
        return service

    def start_agent(self, binary: str, name: str) -> Path:
        """Returns the file that makes the node's simulated GPUs faulty or busy."""
        state = self.folder / f"{name}.yaml"
        options = f"--topology {TOPOLOGY} --simulated-state {state} --launch-as root --allow-root"
        if binary == NEW:
            options += f" --state-dir {self.folder / name}"
        self.start(binary, f"agent --node {name} {options}")
        eventually(lambda: node(name).get("agent") == "reporting")
        return state

    def run_remote(self, binary: str, options: str, script: str) -> Process:
        return self.start(binary, f"run --remote {options} -- /bin/sh -c", script)

    def close(self) -> None:
        """Kills all processes and prints their logs, which pytest shows if the test has failed."""
        for process in reversed(self.processes):
            process.child.kill()
            process.child.wait()
            print(process.child.args, process.output(), sep="\n")
