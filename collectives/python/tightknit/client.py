"""The service's allocation calls."""

import json
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from . import _native

# One word, or several conditions, as in {"model": "H100", "level": "rack"}.
Conditions = Literal["nvlink", "socket", "node", "rack", "spine"] | dict[str, Any]


@dataclass(frozen=True)
class Container:
    """One container's share of a grant. Start each rank with `env`, plus LOCAL_RANK."""

    node: str
    gpus: list[int]
    simulated: bool
    env: dict[str, str] = field(repr=False)


@dataclass(frozen=True)
class Allocation:
    """`state` is "queued", "granted", "expired", "preempted" or "released".

    `reason` says why it waits, has notice or has ended. With `notice_seconds`, stop the job and
    release it within that time.
    """

    id: str
    state: str
    cost: int | None
    optimal: bool | None
    reason: str | None
    containers: list[Container]
    level: str | None = None
    ideal_cost: int | None = None
    position: int | None = None
    notice_seconds: int | None = None
    ttl_seconds: int | None = None


def _allocation(reply: Any) -> Allocation:
    containers = [
        Container(item["node"], item["gpus"], item["simulated"], item["env"])
        for item in reply["containers"]
    ]
    # Fields of the reply that `Allocation` lacks are ignored, so a newer service can add some.
    values = {known.name: reply.get(known.name) for known in fields(Allocation)}
    values["containers"] = containers
    return Allocation(**values)


class Client:
    """Calls the service at `url`, by default $TIGHTKNIT_URL or this machine's."""

    def __init__(self, url: str | None = None, *, timeout: float = 40) -> None:
        url = url or os.environ.get("TIGHTKNIT_URL") or "http://127.0.0.1:7450"
        self._native = _native.Client(url, timeout)

    def allocate(
        self,
        gpus: int,
        *,
        containers: int | None = None,
        node: str | None = None,
        queue: str | None = None,
        user: str | None = None,
        priority: int | None = None,
        require: Conditions | None = None,
        prefer: Conditions | None = None,
        mix_models: bool = False,
        policy: Literal["pack", "spread"] | None = None,
        ttl_seconds: int | None = None,
        max_run_seconds: int | None = None,
        wait: bool = False,
        hold_out_seconds: int | None = None,
        idempotency_key: str | None = None,
    ) -> Allocation:
        """Asks for GPUs. With `wait`, one that does not fit now is queued, and not refused."""
        request = {
            "gpus": gpus,
            "containers": containers,
            "node": node,
            "queue": queue,
            "priority": priority,
            "user": user,
            "require": require,
            "prefer": prefer,
            "mix_models": mix_models,
            "policy": policy,
            "ttl_seconds": ttl_seconds,
            "max_run_seconds": max_run_seconds,
            "wait": wait,
            "hold_out_seconds": hold_out_seconds,
        }
        # `operator.index` lets NumPy's integers pass as numbers.
        body = json.dumps(request, default=operator.index)
        return _allocation(json.loads(self._native.allocate(body, idempotency_key)))

    def allocation(self, allocation_id: str) -> Allocation:
        return _allocation(json.loads(self._native.allocation(allocation_id)))

    def allocations(self) -> Iterator[Allocation]:
        """The live allocations, oldest first, without their secrets."""
        cursor = None
        while True:
            page = json.loads(self._native.allocations(cursor))
            yield from map(_allocation, page["items"])
            cursor = page["next"]
            if cursor is None:
                return

    def renew(self, allocation_id: str) -> Allocation:
        """Starts the lease afresh."""
        return _allocation(json.loads(self._native.renew(allocation_id)))

    def release(self, allocation_id: str) -> None:
        """Ends an allocation. Repeating it is safe."""
        self._native.release(allocation_id)
