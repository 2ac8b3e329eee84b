"""Times short jobs under Tightknit, Slurm and HyperQueue, and prints Markdown tables.

Start it through `run`, which gives it namespaces of its own.
"""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import TypeVar

from contestant import Contestant, Job, Marks, wait_until
from loads import LOADS, Timing, start_cells, time_load, time_starts
from ours import Tightknit, TightknitOverRest
from peer_hyperqueue import HyperQueue
from peer_slurm import SCHEDULER_PARAMETERS, Slurm

NAMES = {
    "command": "Tightknit, command",
    "rest": "Tightknit, REST",
    "hyperqueue": "HyperQueue",
    "slurm": "Slurm",
}
PARTS = [*LOADS, "start", "large-array"]
LARGE_ARRAY = 100_000
STARTS = 30

AnyContestant = TypeVar("AnyContestant", bound=Contestant)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for set_by_run in ("--binary", "--slurm", "--scratch"):
        parser.add_argument(set_by_run, type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--jobs", type=int, default=1000, help="in each load; at most 2,000")
    parser.add_argument("--rounds", type=int, default=5, help="Slurm runs only in the first")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--schedulers", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument(
        "--slurm-parameters", default=SCHEDULER_PARAMETERS, help="its SchedulerParameters"
    )
    arguments = parser.parse_args()
    # The marks of more jobs could fill their pipe while jobs are still being submitted.
    if not 1 <= arguments.jobs <= 2000 or arguments.rounds < 1:
        parser.error("give 1 to 2,000 jobs, and at least one round")
    return arguments


def maker(scheduler: str, arguments: argparse.Namespace) -> Callable[[Path], Contestant]:
    makers: dict[str, Callable[[Path], Contestant]] = {
        "command": lambda folder: Tightknit(folder, arguments.binary),
        "rest": lambda folder: TightknitOverRest(folder, arguments.binary),
        "hyperqueue": HyperQueue,
        "slurm": lambda folder: Slurm(folder, arguments.slurm, arguments.slurm_parameters),
    }
    return makers[scheduler]


@contextmanager
def running(make: Callable[[Path], AnyContestant], scratch: Path) -> Iterator[AnyContestant]:
    """A new cluster with a folder of its own. After a failure, its logs are printed."""
    with TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        contestant = make(Path(folder))
        with contestant.cleanup:
            try:
                contestant.start()
                yield contestant
            except Exception:
                for log in contestant.folder.glob("*.log"):
                    print(f"{log.name}:\n{log.read_text()[-2000:]}", file=sys.stderr)
                raise


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    print(f"| {' | '.join(headings)} |")
    print("|---" * len(headings) + "|")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def time_rounds(load: str, arguments: argparse.Namespace) -> dict[str, list[Timing]]:
    timings = defaultdict(list)
    for round_number in range(arguments.rounds):
        for scheduler in arguments.schedulers:
            if scheduler == "slurm" and round_number > 0:
                continue
            with running(maker(scheduler, arguments), arguments.scratch) as contestant:
                timing = time_load(contestant, LOADS[load], arguments.jobs)
            print(f"{load}, {scheduler}: {timing.seconds:.2f} s", file=sys.stderr)
            timings[scheduler].append(timing)
    return timings


def compare_loads(loads: list[str], arguments: argparse.Namespace) -> None:
    rows = []
    for load in loads:
        timings = time_rounds(load, arguments)
        seconds = {name: [timing.seconds for timing in each] for name, each in timings.items()}
        for scheduler, times in seconds.items():
            cpu = median(timing.cpu_seconds for timing in timings[scheduler])
            row = [load, NAMES[scheduler], f"{median(times):.2f}"]
            row += [f"{min(times):.2f} to {max(times):.2f}", f"{cpu:.1f}"]
            for peer in ("hyperqueue", "slurm"):
                has_run = peer in seconds
                row.append(f"{median(times) / median(seconds[peer]):.3g}" if has_run else "not run")
            rows.append(row)
    headings = ["Load", "Scheduler", "Seconds", "Range", "CPU seconds"]
    print_table([*headings, "Beside HyperQueue", "Beside Slurm"], rows)


def compare_starts(arguments: argparse.Namespace) -> None:
    rows = []
    for scheduler in arguments.schedulers:
        with running(maker(scheduler, arguments), arguments.scratch) as contestant:
            times = time_starts(contestant.submit, Marks(contestant.folder / "marks"), STARTS)
        rows.append([NAMES[scheduler], *start_cells(times)])
    print_table(["From submission to process", "Median", "Shortest", "Longest"], rows)


def time_beside_array(cluster: Tightknit, size: int, script: str) -> list[str]:
    """Submits an array to node a, and then times another user's starts on node b."""
    cluster.add_node("b")
    accepted = "no array"
    if size > 0:
        start = time.monotonic()
        flags = ["--array", f"1-{size}", "--node", "a", "--user", "user-a"]
        array = cluster.submit_with_flags(Job(script), *flags)
        accepted = f"{(time.monotonic() - start) * 1000:,.1f} ms"

    def submit(job: Job) -> None:
        cluster.submit_with_flags(job, "--node", "b", "--user", "user-b")

    times = time_starts(submit, Marks(cluster.folder / "marks"), STARTS)
    if size > 0:
        counts = cluster.get_afresh(f"/v1/jobs/{array}")["array"]
        if not counts["running"] or counts["failed"]:
            raise RuntimeError(f"the array did not run throughout: {counts}")
        # Jobs outlast their agent, so they must end first.
        cluster.call(cluster.binary, "cancel", array)
        path = f"/v1/jobs/{array}"
        wait_until("the array has ended", lambda: bool(cluster.get_afresh(path).get("ended_ms")))
    return [accepted, *start_cells(times)]


def measure_large_array(arguments: argparse.Namespace) -> None:
    cases = {
        "None": (0, ""),
        f"{LARGE_ARRAY:,} long jobs": (LARGE_ARRAY, "exec sleep 600"),
        f"{LARGE_ARRAY:,} trivial jobs": (LARGE_ARRAY, "true"),
    }
    rows = []
    for name, (size, script) in cases.items():
        with running(lambda folder: Tightknit(folder, arguments.binary), arguments.scratch) as ours:
            rows.append([name, *time_beside_array(ours, size, script)])
    headings = ["Array", "Accepted in", "Another user's start, median", "Shortest", "Longest"]
    print_table(headings, rows)


def main() -> None:
    arguments = parse_arguments()
    loads = [part for part in arguments.parts if part in LOADS]
    if loads:
        compare_loads(loads, arguments)
    if "start" in arguments.parts:
        compare_starts(arguments)
    if "large-array" in arguments.parts:
        measure_large_array(arguments)


if __name__ == "__main__":
    main()
