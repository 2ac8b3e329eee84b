"""Three replicas on three members of etcd, under kills, pauses and partitions."""

import signal
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import BINARY, IS_LONG, Daemon, MakeDaemon, eventually, shell
from history import History, gpus_of, node
from replicas import HOSTS, Cluster, encoded, lay_out_network

MAX_FAILOVER_SECONDS = 10

# Undoes a fault.
Heal = Callable[[], object]


@pytest.fixture
def cluster(daemon: MakeDaemon, tmp_path: Path) -> Cluster:
    lay_out_network()
    return Cluster(daemon, tmp_path)


def kill(daemon: Daemon, number: int = signal.SIGKILL) -> Heal:
    daemon.stop(number)
    return daemon.start


def pause(daemon: Daemon) -> Heal:
    daemon.signal(signal.SIGSTOP)
    return lambda: daemon.signal(signal.SIGCONT)


def cut_off(host: int) -> Heal:
    shell(f"ip link set back{host} nomaster")
    return lambda: shell(f"ip link set back{host} master back")


def faults(cluster: Cluster, leader: int, etcd_leader: int) -> dict[str, Callable[[], Heal]]:
    """By name, functions that each cause a fault and return what heals it."""
    replica = cluster.replicas[leader]
    member = cluster.members[etcd_leader]

    def kill_both() -> Heal:
        heals = [kill(member), kill(replica)]
        return lambda: [heal() for heal in heals]

    return {
        "leader paused": lambda: pause(replica),
        "leader killed": lambda: kill(replica),
        "leader stopped": lambda: kill(replica, signal.SIGTERM),
        "leader's host cut off": lambda: cut_off(leader),
        "etcd's leader killed": lambda: kill(member),
        "etcd's leader paused": lambda: pause(member),
        "etcd's leader's host cut off": lambda: cut_off(etcd_leader),
        "both leaders killed": kill_both,
    }


def test_failovers(cluster: Cluster) -> None:
    api = cluster.api()
    for name in "abcdef":
        assert api.call("PUT", f"/v1/nodes/{name}", node())[0] in (200, 201)
    # Clients with a long timeout are still waiting when a paused leader wakes.
    history = History([cluster.api(host, timeout) for host in HOSTS for timeout in [1, 1, 20, 20]])
    longest: dict[str, float] = {}
    for name in list(faults(cluster, 1, 1)) * (5 if IS_LONG else 1):
        strike = faults(cluster, cluster.leader(), cluster.etcd_leader())[name]
        history.seconds_without_service(time.monotonic())
        heal = strike()
        seconds = history.seconds_without_service(time.monotonic())
        longest[name] = max(seconds, longest.get(name, 0))
        time.sleep(1)
        heal()
    history.finish(api)
    first = {"key": encoded("/gpus/leader"), "revision": 2}
    assert "compacted" in str(cluster.etcd(as_root=True).call("POST", "/v3/kv/range", first))
    print(*(f"{name}: {seconds:.1f} s" for name, seconds in longest.items()), sep="\n")
    # A time is judged only in the long run, which is made on a quiet machine.
    assert not IS_LONG or max(longest.values()) < MAX_FAILOVER_SECONDS


def test_a_paused_leader_commits_nothing(cluster: Cluster) -> None:
    cluster.api().call("PUT", "/v1/nodes/a", node())
    old = cluster.leader()
    history = History([])
    stragglers = [cluster.api(old) for _ in range(4)]
    assert all(each.call("GET", "/healthz")[0] == 200 for each in stragglers)
    wake = pause(cluster.replicas[old])
    others = [cluster.api(host, 1) for host in HOSTS if host != old]
    eventually(lambda: any(each.attempt("GET", "/readyz")[1] == "leader\n" for each in others))
    for each in stragglers:
        history.start(history.run_straggler, each)
    # With etcd paused too, the old leader decides their requests before it hears of its successor.
    heals = [pause(member) for member in cluster.members.values()]
    time.sleep(0.1)
    wake()
    time.sleep(0.4)
    for heal in heals:
        heal()
    history.finish(cluster.api())
    assert history.tenures


def test_an_abandoned_request_is_not_delivered_after_a_partition(cluster: Cluster) -> None:
    cluster.api().call("PUT", "/v1/nodes/a", node())
    leader = cluster.leader()
    etcd_leader = cluster.etcd_leader()
    # With etcd's leader cut off too, the service's leader could not grant anything.
    follower = next(host for host in HOSTS if host not in (leader, etcd_leader))
    clients = [cluster.api(follower, 1) for _ in range(8)]
    with ThreadPoolExecutor(len(clients)) as pool:
        # Requests at the same time leave the follower with several connections to the leader.
        for _ in range(5):
            list(pool.map(lambda api: api.call("GET", "/v1/nodes"), clients))
        heal = cut_off(follower)
        replies = pool.map(lambda api: api.attempt("POST", "/v1/allocations", {"gpus": 1}), clients)
        assert [status for status, _ in replies] == [None] * len(clients)
    time.sleep(0.5)
    heal()
    # A kernel that still had the requests would send them again within this time.
    time.sleep(3)
    assert cluster.api(leader).allocations() == []


def test_recent_usage_outlasts_a_failover(cluster: Cluster) -> None:
    api = cluster.api()

    def usage() -> int:
        (user,) = api.call("GET", "/v1/queues/default/usage")[1]["users"] or [{}]
        return int(user.get("recent_gpu_seconds", 0))

    queues = {"queues": [{"name": "default", "usage_half_life_seconds": 604800}]}
    api.call("PUT", "/v1/nodes/a", node())
    api.call("PUT", "/v1/queues", queues)
    _, grant = api.call("POST", "/v1/allocations", {"gpus": 8, "user": "ann"}, "job")
    eventually(lambda: usage() >= 8)
    api.call("DELETE", f"/v1/allocations/{grant['id']}")
    # A new file puts the usage into the queue's own record, so the next leader must read that.
    api.call("PUT", "/v1/queues", queues | {"grace_seconds": 1})
    before = usage()
    kill(cluster.replicas[cluster.leader()])
    assert before - 1 <= usage() <= before


def tightknit(cluster: Cluster, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [BINARY, *map(str, arguments)]
    return subprocess.run(
        command, env=cluster.environment, capture_output=True, text=True, timeout=120, check=False
    )


def test_the_client_outlasts_its_leader_and_a_backup_moves_between_stores(
    cluster: Cluster, tmp_path: Path
) -> None:
    cluster.api().call("PUT", "/v1/nodes/a", node())
    leader_faults: list[Callable[[Daemon], Heal]] = [pause, kill]
    for fault in leader_faults:
        heal = fault(cluster.replicas[cluster.leader()])
        done = tightknit(cluster, "allocate", "--gpus", 2)
        assert done.returncode == 0, done.stderr
        heal()
    before = [gpus_of(each) for each in cluster.api().allocations()]
    backup = tmp_path / "backup"
    assert len(before) == 2 and tightknit(cluster, "backup", backup).returncode == 0
    assert tightknit(cluster, "allocate", "--gpus", 1).returncode == 0

    restore = ["restore", backup, "--replace"]
    assert "stop all of them first" in tightknit(cluster, *restore, *cluster.store).stderr
    assert [replica.stop(signal.SIGTERM) for replica in cluster.replicas.values()] == [0, 0, 0]
    for store in [cluster.store, ["--data-dir", str(tmp_path / "redb")]]:
        assert tightknit(cluster, *restore, *store).stdout.startswith("Restored 1 node")
    cluster.replicas[1].start()
    assert [gpus_of(each) for each in cluster.api().allocations()] == before
    assert "unconfirmed" in tightknit(cluster, "allocate", "--gpus", 1).stderr

    (tmp_path / "password").write_text("wrong")
    refused = tightknit(cluster, "serve", "--listen", "127.0.0.1:0", *cluster.store)
    assert refused.returncode == 2 and "authentication failed" in refused.stderr


def test_the_largest_gang_is_stored_whole_or_not_at_all(cluster: Cluster) -> None:
    def register(part: int) -> None:
        api = cluster.api(leader)
        for number in range(part, 8192, 32):
            api.call("PUT", f"/v1/nodes/n{number}", node(uuids=f"{number:08}-0000-0000-0000"))

    leader = cluster.leader()
    etcd = cluster.etcd(as_root=True)
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(register, range(32)))
    request = {"gpus": 4, "containers": 16384}
    # The leader is killed before the redo log is whole, once it is whole, and after the reply.
    for key in ["redo/000001", "redo/ready", None]:
        probe = {"key": encoded(f"/gpus/{key}"), "count_only": True}
        leader = cluster.leader()
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(
                cluster.api(leader).call, "POST", "/v1/allocations", request, str(key)
            )
            while not reply.done() and "count" not in etcd.call("POST", "/v3/kv/range", probe)[1]:
                time.sleep(0.005)
            assert reply.done() == (key is None)
            heal = kill(cluster.replicas[leader])
            status, gang = reply.result()
        heal()
        assert status == 201 and len(gpus_of(gang)) == 65536
        (listed,) = cluster.api().allocations()
        assert (listed["id"], gpus_of(listed)) == (gang["id"], gpus_of(gang))
        assert cluster.api().call("DELETE", f"/v1/allocations/{gang['id']}")[0] == 204
    parts = {
        "key": encoded("/gpus/data/allocation/"),
        "range_end": encoded("/gpus/data/allocation0"),
    }
    assert etcd.call("POST", "/v3/kv/range", parts | {"count_only": True})[1]["count"] == "3"
