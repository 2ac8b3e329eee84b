"""The client's calls for jobs, and PyTorch as a job."""

import os
import re
import sys
import threading

import pytest
import tightknit
from conftest import DEADLINE, ROOT
from lab import Lab, eventually

RESUME = ROOT / "examples/resume.py"


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    try:
        lab.start_service()
        yield lab
    finally:
        lab.close()


def test_a_job_from_its_submission_to_its_logs(lab):
    lab.start_agents(["a"], gpus=2)
    client = lab.client
    command = ["sh", "-c", r'printf "$WORD $TIGHTKNIT_ATTEMPT $PWD \377"; exit 3']
    options = {"env": {"WORD": "hello"}, "directory": lab.folder, "retries": 1, "name": "first"}
    submitted = client.submit(command, idempotency_key="key", **options)
    assert client.submit(command, idempotency_key="key", **options).id == submitted.id

    job = client.wait(submitted.id, DEADLINE)
    assert job == client.job(job.id)
    assert (job.name, job.state, job.exit_code, job.command) == ("first", "failed", 3, command)
    assert [(each.ended, each.node, each.rank) for each in job.attempts] == [("exited", "a", 0)] * 2
    assert client.logs(job.id) == f"hello 1 {lab.folder} \ufffd"
    assert client.logs(job.id, attempt=0).startswith("hello 0")

    dependent = client.wait(client.submit(["true"], after=job.id).id, DEADLINE)
    assert (dependent.state, dependent.after) == ("cancelled", [job.id])
    assert client.wait(client.submit(["true"], after_any=[job.id]).id, DEADLINE).exit_code == 0


def test_waiting_jobs_are_listed_reordered_and_cancelled(lab):
    lab.start_agents(["a"], gpus=2)
    client = lab.client
    client.allocate(2)
    first = client.submit(["true"], 2, user="user-a")
    array = client.submit(["true"], array="0-119%1", priority=-1)
    assert [job.id for job in client.jobs()] == [array.id, first.id]
    assert [job.id for job in client.jobs(user="user-a")] == [first.id]
    assert [job.id for job in client.jobs(array=array.id)] == [f"2_{index}" for index in range(120)]

    assert client.job(first.id).allocation.position == 1
    assert client.set_priority(array.id, 5).priority == 5
    assert client.job(first.id).allocation.position == 2
    with pytest.raises(TimeoutError, match="job 1 is still queued"):
        client.wait(first.id, timeout=0)

    client.cancel(array.id)
    assert client.wait(array.id).array == tightknit.ArrayStatus("0-119%1", 0, 0, 0, 0, 120)
    assert [job.id for job in client.jobs(state="cancelled")] == [array.id]
    assert [job.id for job in client.jobs(ended=False)] == [first.id]


def test_a_bad_call_raises_with_its_cause(lab):
    with pytest.raises(TypeError, match="as a list"):
        lab.client.submit("python train.py")
    with pytest.raises(ValueError, match="colour"):
        lab.client.submit(["true"], colour="red")
    with pytest.raises(ValueError, match="must be queued"):
        list(lab.client.jobs(state="pending"))
    with pytest.raises(tightknit.ServiceError, match="there is no job 7") as raised:
        lab.client.wait("7")
    assert raised.value.status == 404


def test_waiting_outlasts_a_restart_of_the_service(lab):
    lab.start_agents(["a"], gpus=1)
    script = "until [ -e go ]; do sleep 0.1; done"
    job = lab.client.submit(["sh", "-c", script], directory=lab.folder)

    def restart():
        lab.kill("service")
        lab.start_service()
        (lab.folder / "go").touch()

    threading.Timer(0.5, restart).start()
    assert lab.client.wait(job.id, DEADLINE).state == "succeeded"


def test_the_manuals_job_runs(lab, monkeypatch, capsys):
    lab.start_agents(["a"], gpus=2)
    (lab.folder / "train.py").write_text("print('trained')")
    monkeypatch.chdir(lab.folder)
    monkeypatch.setenv("TIGHTKNIT_URL", lab.url)
    script = (ROOT / "docs/collectives.md").read_text().split("```python\n")[2].split("```")[0]
    exec(script, {"os": os, "tightknit": tightknit})  # noqa: S102
    assert re.fullmatch(r"succeeded 0 (\[[01]\] trained\n){2}\n", capsys.readouterr().out)


def steps(pattern, log):
    return [int(step) for step in re.findall(pattern + r" step (\d+)", log)]


def test_training_outlasts_a_preemption_a_gpu_fault_and_a_lost_node(lab):
    lab.start_agents(["a", "b", "c", "d"], gpus=1)
    (lab.folder / "queues.yaml").write_text("queues: [{name: default}]")
    lab.cli("queues", "load", "queues.yaml")
    client = lab.client
    training = [sys.executable, RESUME, "checkpoint.pt", "--steps", "150", "--save-every", "10"]
    job_id = lab.cli("submit", "--gpus", "1", "--containers", "2", "--", *training).strip()

    def nodes_once_it_has_saved(attempt):
        def has_saved():
            job = client.job(job_id)
            assert job.ended_ms is None, job
            return len(job.attempts) > attempt and "saved" in client.logs(job_id, attempt)

        eventually(has_saved)
        return client.job(job_id).attempts[attempt].nodes

    nodes_once_it_has_saved(0)
    urgent = client.submit(["true"], containers=4, priority=1)
    faulty = nodes_once_it_has_saved(1)[0]
    lab.break_gpu(faulty, 0)
    lost = nodes_once_it_has_saved(2)[1]
    lab.lose_node(lost)

    job = client.wait(job_id, DEADLINE)
    story = lab.cli("jobs", job_id)
    assert (job.state, job.retries) == ("succeeded", 0), story
    assert client.job(urgent.id).state == "succeeded"
    endings = [
        "preempted: it was preempted for allocation",
        f"gpu_fault: GPU 0 of node {faulty} became faulty",
        f"node_lost: the agent of node {lost} fell silent",
        "exited: it exited with 0",
    ]
    assert re.search(".*".join(endings), story, re.DOTALL), story
    assert set(job.attempts[3].nodes) == set("abcd") - {faulty, lost}

    # SIGTERM costs no step, and a lost node only those since the last checkpoint.
    logs = [client.logs(job_id, attempt) for attempt in range(4)]
    starts = [steps("start after", log)[0] for log in logs]
    assert starts[:3] == [0, *steps("stopped after", logs[0] + logs[1])]
    assert starts[3] == steps("saved", logs[2])[-1] > starts[2]
    assert logs[3].endswith("[0] saved step 150\n[0] learned 2.00, -3.00, 0.50\n")
    print(story)


def test_torchrun_needs_no_flags_with_one_process_for_each_container(lab):
    lab.start_agents(["a", "b"], gpus=2)
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    training = [RESUME, "checkpoint.pt", "--steps", "100", "--step-seconds", "0"]
    shape = ["--gpus", "2", "--containers", "2", "--per", "container"]
    job = lab.client.wait(lab.cli("submit", *shape, "--", *torchrun, *training).strip(), DEADLINE)
    log = lab.client.logs(job.id)
    assert (job.state, job.attempts[0].nodes) == ("succeeded", ["a", "b"]), log
    assert log.count("4 ranks start after step 0") == log.count("learned 2.00, -3.00, 0.50") == 1
