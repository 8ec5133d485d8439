"""Tensors as the library's buffers: as they are if possible, else through a copy."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._batch import Batch, Buffer
from .._numbers import Encoding, Op, encode

_Item = TypeVar("_Item")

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
_BYTE = encode("uint8", 1, None)
_ORDINARY = (Tensor, torch.nn.Parameter)


class TensorBatch(Batch):
    """Calls on tensors. Building one checks them, but neither reads nor writes any."""

    def __init__(self, index: int, ranks: int) -> None:
        super().__init__(index, ranks)
        self.preparers: list[Callable[[], object]] = []
        """What is to be done when the calls' turn has come."""
        self.reads: list[Tensor] = []
        self.writes: list[Tensor] = []

    def source(self, tensor: Tensor, reduction: Reduction = _MOVE, *, copied: bool = False) -> Buffer:
        """A buffer with the tensor's values."""
        encoding, dtype = _encode(tensor.dtype, reduction.op)
        self.reads.append(tensor)
        if _fits(tensor, dtype) and reduction.factor is None and not copied:
            return self._lend(tensor, tensor, encoding)
        self._load(staged := _empty(tensor.shape, dtype), tensor, reduction.factor)
        return self._lend(tensor, staged, encoding)

    def target(self, tensor: Tensor, reduction: Reduction = _MOVE, *, preloaded: bool = False) -> Buffer:
        """A buffer whose values end up in the tensor. If ``preloaded``, it starts as :meth:`source` would."""
        encoding, dtype = _encode(tensor.dtype, reduction.op)
        self.writes.append(tensor)
        if _fits(tensor, dtype) and (reduction.factor is None or not preloaded):
            return self._lend(tensor, tensor, encoding)
        staged = _empty(tensor.shape, dtype)
        if preloaded:
            self._load(staged, tensor, reduction.factor)
        self.finishers.append(_copier(tensor, staged))
        return self._lend(tensor, staged, encoding)

    def in_place(self, tensor: Tensor, reduction: Reduction) -> tuple[Buffer, Buffer]:
        """The source and the target of a reduction whose result replaces its input."""
        buffer = self.target(tensor, reduction, preloaded=True)
        return buffer, buffer

    def pair(
        self, input: Tensor, output: Tensor, reduction: Reduction = _MOVE, *, place: int | None = None
    ) -> tuple[Buffer, Buffer]:
        """A source and a target.

        They overlap only as the library allows: at ``place`` bytes into the target.
        """
        target = self.target(output, reduction)
        offset = admit(input).data_ptr() - target.address if type(input) in _ORDINARY else None
        copied = offset is not None and offset != place and -input.nbytes < offset < output.nbytes
        return self.source(input, reduction, copied=copied), target

    def joined_source(self, tensors: Sequence[Tensor], reduction: Reduction = _MOVE) -> Buffer:
        """A buffer with the values of one tensor for each rank, end to end."""
        joined, parts = self._join(tensors)
        self.preparers += map(_copier, parts, tensors)
        buffer = self.source(joined, reduction)
        self.reads[-1:] = tensors
        return buffer

    def joined_target(self, tensors: Sequence[Tensor]) -> Buffer:
        """A buffer whose values end up in one tensor for each rank."""
        joined, parts = self._join(tensors)
        buffer = self.target(joined)
        self.finishers += map(_copier, tensors, parts)
        self.writes[-1:] = tensors
        return buffer

    def _join(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Memory for all the tensors, and a view of it for each."""
        if len(tensors) != self.ranks:
            raise ValueError(f"the list has {len(tensors)} tensors, but the group has {self.ranks} ranks")
        for tensor in tensors:
            if admit(tensor).dtype != tensors[0].dtype:
                raise TypeError(f"the list holds both {tensors[0].dtype} and {tensor.dtype}")
        sizes = [tensor.numel() for tensor in tensors]
        joined = _empty([sum(sizes)], tensors[0].dtype)
        parts = joined.split_with_sizes(sizes)
        return joined, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def _load(self, staged: Tensor, tensor: Tensor, factor: float | Tensor | None) -> None:
        self.preparers.append(_copier(staged, tensor))
        if factor is not None:
            if not (staged.is_floating_point() or staged.is_complex()):
                raise TypeError(f"cannot reduce {tensor.dtype} with PREMUL_SUM")
            self.preparers.append(torch.inference_mode()(lambda: staged.mul_(float(factor))))

    def _lend(self, tensor: Tensor, memory: Tensor, encoding: Encoding) -> Buffer:
        # The storage, because a tensor can be given another while the call runs.
        self.held.append(memory.untyped_storage())
        return Buffer(memory.data_ptr(), tensor.numel(), tensor.dtype, encoding)


def raw(address: int, size: int) -> Buffer:
    """Bytes that a batch holds in some other way."""
    return Buffer(address, size, torch.uint8, _BYTE)


def only(tensors: Sequence[_Item]) -> _Item:
    """The entry of a list that once had one for each of a rank's devices."""
    if len(tensors) != 1:
        raise ValueError(f"a call takes a list with one entry, and this one has {len(tensors)}")
    return tensors[0]


def admit(tensor: Tensor) -> Tensor:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(
            f"the convoke backend takes CPU and CUDA tensors, and this one is on {tensor.device}"
        )
    if tensor.layout is not torch.strided:
        raise ValueError(f"this call takes dense tensors, and this one is {tensor.layout}")
    return tensor


def overlap(some: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Whether two of the tensors are sure to share memory.

    Of one with gaps, only the first element counts.
    """
    spans = [_span(tensor) for tensor in others]
    return any(max(a.start, b.start) < min(a.stop, b.stop) for a in map(_span, some) for b in spans)


def _span(tensor: Tensor) -> range:
    if type(tensor) not in _ORDINARY or tensor.layout is not torch.strided or not tensor.numel():
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return range(start, start + (tensor.nbytes if last + 1 == tensor.numel() else tensor.itemsize))


def _copier(target: Tensor, source: Tensor) -> Callable[[], None]:
    """A copy that any thread can make later, as the library writes: unseen by autograd, in whichever mode."""
    target, source = target.data, source.data
    gpu = target.device if target.is_cuda else source.device if source.is_cuda else None
    stream = None if gpu is None else torch.cuda.current_stream(gpu)

    def copy() -> None:
        with torch.inference_mode(), nullcontext() if stream is None else torch.cuda.stream(stream):
            target.copy_(source)

    return copy


@cache
def _encode(dtype: torch.dtype, op: Op | None) -> tuple[Encoding, torch.dtype]:
    """The encoding, and the type that the library's memory must have."""
    encoding = encode(str(dtype).removeprefix("torch."), dtype.itemsize, op)
    return encoding, torch.int32 if encoding.widened else dtype


def _fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether the tensor's memory is simply its values, in order. That of a subclass need not be."""
    return (
        admit(tensor).is_cpu
        and tensor.dtype is dtype
        and type(tensor) in _ORDINARY
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")
