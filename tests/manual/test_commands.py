"""Runs each `sh` block of the manual as a reader would type it, in a folder of its own."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from elsewhere import ELSEWHERE
from pages import PAGES, ROOT

BUILD = Path(os.environ["TIGHTKNIT_BUILD"])
DEADLINE = 120
OTHER_LANGUAGES = {"text", "json", "yaml", "xml", "rust", "python", "java", "csv"}
# Commands that hold their terminal, and what they print once they are at work.
LASTING = {
    "tightknit serve": "listening",
    "tightknit demo --serve": "http://",
    "tightknit agent": "registered",
    "tightknit health": "healthy",
    "tightknit events --follow": "n3",
    "curl -N": "data:",
}
# What a block that starts no service finds running.
CLUSTER = [
    "tightknit serve",
    *(
        f"tightknit agent --node n{node} --topology mesh.txt --launch-as root --allow-root"
        for node in range(4)
    ),
    "until [ $(tightknit nodes | grep -c launches) = 4 ]; do sleep 0.05; done",
]
STREAM_OF_EVENTS = (
    "while sleep 0.2; do tightknit nodes cordon n3; tightknit nodes uncordon n3; done &"
)
NEEDS_CLUSTER = re.compile(
    r"--remote|/v1/jobs|measure --nodes"
    r"|tightknit (submit|shell|events|history|backup|queues load)"
)
NEEDS_SERVICE = re.compile(r"7450|tightknit (agent|nodes|allocate|list|explain)")

FENCES = {
    f"{page.name}:{token.map[0] + 1}": token
    for page, tokens in PAGES.items()
    for token in tokens
    if token.type in ("fence", "code_block")
}


def commands(block):
    """A command goes on while its line ends in a backslash, a quote is open or a here-document runs."""
    command = ""
    for line in block.splitlines(keepends=True):
        command += line
        check = subprocess.run(
            ["bash", "-n"], input=command.encode(), capture_output=True, check=False
        )
        if not line.endswith("\\\n") and not check.stderr:
            if command.strip()[:1] not in ("", "#"):
                yield command.strip()
            command = ""
    assert not command, "it is not valid shell"


def runs_elsewhere(command):
    program = command.split()[0]
    if re.match(r"(\.ci|tests|benches|packaging|fuzz)/", program):
        assert os.access(ROOT / program, os.X_OK), f"there is no script {program}"
        return True
    for start, suite, words in ELSEWHERE:
        if command.startswith(start):
            found = subprocess.run(["grep", "-rqF", "--", words, ROOT / suite], check=False)
            assert found.returncode == 0, f"{suite} no longer runs `{command}`"
            return True
    return False


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    """The environment of a machine with a cube mesh of fake GPUs."""
    folder = tmp_path_factory.mktemp("machine")
    nvml = [ROOT / "tests/fakes/nvml.c", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run(["cc", "-shared", "-fPIC", *nvml], check=True)
    (folder / "python").symlink_to(sys.executable)
    (folder / "tightknit").symlink_to(BUILD / "tightknit")
    (folder / "nvidia-smi").write_text('#!/bin/sh\n[ "$*" = "topo -m" ] && exec tightknit topo\n')
    # A refusal over HTTP must fail its command.
    (folder / ".curlrc").write_text("fail-with-body\n")
    (folder / "nvidia-smi").chmod(0o755)
    places = ["LD_LIBRARY_PATH", "FAKE_DIR", "TIGHTKNIT_SYSFS", "CURL_HOME"]
    return dict.fromkeys(places, str(folder)) | {
        "PATH": f"{folder}:/usr/bin:/bin",
        "FAKE_MACHINE": "mesh",
        "WANDB_API_KEY": "the reader's own",
    }


def script(lines):
    """One shell runs them all, so that variables carry over. A lasting command must outlast it."""
    yield "set -euo pipefail; lasting=()"
    for number, line in enumerate(lines):
        line = line.replace("cargo run --", "tightknit")
        yield f"echo {shlex.quote('$ ' + line)}"
        if sign := next((sign for start, sign in LASTING.items() if line.startswith(start)), None):
            yield f"{{ exec {line}\n}} >{number}.log 2>&1 & lasting+=($!)"
            yield f"until grep -qs {sign} {number}.log; do kill -0 $! || {{ cat {number}.log; exit 1; }}; sleep 0.05; done"
        else:
            yield line
    yield 'for each in "${lasting[@]}"; do kill -0 "$each"; done'


@pytest.mark.parametrize(
    "name", [name for name in FENCES if FENCES[name].info not in OTHER_LANGUAGES]
)
def test_a_block_runs(name, machine, tmp_path):
    assert FENCES[name].info == "sh", "a block is `sh`, or names another language"
    lines = [line for line in commands(FENCES[name].content) if not runs_elsewhere(line)]
    text = "\n".join(lines)
    if "events" in text:
        lines = [STREAM_OF_EVENTS, *lines]
    if "tightknit serve" not in text:
        if NEEDS_CLUSTER.search(text):
            lines = CLUSTER + lines
        elif NEEDS_SERVICE.search(text):
            lines = CLUSTER[:1] + lines
    dumps = ["tightknit topo >mesh.txt", "tightknit topo --format json >known-good.json"]
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "train.py").write_text("import os\nprint('rank', os.environ['RANK'])\n")

    # A network and processes of its own: each block has the default port, and leaves nothing running.
    own = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    shell = [
        "bash",
        "-c",
        "\n".join([f"{shutil.which('ip')} link set lo up", *script(dumps + lines)]),
    ]
    outcome = subprocess.run(
        ["timeout", "--signal=KILL", str(DEADLINE), *own, *shell],
        cwd=tmp_path,
        env=machine | {"HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path / "state")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert outcome.returncode == 0, outcome.stdout
