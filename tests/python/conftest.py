import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("TIGHTKNIT_BUILD", ROOT / "target/debug"))
DEADLINE = 180


@pytest.fixture
def run():
    """Runs a command under `tightknit run`, on simulated GPUs."""

    def run(gpus, *command, code=0, **variables):
        topology = ["--topology", ROOT / "examples/pairs.txt"]
        outcome = subprocess.run(
            [BUILD / "tightknit", "run", "--gpus", str(gpus), *topology, "--", *command],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
            text=True,
            timeout=DEADLINE,
        )
        assert outcome.returncode == code, outcome.stdout + outcome.stderr
        return outcome

    return run


@pytest.fixture
def ranks(run):
    """Runs a script on each rank, with `clique` joined."""

    def ranks(count, script, **settings):
        start = "import os, signal, threading, time, numpy as np, pytest, tightknit\n"
        start += "clique = tightknit.join()\nrank, size = clique.rank, clique.size\n"
        return run(count, sys.executable, "-c", start + textwrap.dedent(script), **settings)

    return ranks
