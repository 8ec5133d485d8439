"""The collectives of ``torch.distributed``, each as a batch of the library's calls."""

from __future__ import annotations

from collections import deque
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING

from torch import Tensor

from ._group import Options
from ._tensors import Reduction
from ._transfers import Transfers
from ._work import Work

if TYPE_CHECKING:
    from torch._C._distributed_c10d import (
        AllreduceOptions,
        BroadcastOptions,
        GatherOptions,
        ReduceOptions,
        ReduceScatterOptions,
        ScatterOptions,
    )


class ProcessGroupConvoke(Transfers):
    """A process group on convoke. Where PyTorch passes a list with an entry per device, it has one."""

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: AllreduceOptions | None = None) -> Work:
        # DDP's join() passes a bare tensor and no options.
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        batch, reduction = self._batch(), Reduction("sum") if opts is None else Reduction.of(opts.reduceOp)
        for tensor in tensors:
            batch.all_reduce(*batch.in_place(tensor, reduction))
        work = self._submit(batch, tensors, opts)
        if work.flights and len(tensors) == 1 and tensors[0].untyped_storage().nbytes() == 4:
            self._head_counts.append(work)
        return work

    @cached_property
    def _head_counts(self) -> deque[Work]:
        """The latest works that may be DDP's counts of the ranks that have not joined.

        It hands such a work to C++ and drops it. C++ holds only the base class, whose wait never ends.
        """
        return deque(maxlen=256)

    def reduce(self, tensors: list[Tensor], opts: ReduceOptions) -> Work:
        [tensor], batch, reduction = tensors, self._batch(), Reduction.of(opts.reduceOp)
        if opts.rootRank == self._rank.index:
            batch.reduce(*batch.in_place(tensor, reduction), opts.rootRank)
        else:
            batch.reduce(batch.source(tensor, reduction), None, opts.rootRank)
        return self._submit(batch, tensors, opts)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: ReduceScatterOptions
    ) -> Work:
        [output], [blocks], batch, reduction = outputs, inputs, self._batch(), Reduction.of(opts.reduceOp)
        source, target = batch.joined_source(blocks, reduction), batch.target(output, reduction)
        batch.reduce_scatter_uneven(source, target, _sizes(blocks))
        return self._submit(batch, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: ReduceScatterOptions) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: ReduceScatterOptions
    ) -> Work:
        batch, reduction = self._batch(), Reduction.of(opts.reduceOp)
        for output, input in zip(outputs, inputs, strict=True):
            batch.reduce_scatter(batch.source(input, reduction), batch.target(output, reduction))
        return self._submit(batch, outputs, opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work:
        [blocks], [input], batch = outputs, inputs, self._batch()
        batch.all_gather_uneven(batch.source(input), batch.joined_target(blocks), _sizes(blocks))
        return self._submit(batch, blocks, opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work:
        """``outputs[rank][i]`` gets that rank's ``inputs[i]``."""
        batch = self._batch()
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise ValueError(
                f"each rank's list of outputs must have {len(inputs)} tensors, one for each input"
            )
        for input, *blocks in zip(inputs, *outputs, strict=True):
            batch.all_gather_uneven(batch.source(input), batch.joined_target(blocks), _sizes(blocks))
        return self._submit(batch, [tensor for of_rank in outputs for tensor in of_rank], opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options | None = None
    ) -> Work:
        batch = self._batch()
        for output, input in zip(outputs, inputs, strict=True):
            batch.all_gather(batch.source(input), batch.target(output))
        return self._submit(batch, outputs, opts)

    def broadcast(self, tensors: list[Tensor], opts: BroadcastOptions) -> Work:
        [tensor], batch, root = tensors, self._batch(), opts.rootRank
        batch.broadcast(batch.source(tensor) if root == self._rank.index else batch.target(tensor), root)
        return self._submit(batch, tensors, opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: GatherOptions) -> Work:
        [input], batch, root = inputs, self._batch(), opts.rootRank
        blocks = _even(outputs[0]) if root == self._rank.index else []
        batch.gather(batch.source(input), batch.joined_target(blocks) if blocks else None, root)
        return self._submit(batch, blocks, opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: ScatterOptions) -> Work:
        [output], batch, root = outputs, self._batch(), opts.rootRank
        source = batch.joined_source(_even(inputs[0])) if root == self._rank.index else None
        batch.scatter(source, batch.target(output), root)
        return self._submit(batch, outputs, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options) -> Work:
        batch = self._batch()
        source, target = batch.joined_source(inputs), batch.joined_target(outputs)
        batch.all_to_all_uneven(source, _sizes(inputs), target, _sizes(outputs))
        return self._submit(batch, outputs, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Options
    ) -> Work:
        # Always the uneven call: blocks that are even on this rank need not be on the others.
        batch, ranks = self._batch(), self._rank.ranks
        sent, received = _split(input, input_rows, ranks), _split(output, output_rows, ranks)
        batch.all_to_all_uneven(batch.source(input), sent, batch.target(output), received)
        return self._submit(batch, [output], opts)

    def barrier(self, opts: Options | None = None) -> Work:
        batch = self._batch()
        batch.barrier()
        return self._submit(batch, [], opts)

    allreduce_coalesced = allreduce

    # Their names in older versions of PyTorch.
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single


def _sizes(tensors: list[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _even(tensors: list[Tensor]) -> list[Tensor]:
    if len(set(_sizes(tensors))) != 1:
        raise ValueError(f"the root's tensors must have one size, and they have {_sizes(tensors)} elements")
    return tensors


def _split(tensor: Tensor, rows: list[int], ranks: int) -> list[int]:
    """The elements in each rank's block, given its rows. Without any, the rows are shared out evenly."""
    length, *row = tensor.shape or (1,)
    rows = rows or [length // ranks] * ranks
    if len(rows) != ranks or sum(rows) != length or min(rows) < 0:
        raise ValueError(f"cannot split {length} rows among {ranks} ranks as {rows}")
    return [count * prod(row) for count in rows]
