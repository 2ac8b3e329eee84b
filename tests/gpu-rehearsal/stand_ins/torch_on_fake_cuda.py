"""Makes the real PyTorch's CPU tensors pass for CUDA tensors of the fake driver, whose device
memory is host memory. Streams and graphs go to that driver. PyTorch's own NCCL cannot run on it, so
DDP gets Gloo and plain tensors.
"""

import contextlib
import ctypes
import os
from pathlib import Path

import torch
import torch.distributed

driver = ctypes.CDLL("libcuda.so.1")
VISIBLE = os.environ["CUDA_VISIBLE_DEVICES"].split(",")


class State:
    device = 0
    stream = None


class OnGpu(torch.Tensor):
    is_cpu = False
    is_cuda = True

    @property
    def device(self):
        return torch.device("cuda", State.device)


class Stream:
    count = 0

    def __init__(self):
        # The first is the default stream, and CUDA keeps the next two numbers for itself.
        self.cuda_stream = 16 * Stream.count
        Stream.count += 1


class Graph:
    def __init__(self):
        self.handle = ctypes.c_void_p()

    def replay(self):
        call("cuGraphLaunch", self.handle, ctypes.c_void_p(State.stream.cuda_stream))


def call(name, *arguments):
    driver.cuInit(0)
    driver.cuCtxPushCurrent_v2(ctypes.c_void_p(State.device + 1))
    status = getattr(driver, name)(*arguments)
    driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    assert status == 0, f"{name} failed with {status}"


@contextlib.contextmanager
def on_stream(stream):
    outer = State.stream
    State.stream = stream
    yield
    State.stream = outer


@contextlib.contextmanager
def capture(graph):
    with on_stream(Stream()):
        stream = ctypes.c_void_p(State.stream.cuda_stream)
        call("cuStreamBeginCapture_v2", stream, 0)
        yield
        call("cuStreamEndCapture", stream, ctypes.byref(graph.handle))


def show_process_to_nvml(ordinal, tensor):
    """The fake NVML lists one process for each GPU, which is then the latest."""
    index = VISIBLE[ordinal].removeprefix("GPU-fake-").split("-")[0]
    Path(os.environ["FAKE_DIR"], f"busy-{index}").write_text(str(os.getpid()))
    Path(os.environ["FAKE_DIR"], f"used-{index}").write_text(str(tensor.nbytes >> 20))


def on_cpu(factory):
    def make(*arguments, device=None, **options):
        if device is None or torch.device(device).type != "cuda":
            return factory(*arguments, device=device, **options)
        tensor = factory(*arguments, **options)
        show_process_to_nvml(torch.device(device).index, tensor)
        return tensor if torch.distributed.is_initialized() else tensor.as_subclass(OnGpu)

    return make


def init_process_group_on_gloo(backend, real=torch.distributed.init_process_group):
    assert backend == "nccl"
    torch.cuda.is_available = lambda: False
    real("gloo")


def install():
    State.stream = Stream()
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: len(VISIBLE)
    torch.cuda.set_device = lambda ordinal: setattr(State, "device", ordinal)
    torch.cuda.synchronize = lambda: call("cuCtxSynchronize")
    torch.cuda.current_stream = lambda device=None: State.stream
    torch.cuda.Stream = Stream
    torch.cuda.stream = on_stream
    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph = capture
    torch.empty = on_cpu(torch.empty)
    torch.full = on_cpu(torch.full)
    torch.randn = on_cpu(torch.randn)
    torch.tensor = on_cpu(torch.tensor)
    torch.nn.Module.to = lambda module, device: module
    torch.distributed.init_process_group = init_process_group_on_gloo
