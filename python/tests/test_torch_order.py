"""Calls take effect in the order in which they were made, whoever waits for them."""

import gc
import random
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import DEADLINE
from torch.multiprocessing.reductions import StorageWeakRef
from torch_ranks import in_group, rank_0_first, same, values

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def future_sum(tensor):
    return dist.all_reduce(tensor, async_op=True).get_future()


@pytest.mark.parametrize("seed", range(3))
@in_group(3)
def test_a_random_chain_that_nobody_waits_for_equals_one_call_at_a_time(job, seed):
    def run(async_op):
        choose, memory = random.Random(seed).choice, values(job.rank, 2, 3, 3, dtype=torch.int64)
        for _ in range(60):
            first = choose([0, 1])
            a, b = (choose([square, square.t()]) for square in (memory[first], memory[1 - first]))
            root = choose(range(3))
            function, *arguments = choose(
                [
                    (dist.all_reduce, a),
                    (dist.broadcast, a, root),
                    (dist.reduce, a, root),
                    (dist.all_gather, list(a), b[root]),
                    (dist.all_gather_into_tensor, a, b[root : root + 1]),
                    (dist.reduce_scatter, a[root], list(b)),
                    (dist.all_to_all, list(a), list(b)),
                    (dist.all_to_all_single, a, choose([a, b])),
                    (dist.scatter, a[root], list(b) if job.rank == root else None, root),
                ]
            )
            function(*arguments, async_op=async_op)
        job.tell(async_op)
        dist.barrier()
        return memory

    expected = run(False)
    if job.rank:
        job.hear(1)
    same(run(True), expected)


@in_group(2)
def test_a_send_follows_the_collective_that_writes_it_and_a_collective_the_receive(job):
    tensor = torch.ones(3, 2).t()
    rank_0_first(job)
    dist.all_reduce(tensor, async_op=True)
    if job.rank == 0:
        dist.isend(tensor, 1)
    else:
        dist.irecv(tensor := torch.zeros(2, 3), 0)
    work = dist.all_reduce(tensor, async_op=True)
    job.tell()
    same(work.result(), [torch.full((2, 3), 4.0)])


@in_group(3)
def test_a_barrier_ends_the_sends_and_receives_before_it(job):
    received = torch.zeros(3, 400_000, 2)[..., 0]
    works = [dist.irecv(received[peer], peer) for peer in range(3) if peer != job.rank]
    works += [dist.isend(values(job.rank, 400_000), peer) for peer in range(3) if peer != job.rank]
    dist.barrier()
    received[job.rank] = values(job.rank, 400_000)
    same(received, torch.stack([values(rank, 400_000) for rank in range(3)]))
    assert all(work.is_completed() for work in works)


@pytest.mark.parametrize("with_future", [False, True])
@in_group(2)
def test_a_call_that_has_ended_keeps_no_tensor_though_a_receive_is_open(job, with_future):
    gc.disable()
    stop, storages = dist.irecv(torch.empty(1), 1 - job.rank), []
    for _ in range(5):
        storages.append(StorageWeakRef((tensor := torch.ones(100_000)).untyped_storage()))
        future_sum(tensor) if with_future else dist.all_reduce(tensor, async_op=True)
    del tensor
    dist.all_reduce(torch.ones(1))
    # The group's thread may be on its way out of a future.
    deadline = time.monotonic() + 20
    while not all(storage.expired() for storage in storages):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    dist.send(torch.ones(1), 1 - job.rank)
    stop.wait()


@in_group(2)
def test_a_callbacks_collective_comes_before_a_later_blocking_one(job):
    def slowly(_):
        time.sleep(0.2 * job.rank)
        return future_sum(torch.ones(1)).wait()

    for _ in range(3):
        future = future_sum(torch.ones(1)).then(slowly)
        dist.all_reduce(later := torch.full((1,), 10.0))
        same([later, *future.wait()], [torch.tensor([20.0]), torch.tensor([2.0])])


@in_group(2)
def test_a_call_that_overtakes_a_callbacks_is_an_error(job):
    if job.rank == 0:
        future = future_sum(torch.ones(1)).then(lambda _: time.sleep(0.2) or dist.all_reduce(torch.ones(1)))
        later = dist.all_reduce(torch.full((1,), 10.0), async_op=True)
        job.tell()
        with pytest.raises(dist.DistBackendError, match="different orders"):
            later.wait()
        with pytest.raises(RuntimeError, match="different orders"):
            future.wait()
    else:
        job.hear()
        with pytest.raises(dist.DistBackendError, match="rank 0"):
            [dist.all_reduce(torch.ones(1)) for _ in range(3)]


@in_group(2)
def test_a_callback_may_wait_for_a_later_future_or_for_the_program(job):
    rank_0_first(job)
    first, second = future_sum(torch.ones(1)), future_sum(torch.full((1,), 10.0))
    both = first.then(lambda _: first.value()[0] + second.wait()[0])
    job.tell()
    same(both.wait(), torch.tensor([22.0]))

    entered, released = threading.Event(), threading.Event()
    if job.rank == 0:
        blocked = future_sum(torch.ones(1)).then(lambda _: entered.set() or released.wait(DEADLINE))
        job.tell(1)
        assert entered.wait(DEADLINE)
        future_sum(torch.ones(1)).wait()
        released.set()
        assert blocked.wait()
    else:
        job.hear(1)
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1))
