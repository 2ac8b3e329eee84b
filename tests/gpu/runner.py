"""What a check works with: processes under one deadline, whose output goes into the report."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"
SHOWN_LINES = 60


class CheckFailed(Exception):
    """The message says what was wrong."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckFailed(problem)


class Process:
    """A command in a process group of its own, with its output in files."""

    def __init__(self, command: list[str], env: dict[str, str], folder: Path) -> None:
        self.command = shlex.join(command)
        files = Path(tempfile.mkdtemp(dir=folder))
        self._stdout = files / "stdout"
        self._stderr = files / "stderr"
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.child = subprocess.Popen(
                command,
                env=env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    @property
    def stdout(self) -> str:
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return self._stderr.read_text(errors="replace")

    def kill(self) -> None:
        if self.child.poll() is None:
            os.killpg(self.child.pid, signal.SIGKILL)
        # A process that is stuck in the driver cannot be waited for without a limit.
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(1)

    def transcript(self) -> str:
        lines = [f"$ {self.command}"]
        lines += self.stdout.splitlines()[-SHOWN_LINES:]
        lines += self.stderr.splitlines()[-SHOWN_LINES:]
        lines.append(f"(exit code {self.child.returncode})")
        return "\n".join(lines)


class Runner:
    """One check's processes. Each wait ends at the check's deadline."""

    def __init__(self, bundle: Path, folder: Path, env: dict[str, str], seconds: float) -> None:
        self.bundle = bundle
        self.folder = folder
        self._env = env
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._processes: list[Process] = []

    def tightknit(self, *arguments: object) -> list[str]:
        return [str(self.bundle / "tightknit"), *map(str, arguments)]

    def program(self, name: str, *arguments: object) -> list[str]:
        return [sys.executable, str(PROGRAMS / name), *map(str, arguments)]

    def start(self, command: list[str], **variables: str) -> Process:
        process = Process(command, self._env | variables, self.folder)
        self._processes.append(process)
        return process

    def wait(self, process: Process, code: int = 0) -> Process:
        self.wait_until(lambda: process.child.poll() is not None, f"`{process.command}` to end")
        found = process.child.returncode
        last_words = "".join(process.stderr.strip().splitlines()[-1:])
        require(found == code, f"`{process.command}` ended with {found}: {last_words}")
        return process

    def run(self, command: list[str], **variables: str) -> str:
        """Runs a command that must succeed, and returns its standard output."""
        return self.wait(self.start(command, **variables)).stdout

    def wait_until(self, condition: Callable[[], object], subject: str) -> None:
        while not condition():
            is_in_time = time.monotonic() < self._deadline
            require(is_in_time, f"the check's {self._seconds:.0f} s ran out waiting for {subject}")
            time.sleep(0.05)

    def close(self) -> str:
        """Kills what still runs, and returns the transcript of every command."""
        for process in self._processes:
            process.kill()
        return "\n\n".join(process.transcript() for process in self._processes)
