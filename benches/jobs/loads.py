"""The timed loads. Each is timed until its last job has left its mark, and is then checked."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from contestant import TIMEOUT_SECONDS, Contestant, Job, Marks, cpu_seconds, wait_until

MIXED_SIZES = [1, 1, 2, 4]
OUTPUT_LINES = 1000
# Between two timed starts, the cluster gets this long to become idle.
PAUSE_SECONDS = 0.1


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float


def mark(contestant: Contestant, marks: Marks, index: int | str) -> str:
    """The command with which a job says which it is, and which GPUs it has."""
    return f'echo "{index} ${contestant.gpus_variable}" > "{marks.path}"'


def array(contestant: Contestant, marks: Marks, count: int) -> list[Job]:
    job = Job(mark(contestant, marks, f"${contestant.index_variable}"))
    contestant.submit_array(job, count)
    return [job] * count


def separate(contestant: Contestant, marks: Marks, count: int) -> list[Job]:
    jobs = [Job(mark(contestant, marks, index)) for index in range(count)]
    for job in jobs:
        contestant.submit(job)
    return jobs


def mixed(contestant: Contestant, marks: Marks, count: int) -> list[Job]:
    jobs = []
    for index, gpus in enumerate(random.Random(1).choices(MIXED_SIZES, k=count)):
        script = f"seq {OUTPUT_LINES}; {mark(contestant, marks, index)}"
        jobs.append(Job(script, gpus, contestant.folder / f"{index}.out"))
    for job in jobs:
        contestant.submit(job)
    return jobs


# Submits a number of jobs, and returns them by index.
Load = Callable[[Contestant, Marks, int], list[Job]]
LOADS: dict[str, Load] = {"array": array, "separate": separate, "mixed": mixed}


def time_load(contestant: Contestant, load: Load, count: int) -> Timing:
    marks = Marks(contestant.folder / "marks")
    cpu_before = cpu_seconds()
    start = time.monotonic()
    jobs = load(contestant, marks, count)
    lines = marks.read(count, start + TIMEOUT_SECONDS + count)
    if len(lines) < count:
        raise TimeoutError(f"only {len(lines)} of {count} jobs have run in time")
    timing = Timing(time.monotonic() - start, cpu_seconds() - cpu_before)

    wait_until("all jobs have succeeded", lambda: contestant.count_succeeded() == count)
    # A job that ran twice has left a further mark by now.
    lines += marks.read(1, deadline=0)
    check_marks(jobs, lines)
    check_output(jobs)
    return timing


def check_marks(jobs: list[Job], lines: list[str]) -> None:
    """Each job must have run once, with as many GPUs as it asked for."""
    seen = []
    for line in lines:
        index, _, gpus = line.partition(" ")
        seen.append((int(index), len(set(gpus.split(",")) - {""})))
    wanted = [(index, job.gpus) for index, job in enumerate(jobs)]
    if sorted(seen) != wanted:
        wrong = sorted(set(seen) ^ set(wanted))
        raise RuntimeError(f"{len(seen)} marks of {len(jobs)} jobs; wrong or missing: {wrong[:10]}")


def check_output(jobs: list[Job]) -> None:
    wanted = "".join(f"{line + 1}\n" for line in range(OUTPUT_LINES))
    for job in jobs:
        if job.output and job.output.read_text() != wanted:
            raise RuntimeError(f"{job.output} does not have its job's whole output")


def time_starts(submit: Callable[[Job], object], marks: Marks, count: int) -> list[float]:
    """The seconds from the start of a submission until its process runs, for one job at a time."""
    job = Job(f'echo > "{marks.path}"')
    times = []
    for _ in range(count):
        time.sleep(PAUSE_SECONDS)
        start = time.monotonic()
        submit(job)
        if not marks.read(1, start + TIMEOUT_SECONDS):
            raise TimeoutError("a job has not started")
        times.append(time.monotonic() - start)
    return times


def start_cells(times: list[float]) -> list[str]:
    """The median, the shortest and the longest, as cells of a table."""
    figures = (statistics.median(times), min(times), max(times))
    return [f"{seconds * 1000:,.1f} ms" for seconds in figures]
