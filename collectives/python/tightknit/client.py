"""The service's calls about jobs, allocations, queues and usage."""

import json
import operator
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

from . import _native
from .errors import ServiceError
from .jobs import AllocationOptions, ArrayStatus, Attempt, Job, JobState
from .usage import Usage, UsagePoint

if TYPE_CHECKING:
    from typing_extensions import Unpack

# `wait` holds each call open for this long, which is also how soon it notices Ctrl-C.
_POLL_SECONDS = 2
# `wait` gives up when the service has not answered for this long.
_MAX_OUTAGE_SECONDS = 3600
# The statuses of a service that may answer a moment later. None stands for no answer.
_TRANSIENT_STATUSES = (None, 429, 500, 502, 503, 504)

# One word, or several conditions, as in {"model": "H100", "level": "rack"}.
Conditions = Literal["nvlink", "socket", "node", "rack", "spine"] | dict[str, Any]


@dataclass(frozen=True)
class Container:
    """One container's share of a grant. Start each rank with `env`, plus LOCAL_RANK.

    `nics` names the NICs of the GPUs, if the grant spans nodes and they are known. The fields after
    it say what else the container has booked, and are None where it has not.
    """

    node: str
    gpus: list[int]
    simulated: bool
    env: dict[str, str] = field(repr=False)
    nics: list[str] = field(default_factory=list)
    cpus: float | None = None
    host_memory_mib: int | None = None
    gpu_fraction: float | None = None
    gpu_memory_mib: int | None = None
    mig_uuid: str | None = None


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
    """A queue's limits and use. Amounts are GPUs, and include those of child queues.

    `held` is rounded up. Where it is no whole number, `held_gpus` has it to thousandths.
    """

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
    cpus_per_gpu: float | None = None
    host_memory_mib_per_gpu: int | None = None
    held_gpus: float | None = None
    held_cpus: float | None = None
    held_host_memory_mib: int | None = None
    stop_overuse: bool | None = None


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


def _job(reply: Any) -> Job:
    values = _known_fields(Job, {"command": [], "after": [], **reply})
    values["attempts"] = [Attempt(**_known_fields(Attempt, item)) for item in reply["attempts"]]
    if "array" in reply:
        values["array"] = ArrayStatus(**_known_fields(ArrayStatus, reply["array"]))
    if "allocation" in reply:
        values["allocation"] = _allocation(reply["allocation"])
    return Job(**values)


def _job_ids(ids: str | Sequence[str]) -> list[str]:
    return [ids] if isinstance(ids, str) else list(ids)


def _path(path: str | os.PathLike[str] | None) -> str | None:
    return None if path is None else os.fspath(path)


def _milliseconds(moment: datetime | None) -> int | None:
    return None if moment is None else max(0, round(moment.timestamp() * 1000))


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
        cpus: float | None = None,
        host_memory_mib: int | None = None,
        gpu_fraction: float | None = None,
        gpu_memory_mib: int | None = None,
        mig: str | None = None,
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

        `cpus` and `host_memory_mib` are for each container. With one GPU, `gpu_fraction`,
        `gpu_memory_mib` or a `mig` profile asks for a part of it.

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
        # An older service refuses these fields, even as null.
        newer: dict[str, Any] = {
            "span_zones": span_zones or None,
            "cpus": cpus,
            "host_memory_mib": host_memory_mib,
            "gpu_fraction": gpu_fraction,
            "gpu_memory_mib": gpu_memory_mib,
            "mig": mig,
        }
        request.update({name: value for name, value in newer.items() if value is not None})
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

    def submit(
        self,
        command: Sequence[str | os.PathLike[str]],
        gpus: int = 1,
        *,
        name: str | None = None,
        per: Literal["gpu", "container"] = "gpu",
        env: Mapping[str, str] | None = None,
        directory: str | os.PathLike[str] | None = None,
        array: str | None = None,
        after: str | Sequence[str] = (),
        after_any: str | Sequence[str] = (),
        retries: int = 0,
        requeue: bool = True,
        output: str | os.PathLike[str] | None = None,
        grace_seconds: int | None = None,
        idempotency_key: str | None = None,
        **options: "Unpack[AllocationOptions]",
    ) -> Job:
        """Queues a job, or with `array` one for each index. No shell reads `command`.

        The job gets only the variables in `env`, and runs in `directory` or else in its account's
        home. It starts once the jobs in `after` have succeeded and those in `after_any` have ended.
        """
        if isinstance(command, str):
            raise TypeError('give the command as a list, such as ["python", "train.py"]')
        job = {
            "request": {"gpus": gpus, **options},
            "command": [os.fspath(word) for word in command],
            "name": name,
            "per": per,
            "env": dict(env or {}),
            "directory": _path(directory),
            "array": array,
            "after": _job_ids(after),
            "after_any": _job_ids(after_any),
            "retries": retries,
            "requeue": requeue,
            "output": _path(output),
            "grace_seconds": grace_seconds,
        }
        body = json.dumps(job, default=operator.index)
        return _job(json.loads(self._native.submit(body, idempotency_key)))

    def job(self, job_id: str) -> Job:
        """A job with its attempts, or a whole array."""
        return _job(json.loads(self._native.job(job_id)))

    def jobs(
        self,
        *,
        array: str | None = None,
        user: str | None = None,
        queue: str | None = None,
        name: str | None = None,
        state: JobState | None = None,
        ended: bool | None = None,
    ) -> Iterator[Job]:
        """The jobs and arrays, newest first, or the jobs of one `array` by index.

        `name` matches any part of a job's name.
        """
        query = {
            "array": array,
            "user": user,
            "queue": queue,
            "name": name,
            "state": state,
            "ended": ended,
        }
        while True:
            page = json.loads(self._native.jobs(json.dumps(query)))
            yield from map(_job, page["items"])
            if page["next"] is None:
                return
            query["cursor"] = page["next"]

    def wait(self, job_id: str, timeout: float | None = None) -> Job:
        """Returns a job or a whole array once it has ended, in any way.

        It outlasts restarts of the service. After about `timeout` seconds it raises TimeoutError,
        and the job goes on.
        """
        started_at = time.monotonic()
        job = self.job(job_id)
        answered_at = time.monotonic()
        while job.ended_ms is None:
            if timeout is not None and time.monotonic() - started_at >= timeout:
                raise TimeoutError(f"job {job.id} is still {job.state}")
            try:
                job = _job(json.loads(self._native.await_job_end(job_id, _POLL_SECONDS)))
                answered_at = time.monotonic()
            except ServiceError as error:
                is_brief = time.monotonic() - answered_at < _MAX_OUTAGE_SECONDS
                if error.status not in _TRANSIENT_STATUSES or not is_brief:
                    raise
                time.sleep(_POLL_SECONDS / 4)
        return job

    def logs(self, job_id: str, attempt: int | None = None) -> str:
        """The output so far of one attempt, by default the last. Bytes that are not UTF-8 are
        replaced."""
        return self._native.logs(job_id, attempt).decode(errors="replace")

    def cancel(self, job_id: str) -> None:
        """Cancels a job or a whole array. Repeating it is safe."""
        self._native.cancel(job_id)

    def set_priority(self, job_id: str, priority: int) -> Job:
        """Changes the priority of a job or a whole array."""
        return _job(json.loads(self._native.set_priority(job_id, priority)))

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
