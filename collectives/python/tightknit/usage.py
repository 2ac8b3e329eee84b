"""What users, queues and GPU models have used."""

from dataclasses import dataclass


@dataclass(frozen=True)
class UsagePoint:
    """What was used in the hour or day that starts at `from_ms`, in milliseconds since 1970."""

    from_ms: int
    gpu_seconds: float
    simulated_gpu_seconds: float
    cpu_seconds: float
    host_memory_mib_seconds: float


@dataclass(frozen=True)
class Usage:
    """What one user, queue or model has held in a period. `name` is empty if there was none."""

    name: str
    gpu_seconds: float
    simulated_gpu_seconds: float
    cpu_seconds: float
    host_memory_mib_seconds: float
    series: list[UsagePoint]
