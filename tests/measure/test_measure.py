"""The cases with `long` in their names run only under `tests/measure/run long`."""

import json
import os
import signal
import subprocess

import pytest
from cluster import DEADLINE, FULL_MBIT, TIGHTKNIT, TWO_GPUS, Cluster, eventually, slow


def is_all_free(nodes):
    return all(len(node["free"]) == node["gpu_count"] for node in nodes)


def start_measuring(cluster, *arguments):
    command = [TIGHTKNIT, "measure", "--format", "json", *arguments]
    return subprocess.Popen(command, env=cluster.env, stdout=subprocess.PIPE)


def finish(measuring):
    return json.loads(measuring.communicate(timeout=DEADLINE)[0])


def catch_rank(cluster, node):
    """Freezes the rank of a node's test, and returns its id."""
    rank = eventually(lambda: cluster.ranks_of_tests(node))[0]
    os.kill(rank, signal.SIGSTOP)
    return rank


@pytest.mark.parametrize(("nodes", "bad"), [(7, "n01"), pytest.param(32, "n17", id="long")])
def test_one_slow_node_is_named_avoided_and_cleared(nodes, bad):
    with Cluster(nodes) as cluster:
        cluster.throttle(bad)
        found = cluster.json("measure")
        assert slow(found["nodes"]) == [bad], found
        assert found["rounds"] <= 4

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


@pytest.mark.parametrize("runs", [1, pytest.param(20, id="long")])
def test_an_even_cluster_blames_nobody(runs):
    with Cluster(6, rack_size=2, topology=TWO_GPUS) as cluster:
        for _ in range(runs):
            found = cluster.json("measure")
            assert slow(found["nodes"]) + slow(found["racks"]) == [], found
            assert all(node["network"]["kilobytes_per_second"] for node in found["nodes"]), found


@pytest.mark.parametrize("fault", ["hangs", "rank-dies", pytest.param("node-dies", id="long")])
def test_a_fault_during_a_test_costs_only_its_pair_a_repeat(fault):
    with Cluster(6) as cluster:
        measuring = start_measuring(cluster, "--timeout", "24" if fault == "hangs" else "120")
        rank = catch_rank(cluster, "n02")
        for pid in {"hangs": [], "rank-dies": [rank], "node-dies": cluster.processes("n02")}[fault]:
            os.kill(pid, signal.SIGKILL)
        found = finish(measuring)

        failed = [test["nodes"] for test in found["tests"] if test["job"] and test["problem"]]
        assert failed == [["n02", "n03"]], found
        repeats = [test["nodes"] for test in found["tests"] if test["round"] > 1]
        assert all({"n02", "n03"} & set(nodes) for nodes in repeats), found
        verdicts = {node["name"]: node["network"]["verdict"] for node in found["nodes"]}
        assert verdicts.pop("n02") == ("failed" if fault == "node-dies" else "fine")
        assert set(verdicts.values()) == {"fine"}

        assert cluster.json("list")["items"] == []
        if fault == "node-dies":
            cluster.start_agent("n02")
        eventually(lambda: is_all_free(cluster.nodes()))


def test_a_test_yields_to_a_job():
    with Cluster(2) as cluster:
        # The frozen test would hold its GPUs for longer than this one waits.
        measuring = start_measuring(cluster, "--timeout", "3600")
        catch_rank(cluster, "n00")
        cluster.run_job("--gpus", 1, "--containers", 2, "--", "true")
        assert finish(measuring)["tests"][0]["problem"] == "it made way"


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


@pytest.mark.parametrize("per", ["gpu", "container"])
def test_a_job_that_checks_its_nodes_is_placed_again(per):
    with Cluster(5, topology=TWO_GPUS) as cluster:
        cluster.throttle("n01")
        options = ["--gpus", 2, "--containers", 4, "--per", per, "--check-nodes"]
        command = [TIGHTKNIT, "rank"] if per == "gpu" else ["echo", "verified"]
        job = cluster.run_job(*options, "--", *command)
        first, second = job["attempts"]
        assert (first["ended"], first["node"]) == ("slow_node", "n01")
        assert "n01" not in second["nodes"]
        assert cluster.cli("logs", job["id"]).count("verified") == (8 if per == "gpu" else 4)
