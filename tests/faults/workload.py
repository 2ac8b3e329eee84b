"""Jobs that record their own starts, and the checks on how they ended."""

import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from history import Api, Json

GPUS_PER_NODE = 8
ARRAY_SIZE = 10
EXIT_CODES = 8
# A process notes its start, and writes half of its lines, pauses, and writes the rest. Only the last
# container may fail, and it waits for the others, so that no process is stopped early.
SCRIPT = """
    id=$TIGHTKNIT_JOB_ID
    echo "$id $TIGHTKNIT_ATTEMPT $NODE_RANK" >>starts
    seq -f "$id $NODE_RANK %g" "$HALF"
    sleep "$PAUSE"
    seq -f "$id $NODE_RANK %g" $((HALF + 1)) $((HALF * 2))
    [ "$NODE_RANK" = $((NNODES - 1)) ] || exec touch "done-$id"
    until [ "$NNODES" = 1 ] || [ -e "done-$id" ]; do sleep 0.1; done
    exit $(((CODE + ${TIGHTKNIT_ARRAY_INDEX:-0}) % CODES))
"""


@dataclass(frozen=True)
class ExpectedJob:
    id: str
    containers: int
    lines: int
    exit_code: int

    def starts(self) -> list[str]:
        return [f"{self.id} 0 {container}" for container in range(self.containers)]

    def log_of(self, container: int) -> list[str]:
        return [f"{self.id} {container} {line}" for line in range(1, self.lines + 1)]


def submit(api: Api, folder: Path, count: int) -> list[ExpectedJob]:
    """Submits single jobs, arrays, and gangs on two nodes, until there are `count` jobs."""
    rng = random.Random(1)
    jobs: list[ExpectedJob] = []
    while len(jobs) < count:
        kind = rng.choices(["single", "gang", "array"], [85, 10, 5])[0]
        containers = 2 if kind == "gang" else 1
        # Two containers of over half a node cannot share one.
        gpus = GPUS_PER_NODE // 2 + 1 if kind == "gang" else 1
        half = rng.choices([1, 50, 5000], [10, 10, 1])[0]
        code = rng.choice([0, rng.randrange(EXIT_CODES)])
        pause = rng.choice([0, 0.1, 0.5])
        variables = {"HALF": half, "PAUSE": pause, "CODE": code, "CODES": EXIT_CODES}
        request: Json = {
            "request": {"gpus": gpus, "containers": containers},
            "command": ["sh", "-c", SCRIPT],
            "per": "container",
            "label": False,
            "directory": str(folder),
            "env": {name: str(value) for name, value in variables.items()},
        }
        size = min(ARRAY_SIZE, count - len(jobs)) if kind == "array" else 1
        if kind == "array":
            request["array"] = f"0-{size - 1}"
        status, job = api.call("POST", "/v1/jobs", request, key=f"job-{len(jobs)}")
        assert status == 201, job
        for index in range(size):
            job_id = f"{job['id']}_{index}" if kind == "array" else job["id"]
            jobs.append(ExpectedJob(job_id, containers, 2 * half, (code + index) % EXIT_CODES))
    return jobs


def recorded_starts(folder: Path) -> list[str]:
    path = folder / "starts"
    return path.read_text().splitlines() if path.exists() else []


def recorded_endings(api: Api) -> list[str]:
    """The job of each `job_ended` event."""
    ids: list[str] = []
    after = 0
    while True:
        status, page = api.call("GET", f"/v1/events?after={after}")
        assert status == 200, page
        if not page["items"]:
            return ids
        ids += [event["job"] for event in page["items"] if event["kind"] == "job_ended"]
        after = page["next"]


def miscounts(what: str, expected: list[str], seen: list[str]) -> list[str]:
    """Each of `expected` must be seen exactly once, and nothing else."""
    wanted = Counter(expected)
    counts = Counter(seen)
    wrong = [each for each in wanted | counts if counts[each] != wanted[each]]
    return [f"{what} {counts[each]} times: {each}" for each in wrong]


def violations_of(expected: ExpectedJob, job: Json, log: str) -> list[str]:
    violations = []
    state = "failed" if expected.exit_code else "succeeded"
    endings = [(attempt["ended"], attempt["exit_code"]) for attempt in job["attempts"]]
    if job["state"] != state or endings != [("exited", expected.exit_code)]:
        violations.append(f"wrong ending: {expected} is {job}")
    # The sort is stable, so each container's lines keep their order.
    lines = sorted(log.splitlines(), key=lambda line: line.split()[:2])
    if lines != [line for each in range(expected.containers) for line in expected.log_of(each)]:
        violations.append(f"wrong log: {expected} has {len(lines)} lines, ending {log[-200:]!r}")
    return violations
