import re
import subprocess
import time
import urllib.request
from datetime import datetime, timedelta

import pytest
import tightknit
from conftest import BUILD, ROOT


def put(url, body):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(url, body, method="PUT"))


@pytest.fixture
def url(tmp_path):
    command = [BUILD / "tightknit", "serve", "--listen", "127.0.0.1:0", "--data-dir", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as service:
        try:
            url = next(
                found[0] for line in service.stderr if (found := re.search(r"http://[\d.:]+", line))
            )
            put(f"{url}/v1/nodes/a", (ROOT / "examples/pairs.txt").read_bytes())
            yield url
        finally:
            service.kill()


def test_an_allocation_from_its_grant_to_its_release(url):
    client = tightknit.Client(url)
    grant = client.allocate(2, require="nvlink", ttl_seconds=60, idempotency_key="job")
    assert (grant.state, grant.containers[0].gpus) == ("granted", [0, 1])
    assert grant.containers[0].env["TIGHTKNIT_CLIQUE_SECRET"] not in repr(grant)
    assert client.renew(grant.id) == client.allocation(grant.id) == grant
    with pytest.raises(tightknit.ServiceError, match="0 of 1 nodes fit") as raised:
        client.allocate(4)
    assert (raised.value.status, raised.value.code) == (409, "no_fit")
    with pytest.raises(ValueError, match="nvlink"):
        client.allocate(1, require="fast")

    waiting = [client.allocate(4, wait=True).id for _ in range(120)]
    client.release(grant.id)
    assert [each.id for each in client.allocations()] == waiting
    assert client.allocation(waiting[0]).state == "granted"


def test_fractions_share_a_gpu_and_a_bad_one_is_refused(url):
    client = tightknit.Client(url)
    [first], [second] = (client.allocate(1, gpu_fraction=0.25).containers for _ in range(2))
    assert (first.gpus, first.gpu_fraction, first.cpus) == (second.gpus, 0.25, None)
    assert [(queue.held, queue.held_gpus) for queue in client.queues()] == [(1, 0.5)]
    with pytest.raises(tightknit.ServiceError, match="over 0 and under 1"):
        client.allocate(1, gpu_fraction=1.5)
    with pytest.raises(ValueError):
        client.allocate(1, gpu_fraction=float("nan"))


def test_the_queues_and_a_dry_run_that_would_preempt(url):
    put(f"{url}/v1/queues", b"queues: [{name: a, max_run_seconds: 600, model_limits: {H100: 2}}]")
    client = tightknit.Client(url)
    low = client.allocate(4, queue="a", user="ann")
    assert (low.max_run_seconds, low.would_preempt) == (600, None)

    preemption = client.allocate(4, queue="a", priority=1, wait=True, dry_run=True).would_preempt
    assert preemption.victims == [tightknit.Victim(low.id, "a", "ann", 0, 4)]
    assert [container.gpus for container in preemption.containers] == [[0, 1, 2, 3]]

    [queue] = client.queues()
    assert (queue.name, queue.held, queue.waiting, queue.max_priority) == ("a", 4, 0, None)
    assert queue.model_limits == [tightknit.ModelLimit("H100", maximum=2, held=0)]


def test_a_gang_names_its_bottleneck_and_the_nics_that_are_known(url):
    put(
        f"{url}/v1/nodes/b", b"GPU0 GPU1 mlx5_0\nGPU0 X NV4 PIX\nGPU1 NV4 X PIX\nmlx5_0 PIX PIX X\n"
    )
    gang = tightknit.Client(url).allocate(2, containers=3)
    assert (gang.versus_ideal, gang.limited_by) == ("1.0 × ideal", "b reaches 1 NIC")
    assert (gang.bottleneck, gang.ideal_nics) == (tightknit.Bottleneck("b", 1, assumed=False), 1)
    assert {each.node: each.nics for each in gang.containers} == {"a": [], "b": ["mlx5_0"]}


def test_a_clique_by_name(url):
    with tightknit.join(service=url, name="job", secret="s", rank=0, size=1) as clique:
        assert (clique.size, clique.generation) == (1, 1)
    with pytest.raises(tightknit.CliqueError, match="secret is not"):
        tightknit.join(service=url, name="job", secret="guess", rank=0, size=1)


def test_usage_has_the_items_of_every_page(url):
    client = tightknit.Client(url)
    users = [f"user-{number:03}" for number in range(120)]
    for user in users:
        grant = client.allocate(2, user=user)
        time.sleep(0.002)
        client.release(grant.short_id)
    by_user = client.usage()
    assert [item.name for item in by_user] == users

    now = datetime.now().astimezone()
    (queue,) = client.usage("queue", since=now - timedelta(days=2), step="day")
    assert queue.gpu_seconds == pytest.approx(sum(item.gpu_seconds for item in by_user))
    assert sum(point.gpu_seconds for point in queue.series) == pytest.approx(queue.gpu_seconds)
    assert client.usage(until=now - timedelta(days=1)) == []
    with pytest.raises(ValueError, match="model"):
        client.usage("colour")
