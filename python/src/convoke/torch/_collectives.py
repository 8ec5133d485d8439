"""The collectives of ``torch.distributed``, each as a batch of the library's calls."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

from torch import Tensor
from torch._C._distributed_c10d import (
    AllgatherOptions,
    AllreduceCoalescedOptions,
    AllreduceOptions,
    AllToAllOptions,
    BroadcastOptions,
    GatherOptions,
    ReduceOptions,
    ReduceScatterOptions,
    ScatterOptions,
)

from ._short_forms import short_form
from ._sparse import sum_sparse
from ._tensors import Reduction, only
from ._transfers import Transfers

if TYPE_CHECKING:
    from ._work import Work


class Collectives(Transfers):
    """A group with all its calls. Where PyTorch passes a list with an entry per device, it has one."""

    @short_form(AllreduceOptions, 1, takes=("op",))
    def allreduce(self, tensors: list[Tensor], opts: AllreduceOptions) -> Work:
        tensor, batch, reduction = only(tensors), self._batch(), Reduction.of(opts.reduceOp)
        if not tensor.is_sparse:
            batch.all_reduce(*batch.in_place(tensor, reduction))
            return self._submit("all_reduce", batch, tensors, opts)
        if reduction != Reduction("sum"):
            raise ValueError("sparse tensors can be reduced only with SUM")
        return self._submit("sparse_all_reduce", batch, tensors, opts, sum_sparse(tensor, self._batch))

    allreduce_sparse = allreduce

    @short_form(AllreduceCoalescedOptions, 1)
    def allreduce_coalesced(self, tensors: list[Tensor], opts: AllreduceCoalescedOptions) -> Work:
        batch, reduction = self._batch(), Reduction.of(opts.reduceOp)
        for tensor in tensors:
            batch.all_reduce(*batch.in_place(tensor, reduction))
        return self._submit("all_reduce", batch, tensors, opts)

    @short_form(ReduceOptions, 1, takes=("root", "op"))
    def reduce(self, tensors: list[Tensor], opts: ReduceOptions) -> Work:
        tensor, batch, reduction = only(tensors), self._batch(), Reduction.of(opts.reduceOp)
        if opts.rootRank == self._index:
            batch.reduce(*batch.in_place(tensor, reduction), opts.rootRank)
        else:
            batch.reduce(batch.source(tensor, reduction), None, opts.rootRank)
        return self._submit("reduce", batch, tensors, opts)

    @short_form(ReduceScatterOptions, 1, 2, takes=("op",))
    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: ReduceScatterOptions
    ) -> Work:
        blocks, batch, reduction = only(inputs), self._batch(), Reduction.of(opts.reduceOp)
        source, target = batch.joined_source(blocks, reduction), batch.target(only(outputs), reduction)
        batch.reduce_scatter_uneven(source, target, _sizes(blocks))
        return self._submit("reduce_scatter", batch, outputs, opts)

    @short_form(ReduceScatterOptions, 0, 0)
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: ReduceScatterOptions) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @short_form(ReduceScatterOptions, 1, 1)
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: ReduceScatterOptions
    ) -> Work:
        batch, reduction = self._batch(), Reduction.of(opts.reduceOp)
        for output, input in zip(outputs, inputs, strict=True):
            place = -self._index * output.numel() * output.itemsize
            batch.reduce_scatter(*batch.pair(input, output, reduction, place=place))
        return self._submit("reduce_scatter", batch, outputs, opts)

    @short_form(AllgatherOptions, 2, 1)
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: AllgatherOptions) -> Work:
        blocks, batch = only(outputs), self._batch()
        batch.all_gather_uneven(batch.source(only(inputs)), batch.joined_target(blocks), _sizes(blocks))
        return self._submit("all_gather", batch, blocks, opts)

    @short_form(AllgatherOptions, 2, 1)
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: AllgatherOptions
    ) -> Work:
        """``outputs[rank][i]`` gets that rank's ``inputs[i]``."""
        batch = self._batch()
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise ValueError(
                f"each rank's list of outputs must have {len(inputs)} tensors, one for each input"
            )
        for input, *blocks in zip(inputs, *outputs, strict=True):
            batch.all_gather_uneven(batch.source(input), batch.joined_target(blocks), _sizes(blocks))
        return self._submit("all_gather", batch, [tensor for of_rank in outputs for tensor in of_rank], opts)

    @short_form(AllgatherOptions, 0, 0)
    def all_gather_single(self, output: Tensor, input: Tensor, opts: AllgatherOptions) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @short_form(AllgatherOptions, 1, 1)
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: AllgatherOptions
    ) -> Work:
        batch = self._batch()
        for output, input in zip(outputs, inputs, strict=True):
            batch.all_gather(*batch.pair(input, output, place=self._index * input.numel() * input.itemsize))
        return self._submit("all_gather", batch, outputs, opts)

    @short_form(BroadcastOptions, 1, takes=("root",))
    def broadcast(self, tensors: list[Tensor], opts: BroadcastOptions) -> Work:
        tensor, batch, root = only(tensors), self._batch(), opts.rootRank
        batch.broadcast(batch.source(tensor) if root == self._index else batch.target(tensor), root)
        return self._submit("broadcast", batch, tensors, opts)

    @short_form(GatherOptions, 2, 1, takes=("root",))
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: GatherOptions) -> Work:
        batch, root = self._batch(), opts.rootRank
        blocks = _even(only(outputs)) if root == self._index else []
        batch.gather(batch.source(only(inputs)), batch.joined_target(blocks) if blocks else None, root)
        return self._submit("gather", batch, blocks, opts)

    @short_form(GatherOptions, 0, 0)
    def gather_single(self, output: Tensor, input: Tensor, opts: GatherOptions) -> Work:
        batch, root = self._batch(), opts.rootRank
        if root == self._index:
            batch.gather(*batch.pair(input, output, place=root * input.numel() * input.itemsize), root)
        else:
            batch.gather(batch.source(input), None, root)
        return self._submit("gather", batch, [output], opts)

    @short_form(ScatterOptions, 1, 2, takes=("root",))
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: ScatterOptions) -> Work:
        batch, root = self._batch(), opts.rootRank
        source = batch.joined_source(_even(only(inputs))) if root == self._index else None
        batch.scatter(source, batch.target(only(outputs)), root)
        return self._submit("scatter", batch, outputs, opts)

    @short_form(AllToAllOptions, 1, 1)
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: AllToAllOptions) -> Work:
        batch = self._batch()
        source, target = batch.joined_source(inputs), batch.joined_target(outputs)
        batch.all_to_all_uneven(source, _sizes(inputs), target, _sizes(outputs))
        return self._submit("all_to_all", batch, outputs, opts)

    @short_form(AllToAllOptions, 0, 0, 0, 0)
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: AllToAllOptions,
    ) -> Work:
        # Always the uneven call: blocks that are even on this rank need not be on the others.
        batch, ranks = self._batch(), self._ranks
        source, target = batch.pair(input, output)
        sent, received = _split(input, input_rows, ranks), _split(output, output_rows, ranks)
        batch.all_to_all_uneven(source, sent, target, received)
        return self._submit("all_to_all", batch, [output], opts)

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
