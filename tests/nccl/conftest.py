"""A machine with the fake NVML, the stand-in for CUDA, and one of NVIDIA's NCCL wheels."""

import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TIGHTKNIT = Path(os.environ["TIGHTKNIT_BUILD"]) / "tightknit"
WHEELS = Path(os.environ["NVIDIA_WHEELS"])
DEADLINE = 300
# These keep NCCL on loopback, and its buffers small enough for 8 ranks on one host.
NCCL_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_MAX_NCHANNELS": "2",
    "NCCL_BUFFSIZE": "262144",
    "NCCL_CHECK_POINTERS": "1",
    # By default NCCL keeps dialling a dead rank for a minute.
    "NCCL_SOCKET_RETRY_CNT": "8",
}


@dataclass
class Machine:
    env: dict

    def start(self, *arguments, **variables):
        return subprocess.Popen(
            [TIGHTKNIT, *map(str, arguments)],
            env=self.env | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, code=0, **variables):
        return finish(self.start(*arguments, **variables), code)

    def run_script(self, ranks, script):
        program = [sys.executable, "-c", textwrap.dedent(script)]
        here = str(Path(__file__).parent)
        return self.run("run", "--gpus", ranks, "--", *program, PYTHONPATH=here).stdout

    def start_ranks(self, count, *arguments, on_own_hosts=False, **variables):
        """Starts ranks with no launcher, which would stop the others once one has failed."""
        clique = {
            "TIGHTKNIT_ROOT": f"@test/{os.urandom(8).hex()}",
            "TIGHTKNIT_CLIQUE_SECRET": "secret",
            "WORLD_SIZE": str(count),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
        }
        processes = []
        for rank in range(count):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            if on_own_hosts:
                own["NCCL_HOSTID"] = f"host-{rank}"
            processes.append(self.start(*arguments, **clique, **own, **variables))
        return processes


def finish(process, code):
    try:
        stdout, stderr = process.communicate(timeout=DEADLINE)
    finally:
        process.kill()
    assert process.returncode == code, stdout[-3000:] + stderr[-3000:]
    return subprocess.CompletedProcess(process.args, code, stdout, stderr)


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    headers = WHEELS / "headers/nvidia/cu13/include"
    stand_in = sorted((ROOT / "tests/nccl/cuda_stand_in").glob("*.c"))
    flags = ["-shared", "-fPIC", "-O1", "-pthread", "-Wall", "-Werror", "-Wl,-Bsymbolic"]
    for name, inputs in [
        ("libnvidia-ml.so.1", [ROOT / "tests/fakes/nvml.c"]),
        ("libcuda.so.1", ["-isystem", headers, *stand_in]),
    ]:
        output = [f"-Wl,-soname,{name}", "-o", folder / name]
        subprocess.run(["cc", *flags, *output, *inputs], check=True)
    return folder


@pytest.fixture(scope="session", params=["old", "newest"])
def machine(request, libraries):
    packages = WHEELS / request.param
    library = packages / "nvidia/nccl/lib/libnccl.so.2"
    listing = subprocess.run(["nm", library], capture_output=True, check=True, text=True).stdout
    can_revoke = " ncclCommRevoke\n" in listing
    assert can_revoke == (request.param == "newest")

    symbols = libraries / f"{request.param}.symbols"
    with symbols.open("w") as file:
        for line in listing.splitlines():
            address, _, name = line.partition(" t ")
            if name.startswith("cuda"):
                print(address, name, file=file)

    env = NCCL_SETTINGS | {
        "PATH": os.environ["PATH"],
        "LD_LIBRARY_PATH": str(libraries),
        "TIGHTKNIT_NCCL_LIBRARY": str(library),
        "TIGHTKNIT_TRANSPORT": "nccl",
        "TIGHTKNIT_SYSFS": str(libraries / "no-sysfs"),
        "STAND_IN_SYMBOLS": str(symbols),
        "FAKE_DIR": str(libraries),
        "FAKE_MACHINE": "hgx",
    }
    return Machine(env)
