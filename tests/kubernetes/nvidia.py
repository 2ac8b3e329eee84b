"""Sets up NVIDIA's real container toolkit on the lab's node, over a driver that is a stand-in.

The files lie where GPU Operator 26.7 leaves them on a node whose driver runs in a container.
"""

import shutil
from pathlib import Path

from cluster import ROOT, run

DRIVER = Path("/run/nvidia/driver")
TOOLKIT = Path("/run/nvidia/toolkit")
VALIDATIONS = Path("/run/nvidia/validations")
SPECIFICATIONS = Path("/run/cdi")
LIBRARIES = DRIVER / "usr/lib64"
CHANNELS = "/dev/nvidia-caps-imex-channels"
# The version that the fake NVML gives. The toolkit finds libraries by it.
VERSION = "580.0"
# The fake NVML of eight GPUs, with UUIDs in the form that NVIDIA's runtime demands.
NVML_SOURCE = f"""
    #define nvmlDeviceGetUUID unused_uuid
    #define nvmlDeviceGetHandleByUUID unused_handle
    #include "{ROOT}/tests/fakes/nvml.c"
    #undef nvmlDeviceGetUUID
    #undef nvmlDeviceGetHandleByUUID

    int nvmlDeviceGetUUID(void *gpu, char *uuid, unsigned length) {{
        snprintf(uuid, length, "GPU-%08u-0000-4000-8000-000000000000", INDEX(gpu));
        return SUCCESS;
    }}

    int nvmlDeviceGetHandleByUUID(const char *uuid, void **handle) {{
        return nvmlDeviceGetHandleByIndex_v2(atoi(uuid + strlen("GPU-")), handle);
    }}

    int nvmlDeviceIsMigDeviceHandle(void *gpu, unsigned *is_mig) {{
        *is_mig = 0;
        return SUCCESS;
    }}

    __attribute__((constructor)) static void choose_machine(void) {{
        setenv("FAKE_MACHINE", "mesh", 1);
        setenv("FAKE_DIR", "/nowhere", 1);
    }}
"""


def install():
    for folder in [LIBRARIES, Path(f"{DRIVER}{CHANNELS}"), TOOLKIT, VALIDATIONS, SPECIFICATIONS]:
        folder.mkdir(parents=True, exist_ok=True)
    install_driver()
    for program, name in [
        ("nvidia-ctk", "nvidia-ctk.real"),
        ("nvidia-cdi-hook", "nvidia-cdi-hook"),
        ("nvidia-container-runtime", "nvidia-container-runtime.real"),
    ]:
        shutil.copy(shutil.which(program), TOOLKIT / name)
    runtime = TOOLKIT / "nvidia-container-runtime"
    runtime.write_text(f'#!/bin/sh\nXDG_CONFIG_HOME={TOOLKIT}/.config exec {runtime}.real "$@"\n')
    runtime.chmod(0o755)
    roots = f"IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT={DRIVER}\nNVIDIA_DEV_ROOT={DRIVER}\n"
    (VALIDATIONS / "driver-ready").write_text(roots)
    (VALIDATIONS / "toolkit-ready").touch()


def install_driver():
    for library, code in [("libnvidia-ml", NVML_SOURCE), ("libcuda", "")]:
        file = LIBRARIES / f"{library}.so.{VERSION}"
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library}.so.1"]
        run("cc", *flags, "-o", file, "-xc", "-", stdin=code)
        (LIBRARIES / f"{library}.so.1").symlink_to(file.name)
    # Each device node is another name of /dev/null.
    devices = [f"/dev/nvidia{suffix}" for suffix in [*range(8), "ctl", "-uvm"]]
    for device in [*devices, f"{CHANNELS}/channel0"]:
        run("mknod", "--mode=666", f"{DRIVER}{device}", "c", 1, 3)


def configure_runtime(mode, takes_variable_of_unprivileged=True):
    """In the mode `jit-cdi` the runtime acts on NVIDIA_VISIBLE_DEVICES with no specification."""
    settings = TOOLKIT / ".config/nvidia-container-runtime/config.toml"
    settings.parent.mkdir(parents=True, exist_ok=True)
    takes_variable = str(takes_variable_of_unprivileged).lower()
    settings.write_text(f"""
        accept-nvidia-visible-devices-envvar-when-unprivileged = {takes_variable}
        nvidia-container-cli.root = "{DRIVER}"
        nvidia-ctk.path = "{TOOLKIT}/nvidia-cdi-hook"
        [nvidia-container-runtime]
        mode = "{mode}"
        modes.cdi.default-kind = "management.nvidia.com/gpu"
    """)


def generate_specification(vendor, *flags):
    run(
        TOOLKIT / "nvidia-ctk.real",
        *f"cdi generate --vendor={vendor} --class=gpu --driver-root={DRIVER}".split(),
        f"--nvidia-cdi-hook-path={TOOLKIT}/nvidia-cdi-hook",
        f"--output={SPECIFICATIONS}/{vendor}-gpu.yaml",
        *flags,
    )


def as_the_operator_without_cdi():
    configure_runtime("jit-cdi")


def as_the_operator_with_cdi():
    configure_runtime("cdi")
    generate_specification("management.nvidia.com", "--mode=management")


def as_bottlerocket():
    for specification in SPECIFICATIONS.iterdir():
        specification.unlink()
    configure_runtime("jit-cdi", takes_variable_of_unprivileged=False)
    generate_specification("nvidia.com", "--mode=nvml", "--device-name-strategy=uuid")
