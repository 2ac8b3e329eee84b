"""The service's calls about allocations, queues and usage."""

import json
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Literal

from . import _native
from .usage import Usage, UsagePoint

# One word, or several conditions, as in {"model": "H100", "level": "rack"}.
Conditions = Literal["nvlink", "socket", "node", "rack", "spine"] | dict[str, Any]


@dataclass(frozen=True)
class Container:
    """One container's share of a grant. Start each rank with `env`, plus LOCAL_RANK.

    `nics` names the NICs of the GPUs, if the grant spans nodes and they are known.
    """

    node: str
    gpus: list[int]
    simulated: bool
    env: dict[str, str] = field(repr=False)
    nics: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Bottleneck:
    """The node of a grant that reaches the fewest NICs. If `assumed`, each GPU counts as one."""

    node: str
    nics: int
    assumed: bool


@dataclass(frozen=True)
class Victim:
    """An allocation that would be preempted."""

    id: str
    queue: str
    user: str | None
    priority: int
    total_gpus: int


@dataclass(frozen=True)
class Preemption:
    """Whom a request would preempt, and where it would then run."""

    victims: list[Victim]
    containers: list[Container]


@dataclass(frozen=True)
class Allocation:
    """`state` is "queued", "granted", "expired", "preempted" or "released".

    `reason` says why it waits, has notice or has ended. With `notice_seconds`, stop the job and
    release it within that time. `versus_ideal` and `limited_by` are words for people, such as
    "2.4 × ideal" and "n3 reaches 2 NICs".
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
    max_run_seconds: int | None = None
    would_preempt: Preemption | None = None
    versus_ideal: str | None = None
    limited_by: str | None = None
    bottleneck: Bottleneck | None = None
    ideal_nics: int | None = None
    short_id: str | None = None
    cause: str | None = None
    expected_start_ms: int | None = None
    utilization_percent: int | None = None
    idle_seconds: int | None = None
    idle_gpus: int | None = None


@dataclass(frozen=True)
class ModelLimit:
    """A queue's limit on the GPUs of one model."""

    model: str
    maximum: int
    held: int


@dataclass(frozen=True)
class Queue:
    """A queue's limits and use. Amounts are GPUs, and include those of child queues."""

    name: str
    parent: str | None
    guaranteed: int
    claimable: int
    maximum: int
    user_limit: int | None
    model_limits: list[ModelLimit]
    max_run_seconds: int | None
    max_priority: int | None
    usage_half_life_seconds: int | None
    recent_gpu_seconds: int | None
    preemptible: bool
    held: int
    waiting: int
    waiting_gpus: int
    max_idle_seconds: int | None = None


def _known_fields(kind: type[Any], reply: Any) -> dict[str, Any]:
    """The fields of a dataclass in a reply. Others are ignored, so a newer service can add some."""
    return {known.name: reply.get(known.name) for known in fields(kind)}


def _containers(items: Any) -> list[Container]:
    return [Container(**_known_fields(Container, {"nics": [], **item})) for item in items]


def _preemption(reply: Any) -> Preemption:
    victims = [Victim(**_known_fields(Victim, item)) for item in reply["victims"]]
    return Preemption(victims, _containers(reply["containers"]))


def _allocation(reply: Any) -> Allocation:
    values = _known_fields(Allocation, reply)
    values["containers"] = _containers(reply["containers"])
    if "bottleneck" in reply:
        values["bottleneck"] = Bottleneck(**_known_fields(Bottleneck, reply["bottleneck"]))
    if "would_preempt" in reply:
        values["would_preempt"] = _preemption(reply["would_preempt"])
    return Allocation(**values)


def _queue(reply: Any) -> Queue:
    values = _known_fields(Queue, reply)
    limits = reply.get("model_limits", [])
    values["model_limits"] = [ModelLimit(**_known_fields(ModelLimit, item)) for item in limits]
    return Queue(**values)


def _usage(reply: Any) -> Usage:
    values = _known_fields(Usage, reply)
    points = reply.get("series", [])
    values["series"] = [UsagePoint(**_known_fields(UsagePoint, point)) for point in points]
    return Usage(**values)


def _milliseconds(time: datetime | None) -> int | None:
    return None if time is None else max(0, round(time.timestamp() * 1000))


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
        span_zones: bool = False,
        policy: Literal["pack", "spread"] | None = None,
        ttl_seconds: int | None = None,
        max_run_seconds: int | None = None,
        wait: bool = False,
        hold_out_seconds: int | None = None,
        idempotency_key: str | None = None,
        dry_run: bool = False,
    ) -> Allocation:
        """Asks for GPUs. With `wait`, one that does not fit now is queued, and not refused.

        With `dry_run` nothing is allocated, and a request that would wait has `would_preempt` if it
        would have victims.
        """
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
        # An older service refuses the field, even as null.
        if span_zones:
            request["span_zones"] = True
        # `operator.index` lets NumPy's integers pass as numbers.
        body = json.dumps(request, default=operator.index)
        if dry_run:
            return _allocation(json.loads(self._native.dry_run(body)))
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

    def queues(self) -> list[Queue]:
        """The queues, each before its children."""
        return [_queue(item) for item in json.loads(self._native.queues())["items"]]

    def usage(
        self,
        by: Literal["user", "queue", "model"] = "user",
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        user: str | None = None,
        queue: str | None = None,
        step: Literal["hour", "day"] | None = None,
    ) -> list[Usage]:
        """What each user, queue or model has used, in order of name; by default in the last 30 days.

        A time without a zone is local time. With a `step`, each item has a `series`.
        """
        query: dict[str, Any] = {"by": by, "user": user, "queue": queue, "step": step}
        query.update(since_ms=_milliseconds(since), until_ms=_milliseconds(until))
        items: list[Usage] = []
        while True:
            page = json.loads(self._native.usage(json.dumps(query)))
            items.extend(map(_usage, page["items"]))
            if page["next"] is None:
                return items
            query.update(cursor=page["next"], since_ms=page["since_ms"], until_ms=page["until_ms"])
