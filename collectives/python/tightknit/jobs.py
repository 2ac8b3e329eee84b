"""Jobs: commands that the service queues and runs. Times are milliseconds since 1970."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypedDict

if TYPE_CHECKING:
    from .client import Allocation, Conditions

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class AllocationOptions(TypedDict, total=False):
    """What each attempt asks for: the fields of a request for an allocation."""

    containers: int
    cpus: float
    host_memory_mib: int
    gpu_fraction: float
    gpu_memory_mib: int
    mig: str
    node: str
    queue: str
    user: str
    priority: int
    require: "Conditions"
    prefer: "Conditions"
    mix_models: bool
    span_zones: bool
    policy: Literal["pack", "spread"]
    max_run_seconds: int
    hold_out_seconds: int


class Overuse(TypedDict):
    """The most that an attempt used of one GPU's memory, which is more than its share."""

    node: str
    gpu: int
    used_mib: int
    booked_mib: int


@dataclass(frozen=True)
class Attempt:
    """One run of a job, on an allocation of its own.

    `ended` is None while it runs, and then "exited", "preempted", "node_lost", "gpu_fault",
    "timed_out", "out_of_memory" or "cancelled". `node` and `rank` say where the first thing went
    wrong.
    """

    allocation: str
    nodes: list[str]
    started_ms: int
    ended_ms: int | None
    ended: str | None
    exit_code: int | None
    reason: str | None
    node: str | None
    rank: int | None
    overuse: Overuse | None = None


@dataclass(frozen=True)
class ArrayStatus:
    """An array's indices, such as "0-19%4", and how many of its jobs are in each state."""

    indices: str
    queued: int
    running: int
    succeeded: int
    failed: int
    cancelled: int


@dataclass(frozen=True)
class Job:
    """A job, or a whole array. `id` is "17", or "17_3" for the job with index 3 of array 17.

    `reason` says why it waits, is being stopped, or has not succeeded. Only the job's user and
    admins get `command` and `directory`, and not in lists.
    """

    id: str
    name: str
    state: JobState
    reason: str | None
    exit_code: int | None
    queue: str
    user: str | None
    priority: int
    total_gpus: int
    command: list[str] = field(repr=False)
    directory: str | None
    retries: int
    requeue: bool
    after: list[str]
    submitted_ms: int
    started_ms: int | None
    ended_ms: int | None
    array: ArrayStatus | None
    allocation: "Allocation | None"
    attempts: list[Attempt]
