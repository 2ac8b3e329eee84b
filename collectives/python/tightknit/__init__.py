"""Cliques and collectives on NumPy arrays and torch tensors, and the calls of Tightknit's service.

Start a script with `tightknit run --gpus K -- python train.py`:

    with tightknit.join() as clique:
        clique.allreduce(gradient, op="average")
"""

from ._arrays import Array, Op
from .client import Allocation, Bottleneck, Client, Container, ModelLimit, Preemption, Queue, Victim
from .clique import Clique, join
from .errors import CliqueError, ServiceError
from .jobs import ArrayStatus, Attempt, Job
from .keyed import Batch, Commands, Context, Source
from .usage import Usage, UsagePoint

__all__ = [
    "Allocation",
    "Array",
    "ArrayStatus",
    "Attempt",
    "Batch",
    "Bottleneck",
    "Client",
    "Clique",
    "CliqueError",
    "Commands",
    "Container",
    "Context",
    "Job",
    "ModelLimit",
    "Op",
    "Preemption",
    "Queue",
    "ServiceError",
    "Source",
    "Usage",
    "UsagePoint",
    "Victim",
    "join",
]
