import re
import subprocess
import urllib.request

import pytest
import tightknit
from conftest import BUILD, ROOT


@pytest.fixture
def url(tmp_path):
    command = [BUILD / "tightknit", "serve", "--listen", "127.0.0.1:0", "--data-dir", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as service:
        try:
            url = next(
                found[0] for line in service.stderr if (found := re.search(r"http://[\d.:]+", line))
            )
            topology = (ROOT / "examples/pairs.txt").read_bytes()
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(urllib.request.Request(f"{url}/v1/nodes/a", topology, method="PUT"))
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


def test_a_clique_by_name(url):
    with tightknit.join(service=url, name="job", secret="s", rank=0, size=1) as clique:
        assert (clique.size, clique.generation) == (1, 1)
    with pytest.raises(tightknit.CliqueError, match="secret is not"):
        tightknit.join(service=url, name="job", secret="guess", rank=0, size=1)
