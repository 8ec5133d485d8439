"""Work in the background, and how a process group fails and ends."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from ranks import DEADLINE, on_ranks, run_script
from torch.multiprocessing.reductions import StorageWeakRef
from torch_ranks import in_group, join, same, values


@in_group(2)
def test_work_returns_before_its_peer_comes_and_ends_without_its_owner(job):
    tensor = values(job.rank, 2_000_000)
    if job.rank == 0:
        work = dist.all_reduce(tensor, async_op=True)
        assert not work.is_completed()
        job.tell(0)
        job.hear(1)
        assert work.wait()
        assert work.is_completed()
    else:
        job.hear(0)
        dist.all_reduce(tensor)
        job.tell(1)
    same(tensor, values(0, 2_000_000) + values(1, 2_000_000))


@in_group(2)
def test_work_that_is_dropped_keeps_its_tensor_until_it_ends(job):
    if job.rank == 0:
        tensor = values(0, 1_000_000)
        storage = StorageWeakRef(tensor.untyped_storage())
        dist.isend(tensor, 1)
        del tensor
        assert not storage.expired()
        job.tell()
        dist.barrier()
        dist.barrier()
        assert storage.expired()
    else:
        job.hear()
        dist.recv(received := torch.empty(1_000_000), 0)
        same(received, values(0, 1_000_000))
        dist.barrier()
        dist.barrier()


@in_group(2)
def test_a_future_completes_unattended_and_its_callback_may_wait_for_another(job):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    if job.rank == 1:
        job.hear()
    future, done = (
        dist.all_reduce(torch.ones(3, 2).t(), async_op=True).get_future().then(again),
        threading.Event(),
    )
    future.add_done_callback(lambda _: done.set())
    job.tell()
    assert done.wait(DEADLINE)
    same(future.value(), torch.full((2, 3), 4.0))


@in_group(2)
def test_a_receive_that_waits_holds_up_no_other_future_and_takes_no_collectives_data(job):
    if job.rank == 0:
        late = dist.irecv(torch.empty(1), 1).get_future()
    exchange = dist.all_to_all_single(torch.empty(2), torch.full((2,), 1.0 * job.rank), async_op=True)
    same(exchange.get_future().wait(), [torch.tensor([0.0, 1.0])])
    if job.rank == 0:
        assert not late.done()
        job.tell()
        same(late.wait(), [torch.tensor([9.0])])
    else:
        job.hear()
        dist.send(torch.tensor([9.0]), 0)


@in_group(3)
def test_subgroups_run_side_by_side(job):
    members = [[0, 1], [1, 2], [0, 2]]
    groups = [(dist.new_group(ranks), ranks) for ranks in members]
    mine = [(group, ranks) for group, ranks in groups if job.rank in ranks]
    works = [dist.all_reduce(values(job.rank, 9), group=group, async_op=True) for group, _ in mine[::-1]]
    for (group, ranks), work in zip(mine, works[::-1], strict=True):
        same(work.result(), [sum(values(rank, 9) for rank in ranks)])
        dist.destroy_process_group(group)
    dist.barrier()


@in_group(3, exits={2: -signal.SIGKILL})
def test_a_dead_rank_is_named_by_waits_and_by_futures(job):
    pair = dist.new_group([1, 2])
    if job.rank == 2:
        job.hear(0)
        job.hear(1)
        os.kill(os.getpid(), signal.SIGKILL)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    future = work.get_future()
    job.tell(job.rank)
    with pytest.raises(RuntimeError, match=r"rank 2 .*died"):
        future.wait()
    with pytest.raises(dist.DistBackendError, match=r"rank 2 .*died"):
        work.wait()
    if job.rank == 1:
        with pytest.raises(dist.DistBackendError, match=r"group \[1, 2\]: rank 1 .*died"):
            dist.barrier(pair)
    dist.destroy_process_group()


@in_group(2)
def test_ctrl_c_ends_a_blocking_call_and_the_peer_hears_of_it(job):
    if job.rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(torch.ones(1))
        job.tell()
    else:
        job.hear()
        with pytest.raises(dist.DistBackendError, match=r"rank 0 .*aborted"):
            dist.recv(torch.ones(1), 0)


@in_group(2)
def test_abort_releases_pending_work(job):
    if job.rank == 0:
        work = dist.barrier(async_op=True)
        future = work.get_future()
        dist.distributed_c10d._abort_process_group()
        assert future.done()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            work.wait()
        job.tell()
    job.hear()


@on_ranks(2)
def test_destroy_finishes_collectives_drops_receives_and_allows_a_new_group(job):
    for _ in range(3):
        join(job)
        dist.irecv(torch.empty(1), 1 - job.rank)
        dist.all_reduce(tensor := torch.ones(500_000), async_op=True)
        dist.destroy_process_group()
        same(tensor, torch.full_like(tensor, 2))


@in_group(2)
def test_destroy_during_an_exception_waits_for_no_peer(job):
    if job.rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        try:
            raise KeyError
        except KeyError:
            dist.destroy_process_group()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            work.wait()
        job.tell()
    job.hear()


def test_exit_is_clean_without_destroy_and_with_a_future_pending(tmp_path):
    script = """
        import os, sys, torch, torch.distributed as dist, convoke.torch
        rank = int(os.environ["RANK"])
        dist.init_process_group("convoke", f"file://{sys.argv[1]}", rank=rank, world_size=2)
        dist.irecv(torch.empty(9), 1 - rank).get_future().then(lambda _: torch.ones(1))
        dist.barrier()
        names = [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
        print("Gloo threads:", sum("gloo" in name for name in names))
    """
    assert run_script(2, script, tmp_path / "store") == [(0, "Gloo threads: 0\n")] * 2
