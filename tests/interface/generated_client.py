"""Drives the service with the client that openapi-python-client has generated from its document."""

import contextlib
import importlib
import io
import json
import os
import re
import sys
from pathlib import Path

from tightknit_client import AuthenticatedClient
from tightknit_client.api.allocations import create_allocation, release_allocation
from tightknit_client.api.history import get_usage, list_events
from tightknit_client.api.nodes import register_node
from tightknit_client.api.queues import set_queues
from tightknit_client.api.service import get_openapi_document, get_version
from tightknit_client.models import (
    AllocationRequest,
    EventKind,
    Problem,
    ProblemCode,
    UsageGrouping,
)
from tightknit_client.types import File

ROOT = Path(__file__).parents[2]


def as_file(content):
    return File(payload=io.BytesIO(content))


def check_names(client):
    document = json.loads(get_openapi_document.sync_detailed(client=client).content)
    for operations in document["paths"].values():
        for operation in operations.values():
            (tag,) = operation["tags"]
            importlib.import_module(f"tightknit_client.api.{tag}.{operation['operationId']}")
    rust_names = re.compile("BTree|Hash|Vec|Option|Arc")
    assert not list(filter(rust_names.match, document["components"]["schemas"]))
    assert get_version.sync(client=client).version == document["info"]["version"]


def check_codes():
    manual = (ROOT / "docs/service.md").read_text().partition("## Errors")[2]
    rows = re.findall(r"^\| \d{3}.*", manual.partition("\n## ")[0], re.MULTILINE)
    documented = set(re.findall(r"`(\w+)`", "\n".join(rows)))
    listed = {code.value for code in ProblemCode}
    assert documented == listed, f"the manual and problem.rs differ in {documented ^ listed}"
    assert Problem.from_dict({"code": "from_a_newer_service"}).code == "from_a_newer_service"


def check_calls(client):
    topology = as_file((ROOT / "examples/pairs.txt").read_bytes())
    assert register_node.sync("generated", client=client, body=topology).gpu_count == 4
    queues = set_queues.sync(client=client, body=as_file(b"queues: [{name: default}]"))
    assert [queue.name for queue in queues.items] == ["default"]

    request = AllocationRequest(gpus=4, node="generated", user="user-a")
    grant = create_allocation.sync(client=client, body=request)
    assert create_allocation.sync(client=client, body=request).code is ProblemCode.NO_FIT
    assert release_allocation.sync_detailed(grant.short_id, client=client).status_code == 204
    assert list_events.sync(client=client, after=0).items[-1].kind is EventKind.RELEASED
    usage = get_usage.sync(client=client, by=UsageGrouping.QUEUE)
    assert [item.name for item in usage.items] == ["default"]


def check_the_manuals_job():
    script = (ROOT / "docs/service.md").read_text().split("```python\n")[1].split("```")[0]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(script, {})  # noqa: S102
    outcome, *log = printed.getvalue().strip().splitlines()
    assert outcome == "succeeded 0"
    assert sorted(log) == ["[0] rank 0", "[1] rank 1"]


def main():
    client = AuthenticatedClient(sys.argv[1], token=os.environ["TIGHTKNIT_TOKEN"])
    check_names(client)
    check_codes()
    check_calls(client)
    check_the_manuals_job()


if __name__ == "__main__":
    main()
