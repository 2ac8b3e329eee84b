"""Has the API server answer with 409 Conflict, as it does for a ResourceQuota under contention."""

import base64
import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cluster import STATE, create, kubectl, until

MESSAGE = "the quota has been modified"


class Refuser(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = {"code": 409, "reason": "Conflict", "message": MESSAGE}
        request = review.pop("request")
        # Dry runs, which show that the webhook is in force, are all refused.
        is_refused = request["dryRun"] or self.server.conflicts_left.acquire(blocking=False)
        review["response"] = {"uid": request["uid"], "allowed": not is_refused}
        if is_refused:
            review["response"]["status"] = status
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review).encode())


@contextmanager
def conflict_on_the_next_secret():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(STATE / "api.crt", STATE / "api.key")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Refuser)
    server.conflicts_left = threading.Semaphore(1)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"]}
    webhook = {
        "name": "conflicts.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "rules": [rule | {"operations": ["CREATE"]}],
        "clientConfig": {
            "url": f"https://127.0.0.1:{server.server_port}/",
            "caBundle": base64.b64encode((STATE / "ca.crt").read_bytes()).decode(),
        },
    }
    create(
        {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "conflicts"},
            "webhooks": [webhook],
        }
    )
    try:
        probe = "create secret generic probe --dry-run=server"
        until(lambda: MESSAGE in kubectl(probe, check=False))
        yield MESSAGE
    finally:
        kubectl("delete validatingwebhookconfiguration conflicts")
        server.shutdown()
        server.server_close()
