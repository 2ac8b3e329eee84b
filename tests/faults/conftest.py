"""Processes that the tests start and signal, always by their id."""

import os
import subprocess
import time

import pytest

BINARY = os.environ["TIGHTKNIT_BINARY"]
IS_LONG = os.environ.get("TIGHTKNIT_FAULTS") == "long"


class Daemon:
    def __init__(self, log, *command):
        self.log, self.command, self.process = log, [str(word) for word in command], None

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)
        return self

    def signal(self, number):
        assert self.process.poll() is None, self.log.read_text()[-2000:]
        self.process.send_signal(number)

    def stop(self, number):
        self.signal(number)
        return self.process.wait(30)


@pytest.fixture
def daemon(tmp_path):
    """Makes a daemon of a name and a command, and kills it at the end."""
    made = []

    def make(name, *command):
        made.append(Daemon(tmp_path / f"{name}.log", *command))
        return made[-1]

    yield make
    for each in made:
        if each.process:
            each.process.kill()
            each.process.wait()


def shell(script, **options):
    done = subprocess.run(
        ["sh", "-ec", script], capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return answer
