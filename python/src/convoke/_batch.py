"""Calls that start together, on plain memory. Sizes are checked here: the library sees only addresses."""

import operator
from collections.abc import Callable, Sequence
from ctypes import Array, c_size_t
from itertools import accumulate
from typing import Any, NamedTuple

from ._library import library
from ._numbers import Encoding


class Buffer(NamedTuple):
    """Contiguous memory that a batch holds."""

    address: int
    elements: int
    kind: object
    """The elements' type, in the caller's terms."""
    encoding: Encoding

    @property
    def contents(self) -> tuple[int, int]:
        """The count and the data type, in the library's terms."""
        return self.elements * self.encoding.width, self.encoding.data_type


class Batch:
    """A list of calls. ``None`` stands for a buffer that only the root has."""

    def __init__(self, index: int, ranks: int) -> None:
        self.index, self.ranks = index, ranks
        self.calls: list[tuple[Any, ...]] = []
        """Each is a function of the library, then its arguments before the communicator."""
        self.held: list[object] = []
        """The owners of the buffers."""
        self.finishers: list[Callable[[], None]] = []
        """What is left to do once the calls have succeeded."""
        self.only_receives = False

    def all_reduce(self, source: Buffer, target: Buffer) -> None:
        _agree("output", target, source.elements, source)
        self._add(library.ncclAllReduce, source, target, *source.contents, source.encoding.op)

    def reduce(self, source: Buffer, target: Buffer | None, root: int) -> None:
        _agree("output", target, source.elements, source)
        self._add(library.ncclReduce, source, target, *source.contents, source.encoding.op, self._root(root))

    def reduce_scatter(self, source: Buffer, target: Buffer) -> None:
        _agree("input", source, self.ranks * target.elements, target)
        self._add(library.ncclReduceScatter, source, target, *target.contents, target.encoding.op)

    def reduce_scatter_uneven(self, source: Buffer, target: Buffer, sizes: Sequence[int]) -> None:
        """The source has blocks of ``sizes``, which are the same on all ranks."""
        _agree("output", target, sizes[self.index], source)
        if len(set(sizes)) == 1:
            return self.reduce_scatter(source, target)
        counts, _ = _blocks(source, sizes)
        data_type, op = source.encoding.data_type, source.encoding.op
        return self._add(library.convokeReduceScatterv, source, target, counts, data_type, op)

    def all_gather(self, source: Buffer, target: Buffer) -> None:
        _agree("output", target, self.ranks * source.elements, source)
        self._add(library.ncclAllGather, source, target, *source.contents)

    def all_gather_uneven(self, source: Buffer, target: Buffer, sizes: Sequence[int]) -> None:
        """The target has blocks of ``sizes``, which are the same on all ranks."""
        _agree("input", source, sizes[self.index], target)
        if len(set(sizes)) == 1:
            return self.all_gather(source, target)
        counts, _ = _blocks(target, sizes)
        return self._add(library.convokeAllGatherv, source, target, counts, source.encoding.data_type)

    def broadcast(self, buffer: Buffer, root: int) -> None:
        self._add(library.ncclBroadcast, buffer, buffer, *buffer.contents, self._root(root))

    def gather(self, source: Buffer, target: Buffer | None, root: int) -> None:
        _agree("output", target, self.ranks * source.elements, source)
        self._add(library.ncclGather, source, target, *source.contents, self._root(root))

    def scatter(self, source: Buffer | None, target: Buffer, root: int) -> None:
        _agree("input", source, self.ranks * target.elements, target)
        self._add(library.ncclScatter, source, target, *target.contents, self._root(root))

    def all_to_all(self, source: Buffer, target: Buffer) -> None:
        _agree("output", target, source.elements, source)
        count, data_type = source.contents
        self._add(library.ncclAlltoAll, source, target, count // self.ranks, data_type)

    def all_to_all_uneven(
        self, source: Buffer, sent: Sequence[int], target: Buffer, received: Sequence[int]
    ) -> None:
        """The source has blocks of the sizes ``sent``, and the target of the sizes ``received``."""
        _agree("output", target, sum(received), source)
        sides = (source.address, *_blocks(source, sent), target.address, *_blocks(target, received))
        self.calls.append((library.ncclAlltoAllv, *sides, source.encoding.data_type))

    def barrier(self) -> None:
        self.calls.append((library.convokeBarrier,))

    def send(self, source: Buffer, peer: int) -> None:
        self.only_receives = False
        self.calls.append((library.ncclSend, source.address, *source.contents, self._peer(peer)))

    def receive(self, target: Buffer, peer: int) -> None:
        self.only_receives |= not self.calls
        self.calls.append((library.ncclRecv, target.address, *target.contents, self._peer(peer)))

    def _add(self, function: object, source: Buffer | None, target: Buffer | None, *rest: object) -> None:
        self.calls.append((function, source and source.address, target and target.address, *rest))

    def _root(self, root: int) -> int:
        return check_rank("root", root, self.ranks)

    def _peer(self, peer: int) -> int:
        return check_rank("peer", peer, self.ranks)


def check_rank(role: str, rank: int, ranks: int) -> int:
    """Refuses what is not one of the ranks, before ctypes can cut it down to one."""
    if not 0 <= (rank := operator.index(rank)) < ranks:
        raise ValueError(f"the {role} is {rank}, but the ranks go from 0 to {ranks - 1}")
    return rank


def _agree(name: str, buffer: Buffer | None, elements: int, other: Buffer) -> None:
    if buffer is None:
        return
    if buffer.kind != other.kind:
        raise TypeError(f"the {name} holds {buffer.kind}, but must hold {other.kind}")
    if buffer.elements != elements:
        raise ValueError(f"the {name} has {buffer.elements} elements, but must have {elements}")


def _blocks(buffer: Buffer, sizes: Sequence[int]) -> tuple["Array[c_size_t]", "Array[c_size_t]"]:
    """The count and the offset of each block."""
    counts, array = [size * buffer.encoding.width for size in sizes], c_size_t * len(sizes)
    return array(*counts), array(*accumulate(counts[:-1], initial=0))
