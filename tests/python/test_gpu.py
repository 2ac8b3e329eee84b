"""GPU arrays on the fake CUDA and NCCL, whose device memory is host memory."""

import subprocess
import sys
import textwrap

import pytest
from conftest import ROOT

ON_FAKE_GPU = """
class OnFakeGpu:
    def __init__(self, array, stream=77):
        self.__cuda_array_interface__ = array.__array_interface__ | {"stream": stream}
"""


@pytest.fixture
def fakes(tmp_path):
    cuda = tmp_path / "libcuda.so.1"
    for library, inputs in [(cuda, ["cuda.c"]), (tmp_path / "libnccl.so.2", ["nccl.c", cuda])]:
        flags = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{library.name}", "-o", library]
        subprocess.run(["cc", *flags, *inputs], cwd=ROOT / "tests/fakes", check=True)
    return {
        "LD_LIBRARY_PATH": str(tmp_path),
        "FAKE_DIR": str(tmp_path),
        "TIGHTKNIT_TRANSPORT": "nccl",
    }


@pytest.fixture
def gpu_ranks(ranks, fakes, tmp_path):
    def gpu_ranks(count, script, **variables):
        nccl = {"TIGHTKNIT_NCCL_LIBRARY": str(tmp_path / "libnccl.so.2")}
        return ranks(count, ON_FAKE_GPU + textwrap.dedent(script), **fakes, **nccl, **variables)

    return gpu_ranks


def test_gpu_arrays_go_to_nccl_on_the_callers_stream(gpu_ranks, tmp_path):
    script = """
    assert clique.device == f"cuda:{rank}" and len(clique.nccl_id) == 128
    clique.allreduce(OnFakeGpu(data := np.ones(3, "f4")))
    clique.allreduce(on_host := np.ones(3, "f4"))
    clique.synchronize()
    assert data.tolist() == on_host.tolist() == [2, 2, 2]
    """
    gpu_ranks(2, script)
    assert (tmp_path / "running-0").read_text() == "77"


CAPTURED_SUM = """
    import ctypes
    cuda = ctypes.CDLL("libcuda.so.1")
    stream, graph = ctypes.c_void_p(77), ctypes.c_void_p()
    data = np.ones(3, "f4")
    cuda.cuStreamBeginCapture_v2(stream, 0)
    clique.allreduce(OnFakeGpu(data))
    cuda.cuStreamEndCapture(stream, ctypes.byref(graph))
"""


def test_a_graph_is_replayed_on_any_stream_and_outlives_the_clique(gpu_ranks):
    script = """
    for replay in range(1, 4):
        cuda.cuGraphLaunch(graph, ctypes.c_void_p(78))
        clique.synchronize()
        assert data.tolist() == [2**replay] * 3
    """
    gpu_ranks(2, CAPTURED_SUM + script)


@pytest.mark.parametrize("way_out", ["os._exit(0)", "clique.set_timeout(1); raise SystemExit"])
def test_a_replay_that_waits_for_a_rank_that_has_gone_is_aborted(gpu_ranks, way_out):
    script = f"""
    clique.synchronize()
    clique.context().barrier("captured")
    if rank == 1:
        {way_out}
    cuda.cuGraphLaunch(graph, stream)
    cuda.cuCtxSynchronize()
    with pytest.raises(tightknit.CliqueError, match="rank 1 exited"):
        clique.synchronize()
    """
    gpu_ranks(2, CAPTURED_SUM + script)


def test_a_rank_that_leaves_waits_until_a_slow_receiver_has_its_data(gpu_ranks):
    script = """
    data = np.full(3, 5 + rank, "f4")
    clique.broadcast(OnFakeGpu(data))
    clique.synchronize()
    assert data.tolist() == [5, 5, 5]
    """
    gpu_ranks(2, script, FAKE_FAULT="late", TIGHTKNIT_TIMEOUT_SECONDS="60")


def test_but_not_for_a_rank_whose_gpu_is_done(gpu_ranks, tmp_path):
    script = f"""
    clique.allreduce(OnFakeGpu(data := np.ones(3, "f4")))
    clique.synchronize()
    note = "{tmp_path}/rank-0-has-left"
    if rank == 0:
        clique.close()
        open(note, "w").close()
    while not os.path.exists(note):
        time.sleep(0.01)
    """
    gpu_ranks(2, script, TIGHTKNIT_TIMEOUT_SECONDS="3600")


def test_a_stream_is_kept_alive_until_it_has_been_waited_for(gpu_ranks):
    script = """
    import sys, types, weakref

    class Stream:
        pass

    class CupyArray(OnFakeGpu):
        pass

    current = Stream()
    cuda = types.SimpleNamespace(get_current_stream=lambda: current)
    sys.modules["cupy"] = types.SimpleNamespace(ndarray=CupyArray, cuda=cuda)
    data = np.ones(3, "f4")
    clique.allreduce(CupyArray(data))
    clique.allreduce(other_array := OnFakeGpu(data, stream=78))
    owners = [weakref.ref(current), weakref.ref(other_array)]
    del current, other_array
    assert all(owner() for owner in owners)
    clique.synchronize()
    assert not any(owner() for owner in owners)
    """
    gpu_ranks(1, script)


def test_joining_before_torch_is_imported_loads_the_nccl_that_torch_needs(run, fakes):
    """The fake on the library path plays the system's NCCL, and lacks most of what torch calls."""
    script = """
    import tightknit
    try:
        tightknit.join()
    except tightknit.CliqueError as error:
        print(error)
    import torch
    """
    shown = run(1, sys.executable, "-c", textwrap.dedent(script), **fakes, NCCL_SOCKET_IFNAME="lo")
    # Only the real NCCL, which finds the fake driver wanting, fails so.
    assert "unhandled cuda error" in shown.stdout
