"""Processes that the tests start and signal, always by their id."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import pytest

BINARY = os.environ["TIGHTKNIT_BINARY"]
IS_LONG = os.environ.get("TIGHTKNIT_FAULTS") == "long"

T = TypeVar("T")


class Daemon:
    """A process that can be started again after it has been killed."""

    def __init__(self, log: Path, *command: object) -> None:
        self.log = log
        self.command = [str(word) for word in command]
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> "Daemon":
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)
        return self

    def signal(self, number: int) -> None:
        assert self.process
        assert self.process.poll() is None, self.log.read_text()[-2000:]
        self.process.send_signal(number)

    def stop(self, number: int) -> int:
        self.signal(number)
        assert self.process
        return self.process.wait(30)


# Takes a name for the log, and the words of a command.
MakeDaemon = Callable[..., Daemon]


@pytest.fixture
def daemon(tmp_path: Path) -> Iterator[MakeDaemon]:
    """Makes daemons, and kills them at the end of the test."""
    made: list[Daemon] = []

    def make(name: str, *command: object) -> Daemon:
        made.append(Daemon(tmp_path / f"{name}.log", *command))
        return made[-1]

    yield make
    for each in made:
        if each.process:
            each.process.kill()
            each.process.wait()


def shell(script: str, cwd: Path | None = None) -> str:
    command = ["sh", "-ec", script]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def eventually(condition: Callable[[], T | None], seconds: float = 60, pause: float = 0.02) -> T:
    """Waits for a true answer, and returns it."""
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return answer
