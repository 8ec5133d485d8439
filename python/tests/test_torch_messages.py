"""Sends and receives, with what Gloo's users rely on."""

import os
import random
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch_ranks import in_group, join, same, values


@pytest.mark.parametrize("length", [0, 3, 600_000])
@in_group(2)
def test_tags_match_in_any_order_and_one_tag_keeps_its_order(job, length):
    tags = [7, 8, 7, 9, 0, 8]
    if job.rank == 0:
        for work in [dist.isend(values(n, length), 1, tag=tag) for n, tag in enumerate(tags)]:
            work.wait()
    else:
        for n in sorted(range(len(tags)), key=lambda n: -tags[n]):
            dist.recv(received := torch.empty(length), 0, tag=tags[n])
            same(received, values(n, length))
    dist.barrier()


@in_group(3)
def test_random_traffic_between_all_ranks_arrives(job):
    plan = random.Random(1)
    messages = [(*plan.sample(range(3), 2), tag, plan.choice([1, 50, 200_000])) for tag in range(120)]
    mine = [message for message in messages if job.rank in message[:2]]
    random.Random(job.rank).shuffle(mine)
    receives = []
    for source, target, tag, length in mine:
        if job.rank == source:
            dist.isend(values(tag, length), target, tag=tag)
        else:
            work = dist.irecv(tensor := torch.empty(length), source if tag % 3 else None, tag=tag)
            receives.append((work, tensor, tag))
    for work, tensor, tag in receives:
        work.wait()
        same(tensor, values(tag, len(tensor)))
    dist.barrier()


@in_group(3)
def test_a_receive_from_any_rank_says_which_and_lets_senders_leave(job):
    if job.rank:
        if job.rank == 2:
            job.hear()
        dist.send(torch.tensor([job.rank]), 0)
        return
    received = torch.tensor([0])
    assert (dist.recv(received), int(received)) == (1, 1)
    work = dist.irecv(received)
    with pytest.raises(dist.DistBackendError, match="timed out"):
        work.wait(timedelta(seconds=0.5))
    job.tell()
    work.wait()
    assert int(received) == 2
    with pytest.raises(dist.DistBackendError, match=r"rank [12] "):
        dist.recv(received)


@in_group(2)
def test_a_receive_may_be_larger_than_its_message_but_not_smaller(job):
    if job.rank == 0:
        for length in (2, 2, 5, 1):
            dist.send(torch.ones(length), 1)
        return
    for received in (torch.zeros(4), torch.zeros(4, 2)[:, 0]):
        dist.recv(received, 0)
        same(received, torch.tensor([1.0, 1, 0, 0]))
    with pytest.raises(dist.DistBackendError, match=r"rank 0 sent 20 bytes .* room for 16"):
        dist.recv(torch.zeros(4), 0)
    dist.recv(last := torch.zeros(1), 0)
    same(last, torch.ones(1))


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("length", [1, 3_000_000])
@on_ranks(2)
def test_a_sender_may_end_with_os_exit(job, length, shared_memory):
    os.environ["NCCL_SHM_DISABLE"] = str(int(not shared_memory))
    join(job)
    if job.rank == 0:
        dist.send(values(0, length), 1)
        job.tell()
        os._exit(0)
    if length == 1:
        job.hear()
    dist.recv(received := torch.empty(length), 0)
    same(received, values(0, length))
    with pytest.raises(dist.DistBackendError, match="rank 0"):
        dist.recv(received, 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: dist.all_reduce(torch.ones(2)),
        lambda: dist.gather(torch.ones(1), [torch.ones(1), torch.ones(1)]),
        lambda: dist.all_to_all_single(torch.ones(2), torch.ones(2)),
        lambda: dist.all_gather([torch.ones(1), torch.ones(2)], torch.ones(1)),
        lambda: dist.send(torch.ones(5_000_000), 1),
        lambda: dist.recv(torch.ones(1), 1, tag=3),
        dist.barrier,
    ],
)
@in_group(2, exits={1: -signal.SIGKILL})
def test_an_idle_receive_does_not_hide_a_death(job, call):
    if job.rank == 1:
        job.hear()
        os.kill(os.getpid(), signal.SIGKILL)
    dist.irecv(torch.ones(1))
    job.tell()
    with pytest.raises(dist.DistBackendError, match=r"rank 1 .*died"):
        call()


@in_group(3)
def test_a_monitored_barrier_names_the_ranks_that_are_missing(job):
    barrier = dist.group.WORLD.monitored_barrier
    barrier(timedelta(seconds=200))
    if job.rank == 0:
        with pytest.raises(RuntimeError, match="Ranks 1, 2 failed to pass monitoredBarrier in 100 ms"):
            barrier(timedelta(seconds=0.1), wait_all_ranks=True)
        job.tell()
    else:
        job.hear()
        with pytest.raises(RuntimeError, match="rank 1 did not come in time"):
            barrier(timedelta(seconds=0.1))
    barrier(timedelta(seconds=200))
