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
    """An array as the Rust module takes it. `stream` is None for host memory."""

    address: int
    length: int
    dtype: str
    stream: int | None

    @property
    def size_bytes(self) -> int:
        bits = int(self.dtype.lstrip("bfiu"))
        return self.length * bits // 8


_ORDER = "<" if sys.byteorder == "little" else ">"
_DTYPE_BY_TYPESTR = {
    "|u1": "u8",
    f"{_ORDER}f2": "f16",
    f"{_ORDER}f4": "f32",
    f"{_ORDER}f8": "f64",
    f"{_ORDER}i4": "i32",
    f"{_ORDER}i8": "i64",
}
_DTYPE_BY_TORCH_NAME = {
    "torch.uint8": "u8",
    "torch.bfloat16": "bf16",
    "torch.float16": "f16",
    "torch.float32": "f32",
    "torch.float64": "f64",
    "torch.int32": "i32",
    "torch.int64": "i64",
}


def memory_of(array: Array, device: int | None, *, written: bool) -> Memory:
    """Checks and describes `array`. `device` is the CUDA ordinal of the clique's GPU, if any."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return _of_tensor(torch, array, device, written)
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is not None:
        # The interface does not name the GPU, but CuPy's arrays do, as `device.id`.
        array_device = getattr(array, "device", None)
        _check_device(getattr(array_device, "id", device), device)
        # The interface numbers the default streams as CUDA does.
        return _of_interface(array, interface, interface.get("stream") or 0, written)
    interface = getattr(array, "__array_interface__", None)
    if interface is not None:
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
    last_start = max(source.address, target.address)
    if last_start < first_end:
        raise ValueError("the input and the output overlap; leave `out` out to work in place")


def _of_tensor(torch: Any, tensor: Any, device: int | None, written: bool) -> Memory:
    dtype = _DTYPE_BY_TORCH_NAME.get(str(tensor.dtype))
    if dtype is None:
        raise _type_error(tensor)
    if tensor.layout != torch.strided or not tensor.is_contiguous() or tensor.is_neg():
        raise _layout_error("tensor.contiguous()", written)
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
    dtype = _DTYPE_BY_TYPESTR.get(interface["typestr"])
    if dtype is None:
        raise _type_error(array)
    # A NumPy scalar exports a temporary copy of itself, which it keeps under `__ref`.
    if not isinstance(interface.get("data"), tuple) or "__ref" in interface:
        raise TypeError(f"a {type(array).__name__} has no memory of its own; wrap it in an array")
    address, is_read_only = interface["data"]
    if interface.get("strides") is not None:
        raise _layout_error("ascontiguousarray(array)", written)
    if written and is_read_only:
        raise ValueError("the array is read-only; pass a copy, or another array as `out`")
    return Memory(address, math.prod(interface["shape"]), dtype, stream)


def _check_device(found: int | None, device: int | None) -> None:
    if device is not None and found != device:
        raise ValueError(f"the array is on GPU {found}, and this rank's is {device}; move it")


def _layout_error(copy: str, written: bool) -> ValueError:
    fix = f"keep `{copy}` in a variable, which gets the result" if written else f"pass `{copy}`"
    return ValueError(f"the array is not C-contiguous; {fix}")


def _type_error(array: Any) -> TypeError:
    known = "float16, bfloat16, float32, float64, int32, int64 or uint8, in this machine's order"
    return TypeError(f"the type is {getattr(array, 'dtype', 'unknown')}; convert it to {known}")
