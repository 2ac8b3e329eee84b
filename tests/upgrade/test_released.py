"""The released agent, command and store with the new service."""

import signal
from collections.abc import Iterator
from pathlib import Path

import pytest
from deployment import NEW, OLD, TOPOLOGY, Deployment, eventually, node, old_cli, old_json, run

# Two containers of five GPUs need two nodes.
TWO_NODES = "--gpus 5 --containers 2"
RANK_COUNT = 10
# The new `run --remote` submits a job, which only a new agent can run.
EITHER_VERSION = pytest.mark.parametrize(
    ("command", "agent"),
    [(OLD, OLD), (OLD, NEW), (NEW, NEW)],
    ids=["old command and agents", "old command, new agents", "new command and agents"],
)


@pytest.fixture
def deployment(tmp_path: Path) -> Iterator[Deployment]:
    deployment = Deployment(tmp_path)
    yield deployment
    deployment.close()


def start_with_two_agents(deployment: Deployment, binary: str) -> None:
    deployment.serve(NEW)
    deployment.start_agent(binary, "a")
    deployment.start_agent(binary, "b")


def are_all_gpus_free() -> bool:
    return all(len(each["free"]) == 8 for each in old_json("nodes")["items"])


def assert_holds(actual: object, expected: object) -> None:
    """Compares JSON, in which the new version may have more fields."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for name, value in expected.items():
            assert_holds(actual[name], value)
    elif isinstance(expected, list) and isinstance(actual, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_holds(actual_item, expected_item)
    else:
        assert actual == expected


def test_the_old_command_allocates_lists_explains_and_releases(deployment: Deployment) -> None:
    deployment.serve(NEW)
    old_cli(f"nodes add a {TOPOLOGY} --simulated")
    granted = old_json("allocate --gpus 6")
    assert granted["state"] == "granted"
    assert len(granted["containers"][0]["gpus"]) == 6

    refused = run(OLD, "allocate --gpus 4")
    assert refused.returncode == 1
    assert "0 of 1" in refused.stderr
    queued = old_json("allocate --gpus 4 --wait")
    assert queued["state"] == "queued"

    listed = old_cli("list")
    assert granted["id"] in listed and queued["id"] in listed
    assert str(granted["cost"]) in old_cli(f"explain {granted['id']}")
    assert "0 of 1" in old_cli(f"explain {queued['id']}")

    old_cli(f"release {granted['id']}")
    (left,) = old_json("list")["items"]
    assert (left["id"], left["state"]) == (queued["id"], "granted")
    assert "released" in old_cli("events --after 0")
    assert granted["id"] in old_cli("history")


def test_the_old_agent_registers_and_reports(deployment: Deployment) -> None:
    deployment.serve(NEW)
    state = deployment.start_agent(OLD, "a")
    assert node("a")["gpu_count"] == 8

    state.write_text("{faulty: [1], busy: [2]}")
    eventually(lambda: node("a")["free"] == [0, 3, 4, 5, 6, 7])
    assert node("a")["busy"] == [2]

    # Released GPUs are held back until the agent reports them idle.
    state.unlink()
    eventually(are_all_gpus_free)
    old_cli(f"release {old_json('allocate --gpus 8')['id']}")
    eventually(are_all_gpus_free)


@EITHER_VERSION
def test_agents_start_ranks_that_form_a_clique(
    deployment: Deployment, command: str, agent: str
) -> None:
    start_with_two_agents(deployment, agent)
    script = f'{OLD} rank && echo "$WORD from $RANK."'
    job = deployment.run_remote(command, f"{TWO_NODES} --env WORD=hello", script)
    assert job.exit_code() == 0
    for rank in range(RANK_COUNT):
        assert f"hello from {rank}." in job.output()

    eventually(are_all_gpus_free)
    assert deployment.run_remote(command, "--gpus 1", "exit 7").exit_code() == 7


@EITHER_VERSION
def test_agents_stop_ranks(deployment: Deployment, command: str, agent: str) -> None:
    start_with_two_agents(deployment, agent)
    script = "trap 'echo rank-stopped; exit' TERM; echo rank-started; while :; do sleep 0.1; done"
    job = deployment.run_remote(command, TWO_NODES, script)
    eventually(lambda: job.output().count("rank-started") == RANK_COUNT)

    job.child.send_signal(signal.SIGINT)
    job.exit_code()
    assert job.output().count("rank-stopped") == RANK_COUNT
    eventually(are_all_gpus_free)


def test_a_job_goes_only_to_a_new_agent(deployment: Deployment) -> None:
    deployment.serve(NEW)
    deployment.start_agent(OLD, "a")
    assert deployment.run_remote(NEW, "--gpus 1", "true").exit_code() == 1

    deployment.start_agent(NEW, "b")
    job = deployment.run_remote(NEW, "--gpus 1", "true")
    assert job.exit_code() == 0
    assert "GPU b:" in job.output()


def test_a_job_outlasts_the_upgrade_of_its_service(deployment: Deployment) -> None:
    old_service = deployment.serve(OLD)
    deployment.start_agent(OLD, "a")
    go_on = deployment.folder / "go-on"
    script = f"echo rank-started; until [ -e {go_on} ]; do sleep 0.1; done; {OLD} rank"
    job = deployment.run_remote(OLD, "--gpus 2", script)
    eventually(lambda: job.output().count("rank-started") == 2)

    assert old_service.stop() == 0
    deployment.serve(NEW)
    go_on.touch()
    assert job.exit_code() == 0
    assert job.output().count("rank-started") == 2
    eventually(are_all_gpus_free)


def test_the_old_services_store_and_backup_open_in_the_new(deployment: Deployment) -> None:
    def state() -> list[object]:
        allocations = [
            {field: each[field] for field in ["id", "state", "queue", "user", "containers"]}
            for each in old_json("list")["items"]
        ]
        return [allocations, old_json("queues"), old_json("history"), node("b")["labels"]]

    old_service = deployment.serve(OLD)
    queues = deployment.folder / "queues.yaml"
    queues.write_text("queues: [{name: default, guaranteed: 50%}, {name: lab, maximum: 8}]")
    old_cli(f"queues load {queues}")
    old_cli(f"nodes add a,b {TOPOLOGY} --simulated")
    old_cli("nodes label b pool=x")
    old_cli(f"release {old_json('allocate --gpus 1')['id']}")
    gang = old_json(f"allocate {TWO_NODES} --key gang")
    old_cli("allocate --gpus 4 --queue lab --wait")
    backup = deployment.folder / "backup"
    old_cli(f"backup {backup}")
    before = state()
    assert old_service.stop() == 0

    new_service = deployment.serve(NEW)
    assert_holds(state(), before)
    assert old_json(f"allocate {TWO_NODES} --key gang")["id"] == gang["id"]
    old_cli(f"release {gang['id']}")
    assert new_service.stop() == 0

    restored = run(NEW, f"restore {backup} --replace --data-dir {deployment.data}")
    assert restored.returncode == 0, restored.stderr
    deployment.serve(NEW)
    assert_holds(state(), before)
