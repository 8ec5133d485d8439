"""PyTorch's own parallel layers on the backend."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import in_group, same, values


def classifier():
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Embedding(50, 13), nn.LayerNorm(13), nn.Linear(13, 301), nn.Tanh(), nn.Linear(301, 5)
    )


def train(model, rows):
    """The logits after a few steps on the given rows of each batch."""
    optimizer, data = (
        torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5),
        torch.Generator().manual_seed(2),
    )
    for _ in range(6):
        words = torch.randint(50, (24,), generator=data)[rows]
        nn.functional.cross_entropy(model(words), words % 5).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return model(torch.arange(50))


def ddp(model):
    return DistributedDataParallel(model, bucket_cap_mb=0.001)


def ddp_with_a_python_hook(model):
    model = DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=True)
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    return model


def fsdp(model, shape=(4,), names=("shard",)):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def hybrid_fsdp(model):
    return fsdp(model, (2, 2), ("replicate", "shard"))


@pytest.mark.parametrize("spread", [ddp, ddp_with_a_python_hook, fsdp, hybrid_fsdp])
@in_group(4)
def test_training_on_shares_of_a_batch_matches_training_on_the_whole(job, spread):
    shared = train(spread(classifier()), slice(job.rank, None, job.ranks))
    torch.testing.assert_close(shared, train(classifier(), slice(None)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("hook", ["ALLREDUCE", "FP16_COMPRESS"])
@in_group(2)
def test_ddps_built_in_hooks_average_the_gradients(job, hook):
    model = ddp(nn.Linear(4, 1))
    model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
    for late in range(2):
        model.zero_grad()
        loss = model(torch.full((4,), 1.0 + job.rank)).sum()
        time.sleep(0.1 * (job.rank == late))
        loss.backward()
        same(model.module.weight.grad, torch.full((1, 4), 1.5))


@in_group(2)
def test_sparse_gradients_are_averaged(job):
    model = ddp(nn.Embedding(4, 1, sparse=True))
    for _ in range(2):
        model.zero_grad()
        model(torch.tensor([job.rank, 3])).sum().backward()
        same(model.module.weight.grad.to_dense(), torch.tensor([[0.5], [0.5], [0], [1]]))


@in_group(2)
def test_power_sgd_with_several_buckets_gives_all_ranks_the_same_gradients(job):
    model = DistributedDataParallel(
        nn.Sequential(*[nn.Linear(256, 256) for _ in range(8)]), bucket_cap_mb=0.25
    )
    model.register_comm_hook(powerSGD_hook.PowerSGDState(None, 1, 2), powerSGD_hook.powerSGD_hook)
    for _ in range(15):
        model.zero_grad()
        model(torch.randn(64, 256) + job.rank).sum().backward()
        mine = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        dist.all_gather(both := [torch.empty_like(mine) for _ in range(2)], mine)
        same(*both)


@in_group(2)
def test_many_calls_may_come_between_a_joins_forward_and_backward_pass(job):
    model = ddp(nn.Linear(4, 1))
    with model.join(divide_by_initial_world_size=False):
        loss = model(torch.full((4,), 1.0 + job.rank)).sum()
        for _ in range(300):
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        loss.backward()
    same(model.module.weight.grad, torch.full((1, 4), 1.5))


@pytest.mark.parametrize("divides_by_all", [True, False])
@in_group(2)
def test_a_rank_that_runs_out_of_data_can_join_the_others(job, divides_by_all):
    model = DistributedDataParallel(classifier(), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join(divide_by_initial_world_size=divides_by_all):
        for _ in range(1 + 2 * job.rank):
            model(torch.arange(50)).square().mean().backward()
            optimizer.step()
    weight = model.module[2].weight.detach()
    dist.all_gather(weights := [torch.empty_like(weight) for _ in range(2)], weight)
    same(*weights)


@in_group(2)
def test_checkpoints_are_saved_in_the_background_and_spread_from_rank_0(job):
    checkpoint.async_save({"x": values(0, 5)}, checkpoint_id=f"{job.folder}/saved").result()
    checkpoint.load(state := {"x": torch.empty(5)}, checkpoint_id=f"{job.folder}/saved")
    same(state["x"], values(0, 5))

    model, weights = nn.Linear(2, 3, bias=False), {} if job.rank else {"weight": values(1, 3, 2)}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, weights, options=options)
    same(model.weight.detach(), values(1, 3, 2))


@in_group(3)
def test_distributed_tensors_change_their_placement(job):
    mesh, left, right = init_device_mesh("cpu", (3,)), values(0, 7, 6), values(1, 6, 4)
    product = distribute_tensor(left, mesh, [Shard(1)]) @ distribute_tensor(right, mesh, [Shard(0)])
    assert product.placements == (Partial(),)
    same(product.full_tensor(), left @ right)
    for placement in (Shard(0), Shard(1), Replicate()):
        product = product.redistribute(placements=[placement])
        same(product.full_tensor(), left @ right)


@pytest.mark.parametrize("hook", [None, dist.BuiltinCommHookType.FP16_COMPRESS])
@in_group(2, exits={1: -signal.SIGKILL})
def test_a_backward_pass_names_the_rank_that_died(job, hook):
    model = ddp(classifier())
    if hook is not None:
        model._register_builtin_comm_hook(hook)
    loss = model(torch.arange(50)).sum()
    dist.barrier()
    if job.rank == 1:
        job.hear()
        os.kill(os.getpid(), signal.SIGKILL)
    model.module[0].weight.register_post_accumulate_grad_hook(lambda _: job.tell())
    with pytest.raises(RuntimeError, match=r"rank 1 .*died"):
        loss.backward()
