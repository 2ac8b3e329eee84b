"""The checks. Each returns a line on what it found, or raises `CheckFailed`.

To add one, write a function and list it in `CHECKS`. The time limits must add up to under 9
minutes, so that one check that hangs costs no other its turn.
"""

import json
import os
import pwd
import signal
import socket
import tempfile
import urllib.request
from collections.abc import Callable
from typing import Any, NamedTuple

from runner import Process, Runner, require

# Two such shares, and one job's overuse, fit on a GPU of 8 GB.
SHARE_MIB = 2048
# How the names of the variables that a job is passed begin. The last is the rehearsal's.
PASSED_VARIABLES = ("PYTHON", "LD_", "FAKE_")


def describe_machine(runner: Runner) -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    cards = runner.run(query).strip().splitlines()
    software = runner.run(runner.program("versions.py")).strip()
    return f"{len(cards)} × {cards[0]}; {software}"


def selftest(runner: Runner) -> str:
    lines = runner.run(runner.tightknit("selftest")).splitlines()
    return lines[-1].removeprefix("ok").strip()


def topo_agrees_with_nvidia_smi(runner: Runner) -> str:
    matrix = runner.folder / "nvidia-smi-topo.txt"
    matrix.write_text(runner.run(["nvidia-smi", "topo", "-m"]))
    theirs = json.loads(runner.run(runner.tightknit("topo", matrix, "--format", "json")))
    ours = json.loads(runner.run(runner.tightknit("topo", "--format", "json")))
    uuids = runner.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]).split()

    def compare(subject: str, our_value: object, their_value: object) -> None:
        problem = f"{subject}: we read {our_value}, and nvidia-smi {their_value}"
        require(our_value == their_value, problem)

    compare("the UUIDs", [gpu["uuid"] for gpu in ours["gpus"]], uuids)
    compare("the links", ours["links"], theirs["links"])
    for our_gpu, their_gpu in zip(ours["gpus"], theirs["gpus"], strict=True):
        # nvidia-smi leaves these out on some machines.
        for fact in their_gpu.keys() & {"cpu_affinity", "numa"}:
            compare(f"{fact} of GPU{our_gpu['index']}", our_gpu.get(fact), their_gpu[fact])
    # Without RDMA devices nvidia-smi lists no NIC, and we list the other network cards.
    if theirs.get("nics"):
        compare("the NICs' links", nic_links(ours), nic_links(theirs))
    return f"UUIDs, links, affinities and {len(theirs.get('nics', []))} NICs agree"


def nic_links(topology: dict[str, Any]) -> dict[str, list[str]]:
    names = [nic.get("device", nic["name"]) for nic in topology.get("nics", [])]
    return dict(zip(names, topology.get("nic_links", []), strict=True))


def start_service(runner: Runner, data: str) -> str:
    """Starts a service on loopback with this data folder, and returns its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    runner.start(runner.tightknit("serve", "--listen", address, "--data-dir", data))
    return f"http://{address}"


def text_of(url: str) -> str:
    """The reply's body, which is empty while the service does not have it."""
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with without_proxy.open(url, timeout=2) as reply:
            return str(reply.read().decode(errors="replace"))
    except OSError:
        return ""


def get(url: str) -> Any:
    return json.loads(text_of(url) or "{}")


def agent_sees_a_process(runner: Runner) -> str:
    url = start_service(runner, "service")
    runner.start(runner.tightknit("agent", "--node", "here", "--service", url))

    def node() -> Any:
        return get(f"{url}/v1/nodes/here")

    runner.wait_until(lambda: node().get("agent") == "reporting", "the agent's first report")
    runner.wait_until(lambda: node().get("free"), "an idle and healthy GPU")
    gpu = node()["free"][0]
    topology = json.loads(runner.run(runner.tightknit("topo", "--format", "json")))
    uuid = topology["gpus"][gpu]["uuid"]

    holder = runner.start(runner.program("hold_gpu.py"), CUDA_VISIBLE_DEVICES=uuid)
    runner.wait_until(lambda: "holding" in holder.stdout, "a process to get onto the GPU")
    runner.wait_until(lambda: gpu in node().get("busy", []), "the agent to report the GPU busy")
    holder.kill()
    runner.wait_until(lambda: gpu in node().get("free", []), "the agent to report the GPU idle")
    return f"GPU{gpu} was reported busy, and then idle"


def two_jobs_share_a_gpu(runner: Runner) -> str:
    # Jobs outlive their agent. These end with this file, so a failure leaves none on the GPU.
    with tempfile.NamedTemporaryFile(dir=runner.folder) as lifeline:
        return run_two_jobs(runner, lifeline.name)


def run_two_jobs(runner: Runner, lifeline: str) -> str:
    url = start_service(runner, "shared-service")
    account = pwd.getpwuid(os.geteuid()).pw_name
    agent = ["agent", "--node", "here", "--service", url, "--launch-as", account, "--allow-root"]
    runner.start(runner.tightknit(*agent), XDG_STATE_HOME=str(runner.folder))
    runner.wait_until(lambda: get(f"{url}/v1/nodes/here").get("free"), "an idle and healthy GPU")

    def cli(*arguments: object) -> str:
        return runner.run(runner.tightknit(*arguments), TIGHTKNIT_URL=url)

    def submit(used_mib: int) -> str:
        # The agent gives a job none of our variables, and PyTorch may need any of them.
        names = [name for name in os.environ if name.startswith(PASSED_VARIABLES)]
        flags = ["--gpu-memory-mib", SHARE_MIB, *(f"--env={name}" for name in names)]
        program = runner.program("hold_share.py", used_mib, lifeline)
        return cli("submit", *flags, "--", *program).strip()

    def job(job_id: str) -> Any:
        return get(f"{url}/v1/jobs/{job_id}")

    def await_gpu_of(job_id: str) -> str:
        runner.wait_until(lambda: "holding" in text_of(f"{url}/v1/jobs/{job_id}/logs"), "a job")
        return cli("logs", job_id).split()[-1]

    def overuse_of(job_id: str) -> Any:
        return job(job_id)["attempts"][0].get("overuse")

    modest = submit(SHARE_MIB // 4)
    gpu = await_gpu_of(modest)
    greedy = submit(SHARE_MIB * 2)
    require(await_gpu_of(greedy) == gpu, "the two fractions are on different GPUs")
    hint = "the report of an overuse, which needs the host's process ids"
    runner.wait_until(lambda: overuse_of(greedy), hint)

    queues = runner.folder / "queues.yaml"
    queues.write_text("queues: [{name: default, stop_overuse: true}]")
    cli("queues", "load", queues)
    runner.wait_until(lambda: job(greedy)["state"] == "failed", "the greedy job to be stopped")
    require(job(modest)["state"] == "running", "the job within its share did not run on")
    require(not overuse_of(modest), "the job within its share was reported")
    cli("cancel", modest)
    runner.wait_until(lambda: job(modest)["state"] == "cancelled", "the other job to end")
    used_mib = overuse_of(greedy)["used_mib"]
    return f"two jobs shared {gpu}, and the one that used {used_mib} of {SHARE_MIB} MiB was stopped"


def demo(runner: Runner) -> str:
    shown = runner.run(runner.tightknit("demo"))
    require("this machine's" in shown, "the demo fell back to simulated GPUs")
    require("over NCCL" in shown, "the demo fell back to shared memory")
    return f"an allreduce over NCCL was verified, with world size {shown.count('all verified')}"


def under_run(runner: Runner, gpus: int, program: list[str]) -> str:
    return runner.run(runner.tightknit("run", "--gpus", gpus, "--allow-busy", "--", *program))


def pytorch_ddp(runner: Runner) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else runner.run(["nvidia-smi", "--list-gpus"]).splitlines()
    ranks = min(len(gpus), 2)
    shown = under_run(runner, ranks, runner.program("ddp_on_nccl.py", runner.bundle / "ddp.py"))
    require(shown.count("learned 2.00, -3.00, 0.50") == ranks, "a rank learned other weights")
    return f"an unchanged script trained on NCCL, with world size {ranks}"


def start_pair(runner: Runner, program: list[str]) -> list[Process]:
    """Two ranks, which share the GPU if there is only one. No launcher stops a survivor."""
    clique = {
        "TIGHTKNIT_ROOT": f"@tightknit-gpu-check/{os.urandom(8).hex()}",
        "TIGHTKNIT_CLIQUE_SECRET": os.urandom(16).hex(),
        "WORLD_SIZE": "2",
    }
    return [runner.start(program, RANK=rank, LOCAL_RANK=rank, **clique) for rank in "01"]


def python_clique(case: str) -> Callable[[Runner], str]:
    def check(runner: Runner) -> str:
        program = runner.program("clique_on_cuda.py", case)
        require("verified" in under_run(runner, 1, program), "the rank verified nothing")
        for rank in start_pair(runner, program):
            require("verified" in runner.wait(rank).stdout, "a rank verified nothing")
        return "right on one rank and on two"

    return check


def killed_rank(runner: Runner) -> str:
    survivor, victim = start_pair(runner, runner.program("clique_on_cuda.py", "until-killed"))
    runner.wait_until(
        lambda: "summing" in victim.stdout or victim.child.poll() is not None, "the ranks to start"
    )
    victim.kill()
    runner.wait(victim, -signal.SIGKILL)
    shown = runner.wait(survivor).stdout
    require("rank 1 exited" in shown, "the survivor's error does not name rank 1")
    return "the survivor got an error that names it, and its GPU still works"


def measure(runner: Runner) -> str:
    table = runner.folder / "measured.txt"
    table.write_text(runner.run(runner.tightknit("measure")))
    runner.run(runner.tightknit("place", table, "--gpus", 1))
    summary = table.read_text().splitlines()[-1]
    if "no link to measure" not in summary:
        require("over NCCL" in summary, "it did not measure over NCCL")
        return summary

    # NCCL lets two ranks share the one GPU if it takes them to be on different hosts.
    shared = {"TIGHTKNIT_CUDA_DEVICE": "0", "TIGHTKNIT_TRANSPORT": "nccl", "TIGHTKNIT_GPUS": "0,1"}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    program = ["sh", "-c", 'NCCL_HOSTID=host$RANK exec env "$@"', "sh"]
    program += [f"{name}={value}" for name, value in shared.items()]
    program += runner.tightknit("measure-rank", "test", "--pairs", "--print")
    first, _ = [runner.wait(rank) for rank in start_pair(runner, program)]
    require('"pairs":[[0,1,' in first.stdout, "rank 0 gave no result")
    return "two ranks that share the one GPU timed an allreduce and their pair"


class Check(NamedTuple):
    name: str
    seconds: int
    run: Callable[[Runner], str]


CHECKS = [
    Check("machine", 40, describe_machine),
    Check("topo", 10, topo_agrees_with_nvidia_smi),
    Check("agent", 30, agent_sees_a_process),
    Check("sharing", 45, two_jobs_share_a_gpu),
    Check("demo", 35, demo),
    # Its ranks give up after 120 s, and then name the cause.
    Check("selftest", 135, selftest),
    Check("ddp", 40, pytorch_ddp),
    Check("tensors", 35, python_clique("tensors")),
    Check("streams", 35, python_clique("streams")),
    Check("graph", 35, python_clique("graph")),
    Check("killed-rank", 30, killed_rank),
    Check("measure", 30, measure),
]
