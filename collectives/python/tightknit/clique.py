"""Joining, and the operations on arrays."""

import atexit
import importlib.machinery
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any, Literal

from . import _native
from ._arrays import Array, Memory, Op, check_apart, memory_of, stream_owner
from .keyed import Commands, Context, checked_count

if TYPE_CHECKING:
    from typing_extensions import Self

# A program that makes a stream for every call must not have them all kept for ever.
_MAX_KEPT_STREAMS = 1024


def join(
    *,
    root: str | None = None,
    service: str | None = None,
    name: str | None = None,
    secret: str | None = None,
    rank: int | None = None,
    size: int | None = None,
    device: int | None = None,
    transport: Literal["auto", "shm", "tcp", "nccl"] | None = None,
    timeout: float | None = None,
) -> "Clique":
    """Waits for every rank and connects to them.

    Under `tightknit run` it needs no arguments. Each stands in for a variable of the environment:
    `root` (rank 0's `host:port`), or `service` (a URL) and `name`; then `secret`, `rank` and
    `size`. `device` is the CUDA ordinal of this rank's GPU, and `timeout` is in seconds.
    """
    given = {
        "TIGHTKNIT_ROOT": root,
        "TIGHTKNIT_URL": service,
        "TIGHTKNIT_CLIQUE": name,
        "TIGHTKNIT_CLIQUE_SECRET": secret,
        "RANK": rank,
        "TIGHTKNIT_CLIQUE_SIZE": size,
        "TIGHTKNIT_CUDA_DEVICE": device,
        "TIGHTKNIT_TRANSPORT": transport,
        "TIGHTKNIT_TIMEOUT_SECONDS": timeout,
    }
    if root is not None and (service is not None or name is not None):
        raise ValueError("give either `root`, or `service` and `name`")
    variables = _inherited_variables(
        is_service_given=service is not None or name is not None,
        is_rank_given=rank is not None,
    )
    for key, value in given.items():
        if value is not None:
            variables[key] = str(value)
    if root or service or name:
        _check_complete(variables, needs_service=root is None)
    return Clique(variables)


def _inherited_variables(*, is_service_given: bool, is_rank_given: bool) -> dict[str, str]:
    """Tightknit's and torchrun's variables, except those that would override `join`'s arguments."""
    prefixes = ("TIGHTKNIT_", "RANK", "LOCAL_RANK", "WORLD_SIZE")
    variables = {key: value for key, value in os.environ.items() if key.startswith(prefixes)}
    if is_service_given:
        variables.pop("TIGHTKNIT_ROOT", None)
    if is_rank_given:
        variables.pop("TIGHTKNIT_RANKS", None)
        variables.pop("TIGHTKNIT_LINK_WEIGHTS", None)
    return variables


def _check_complete(variables: dict[str, str], *, needs_service: bool) -> None:
    """Names the arguments of `join` that are needed, and that no variable supplies."""
    keys_by_argument = {
        "secret": ["TIGHTKNIT_CLIQUE_SECRET"],
        "rank": ["RANK", "TIGHTKNIT_RANKS"],
        "size": ["TIGHTKNIT_CLIQUE_SIZE", "WORLD_SIZE"],
    }
    if needs_service:
        keys_by_argument["service"] = ["TIGHTKNIT_URL"]
        keys_by_argument["name"] = ["TIGHTKNIT_CLIQUE"]
    missing = []
    for argument, keys in keys_by_argument.items():
        if not any(key in variables for key in keys):
            missing.append(f"`{argument}`")
    if missing:
        raise ValueError(f"joining this way also needs {' and '.join(missing)}")


def _package_folders() -> list[str]:
    """Where to look for NCCL's wheel: first beside torch, which needs that very version."""
    folders = [folder for folder in sys.path if isinstance(folder, str)]
    torch = importlib.machinery.PathFinder.find_spec("torch")
    if torch is not None and torch.origin is not None:
        folders.insert(0, os.path.dirname(os.path.dirname(torch.origin)))
    return folders


class Clique:
    """This process's membership of a formed clique. `join` makes one.

    Every rank must make the same calls in the same order. Each works on `data` in place, or reads
    it and writes `out`. Those that gather or scatter see an array as one equal block for each rank.
    On host memory a call returns when it is done; on a GPU, when it is queued on the current
    stream. If a rank dies, stalls or calls something else, the others get a `CliqueError` that
    names it.
    """

    def __init__(self, variables: dict[str, str]) -> None:
        _native.set_package_folders(_package_folders())
        self._native = _native.Clique(variables)
        self._variables = variables
        self._has_left = False
        # What keeps each stream alive that `synchronize` will ask about, by the stream's handle.
        self._stream_owners: dict[int, object] = {}
        _open_cliques.add(self)

    @property
    def rank(self) -> int:
        return self._native.rank

    @property
    def size(self) -> int:
        return self._native.size

    @property
    def generation(self) -> int:
        """Counts the times that the clique has formed, from 1."""
        return self._native.generation

    @property
    def transport(self) -> str:
        """`nccl`, or else `tcp` if any of this rank's links is that, or else `shm`."""
        return self._native.transport

    @property
    def device(self) -> str:
        """Where to put torch tensors: this rank's GPU under NCCL, such as "cuda:0", or "cpu"."""
        return "cpu" if self._native.device is None else f"cuda:{self._native.device}"

    @property
    def nccl_id(self) -> bytes | None:
        return self._native.nccl_id

    def allreduce(self, data: Array, op: Op = "sum", *, out: Array | None = None) -> None:
        """Gives every rank all ranks' values combined."""
        self._run("allreduce", data, out, op=op)

    def reduce(
        self, data: Array, op: Op = "sum", *, root: int = 0, out: Array | None = None
    ) -> None:
        """Gives the root all ranks' values combined."""
        self._run("reduce", data, out, op=op, root=root)

    def broadcast(self, data: Array, *, root: int = 0, out: Array | None = None) -> None:
        """Gives every rank the root's values."""
        self._run("broadcast", data, out, root=root)

    def allgather(self, data: Array, *, out: Array | None = None) -> None:
        """Gives every rank each rank's block. With `out`, `data` is this rank's block alone."""
        self._run("allgather", data, out)

    def gather(self, data: Array, *, root: int = 0, out: Array | None = None) -> None:
        """Gives the root each rank's block. With `out`, `data` is this rank's block alone.

        Without `out`, `data` is the whole array, so pass an empty `out` on the other ranks.
        """
        self._run("gather", data, out, root=root)

    def scatter(self, data: Array, *, root: int = 0, out: Array | None = None) -> None:
        """Gives each rank its block of the root's `data`. `out` is one block."""
        self._run("scatter", data, out, root=root)

    def reduce_scatter(self, data: Array, op: Op = "sum", *, out: Array | None = None) -> None:
        """Gives each rank its block of all ranks' `data` combined. `out` is one block."""
        self._run("reduce_scatter", data, out, op=op)

    def all_to_all(self, data: Array, *, out: Array | None = None) -> None:
        """Makes block j of rank i block i of rank j."""
        self._run("all_to_all", data, out)

    def send(self, data: Array, to: int) -> None:
        """Waits for `receive` on the other rank, so ranks that do both need `send_receive`."""
        self._native.send(self._memory(data, written=False), checked_count("to", to))

    def receive(self, data: Array, source: int) -> None:
        self._native.receive(self._memory(data, written=True), checked_count("source", source))

    def send_receive(self, data: Array, to: int, out: Array, source: int) -> None:
        """Sends and receives at once. If `to` is `source`, that rank must make this call too."""
        sent, received = self._input_and_output(data, out)
        to = checked_count("to", to)
        source = checked_count("source", source)
        self._native.send_receive(sent, to, received, source)

    def synchronize(self) -> None:
        """Waits until the GPU has done all that is queued, and raises if the clique has failed."""
        self._native.synchronize()
        self._stream_owners.clear()

    def context(self, name: str = "default") -> Context:
        """A name space for barriers, objects and batches."""
        return Context(self._native.context(name), self)

    def commands(self) -> Commands[Any]:
        """This rank's end of the queue of rank 0's commands."""
        return Commands(self._native.commands(), self)

    def set_timeout(self, seconds: float) -> None:
        """Sets how long a wait may last in which nothing moves."""
        self._native.set_timeout(seconds)

    def rejoin(self) -> None:
        """Leaves this generation and joins the next. Contexts and commands must be taken anew.

        If it fails, it can be called again.
        """
        if self._has_left:
            # The last call left the old generation, and then failed to join the next.
            self._native = _native.Clique(self._variables)
        else:
            self._has_left = True
            self._native = self._native.rejoin()
        self._has_left = False

    def close(self) -> None:
        """Leaves the clique, once the others have all that this rank sent."""
        self._native.close()
        self._stream_owners.clear()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Clique({self._native.description})"

    def _run(
        self, name: str, data: Array, out: Array | None, op: Op = "sum", root: int = 0
    ) -> None:
        root = checked_count("root", root)
        if out is None or out is data:
            self._native.run(name, op, root, None, self._memory(data, written=True))
        else:
            source, target = self._input_and_output(data, out)
            self._native.run(name, op, root, source, target)

    def _memory(self, array: Array, *, written: bool) -> Memory:
        memory = memory_of(array, self._native.device, written=written)
        if memory.stream and memory.stream not in self._stream_owners:
            self._keep_stream(memory.stream, stream_owner(array))
        return memory

    def _keep_stream(self, stream: int, owner: object) -> None:
        if owner is None:
            return
        if len(self._stream_owners) >= _MAX_KEPT_STREAMS:
            self.synchronize()
        self._stream_owners[stream] = owner

    def _input_and_output(self, data: Array, out: Array) -> tuple[Memory, Memory]:
        source = self._memory(data, written=False)
        target = self._memory(out, written=True)
        check_apart(source, target)
        return source, target


_open_cliques: "weakref.WeakSet[Clique]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for clique in list(_open_cliques):
        clique.close()
