"""Refusals of newer releases of etcd, from a stand-in in front of a real member."""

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

# By how a call's path starts: the HTTP status, gRPC's code and etcd's message.
Refusals = dict[str, tuple[int, int, str]]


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

    member = f"""etcd --data-dir {tmp_path}/etcd --listen-peer-urls http://127.0.0.1:0
        --listen-client-urls http://{MEMBER} --advertise-client-urls http://{MEMBER}"""
    daemon("etcd", *member.split()).start()
    eventually(lambda: Api([f"http://{MEMBER}"]).attempt("GET", "/health")[0] == 200)
    host, port = STAND_IN.split(":")
    with ThreadingHTTPServer((host, int(port)), StandIn) as server:
        threading.Thread(target=server.serve_forever).start()
        yield refused
        server.shutdown()


def serve(daemon: MakeDaemon, members: str) -> Daemon:
    flags = f"--listen {SERVICE} --store etcd://{members} --etcd-compact-seconds 1"
    return daemon("service", BINARY, "serve", *flags.split()).start()


def test_a_learner_that_is_first_in_the_list_is_skipped(
    daemon: MakeDaemon, refusals: Refusals
) -> None:
    # As etcd 3.6 answers. Earlier releases have the code for "unavailable".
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
