"""The whole way of a request, through the real NCCL."""

import json
import sys
import time
from pathlib import Path

import pytest
from conftest import DEADLINE, finish

ADDRESS = "127.0.0.1:7450"
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def at_service(machine, tmp_path_factory):
    """The options that ask a service whose node an agent has registered from NVML."""
    data = tmp_path_factory.mktemp("service")
    options = ["--service", f"http://{ADDRESS}", "--node", "hgx"]
    service = machine.start("serve", "--listen", ADDRESS, "--data-dir", data, RUST_LOG="error")
    agent = machine.start("agent", *options, RUST_LOG="error")
    yield options
    for process in (agent, service):
        process.terminate()
        finish(process, 0)


def wait_until_all_free(machine):
    deadline = time.monotonic() + DEADLINE
    while True:
        shown, _ = machine.start("nodes", "--format", "json").communicate(timeout=DEADLINE)
        if '"free":[0,1,2,3,4,5,6,7]' in shown and '"agent":"reporting"' in shown:
            return
        assert time.monotonic() < deadline, shown
        time.sleep(0.1)


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_a_grant_becomes_a_clique_that_makes_every_operation_and_exits(machine, at_service, ranks):
    wait_until_all_free(machine)
    program = [sys.executable, HERE / "every_operation.py"]
    logging = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,DESTROY"}
    log = machine.run("run", "--gpus", ranks, *at_service, "--", *program, **logging).stdout

    lines = [line.partition("] report ")[2] for line in log.splitlines()]
    reports = [json.loads(line) for line in lines if line]
    assert sorted(report.pop("rank") for report in reports) == list(range(ranks))
    assert all(report == reports[0] for report in reports)
    assert reports[0]["transport"] == "nccl"
    assert reports[0]["gpus"].count("GPU-fake-") == ranks

    # NCCL's own account of it.
    for rank in range(ranks):
        own_lines = [line for line in log.splitlines() if line.startswith(f"[{rank}] ")]
        assert any(f"nranks {ranks} " in line and "Init COMPLETE" in line for line in own_lines)
        assert any("Abort COMPLETE" in line for line in own_lines)
    assert ranks == 1 or "via P2P" in log
    wait_until_all_free(machine)


def test_a_one_rank_average_does_not_depend_on_nccls_kernel(machine):
    """That kernel loses the last values before 2.29.7. Here it writes none; a sum is a copy."""
    script = """
    import tightknit
    from on_gpu import OnGpu

    with tightknit.join() as clique:
        for reduce in (clique.allreduce, clique.reduce, clique.reduce_scatter):
            average = OnGpu(17_501, value=0)
            reduce(OnGpu(17_501, value=3), "average", out=average)
            clique.synchronize()
            assert (average.array == 3).all()
    """
    machine.run_script(1, script)


@pytest.mark.parametrize("ranks", [2, 8])
def test_nccl_accepts_every_case_of_the_sweep(machine, ranks):
    """The values are wrong without kernels, but a call that NCCL refused would end the sweep."""
    for process in machine.start_ranks(ranks, "rank", "--sweep"):
        outcome = finish(process, 1)
        assert "got a wrong sum" in outcome.stderr
        assert json.loads(outcome.stdout)["swept"] > 900


def test_two_ranks_can_share_one_gpu_as_the_selftest_has_them(machine):
    for process in machine.start_ranks(2, "rank", on_own_hosts=True, TIGHTKNIT_CUDA_DEVICE="0"):
        assert json.loads(finish(process, 1).stdout)["transport"] == "nccl"


def test_the_wheel_is_found_and_nccls_log_breaks_no_report(machine):
    packages = Path(machine.env["TIGHTKNIT_NCCL_LIBRARY"]).parents[3]
    variables = {"TIGHTKNIT_NCCL_LIBRARY": "", "PYTHONPATH": str(packages), "NCCL_DEBUG": "INFO"}
    demo = machine.run("demo", "--gpus", 1, **variables).stdout
    assert "over NCCL" in demo and "all verified" in demo

    # With two ranks the sums are wrong, so the ranks fail.
    failure = machine.run("demo", "--gpus", 2, code=1, **variables).stderr
    assert "its last output" in failure and "NCCL INFO" in failure


def test_bare_nccl_is_timed_on_as_many_launches_as_we_are(machine, tmp_path):
    bench = ["bench", "allreduce", "--join", "--bytes", 64, "--iterations", 40, "--warm-up", 5]
    first, second = machine.start_ranks(2, *bench, STAND_IN_LAUNCHES=str(tmp_path / "rank"))
    assert "is wrong" in finish(first, 1).stderr
    finish(second, 0)
    # Each side warms up and is timed, and one more call of ours is verified.
    assert int((tmp_path / "rank0").read_text()) == 2 * (5 + 40) + 1
