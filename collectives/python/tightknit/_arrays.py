"""Finds the memory of an array without copying it, and without importing its library."""

import math
import sys
from typing import Any, Literal, NamedTuple, Protocol

Op = Literal["sum", "product", "min", "max", "average"]


class Array(Protocol):
    """A NumPy array, a torch tensor, or anything with NumPy's or CUDA's array interface."""

    @property
    def shape(self) -> Any: ...


class Memory(NamedTuple):
    address: int
    length: int
    dtype: str
    stream: int | None

    @property
    def size_bytes(self) -> int:
        return self.length * int(self.dtype.lstrip("bfiu")) // 8


_ORDER = "<" if sys.byteorder == "little" else ">"
_BY_INTERFACE = {
    "|u1": "u8",
    **{f"{_ORDER}f{size}": f"f{8 * size}" for size in (2, 4, 8)},
    **{f"{_ORDER}i{size}": f"i{8 * size}" for size in (4, 8)},
}
_BY_TORCH = {
    "torch.uint8": "u8",
    "torch.bfloat16": "bf16",
    **{f"torch.float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"torch.int{bits}": f"i{bits}" for bits in (32, 64)},
}


def memory_of(array: Array, device: int | None, *, written: bool) -> Memory:
    """`device` is the CUDA ordinal of the clique's GPU, if it has one."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return _of_tensor(torch, array, device, written)
    if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        _check_device(getattr(getattr(array, "device", None), "id", device), device)
        # The interface numbers the default streams as CUDA does.
        return _of_interface(array, interface, interface.get("stream") or 0, written)
    if (interface := getattr(array, "__array_interface__", None)) is not None:
        return _of_interface(array, interface, None, written)
    if array is None:
        raise TypeError("None is no array; pass an empty one where this rank has none")
    raise TypeError(f"a {type(array).__name__} is no array; pass a NumPy array or a torch tensor")


def stream_owner(array: Array) -> object:
    """What must stay alive for the stream of a GPU array to do so; `None` if nothing must."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        # torch's streams come from a pool, and are never destroyed.
        return None
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray):
        # CuPy exports its current stream, which the array does not hold.
        return cupy.cuda.get_current_stream()
    # CUDA's array interface has a stream live as long as the array that exports it.
    return array


def check_apart(source: Memory, target: Memory) -> None:
    first_end = min(source.address + source.size_bytes, target.address + target.size_bytes)
    if max(source.address, target.address) < first_end:
        raise ValueError("the input and the output overlap; leave `out` out to work in place")


def _of_tensor(torch: Any, tensor: Any, device: int | None, written: bool) -> Memory:
    dtype = _BY_TORCH.get(str(tensor.dtype)) or _refuse_type(tensor)
    if tensor.layout != torch.strided or not tensor.is_contiguous() or tensor.is_neg():
        _refuse_layout("tensor.contiguous()", written)
    if written and not tensor.is_inference():
        # So that autograd refuses to go on with a value that it had saved.
        torch.autograd.graph.increment_version(tensor)
    if tensor.is_cpu:
        return Memory(tensor.data_ptr(), tensor.numel(), dtype, None)
    if not tensor.is_cuda:
        raise ValueError(f"the tensor is on {tensor.device}; move it to the CPU or a CUDA device")
    _check_device(tensor.device.index, device)
    stream = torch.cuda.current_stream(tensor.device).cuda_stream
    return Memory(tensor.data_ptr(), tensor.numel(), dtype, stream)


def _of_interface(array: Any, interface: Any, stream: int | None, written: bool) -> Memory:
    dtype = _BY_INTERFACE.get(interface["typestr"]) or _refuse_type(array)
    if not isinstance(interface.get("data"), tuple) or "__ref" in interface:
        raise TypeError(f"a {type(array).__name__} has no memory of its own; wrap it in an array")
    address, is_read_only = interface["data"]
    if interface.get("strides") is not None:
        _refuse_layout("ascontiguousarray(array)", written)
    if written and is_read_only:
        raise ValueError("the array is read-only; pass a copy, or another array as `out`")
    return Memory(address, math.prod(interface["shape"]), dtype, stream)


def _check_device(found: int | None, device: int | None) -> None:
    if device is not None and found != device:
        raise ValueError(f"the array is on GPU {found}, and this rank's is {device}; move it")


def _refuse_layout(copy: str, written: bool) -> None:
    fix = f"keep `{copy}` in a variable, which gets the result" if written else f"pass `{copy}`"
    raise ValueError(f"the array is not C-contiguous; {fix}")


def _refuse_type(array: Any) -> str:
    known = "float16, bfloat16, float32, float64, int32, int64 or uint8, in this machine's order"
    raise TypeError(f"the type is {getattr(array, 'dtype', 'unknown')}; convert it to {known}")
