"""Jobs under kills of the service and the agents, and on a full disk."""

import json
import random
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import workload
from conftest import BINARY, IS_LONG, Daemon, MakeDaemon, eventually, shell
from history import Api, Json, node, summary
from replicas import Cluster, lay_out_network
from workload import GPUS_PER_NODE, ExpectedJob

URL = "http://127.0.0.1:7450"
JOBS = 1000 if IS_LONG else 100
NODES = ["a", "b", "c", "d"]
# How many processes start between two kills, at most.
MAX_STARTS_BETWEEN_KILLS = 12
FOLLOWED_JOBS = JOBS // 20
READERS = 8


def start_agent(daemon: MakeDaemon, folder: Path, name: str, variables: dict[str, str]) -> Daemon:
    """The agent's state goes into the folder of its name."""
    topology = folder / f"{name}.json"
    topology.write_text(json.dumps(node(GPUS_PER_NODE)))
    assignments = [f"{variable}={value}" for variable, value in variables.items()]
    command = f"""{BINARY} agent --node {name} --topology {topology} --state-dir {folder / name}
        --launch-as root --allow-root"""
    return daemon(f"agent-{name}", "env", *assignments, *command.split()).start()


def are_idle(api: Api, count: int) -> bool:
    """Whether so many nodes can run jobs, and have all their GPUs free."""
    nodes = api.call("GET", "/v1/nodes")[1]["items"]
    idle = [each for each in nodes if each.get("launcher") and len(each["free"]) == GPUS_PER_NODE]
    return len(idle) == count


def ended(api: Api, job_id: str) -> Json:
    def look() -> Json | None:
        job: Json = api.call("GET", f"/v1/jobs/{job_id}?wait_seconds=5")[1]
        return job if "ended_ms" in job else None

    return eventually(look)


def log_of(api: Api, job_id: str) -> str:
    return str(api.call("GET", f"/v1/jobs/{job_id}/logs")[1])


def restart(process: Daemon, seconds_down: float) -> None:
    process.stop(signal.SIGKILL)
    time.sleep(seconds_down)
    process.start()


class Trial:
    """Runs the workload on four agents, and kills one of them or the service every few starts."""

    def __init__(
        self, daemon: MakeDaemon, folder: Path, connect: Callable[[], Api], env: dict[str, str]
    ) -> None:
        self.folder = folder
        self.connect = connect
        self.env = env
        self.api = connect()
        self.agents = [start_agent(daemon, folder, name, env) for name in NODES]
        self.rng = random.Random(1)
        self.kills: Counter[str] = Counter()
        eventually(lambda: are_idle(self.api, len(NODES)))

    def run(self, pick_service: Callable[[], Daemon], service_every: int) -> None:
        """One kill in `service_every` is of the service."""
        with ThreadPoolExecutor(1) as submitter, ThreadPoolExecutor(2) as followers:
            submitted = submitter.submit(workload.submit, self.connect(), self.folder, JOBS)
            followed = followers.map(self.follow, range(1, 10 * FOLLOWED_JOBS, 10))
            while (starts := self.start_count()) < JOBS:
                self.await_starts(starts + self.rng.randint(1, MAX_STARTS_BETWEEN_KILLS))
                is_service = self.kills.total() % service_every == 1
                victim = pick_service() if is_service else self.rng.choice(self.agents)
                restart(victim, self.rng.choice([0, 0, 0.3]))
                self.kills["the service" if is_service else "agents"] += 1
            jobs = submitted.result()
            violations = self.violations(jobs, dict(followed))
        assert not violations, summary(violations)
        assert self.kills["the service"] and self.kills["agents"]
        print(f"{len(jobs)} jobs, and no violation; kills: {dict(self.kills)}")

    def start_count(self) -> int:
        return len(workload.recorded_starts(self.folder))

    def await_starts(self, count: int) -> None:
        eventually(lambda: self.start_count() >= min(count, JOBS), 120, pause=0.05)
        time.sleep(self.rng.uniform(0, 0.05))

    def follow(self, number: int) -> tuple[str, str]:
        """Reads the log of a submission's first job while it runs, with `logs --follow`."""
        api = self.connect()
        path = f"/v1/jobs/{number}"
        eventually(lambda: api.call("GET", path)[0] == 200, 600, pause=0.3)
        job_id = f"{number}_0" if "array" in api.call("GET", path)[1] else str(number)

        def read() -> str | None:
            command = [BINARY, "logs", "--follow", job_id]
            done = subprocess.run(
                command, env=self.env, capture_output=True, text=True, timeout=600, check=False
            )
            # Only a command that has reached the service once waits for it to come back.
            if done.returncode and not done.stdout and "trying again" not in done.stderr:
                return None
            return done.stderr if done.returncode else done.stdout

        return job_id, eventually(read, pause=0.3)

    def violations(self, jobs: list[ExpectedJob], followed: dict[str, str]) -> list[str]:
        violations: list[str] = []

        def check(part: int) -> None:
            api = self.connect()
            for expected in jobs[part::READERS]:
                job = ended(api, expected.id)
                violations.extend(workload.violations_of(expected, job, log_of(api, expected.id)))
                if expected.id in followed:
                    violations.extend(workload.violations_of(expected, job, followed[expected.id]))

        with ThreadPoolExecutor(READERS) as readers:
            list(readers.map(check, range(READERS)))
        eventually(lambda: are_idle(self.api, len(NODES)))
        starts = [start for job in jobs for start in job.starts()]
        violations += workload.miscounts("started", starts, workload.recorded_starts(self.folder))
        endings = workload.recorded_endings(self.api)
        violations += workload.miscounts("ended", [job.id for job in jobs], endings)
        return violations + [f"leaked: {each['id']}" for each in self.api.allocations()]


def test_the_checker_finds_each_kind_of_violation() -> None:
    assert workload.miscounts("started", ["1", "2", "3"], ["1", "1", "3", "4"]) == [
        "started 2 times: 1",
        "started 0 times: 2",
        "started 1 times: 4",
    ]
    expected = ExpectedJob("7", containers=2, lines=2, exit_code=3)
    attempt = {"ended": "exited", "exit_code": 3}
    job = {"state": "failed", "attempts": [attempt]}
    log = "7 1 1\n7 0 1\n7 0 2\n7 1 2\n"
    assert workload.violations_of(expected, job, log) == []
    for attempts in [[attempt] * 2, [attempt | {"exit_code": 1}]]:
        assert (
            "wrong ending" in workload.violations_of(expected, job | {"attempts": attempts}, log)[0]
        )
    for wrong_log in [log[6:], log + log[:6], log[6:] + log[:6]]:
        assert "wrong log" in workload.violations_of(expected, job, wrong_log)[0]


def test_jobs_on_redb(daemon: MakeDaemon, tmp_path: Path) -> None:
    service = daemon("service", BINARY, "serve", "--data-dir", tmp_path / "data").start()
    trial = Trial(daemon, tmp_path, lambda: Api([URL]), {"TIGHTKNIT_URL": URL})
    trial.run(lambda: service, service_every=3)


def test_jobs_on_etcd(daemon: MakeDaemon, tmp_path: Path) -> None:
    lay_out_network()
    cluster = Cluster(daemon, tmp_path)
    trial = Trial(daemon, tmp_path, cluster.api, cluster.environment)
    # Each kill of the leader costs a failover of some seconds.
    trial.run(lambda: cluster.replicas[cluster.leader()], service_every=8)


def test_a_full_disk_for_logs_fails_only_the_job_that_meets_it(
    daemon: MakeDaemon, tmp_path: Path
) -> None:
    disk = tmp_path / "a"
    shell(f"mkdir {disk} && mount -t tmpfs -o size=4m tmpfs {disk}")
    daemon("service", BINARY, "serve", "--data-dir", tmp_path / "data").start()
    agent = start_agent(daemon, tmp_path, "a", {"TIGHTKNIT_URL": URL})
    api = Api([URL])
    eventually(lambda: are_idle(api, 1))

    def submit(script: str) -> str:
        job = {"request": {"gpus": 1}, "command": ["sh", "-c", script], "directory": str(tmp_path)}
        return str(api.call("POST", "/v1/jobs", job)[1]["id"])

    def start_waiting(file: str, then: str) -> str:
        job_id = submit(f"echo before; until [ -e {file} ]; do sleep 0.05; done; {then}")
        eventually(lambda: log_of(api, job_id))
        return job_id

    def assert_fails_for_space(job_id: str) -> None:
        job = ended(api, job_id)
        assert job["state"] == "failed" and "log: No space left on device" in job["reason"], job

    # A job fills the disk. It leaves room for its neighbour, however often that happens.
    neighbour = start_waiting("go", "seq 20000")
    for _ in range(3):
        talker = submit("seq inf")
        assert_fails_for_space(talker)
    dropped, *numbers, _, cause = log_of(api, talker).splitlines()
    assert "were dropped" in dropped and "No space left on device" in cause
    assert list(map(int, numbers)) == list(range(int(numbers[0]), int(numbers[-1]) + 1))
    (tmp_path / "go").touch()
    assert ended(api, neighbour)["state"] == "succeeded"
    assert log_of(api, neighbour) == "before\n" + shell("seq 20000")

    # The logs of ended jobs would fill the disk twice, so the oldest make room.
    for _ in range(14):
        assert ended(api, submit("seq 100000"))["state"] == "succeeded"

    # Something else fills the disk. No job can start, but a quiet one keeps its exit code.
    quiet = start_waiting("end", "exit 7")
    shell(f"cat /dev/zero >{disk}/filler || true")
    assert_fails_for_space(submit("true"))
    restart(agent, seconds_down=0)
    (tmp_path / "end").touch()
    assert ended(api, quiet)["exit_code"] == 7
    (disk / "filler").unlink()
    assert ended(api, submit("true"))["state"] == "succeeded"
    eventually(lambda: are_idle(api, 1))
