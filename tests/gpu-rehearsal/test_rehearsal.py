"""Every step of tests/gpu/run, from a bundle, on the fake libraries and with no cargo."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUNDLE = Path(os.environ["GPU_BUNDLE"])
STAND_INS = Path(__file__).parent / "stand_ins"
PATH = f"{Path(sys.executable).parent}:/usr/bin:/bin"
NAMES = ["machine", "topo", "agent", "sharing", "demo", "selftest", "ddp"]
NAMES += ["tensors", "streams", "graph", "killed-rank", "measure"]


@pytest.fixture
def rehearse(tmp_path):
    cuda = tmp_path / "libcuda.so.1"
    nccl = tmp_path / "libnccl.so.2"
    nvml = tmp_path / "libnvidia-ml.so.1"
    for library, inputs in [(cuda, ["cuda.c"]), (nccl, ["nccl.c", cuda]), (nvml, ["nvml.c"])]:
        flags = ["-shared", "-fPIC", "-O1", "-pthread", f"-Wl,-soname,{library.name}"]
        subprocess.run(["cc", *flags, "-o", library, *inputs], cwd=ROOT / "tests/fakes", check=True)

    def rehearse(machine, *options, **variables):
        env = {
            "PATH": f"{STAND_INS}:{PATH}",
            "PYTHONPATH": str(STAND_INS),
            "LD_LIBRARY_PATH": str(tmp_path),
            "TIGHTKNIT_NCCL_LIBRARY": str(nccl),
            "TIGHTKNIT_SYSFS": str(tmp_path / "no-sysfs"),
            "CUDA_VISIBLE_DEVICES": "0" if machine == "single" else "0,1",
            "GLOO_SOCKET_IFNAME": "lo",
            "FAKE_DIR": str(tmp_path),
            "FAKE_MACHINE": machine,
            "FAKE_UUID_SUFFIX": f"-{os.urandom(4).hex()}",
        }
        report = tmp_path / "report.txt"
        # The stand-ins are far slower than a GPU, and a test judges no time.
        command = [BUNDLE / "run", "--report", report, "--time-factor", "10", *options]
        outcome = subprocess.run(command, env=env | variables, cwd=tmp_path, check=False)
        return outcome.returncode, report.read_text()

    return rehearse


def verdicts(report):
    summary = report.split("\n\n")[1]
    return [tuple(line.split()[:2]) for line in summary.splitlines()]


@pytest.mark.parametrize("machine", ["single", "desktop"])
def test_every_check_passes(rehearse, machine):
    code, report = rehearse(machine)
    assert (code, verdicts(report)) == (0, [("ok", name) for name in NAMES]), report
    assert "Simulated GPU" in report


def test_faults_fail_their_checks_and_the_rest_still_run(rehearse):
    names = ["topo", "agent", "demo", "selftest", "graph"]
    faults = {"FAKE_FAULT": "wrong-sum", "FAKE_SMI_LINK": "SYS"}
    code, report = rehearse("desktop", "--only", *names, **faults)
    expected = [("ok" if name == "agent" else "FAILED", name) for name in names]
    assert (code, verdicts(report)) == (1, expected), report
    assert "replay 1 of a graph: 1 of 262147 values" in report


def test_a_check_that_hangs_is_ended_and_the_next_one_runs(rehearse):
    options = ["--only", "demo", "selftest", "--time-factor", "0.05"]
    code, report = rehearse("desktop", *options, FAKE_FAULT="hang")
    assert (code, verdicts(report)) == (1, [("FAILED", "demo"), ("FAILED", "selftest")]), report
    assert "ran out waiting" in report


def test_without_a_gpu_it_fails_and_says_why(tmp_path):
    smi = tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho No devices were found\nexit 6\n")
    smi.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{PATH}"}
    run = [ROOT / "tests/gpu/run"]
    outcome = subprocess.run(run, env=env, capture_output=True, check=False, text=True)
    assert outcome.returncode == 1 and "has no NVIDIA GPU" in outcome.stderr


def test_the_time_limits_add_up_to_under_9_minutes(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/gpu")
    checks = runpy.run_path(str(ROOT / "tests/gpu/checks.py"))["CHECKS"]
    # Killing what a check has left takes up to 2 s more.
    assert sum(check.seconds + 2 for check in checks) < 9 * 60
