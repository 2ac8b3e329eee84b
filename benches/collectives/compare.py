"""Times allreduce beside Open MPI, Gloo and memcpy, and prints Markdown tables.

The contestants take turns, round after round, so that a machine whose speed drifts treats them
alike. Times are medians over the rounds; a ratio is the median of the ratios within a round.
"""

import argparse
import json
import os
import secrets
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

SIZES = {"8 B": 8, "64 KiB": 64 << 10, "4 MiB": 4 << 20, "64 MiB": 64 << 20}
# For each number of ranks, the timed calls at each of SIZES.
ITERATIONS = {2: [5000, 2000, 100, 15], 8: [300, 100, 15, 5]}
DEADLINE_SECONDS = 600

# The microseconds of one call, for each of SIZES.
Times = list[float]
# Each contestant's times in each round.
Rounds = dict[str, list[Times]]


class Case(NamedTuple):
    size_bytes: int
    iterations: int
    warm_up: int


class FailureTiming(NamedTuple):
    # The cores that the other ranks used together while one rank was stopped.
    cores_while_stopped: float
    # From the kill until the last of the other ranks had named the killed one and exited.
    seconds_to_exit: float


def output_of(*command: object) -> str:
    arguments = [str(argument) for argument in command]
    return subprocess.run(
        arguments, stdout=subprocess.PIPE, check=True, text=True, timeout=DEADLINE_SECONDS
    ).stdout


def cases(ranks: int) -> list[Case]:
    return [
        Case(size_bytes, iterations, warm_up=iterations // 10 + 1)
        for size_bytes, iterations in zip(SIZES.values(), ITERATIONS[ranks], strict=True)
    ]


def time_peer(ranks: int, *command: object) -> Times:
    """Runs a program that takes each case as three arguments, and prints a time for each."""
    numbers = [number for case in cases(ranks) for number in case]
    return [float(line) for line in output_of(*command, *numbers).split()]


class Contestants:
    def __init__(self, tightknit: Path, mpi_program: Path) -> None:
        self.tightknit = tightknit
        self.mpi_program = mpi_program
        # The bytes that our rank 0 took beyond its arrays, for each setting and size.
        self.extra_memory: dict[str, list[int]] = {}

    def ours(self, ranks: int, transport: str, operation: str = "allreduce") -> Times:
        results = []
        for case in cases(ranks):
            flags = (
                f"--ranks {ranks} --transport {transport} --bytes {case.size_bytes} --format json"
                f" --iterations {case.iterations} --warm-up {case.warm_up}"
            )
            report = output_of(self.tightknit, "bench", operation, *flags.split())
            results += json.loads(report)["results"]
        if operation == "allreduce":
            extra = [result["extra_memory_bytes"] for result in results]
            self.extra_memory[f"{ranks} ranks, {transport}"] = extra
        return [result["median_us"] for result in results]

    def mpi(self, transport: str) -> Times:
        flags = f"-n 2 --bind-to core --mca pml ob1 --mca btl self,{transport}"
        as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
        loopback = ["--mca", "btl_tcp_if_include", "lo"]
        return time_peer(2, "mpirun", *as_root, *flags.split(), *loopback, self.mpi_program)

    def gloo(self, ranks: int) -> Times:
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", ranks]
        master = ["--master-addr", "127.0.0.1", "--master-port", 29517]
        script = Path(__file__).with_name("gloo.py")
        return time_peer(ranks, sys.executable, *torchrun, *master, script)

    def failure(self, transport: str) -> FailureTiming:
        """Stops one of 8 ranks amid allreduces, and then kills it."""
        clique = {
            "TIGHTKNIT_ROOT": f"@{secrets.token_hex()}",
            "TIGHTKNIT_CLIQUE_SECRET": secrets.token_hex(),
            "WORLD_SIZE": "8",
        }
        flags = f"bench allreduce --join --transport {transport} --bytes 4M --warm-up 1000000"
        ranks = [
            subprocess.Popen(
                [str(self.tightknit), *flags.split()],
                env=clique | {"RANK": str(rank)},
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(8)
        ]
        victim = ranks[3]
        others = ranks[4:] + ranks[:3]
        try:
            time.sleep(2)
            victim.send_signal(signal.SIGSTOP)
            time.sleep(0.5)
            before = processor_seconds(others)
            time.sleep(5)
            cores = (processor_seconds(others) - before) / 5

            victim.kill()
            killed_at = time.monotonic()
            for rank in others:
                _, log = rank.communicate(timeout=60)
                if "rank 3 exited" not in log:
                    sys.exit("a survivor did not name the killed rank")
            return FailureTiming(cores, time.monotonic() - killed_at)
        finally:
            for rank in ranks:
                rank.kill()


def processor_seconds(processes: list["subprocess.Popen[str]"]) -> float:
    ticks = 0
    for process in processes:
        stat = Path(f"/proc/{process.pid}/stat").read_text().split()
        user_ticks, system_ticks = stat[13:15]
        ticks += int(user_ticks) + int(system_ticks)
    return ticks / os.sysconf("SC_CLK_TCK")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(str(cell) for cell in cells) + " |")


def print_headings(*headings: str) -> None:
    print()
    print_row(*headings)
    print("|---" * len(headings) + "|")


def time_cell(microseconds: float) -> str:
    digits = 2 if microseconds < 100 else 0
    return f"{microseconds:,.{digits}f}"


def ratio_cell(ratios: list[float]) -> str:
    median = statistics.median(ratios)
    digits = 2 if median >= 0.05 else 3
    return f"**{median:.{digits}f}** ({min(ratios):.{digits}f} to {max(ratios):.{digits}f})"


def print_table(title: str, rounds: Rounds, compared: list[tuple[str, str]]) -> None:
    """Prints a row of times for each contestant, and a row of ratios for each compared pair."""
    print_headings(title, *SIZES)
    for name, times in rounds.items():
        medians = [statistics.median(column) for column in zip(*times, strict=True)]
        print_row(f"{name}, µs", *map(time_cell, medians))
    for ours, theirs in compared:
        cells = []
        for column in range(len(SIZES)):
            in_rounds = zip(rounds[ours], rounds[theirs], strict=True)
            cells.append(ratio_cell([a[column] / b[column] for a, b in in_rounds]))
        print_row(f"{ours} / {theirs}", *cells)


def take_turns(count: int, contestants: dict[str, Callable[[], Times]]) -> Rounds:
    rounds: Rounds = {name: [] for name in contestants}
    for _ in range(count):
        for name, run in contestants.items():
            rounds[name].append(run())
    return rounds


def compare_times(contestants: Contestants, rounds: int) -> None:
    shm = {
        "Tightknit": lambda: contestants.ours(2, "shm"),
        "Open MPI": lambda: contestants.mpi("vader"),
        "memcpy": lambda: contestants.ours(2, "shm", "memcpy"),
    }
    compared = [("Tightknit", "Open MPI"), ("Tightknit", "memcpy")]
    print_table("2 ranks, shared memory", take_turns(rounds, shm), compared)

    tcp = {
        "Tightknit": lambda: contestants.ours(2, "tcp"),
        "Open MPI": lambda: contestants.mpi("tcp"),
        "Gloo": lambda: contestants.gloo(2),
    }
    compared = [("Tightknit", "Open MPI"), ("Tightknit", "Gloo")]
    print_table("2 ranks, TCP", take_turns(rounds, tcp), compared)

    crowded = {
        "Shared memory": lambda: contestants.ours(8, "shm"),
        "TCP": lambda: contestants.ours(8, "tcp"),
        "Gloo": lambda: contestants.gloo(8),
    }
    compared = [("Shared memory", "Gloo"), ("TCP", "Gloo")]
    print_table("8 ranks on 2 cores", take_turns(min(rounds, 3), crowded), compared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tightknit", type=Path)
    parser.add_argument("mpi_program", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    two_cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, two_cores)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    contestants = Contestants(arguments.tightknit, arguments.mpi_program)

    compare_times(contestants, arguments.rounds)

    print_headings("Rank 0's extra memory, KiB", *SIZES)
    for name, extra in contestants.extra_memory.items():
        print_row(name, *(size >> 10 for size in extra))

    print_headings(
        "8 ranks, one of which fails", "Cores used while it is stopped", "Seconds to name it dead"
    )
    for transport in ("shm", "tcp"):
        timing = contestants.failure(transport)
        print_row(transport, f"{timing.cores_while_stopped:.3f}", f"{timing.seconds_to_exit:.3f}")


if __name__ == "__main__":
    main()
