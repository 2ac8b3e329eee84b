"""etcd's refusals. Those of newer releases come from a stand-in in front of a real member."""

import json
import threading
import urllib.request
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from conftest import BINARY, Daemon, MakeDaemon, eventually
from history import Api, node

MEMBER = "127.0.0.1:23790"
STAND_IN = "127.0.0.1:23791"
SERVICE = "127.0.0.1:23792"
LEARNER = "127.0.0.1:23793"
PEER_URLS = {MEMBER: "http://127.0.0.1:23800", LEARNER: "http://127.0.0.1:23803"}

# By how a call's path starts: the HTTP status, gRPC's code and etcd's message.
Refusals = dict[str, tuple[int, int, str]]


def start_etcd(daemon: MakeDaemon, folder: Path, address: str, members: list[str]) -> None:
    cluster = ",".join(f"{member}={PEER_URLS[member]}" for member in members)
    state = "new" if members == [address] else "existing"
    command = f"""etcd --name {address} --data-dir {folder}/{address}
        --listen-client-urls http://{address} --advertise-client-urls http://{address}
        --listen-peer-urls {PEER_URLS[address]} --initial-advertise-peer-urls {PEER_URLS[address]}
        --initial-cluster {cluster} --initial-cluster-state {state}"""
    daemon(address, *command.split()).start()
    api = Api([f"http://{address}"])
    eventually(lambda: api.attempt("POST", "/v3/maintenance/status", {})[0] == 200)


@pytest.fixture
def refusals(daemon: MakeDaemon, tmp_path: Path) -> Iterator[Refusals]:
    """What the stand-in refuses. It passes all other calls on."""
    refused: Refusals = {}

    class StandIn(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = self.rfile.read(int(self.headers["Content-Length"]))
            found = [refusal for path, refusal in refused.items() if self.path.startswith(path)]
            if found:
                status, code, message = found[0]
                reply = json.dumps({"code": code, "message": f"etcdserver: {message}"}).encode()
            else:
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                status = 200
                reply = opener.open(f"http://{MEMBER}{self.path}", request, 30).read()
            self.send_response(status)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, format: str, *args: object) -> None:
            pass

    start_etcd(daemon, tmp_path, MEMBER, [MEMBER])
    host, port = STAND_IN.split(":")
    with ThreadingHTTPServer((host, int(port)), StandIn) as server:
        threading.Thread(target=server.serve_forever).start()
        yield refused
        server.shutdown()


def serve(daemon: MakeDaemon, members: str) -> Daemon:
    flags = f"--listen {SERVICE} --store etcd://{members} --etcd-compact-seconds 1"
    return daemon("service", BINARY, "serve", *flags.split()).start()


def test_a_real_learner_that_is_first_in_the_list_is_skipped(
    daemon: MakeDaemon, tmp_path: Path
) -> None:
    start_etcd(daemon, tmp_path, MEMBER, [MEMBER])
    learner = {"peerURLs": [PEER_URLS[LEARNER]], "isLearner": True}
    assert Api([f"http://{MEMBER}"]).call("POST", "/v3/cluster/member/add", learner)[0] == 200
    start_etcd(daemon, tmp_path, LEARNER, [MEMBER, LEARNER])
    _, refusal = Api([f"http://{LEARNER}"]).attempt("POST", "/v3/kv/range", {"key": "YQ=="})
    assert "not supported for learner" in str(refusal)
    serve(daemon, f"{LEARNER},{MEMBER}")
    assert Api([f"http://{SERVICE}"]).call("PUT", "/v1/nodes/a", node())[0] == 201


def test_a_learner_of_etcd_3_6_is_skipped(daemon: MakeDaemon, refusals: Refusals) -> None:
    # Earlier releases have the code for "unavailable".
    refusals["/"] = (400, 9, "rpc not supported for learner")
    serve(daemon, f"{STAND_IN},{MEMBER}")
    assert Api([f"http://{SERVICE}"]).call("PUT", "/v1/nodes/a", node())[0] == 201


def test_a_refused_compaction_shows_in_the_metrics_until_one_succeeds(
    daemon: MakeDaemon, refusals: Refusals
) -> None:
    def is_failing(value: int) -> bool:
        metrics = Api([f"http://{SERVICE}"]).call("GET", "/metrics")[1]
        return f"\ntightknit_etcd_compaction_failing {value}\n" in metrics

    refusals["/v3/kv/compaction"] = (403, 7, "permission denied")
    service = serve(daemon, STAND_IN)
    eventually(lambda: is_failing(1))
    eventually(lambda: "--auto-compaction-retention" in service.log.read_text())
    refusals.clear()
    eventually(lambda: is_failing(0))
