"""Tensors as the library's buffers: as they are if possible, else through a copy."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._batch import Batch, Buffer
from .._numbers import Encoding, Op, encode

_OPS: dict[ReduceOp.RedOpType, Op] = {
    ReduceOp.SUM: "sum",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MAX: "max",
    ReduceOp.MIN: "min",
    ReduceOp.AVG: "avg",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}


class Reduction(NamedTuple):
    """What becomes of the elements on their way."""

    op: Op | None
    factor: float | Tensor | None = None
    """What this rank's input is multiplied by first."""

    @staticmethod
    def of(op: ReduceOp) -> "Reduction":
        # Older versions of PyTorch show the factor in no other way.
        state: Any = op.__getstate__()
        kind, factor = state
        return _PLAIN[kind.value] if factor is None else Reduction("sum", factor)


# By number, since PyTorch's enumerations are slow as keys.
_PLAIN = {kind.value: Reduction(op) for kind, op in _OPS.items()}
_MOVE = Reduction(None)


class TensorBatch(Batch):
    """Calls on tensors."""

    def source(self, tensor: Tensor, reduction: Reduction = _MOVE) -> Buffer:
        """A buffer with the tensor's values."""
        encoding, dtype = _encode(tensor.dtype, reduction.op)
        fits = _fits(tensor, dtype) and reduction.factor is None
        return self._lend(tensor, tensor if fits else _staged(tensor, dtype, reduction.factor), encoding)

    def target(self, tensor: Tensor, reduction: Reduction = _MOVE) -> Buffer:
        """A buffer whose values end up in the tensor."""
        encoding, dtype = _encode(tensor.dtype, reduction.op)
        if _fits(tensor, dtype):
            return self._lend(tensor, tensor, encoding)
        staged = _empty(tensor.shape, dtype)
        self.finishers.append(lambda: copy(tensor, staged))
        return self._lend(tensor, staged, encoding)

    def in_place(self, tensor: Tensor, reduction: Reduction) -> tuple[Buffer, Buffer]:
        """The source and the target of a reduction whose result replaces its input."""
        target = self.target(tensor, reduction)
        direct = reduction.factor is None and target.address == tensor.data_ptr()
        return target if direct else self.source(tensor, reduction), target

    def joined_source(self, tensors: Sequence[Tensor], reduction: Reduction = _MOVE) -> Buffer:
        """A buffer with the values of one tensor for each rank, end to end."""
        joined, parts = self._join(tensors)
        for part, tensor in zip(parts, tensors, strict=True):
            copy(part, tensor)
        return self.source(joined, reduction)

    def joined_target(self, tensors: Sequence[Tensor]) -> Buffer:
        """A buffer whose values end up in one tensor for each rank."""
        joined, parts = self._join(tensors)

        def share_out() -> None:
            for tensor, part in zip(tensors, parts, strict=True):
                copy(tensor, part)

        self.finishers.append(share_out)
        return self.target(joined)

    def _join(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Memory for all the tensors, and a view of it for each."""
        if len(tensors) != self.ranks:
            raise ValueError(f"the list has {len(tensors)} tensors, but the group has {self.ranks} ranks")
        for tensor in tensors:
            _admit(tensor)
            if tensor.dtype != tensors[0].dtype:
                raise TypeError(f"the list holds both {tensors[0].dtype} and {tensor.dtype}")
        sizes = [tensor.numel() for tensor in tensors]
        joined = _empty([sum(sizes)], tensors[0].dtype)
        parts = joined.split_with_sizes(sizes)
        return joined, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def _lend(self, tensor: Tensor, memory: Tensor, encoding: Encoding) -> Buffer:
        # The storage, because a tensor can be given another while the call runs.
        self.held.append(memory.untyped_storage())
        return Buffer(memory.data_ptr(), tensor.numel(), tensor.dtype, encoding)


def copy(target: Tensor, source: Tensor) -> None:
    """Copies as the library writes: unseen by autograd, whichever mode this thread is in."""
    with torch.inference_mode():
        target.data.copy_(source)


@cache
def _encode(dtype: torch.dtype, op: Op | None) -> tuple[Encoding, torch.dtype]:
    """The encoding, and the type that the library's memory must have."""
    encoding = encode(str(dtype).removeprefix("torch."), dtype.itemsize, op)
    return encoding, torch.int32 if encoding.widened else dtype


def _admit(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise ValueError(
            f"the convoke backend takes CPU tensors, and this one is on {tensor.device}; "
            "for GPUs, use the nccl backend and start the program with `convoke run`"
        )
    if tensor.layout is not torch.strided:
        raise ValueError(f"the convoke backend takes dense tensors, and this one is {tensor.layout}")


def _fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether the tensor's memory is simply its values, in order. That of a subclass need not be."""
    _admit(tensor)
    return (
        tensor.dtype is dtype
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _staged(tensor: Tensor, dtype: torch.dtype, factor: float | Tensor | None) -> Tensor:
    if factor is not None and not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"cannot reduce {tensor.dtype} with PREMUL_SUM")
    staged = _empty(tensor.shape, dtype)
    copy(staged, tensor)
    return staged if factor is None else staged.mul_(float(factor))


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")
