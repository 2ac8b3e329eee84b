"""Operations that are matched by name: barriers, objects, commands and batches.

Objects travel pickled, so the members of a clique must trust each other.
"""

import ctypes
import pickle
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from . import _native
from ._arrays import Array, Op, memory_of

if TYPE_CHECKING:
    from .clique import Clique

T = TypeVar("T")
A = TypeVar("A", bound=Array)
Route = Literal["chain", "tree"]


def checked_count(name: str, number: int) -> int:
    """Returns `number` if it fits Rust's unsigned type, and else raises ValueError."""
    if not 0 <= number < 1 << 63:
        raise ValueError(f"`{name}` is {number}; it must be a whole number from 0 up")
    return number


def _pickled(value: object) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def _pickled_each(objects: Iterable[object]) -> list[bytes]:
    if isinstance(objects, str | bytes | bytearray | Mapping):
        kind = type(objects).__name__
        raise TypeError(f"this takes a list of objects; put a single {kind} in a list")
    return [_pickled(value) for value in objects]


def _unpickled(lists: list[list[bytes]]) -> list[list[Any]]:
    return [[pickle.loads(value) for value in values] for values in lists]


class Context:
    """A name space. Operations of different names may run at once, on threads, and in any order."""

    def __init__(self, native: _native.Context, clique: "Clique") -> None:
        self._native = native
        # Holding the clique keeps this rank in it.
        self._clique = clique

    def barrier(self, name: str, ok: bool = True) -> bool:
        """Waits for every rank, and tells all the same: whether every rank said `ok`."""
        return self._native.barrier(name, bool(ok))

    def gather(self, name: str, objects: Iterable[T], *, root: int = 0) -> list[list[T]] | None:
        """Gives the root every rank's list, in rank order, and the others None."""
        lists = self._native.gather(name, _pickled_each(objects), checked_count("root", root))
        return None if lists is None else _unpickled(lists)

    def allgather(self, name: str, objects: Iterable[T]) -> list[list[T]]:
        """Gives every rank every rank's list, in rank order."""
        return _unpickled(self._native.allgather(name, _pickled_each(objects)))

    def broadcast(
        self, name: str, value: object = None, *, root: int = 0, route: Route = "tree"
    ) -> Any:
        """Gives every rank the root's `value`. The root returns once every rank has it."""
        root = checked_count("root", root)
        if self._clique.rank == root:
            self._native.broadcast(name, _pickled(value), root, route)
            return value
        return pickle.loads(self._native.broadcast(name, None, root, route))

    def send_broadcast(self, name: str, value: object, *, route: Route = "tree") -> None:
        """Returns once `value` is on its way. The others call `broadcast` when they are ready."""
        self._native.send_broadcast(name, _pickled(value), route)

    def batch_allreduce(
        self, name: str, like: A, *, sources: int, targets: int, op: Op = "sum"
    ) -> "Batch[A]":
        """Starts a batch of messages with the type and length of `like`, a host array.

        Source or target number i lives on rank i % size. Every rank must call it.
        """
        memory = memory_of(like, None, written=False)
        if memory.stream is not None:
            raise ValueError("a batch works on host memory; move the array there")
        sources = checked_count("sources", sources)
        targets = checked_count("targets", targets)
        shape = (sources, targets, memory.length)
        batch, own_sources = self._native.batch_allreduce(name, shape, memory.dtype, op)
        return Batch(batch, [Source(source) for source in own_sources], like)


class Source:
    """A sender of a batch's messages."""

    def __init__(self, native: _native.Source) -> None:
        self._native = native
        self.number = native.number

    def send(self, message: Array) -> None:
        """Queues a copy of `message`, waiting while the queue is full."""
        self._native.send(memory_of(message, None, written=False))

    def finish(self) -> None:
        """Says that this source has sent all."""
        self._native.finish()


class Batch(Generic[A]):
    """One rank's part in a batch. `sources` are those that live on this rank."""

    def __init__(self, native: _native.Batch, sources: list[Source], like: A) -> None:
        self._native = native
        self._like = like
        self.sources = sources

    def results(self) -> dict[int, A | None]:
        """Waits for all sources, and gives this rank's targets the result: None if none sent."""
        return {target: self._array(values) for target, values in self._native.results()}

    def _array(self, values: bytes) -> A | None:
        """A new array of the same kind as `like` that holds `values`."""
        if not values:
            return None
        like: Any = self._like
        is_torch_tensor = hasattr(like, "detach")
        array: A = like.detach().clone() if is_torch_tensor else like.copy()
        memory = memory_of(array, None, written=True)
        if memory.size_bytes != len(values):
            raise ValueError("`like` has changed its size since the batch began")
        ctypes.memmove(memory.address, values, len(values))
        return array


class Commands(Generic[T]):
    """The queue that carries rank 0's commands to every other rank, in order and once each."""

    def __init__(self, native: _native.Commands, clique: "Clique") -> None:
        self._native = native
        self._clique = clique

    def send(self, command: T) -> None:
        """On rank 0: sends `command` to all others."""
        self._native.send(_pickled(command))

    def receive(self, timeout: float | None = None) -> T:
        """On the others: the next command.

        It must come within the clique's timeout. After a `timeout` of the caller's own, this raises
        TimeoutError and the clique goes on.
        """
        pickled = self._native.receive() if timeout is None else self._native.poll(timeout)
        if pickled is None:
            raise TimeoutError(f"no command came within {timeout} s")
        command: T = pickle.loads(pickled)
        return command
