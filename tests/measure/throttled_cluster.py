"""A service, and agents in network namespaces: a bridge for each rack, joined by a spine."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

TIGHTKNIT = os.environ["TIGHTKNIT_BINARY"]
DEADLINE = 300
# Low enough that the links set the pace, and not the CPUs.
FULL_MBIT = 32
SLOW_MBIT = 8
ONE_GPU = "\tGPU0\nGPU0\t X \n"
TWO_GPUS = "\tGPU0\tGPU1\nGPU0\t X \tNV4\nGPU1\tNV4\t X \n"


def sh(command: str) -> None:
    subprocess.run(command.split(), check=True, timeout=DEADLINE)


def eventually(condition: Callable[[], Any]) -> Any:
    start = time.monotonic()
    while not (result := condition()):
        assert time.monotonic() - start < DEADLINE, "it never happened"
        time.sleep(0.1)
    return result


def limit(device: str, mbit: int, namespace: str | None = None) -> None:
    where = f"-n {namespace}" if namespace else ""
    sh(f"tc {where} qdisc replace dev {device} root tbf rate {mbit}mbit burst 64kb latency 50ms")


class Cluster(ExitStack):
    """The nodes are n00, n01 and so on, and with `rack_size` the racks r0, r1 and so on."""

    def __init__(
        self,
        nodes: int,
        rack_size: int | None = None,
        topology: str = ONE_GPU,
        serve: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.names = [f"n{index:02}" for index in range(nodes)]
        size = rack_size or nodes
        self.racks = {f"r{at // size}": self.names[at : at + size] for at in range(0, nodes, size)}
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.env = os.environ | {"TIGHTKNIT_URL": "http://10.0.0.254:7450"}
        self.agents: dict[str, subprocess.Popen[bytes]] = {}
        (self.folder / "topology").write_text(topology)
        try:
            self.wire()
            self.start_service(serve, has_racks=rack_size is not None)
            for name in self.names:
                self.start_agent(name)
            eventually(lambda: [node["launcher"] for node in self.nodes()] == [True] * nodes)
        except BaseException:
            self.close()
            raise

    def add_link(self, name: str, kind: str) -> None:
        sh(f"ip link add {name} {kind}")
        self.callback(sh, f"ip link delete {name}")
        sh(f"ip link set {name} up")

    def wire(self) -> None:
        self.add_link("spine", "type bridge")
        sh("ip address add 10.0.0.254/24 dev spine")
        for rack, names in self.racks.items():
            self.add_link(rack, "type bridge")
            self.add_link(f"{rack}-up", f"type veth peer name {rack}-down")
            sh(f"ip link set {rack}-up master {rack}")
            sh(f"ip link set {rack}-down master spine up")
            for name in names:
                sh(f"ip netns add {name}")
                self.callback(sh, f"ip netns delete {name}")
                self.add_link(name, f"type veth peer name eth0 netns {name}")
                sh(f"ip link set {name} master {rack}")
                sh(f"ip -n {name} address add 10.0.0.{int(name[1:]) + 1}/24 dev eth0")
                sh(f"ip -n {name} link set eth0 up")
                sh(f"ip -n {name} link set lo up")
                self.throttle(name, FULL_MBIT)

    def throttle(self, node: str, mbit: int = SLOW_MBIT) -> None:
        limit(node, mbit)
        limit("eth0", mbit, namespace=node)

    def throttle_uplink(self, rack: str) -> None:
        limit(f"{rack}-up", SLOW_MBIT)
        limit(f"{rack}-down", SLOW_MBIT)

    def start(self, name: str, command: list[str], **variables: str) -> subprocess.Popen[bytes]:
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(command, env=self.env | variables, stderr=log)
        self.callback(process.wait, DEADLINE)
        self.callback(process.kill)
        return process

    def start_service(self, arguments: Sequence[str], has_racks: bool) -> None:
        command = [TIGHTKNIT, "serve", "--listen", "10.0.0.254:7450", "--allow-unauthenticated"]
        command += ["--data-dir", str(self.folder / "data"), *arguments]
        if has_racks:
            racks = self.racks.items()
            domains = [{"name": rack, "level": "rack", "nodes": ",".join(of)} for rack, of in racks]
            (self.folder / "racks").write_text(json.dumps({"domains": domains}))
            command += ["--domains", str(self.folder / "racks")]
        self.start("service", command)
        eventually(lambda: "listening" in (self.folder / "service.log").read_text())

    def start_agent(self, name: str) -> None:
        command = ["ip", "netns", "exec", name, TIGHTKNIT, "agent", "--node", name]
        command += ["--topology", str(self.folder / "topology")]
        command += ["--launch-as", "root", "--allow-root"]
        self.agents[name] = self.start(name, command, XDG_STATE_HOME=str(self.folder / name))

    def cli(self, *arguments: object) -> str:
        command = [TIGHTKNIT, *map(str, arguments)]
        outcome = subprocess.run(
            command, env=self.env, capture_output=True, text=True, timeout=DEADLINE, check=False
        )
        assert outcome.returncode == 0, outcome.stdout + outcome.stderr
        return outcome.stdout

    def json(self, *arguments: object) -> Any:
        return json.loads(self.cli(*arguments, "--format", "json"))

    def nodes(self) -> Any:
        return self.json("nodes")["items"]

    def run_job(self, *arguments: object) -> Any:
        """Runs a job to its success, and returns it."""
        job = self.cli("submit", *arguments).strip()
        self.cli("wait", job)
        return self.json("jobs", job)

    def processes(self, node: str) -> dict[int, bytes]:
        """The id and the command line of each process on a node."""
        found = {}
        for pid in subprocess.check_output(["ip", "netns", "pids", node], text=True).split():
            try:
                found[int(pid)] = Path(f"/proc/{pid}/cmdline").read_bytes()
            except OSError:
                continue
        return found

    def ranks_of_tests(self, node: str) -> list[int]:
        return [pid for pid, line in self.processes(node).items() if b"measure-rank" in line]


def slow(items: list[dict[str, Any]]) -> list[str]:
    return [item["name"] for item in items if item["slow"]]
