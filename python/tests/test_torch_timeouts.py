"""Whose a timeout is, and when it starts."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch_ranks import HAS_BACKENDS, in_group, join, same


def set_timeout(seconds):
    (dist if HAS_BACKENDS else dist.group.WORLD).set_timeout(timedelta(seconds=seconds))


def barrier_within(seconds):
    options = dist.distributed_c10d.BarrierOptions()
    options.timeout = timedelta(seconds=seconds)
    dist.group.WORLD.barrier(options).wait()


@in_group(2, timeout=timedelta(seconds=4))
def test_the_groups_timeout_names_the_rank_that_did_not_come(job):
    if job.rank == 0:
        with pytest.raises(dist.DistBackendError, match="rank 1 has not arrived after 4 s"):
            dist.all_reduce(torch.ones(1))
        job.tell()
    job.hear()


@pytest.mark.parametrize(
    "call",
    [
        lambda: dist.recv(torch.ones(1), 1),
        lambda: dist.recv(torch.ones(1)),
        lambda: dist.all_reduce(torch.ones(2, 2).t(), async_op=True).get_future().wait(),
    ],
)
@in_group(2)
def test_a_changed_timeout_holds_for_later_calls(job, call):
    if job.rank == 0:
        set_timeout(0.5)
        with pytest.raises(RuntimeError, match=r"rank 1 has not arrived after 0\.5 s"):
            call()
        job.tell()
    job.hear()


@on_ranks(2)
def test_the_librarys_variable_replaces_the_default_timeout(job):
    os.environ["CONVOKE_TIMEOUT"] = "4"
    if job.rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"(?s)rank 1 .*CONVOKE_TIMEOUT"):
            join(job)


@in_group(2)
def test_a_call_may_have_a_longer_timeout_than_its_group(job):
    set_timeout(0.1)
    time.sleep(1.5 * job.rank)
    barrier_within(200)


@in_group(2)
def test_a_timeout_starts_when_somebody_waits(job):
    set_timeout(0.1)
    if job.rank == 0:
        works = [dist.irecv(torch.empty(1), 1), dist.all_reduce(torch.ones(1), async_op=True)]
        time.sleep(1.5)
        job.tell()
    else:
        job.hear()
        works = [dist.isend(torch.full((1,), 2.0), 0), dist.all_reduce(torch.ones(1), async_op=True)]
    barrier_within(200)
    for work in works:
        same(work.result(), [torch.tensor([2.0])])


@in_group(2)
def test_a_wait_that_times_out_can_be_taken_up_again(job):
    if job.rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"timed out after 0\.05 s"):
            barrier_within(0.05)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        with pytest.raises(dist.DistBackendError, match=r"timed out after 0\.02 s"):
            work.wait(timedelta(seconds=0.02))
        job.tell()
        same(work.result(), [torch.tensor([2.0])])
    else:
        job.hear()
        dist.barrier()
        dist.all_reduce(torch.ones(1))
