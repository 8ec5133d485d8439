"""The sum of sparse tensors, such as an embedding's gradients: every rank gathers all entries and adds them
up.
"""

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor

from .._library import Error
from ._call import Stages
from ._tensors import TensorBatch

# The most dimensions that PyTorch's operators take.
_DIMENSIONS = 64


def sum_sparse(tensor: Tensor, new_batch: Callable[[], TensorBatch]) -> Stages:
    """Replaces the tensor with the sum, which is coalesced."""
    mine, batch = tensor.detach().coalesce().cpu(), new_batch()
    indices, values, sparse = mine.indices().t(), mine.values(), mine.sparse_dim()

    layout = [len(values), sparse, mine.dim(), *mine.shape, *[0] * (_DIMENSIONS - mine.dim())]
    own = torch.tensor(layout, device="cpu")
    batch.all_gather(batch.source(own), batch.target(layouts := own.new_empty(batch.ranks, len(layout))))
    yield batch
    counts = []
    for rank, (count, *form) in enumerate(layouts.tolist()):
        if form != layout[1:]:
            raise Error(
                f"ranks disagree: rank {rank} has a sparse tensor of shape {form[2 : 2 + form[1]]} with "
                f"{form[0]} sparse dimensions, but rank {batch.index} one of {list(mine.shape)} with {sparse}"
            )
        counts.append(count)

    batch, gathered = new_batch(), []
    for part in (indices, values):
        gathered.append(whole := part.new_empty(sum(counts), *part.shape[1:]))
        sizes = [count * prod(part.shape[1:]) for count in counts]
        batch.all_gather_uneven(batch.source(part), batch.target(whole), sizes)
    yield batch

    total = torch.sparse_coo_tensor(
        gathered[0].t(), gathered[1], mine.shape, device="cpu", check_invariants=False
    )
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total.coalesce())
