"""What the benchmark asks of each scheduler, and how it sees that a job has run."""

import os
import select
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

GPUS = 8
TIMEOUT_SECONDS = 30
# All jobs get the same few variables, whatever the caller's shell has.
ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C"}


@dataclass(frozen=True)
class Job:
    """A shell script that runs once, on `gpus` GPUs."""

    script: str
    gpus: int = 1
    output: Path | None = None


class Contestant(ABC):
    """A scheduler with one node. Closing `cleanup` stops its daemons."""

    # The variables in which a job finds its GPUs, and its index in an array.
    gpus_variable: str
    index_variable: str

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.environment = dict(ENVIRONMENT)
        self.cleanup = ExitStack()

    @abstractmethod
    def start(self) -> None:
        """Returns once a job could run."""

    @abstractmethod
    def submit(self, job: Job) -> None: ...

    @abstractmethod
    def submit_array(self, job: Job, count: int) -> None: ...

    @abstractmethod
    def count_succeeded(self) -> int:
        """How many jobs have succeeded, by the scheduler's own account."""

    def start_daemon(self, name: str, *command: str | Path) -> None:
        with open(self.folder / f"{name}.log", "w") as log:
            daemon = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.environment
            )
        self.cleanup.callback(daemon.wait, TIMEOUT_SECONDS)
        self.cleanup.callback(daemon.terminate)

    def call(self, *command: str | Path) -> str:
        """The output of a command that must succeed."""
        # With a timeout, Python would poll for the exit, and slow each submission by a millisecond.
        # The deadline is that of the whole run.
        done = subprocess.run(
            command,
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode != 0:
            raise RuntimeError(f"{command[0]} failed: {done.stderr}")
        return done.stdout


class Marks:
    """A named pipe, to which each job writes a line as its last act."""

    def __init__(self, path: Path) -> None:
        os.mkfifo(path)
        self.path = path
        # Being a writer too, we see no end of file between two jobs.
        self.pipe = os.open(path, os.O_RDWR)

    def read(self, count: int, deadline: float) -> list[str]:
        """The next `count` lines, or as many as come before the deadline."""
        received = b""
        while received.count(b"\n") < count:
            time_left = max(deadline - time.monotonic(), 0)
            readable, _, _ = select.select([self.pipe], [], [], time_left)
            if not readable:
                break
            received += os.read(self.pipe, 1 << 16)
        return received.decode().splitlines()


def wait_until(what: str, is_so: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        try:
            if is_so():
                return
            problem = "it is not so"
        except (OSError, RuntimeError) as error:
            problem = str(error)
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain until {what}: {problem}")
        time.sleep(0.1)


def cpu_seconds() -> float:
    """The CPU time of all processes of our namespace, with that of their ended children."""
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = stat.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        # These are utime, stime, cutime and cstime.
        ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")
