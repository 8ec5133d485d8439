"""NumPy arrays as the library's buffers: as they are if possible, else through a copy."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._batch import Batch, Buffer
from ._numbers import Encoding, Op, encode

Array = NDArray[Any]


class ArrayBatch(Batch):
    """Calls on arrays."""

    def source(self, array: Array, op: Op | None = None) -> Buffer:
        """A buffer with the array's values."""
        encoding, dtype = _encode(array.dtype, op)
        return self._lend(array, array if _fits(array, dtype) else array.astype(dtype, order="C"), encoding)

    def target(self, array: Array, op: Op | None = None) -> Buffer:
        """A buffer whose values end up in the array."""
        encoding, dtype = _encode(array.dtype, op)
        if _fits(array, dtype):
            return self._lend(array, array, encoding)
        staged = np.empty(array.shape, dtype)
        self.finishers.append(lambda: np.copyto(array, staged, casting="unsafe"))
        return self._lend(array, staged, encoding)

    def _lend(self, array: Array, memory: Array, encoding: Encoding) -> Buffer:
        self.held.append(memory)
        return Buffer(memory.ctypes.data, array.size, memory.dtype, encoding)


def result_like(array: Array, shape: tuple[int, ...], out: Array | None) -> Array:
    """Where a result with the array's type goes: ``out`` once it is checked, or else a new array."""
    if out is None:
        return np.empty(shape, array.dtype)
    if writable(out).shape != shape:
        raise ValueError(f"out has the shape {out.shape}, but the result has {shape}")
    if not np.can_cast(array.dtype, out.dtype, "equiv"):
        raise TypeError(f"out holds {out.dtype}, but the result is {array.dtype}")
    return out


def writable(array: Array) -> Array:
    """Refuses what cannot take a result."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"a result needs a NumPy array to go in, not a {type(array).__name__}")
    if not array.flags.writeable:
        raise ValueError("the array for the result is read-only")
    return array


def block_shape(array: Array, ranks: int) -> tuple[int, ...]:
    """The shape of each rank's block, in an array that must have one per rank."""
    if array.shape[:1] != (ranks,):
        raise ValueError(
            f"the first axis must have one block for each of {ranks} ranks: the shape is {array.shape}"
        )
    return array.shape[1:]


@lru_cache(maxsize=256)
def _encode(dtype: np.dtype[Any], op: Op | None) -> tuple[Encoding, np.dtype[Any]]:
    """The encoding, and the type that the library's memory must have."""
    if dtype.hasobject:
        raise TypeError(f"an array of {dtype} holds pointers, which mean nothing in another process")
    encoding = encode(dtype.name, dtype.itemsize, op)
    return encoding, np.dtype(np.int32) if encoding.widened else dtype.newbyteorder("=")


def _fits(array: Array, dtype: np.dtype[Any]) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype == dtype
