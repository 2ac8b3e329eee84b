"""Stands in for what the GPU Operator leaves on a node whose driver runs in a container.

It is written from the source of Operator 26.7 and toolkit 1.20. As a program, this file is its nvidia-ctk.
"""

import argparse
import ctypes
import json
import subprocess
import sys
from pathlib import Path

DRIVER = Path("/run/nvidia/driver")
TOOLKIT = Path("/run/nvidia/toolkit")
VALIDATIONS = Path("/run/nvidia/validations")
NVML = "lib64/libnvidia-ml.so.1"
CHANNELS = "dev/nvidia-caps-imex-channels"


def install():
    for folder in [DRIVER / "lib64", DRIVER / CHANNELS, TOOLKIT, VALIDATIONS, Path("/run/cdi")]:
        folder.mkdir(parents=True, exist_ok=True)
    fake = Path(__file__).parents[1] / "fakes/nvml.c"
    source = f"""#include "{fake}"
        __attribute__((constructor)) static void choose_machine(void) {{
            setenv("FAKE_MACHINE", "mesh", 1);
            setenv("FAKE_DIR", "/nowhere", 1);
        }}"""
    compiler = ["cc", "-shared", "-fPIC", "-o", DRIVER / NVML, "-xc", "-"]
    subprocess.run(compiler, input=source, text=True, check=True, timeout=120)
    (DRIVER / CHANNELS / "channel0").touch()
    program = TOOLKIT / "nvidia-ctk.real"
    program.write_text(f"#!{sys.executable}\n{Path(__file__).read_text()}")
    program.chmod(0o755)
    roots = f"IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT={DRIVER}\nNVIDIA_DEV_ROOT={DRIVER}\n"
    (VALIDATIONS / "driver-ready").write_text(roots)
    (VALIDATIONS / "toolkit-ready").touch()


def enable_cdi():
    kind = "management.nvidia.com/gpu"
    write_specification(
        "/run/cdi/management.nvidia.com-gpu.yaml", kind, {"all": {"env": ["ALL=1"]}}
    )


def write_specification(path, kind, edits_by_name):
    devices = [{"name": name, "containerEdits": edits} for name, edits in edits_by_name.items()]
    Path(path).write_text(json.dumps({"cdiVersion": "0.5.0", "kind": kind, "devices": devices}))


def mount(host_path, container_path):
    return {"hostPath": str(host_path), "containerPath": container_path, "options": ["ro", "bind"]}


def uuids(library):
    nvml = ctypes.CDLL(str(library))
    for index in range(8):
        handle = ctypes.c_void_p()
        uuid = ctypes.create_string_buffer(96)
        nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
        nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid))
        yield uuid.value.decode()


def generate():
    """`nvidia-ctk cdi generate`, with a mount or a variable in place of each device node."""
    assert sys.argv[1:3] == ["cdi", "generate"]
    parser = argparse.ArgumentParser()
    names = (
        "vendor class mode output driver-root dev-root nvidia-cdi-hook-path device-name-strategy"
    )
    for flag in names.split():
        parser.add_argument(f"--{flag}")
    flags = vars(parser.parse_args(sys.argv[3:]))
    edits = {}
    if flags["mode"] == "imex":
        for path in Path(flags["dev_root"], CHANNELS).iterdir():
            mounts = [mount(path, f"/{CHANNELS}/{path.name}")]
            edits[path.name.removeprefix("channel")] = {"mounts": mounts}
    else:
        library = Path(flags["driver_root"], NVML)
        for index, uuid in enumerate(uuids(library)):
            mounts = [mount(library, "/lib/libnvidia-ml.so.1")]
            edits[uuid] = {"mounts": mounts, "env": [f"CDI_GPU_{index}=yes"]}
    write_specification(flags["output"], f"{flags['vendor']}/{flags['class']}", edits)


if __name__ == "__main__":
    generate()
