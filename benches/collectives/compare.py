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

SIZES = {"8 B": 8, "64 KiB": 64 << 10, "4 MiB": 4 << 20, "64 MiB": 64 << 20}
ITERATIONS = {2: [5000, 2000, 100, 15], 8: [300, 100, 15, 5]}
DEADLINE_SECONDS = 600

Times = list[float]
Rounds = dict[str, list[Times]]


def output(*command: object) -> str:
    arguments = [str(argument) for argument in command]
    return subprocess.run(
        arguments, stdout=subprocess.PIPE, check=True, text=True, timeout=DEADLINE_SECONDS
    ).stdout


def plan(ranks: int) -> list[tuple[int, int, int]]:
    pairs = zip(SIZES.values(), ITERATIONS[ranks], strict=True)
    return [(size, count, count // 10 + 1) for size, count in pairs]


def peer(ranks: int, *command: object) -> Times:
    numbers = [number for triple in plan(ranks) for number in triple]
    return [float(line) for line in output(*command, *numbers).split()]


class Contestants:
    def __init__(self, tightknit: Path, mpi_program: Path) -> None:
        self.tightknit, self.mpi_program = tightknit, mpi_program
        self.extra_memory: dict[str, list[int]] = {}

    def ours(self, ranks: int, transport: str, operation: str = "allreduce") -> Times:
        results = []
        for size, iterations, warm_up in plan(ranks):
            flags = f"--ranks {ranks} --transport {transport} --bytes {size} --format json"
            counts = f"--iterations {iterations} --warm-up {warm_up}"
            report = output(self.tightknit, "bench", operation, *flags.split(), *counts.split())
            results += json.loads(report)["results"]
        if operation == "allreduce":
            extra = [result["extra_memory_bytes"] for result in results]
            self.extra_memory[f"{ranks} ranks, {transport}"] = extra
        return [result["median_us"] for result in results]

    def mpi(self, transport: str) -> Times:
        flags = f"-n 2 --bind-to core --mca pml ob1 --mca btl self,{transport}"
        as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
        loopback = ["--mca", "btl_tcp_if_include", "lo"]
        return peer(2, "mpirun", *as_root, *flags.split(), *loopback, self.mpi_program)

    def gloo(self, ranks: int) -> Times:
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", ranks]
        place = ["--master-addr", "127.0.0.1", "--master-port", 29517]
        return peer(ranks, sys.executable, *torchrun, *place, Path(__file__).with_name("gloo.py"))

    def failure(self, transport: str) -> tuple[float, float]:
        """Stops one of 8 ranks amid allreduces, and then kills it.

        Returns the share of a core that the others used together while they waited, and the seconds
        from the kill until the last of them had named it and exited.
        """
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
        victim, *others = ranks[3:] + ranks[:3]
        try:
            time.sleep(2)
            victim.send_signal(signal.SIGSTOP)
            time.sleep(0.5)
            before = processor_seconds(others)
            time.sleep(5)
            share = (processor_seconds(others) - before) / 5
            victim.kill()
            since = time.monotonic()
            if not all("rank 3 exited" in rank.communicate(timeout=60)[1] for rank in others):
                sys.exit("a survivor did not name the killed rank")
            return share, time.monotonic() - since
        finally:
            for rank in ranks:
                rank.kill()


def processor_seconds(processes: list["subprocess.Popen[str]"]) -> float:
    stats = [Path(f"/proc/{process.pid}/stat").read_text().split() for process in processes]
    return sum(int(stat[13]) + int(stat[14]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def row(*cells: object) -> None:
    print("| " + " | ".join(str(cell) for cell in cells) + " |")


def table(title: str, rounds: Rounds, pairs: list[tuple[str, str]]) -> None:
    print()
    row(title, *SIZES)
    print("|---" * (len(SIZES) + 1) + "|")
    for name, times in rounds.items():
        medians = [statistics.median(column) for column in zip(*times, strict=True)]
        row(f"{name}, µs", *(f"{us:,.{2 if us < 100 else 0}f}" for us in medians))
    for ours, theirs in pairs:
        cells = []
        for size in range(len(SIZES)):
            in_rounds = zip(rounds[ours], rounds[theirs], strict=True)
            ratios = [a[size] / b[size] for a, b in in_rounds]
            digits = 2 if statistics.median(ratios) >= 0.05 else 3
            low, middle, high = (f"{f(ratios):.{digits}f}" for f in (min, statistics.median, max))
            cells.append(f"**{middle}** ({low} to {high})")
        row(f"{ours} / {theirs}", *cells)


def take_turns(count: int, contestants: dict[str, Callable[[], Times]]) -> Rounds:
    rounds: Rounds = {name: [] for name in contestants}
    for _ in range(count):
        for name, run in contestants.items():
            rounds[name].append(run())
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tightknit", type=Path)
    parser.add_argument("mpi_program", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    each = Contestants(arguments.tightknit, arguments.mpi_program)

    shm = {
        "Tightknit": lambda: each.ours(2, "shm"),
        "Open MPI": lambda: each.mpi("vader"),
        "memcpy": lambda: each.ours(2, "shm", "memcpy"),
    }
    pairs = [("Tightknit", "Open MPI"), ("Tightknit", "memcpy")]
    table("2 ranks, shared memory", take_turns(arguments.rounds, shm), pairs)
    tcp = {
        "Tightknit": lambda: each.ours(2, "tcp"),
        "Open MPI": lambda: each.mpi("tcp"),
        "Gloo": lambda: each.gloo(2),
    }
    pairs = [("Tightknit", "Open MPI"), ("Tightknit", "Gloo")]
    table("2 ranks, TCP", take_turns(arguments.rounds, tcp), pairs)
    crowded = {
        "Shared memory": lambda: each.ours(8, "shm"),
        "TCP": lambda: each.ours(8, "tcp"),
        "Gloo": lambda: each.gloo(8),
    }
    pairs = [("Shared memory", "Gloo"), ("TCP", "Gloo")]
    table("8 ranks on 2 cores", take_turns(min(arguments.rounds, 3), crowded), pairs)

    print()
    row("Rank 0's extra memory, KiB", *SIZES)
    print("|---" * (len(SIZES) + 1) + "|")
    for name, extra in each.extra_memory.items():
        row(name, *(size >> 10 for size in extra))

    print()
    row("8 ranks, one of which fails", "Cores used while it is stopped", "Seconds to name it dead")
    print("|---|---|---|")
    for transport in ("shm", "tcp"):
        row(transport, *(f"{figure:.3f}" for figure in each.failure(transport)))


if __name__ == "__main__":
    main()
