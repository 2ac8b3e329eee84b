"""What the survivors get from the real NCCL when something goes wrong."""

import signal

import pytest
from conftest import finish


@pytest.mark.parametrize("fault", ["dies-starting", "dies-joined", "dies-connecting"])
@pytest.mark.parametrize("ranks", [2, 3])
def test_survivors_get_an_error_that_names_the_dead_rank(machine, fault, ranks):
    processes = machine.start_ranks(ranks, "rank", STAND_IN_FAULT=fault)
    finish(processes.pop(1), -signal.SIGKILL)
    for survivor in processes:
        error = finish(survivor, 1).stderr
        assert "rank 1 exited or left the clique" in error
        assert "NCCL did not return" not in error


def test_a_stalled_rank_is_named_at_the_deadline(machine):
    variables = {"STAND_IN_FAULT": "stalls-joined", "TIGHTKNIT_TIMEOUT_SECONDS": "10"}
    survivor, stalled = machine.start_ranks(2, "rank", **variables)
    assert "rank 1 did not take part" in finish(survivor, 1).stderr
    stalled.kill()
    stalled.communicate()


def test_a_missing_imex_channel_is_named_by_nccl_and_by_the_doctor(machine, tmp_path):
    variables = {"FAKE_MACHINE": "fabric", "TIGHTKNIT_DEVFS": str(tmp_path)}
    assert "no IMEX channel" in machine.run("doctor", **variables).stdout
    ranks = machine.start_ranks(2, "rank", on_own_hosts=True, STAND_IN_FAULT="no-imex", **variables)
    errors = [finish(rank, 1).stderr for rank in ranks]
    assert any("IMEX" in error for error in errors), errors


CAPTURE = """
    import ctypes, os, tightknit
    from on_gpu import OnGpu

    clique = tightknit.join()
    cuda = ctypes.CDLL("libcuda.so.1")
    data = OnGpu(8, stream=77)
    cuda.cuStreamBeginCapture_v2(ctypes.c_void_p(77), 0)
    clique.allreduce(data)
    cuda.cuStreamEndCapture(ctypes.c_void_p(77), ctypes.byref(ctypes.c_void_p()))
    clique.synchronize()
"""


def test_a_living_graph_does_not_hang_the_exit(machine):
    assert machine.run_script(2, CAPTURE + "    print('captured')").count("captured") == 2


def test_nor_does_it_hang_the_abort_after_a_failure(machine):
    ending = """
    clique.context().barrier("captured")
    if clique.rank == 1:
        os._exit(0)
    try:
        clique.context().barrier("never")
    except tightknit.CliqueError as error:
        print(error)
    """
    assert "rank 1 exited" in machine.run_script(2, CAPTURE + ending)
