"""The cases that are marked `long` run only under `tests/measure/run long`.

A busy machine makes any result low now and then, which costs a repeat. So nothing here counts
rounds: the scheduler's own tests do that, on a model.
"""

import json
import os
import signal
import subprocess

import pytest
from throttled_cluster import (
    DEADLINE,
    FULL_MBIT,
    ONE_GPU,
    TIGHTKNIT,
    TWO_GPUS,
    Cluster,
    eventually,
    slow,
)

long = pytest.mark.long


def is_all_free(nodes):
    return all(len(node["free"]) == node["gpu_count"] for node in nodes)


def start_frozen(cluster, node, partner, timeout):
    """Starts a measurement, and freezes the node's first rank. Returns the command and that rank."""
    # While the partner's agent stands still, the test cannot end before its rank is found.
    cluster.agents[partner].send_signal(signal.SIGSTOP)
    command = [TIGHTKNIT, "measure", "--format", "json", "--timeout", str(timeout)]
    measuring = subprocess.Popen(command, env=cluster.env, stdout=subprocess.PIPE)
    rank = eventually(lambda: cluster.ranks_of_tests(node))[0]
    os.kill(rank, signal.SIGSTOP)
    cluster.agents[partner].send_signal(signal.SIGCONT)
    return measuring, rank


def finish(measuring):
    return json.loads(measuring.communicate(timeout=DEADLINE)[0])


def first_suspects(tests):
    """The nodes whose first test failed, or was much slower than the fastest."""
    first = [test for test in tests if test["round"] == 1]
    speeds = [test["kilobytes_per_second"] or 0 for test in first]
    low = [test for test, speed in zip(first, speeds, strict=True) if speed < 0.6 * max(speeds)]
    return {node for test in low for node in test["nodes"]}


@pytest.mark.parametrize(("nodes", "bad"), [(7, "n01"), pytest.param(32, "n17", marks=long)])
def test_one_slow_node_is_named_avoided_and_cleared(nodes, bad):
    with Cluster(nodes) as cluster:
        cluster.throttle(bad)
        found = cluster.json("measure")
        assert slow(found["nodes"]) == [bad], found

        # The mark outlasts the node's agent.
        cluster.agents[bad].terminate()
        cluster.agents[bad].wait(DEADLINE)
        cluster.start_agent(bad)
        eventually(lambda: (cluster.folder / f"{bad}.log").read_text().count("registered") > 1)
        assert slow(cluster.nodes()) == [bad]
        assert "slow to other nodes" in cluster.cli("nodes")

        gang = cluster.json("allocate", "--gpus", 1, "--containers", nodes - 1)
        assert bad not in [container["node"] for container in gang["containers"]]
        assert f"keeps off {bad}" in cluster.cli("explain", gang["id"])
        assert cluster.run_job("--gpus", 1, "--", "true")["attempts"][0]["nodes"] == [bad]
        cluster.cli("release", gang["id"])

        eventually(lambda: is_all_free(cluster.nodes()))
        cluster.throttle(bad, FULL_MBIT)
        assert "No node is slow" in cluster.cli("measure", "--nodes", bad)
        assert slow(cluster.nodes()) == []


@long
def test_two_slow_nodes_that_were_first_paired_with_each_other():
    with Cluster(7) as cluster:
        cluster.throttle("n02")
        cluster.throttle("n03")
        found = cluster.json("measure")
        first_pairs = [test["nodes"] for test in found["tests"] if test["round"] == 1]
        assert ["n02", "n03"] in first_pairs
        assert slow(found["nodes"]) == ["n02", "n03"], found


def test_a_slow_uplink_is_named_and_its_nodes_are_not():
    with Cluster(8, rack_size=2) as cluster:
        cluster.throttle_uplink("r1")
        found = cluster.json("measure")
        assert (slow(found["racks"]), slow(found["nodes"])) == (["r1"], []), found
        gang = cluster.json("allocate", "--gpus", 1, "--containers", 6)
        assert not {container["node"] for container in gang["containers"]} & {"n02", "n03"}


@long
def test_twenty_runs_on_an_even_cluster_blame_nobody():
    with Cluster(6, rack_size=2, topology=TWO_GPUS) as cluster:
        for _ in range(20):
            found = cluster.json("measure")
            assert slow(found["nodes"]) + slow(found["racks"]) == [], found
            assert all(node["network"]["kilobytes_per_second"] for node in found["nodes"]), found


@pytest.mark.parametrize(
    "fault", ["rank-dies", pytest.param("hangs", marks=long), pytest.param("node-dies", marks=long)]
)
def test_a_fault_during_a_test_costs_only_its_pair_a_repeat(fault):
    with Cluster(6) as cluster:
        measuring, rank = start_frozen(cluster, "n02", "n03", 40 if fault == "hangs" else 120)
        for pid in {"hangs": [], "rank-dies": [rank], "node-dies": cluster.processes("n02")}[fault]:
            os.kill(pid, signal.SIGKILL)
        found = finish(measuring)

        failed = [test["nodes"] for test in found["tests"] if test["job"] and test["problem"]]
        assert failed == [["n02", "n03"]], found
        repeats = [test["nodes"] for test in found["tests"] if test["round"] > 1]
        suspects = first_suspects(found["tests"])
        assert all(suspects.intersection(nodes) for nodes in repeats), found
        verdicts = {node["name"]: node["network"]["verdict"] for node in found["nodes"]}
        assert verdicts.pop("n02") == ("failed" if fault == "node-dies" else "fine")
        assert set(verdicts.values()) == {"fine"}

        assert cluster.json("list")["items"] == []
        if fault == "node-dies":
            cluster.start_agent("n02")
        eventually(lambda: is_all_free(cluster.nodes()))


def test_a_test_yields_to_any_request_that_then_fits():
    gang = ["--gpus", 1, "--containers", 2]
    with Cluster(2) as cluster:
        for request in [
            lambda: cluster.run_job(*gang, "--", "true"),
            lambda: cluster.cli("run", "--remote", *gang, "--", "true"),
            lambda: cluster.cli("release", cluster.json("allocate", *gang)["id"]),
        ]:
            eventually(lambda: is_all_free(cluster.nodes()))
            # The frozen test would hold its GPUs for longer than any request waits.
            measuring, rank = start_frozen(cluster, "n00", "n01", 3600)
            with pytest.raises(AssertionError, match="error"):
                cluster.cli("allocate", "--gpus", 1, "--containers", 3)
            assert rank in cluster.ranks_of_tests("n00")

            request()
            assert rank not in cluster.ranks_of_tests("n00")
            measuring.terminate()
            measuring.communicate(timeout=DEADLINE)
            eventually(lambda: cluster.json("list")["items"] == [])


@long
def test_the_service_measures_new_and_repaired_nodes_by_itself():
    with Cluster(5, serve=["--measure-every", "7d", "--measure-share", "100"]) as cluster:

        def is_measured(node):
            return node.get("measured", {}).get("network")

        eventually(lambda: all(map(is_measured, cluster.nodes())))
        assert slow(cluster.nodes()) == []
        cluster.cli("nodes", "cordon", "n03")
        cluster.throttle("n03")
        cluster.cli("nodes", "uncordon", "n03")
        assert eventually(lambda: slow(cluster.nodes())) == ["n03"]


@pytest.mark.parametrize(
    ("per", "gpus"),
    [("gpu", 1), pytest.param("gpu", 2, marks=long), pytest.param("container", 2, marks=long)],
)
def test_a_job_that_checks_its_nodes_is_placed_again(per, gpus):
    with Cluster(5, topology=ONE_GPU if gpus == 1 else TWO_GPUS) as cluster:
        cluster.throttle("n01")
        options = ["--gpus", gpus, "--containers", 4, "--per", per, "--check-nodes"]
        command = [TIGHTKNIT, "rank"] if per == "gpu" else ["echo", "verified"]
        job = cluster.run_job(*options, "--", *command)
        first, second = job["attempts"]
        assert (first["ended"], first["node"]) == ("slow_node", "n01")
        assert "n01" not in second["nodes"]
        assert cluster.cli("logs", job["id"]).count("verified") == (4 * gpus if per == "gpu" else 4)
