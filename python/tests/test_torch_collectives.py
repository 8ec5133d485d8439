"""The values that the backend's collectives give."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch_ranks import in_group, same, values

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@in_group(3)
def test_every_operator_works_on_every_type_that_has_it(job):
    ordered = {
        ReduceOp.SUM: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MAX: torch.maximum,
        ReduceOp.MIN: torch.minimum,
    }
    bitwise = {
        ReduceOp.BAND: torch.bitwise_and,
        ReduceOp.BOR: torch.bitwise_or,
        ReduceOp.BXOR: torch.bitwise_xor,
    }
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for dtype in [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *floats]:
        everyone = [(values(rank, 40, dtype=torch.int64) - 2).to(dtype) for rank in range(3)]
        for op, combine in (ordered if dtype in floats else ordered | bitwise).items():
            tensor = everyone[job.rank].clone()
            dist.all_reduce(tensor, op)
            same(tensor, functools.reduce(combine, everyone))


@in_group(2)
def test_averages_and_premultiplied_sums_work_on_real_and_complex_numbers(job):
    for dtype, unit in [(torch.bfloat16, 1), (torch.complex64, 1 + 2j)]:
        first, second = everyone = [values(rank, 8, dtype=dtype) * unit for rank in range(2)]
        for op, expected in [
            (ReduceOp.AVG, (first + second) / 2),
            (dist._make_nccl_premul_sum(0.5 + job.rank), first * 0.5 + second * 1.5),
            (dist._make_nccl_premul_sum(torch.tensor([2.0])), (first + second) * 2),
        ]:
            tensor, share = everyone[job.rank].clone(), torch.empty(4, dtype=dtype)
            dist.reduce_scatter_tensor(share, tensor, op)
            same(share, expected.chunk(2)[job.rank])
            same(tensor, everyone[job.rank])
            dist.reduce_scatter(share, list(tensor.chunk(2)), op)
            same(share, expected.chunk(2)[job.rank])


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize(("dtype", "length"), [(torch.float32, 50_001), (torch.int16, 3), (torch.int64, 0)])
@in_group(3)
def test_every_collective_gives_what_one_process_computes(job, dtype, length, async_op, strided):
    everyone = torch.stack([values(rank, 3, length, dtype=dtype) for rank in range(3)])
    total, root = everyone.sum(0, dtype=dtype), job.rank == 1

    def blank(*shape):
        return torch.full((*shape, 1 + strided), -1, dtype=dtype)[..., 0]

    def mine():
        return blank(3, length).copy_(everyone[job.rank])

    def check(collective, *arguments, gives, expected):
        work = collective(*arguments, async_op=async_op)
        assert not async_op or work.wait()
        same(gives, expected)

    check(dist.all_reduce, out := mine(), gives=out, expected=total)
    check(dist.reduce, out := mine(), 1, gives=out, expected=total if root else everyone[job.rank])
    check(dist.broadcast, out := mine(), 1, gives=out, expected=everyone[1])
    check(dist.all_gather_into_tensor, out := blank(3, 3, length), mine(), gives=out, expected=everyone)
    check(dist.all_gather, list(out := blank(3, 3, length)), mine(), gives=out, expected=everyone)
    check(dist.reduce_scatter_tensor, out := blank(length), mine(), gives=out, expected=total[job.rank])
    check(dist.reduce_scatter, out := blank(length), list(mine()), gives=out, expected=total[job.rank])
    check(dist.all_to_all_single, out := blank(3, length), mine(), gives=out, expected=everyone[:, job.rank])
    check(
        dist.all_to_all,
        list(out := blank(3, length)),
        list(mine()),
        gives=out,
        expected=everyone[:, job.rank],
    )
    out = blank(3, 3, length)
    check(dist.gather, mine(), list(out) if root else None, 1, gives=out, expected=everyone if root else out)
    blocks = list(mine()) if root else None
    check(dist.scatter, out := blank(length), blocks, 1, gives=out, expected=everyone[1, job.rank])


@in_group(3)
def test_blocks_may_differ_in_size_and_be_empty(job):
    rows = [4, 0, 7]
    gathered = [torch.empty(count, 2) for count in rows]
    dist.all_gather(gathered, values(job.rank, rows[job.rank], 2))
    same(gathered, [values(rank, rows[rank], 2) for rank in range(3)])

    share = torch.empty(rows[job.rank], 2)
    dist.reduce_scatter(share, list(values(job.rank, 11, 2).split(rows)))
    same(share, sum(values(rank, 11, 2) for rank in range(3)).split(rows)[job.rank])

    # Rank 0 has even blocks both ways, and does not spell them out.
    sends = [[1, 1, 1], [1, 0, 5], [1, 3, 2]]
    blocks = [values(rank, sum(sends[rank]), 2).split(sends[rank]) for rank in range(3)]
    expected = [blocks[rank][job.rank] for rank in range(3)]
    splits = ([len(block) for block in expected], sends[job.rank]) if job.rank else ()
    received = torch.empty_like(torch.cat(expected))
    dist.all_to_all_single(received, torch.cat(blocks[job.rank]), *splits)
    same(received, torch.cat(expected))
    received = [torch.empty_like(block) for block in expected]
    dist.all_to_all(received, list(blocks[job.rank]))
    same(received, expected)


@in_group(2)
def test_coalesced_calls_give_what_single_ones_do(job):
    everyone = [[values(rank, 4), values(rank, 2, 6)] for rank in range(2)]
    mine, totals = everyone[job.rank], [a + b for a, b in zip(*everyone, strict=True)]
    same(dist.all_reduce_coalesced([tensor.clone() for tensor in mine], async_op=True).wait(), totals)

    gathered = [[torch.empty_like(tensor) for tensor in mine] for _ in range(2)]
    dist.all_gather_coalesced(gathered, mine)
    same(gathered, everyone)

    for device in (None, torch.device("cpu")):
        wholes, shares = [torch.empty(8), torch.empty(4, 6)], [torch.empty(2), torch.empty(1, 6)]
        with dist._coalescing_manager(device=device):
            for whole, tensor in zip(wholes, mine, strict=True):
                dist.all_gather_into_tensor(whole, tensor)
        same(wholes, [torch.cat(pair) for pair in zip(*everyone, strict=True)])
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            for share, tensor in zip(shares, mine, strict=True):
                dist.reduce_scatter_tensor(share, tensor)
        manager.wait()
        same(shares, [total.chunk(2)[job.rank] for total in totals])


@in_group(2)
def test_unusual_tensors_are_read_by_their_values(job):
    share = torch.empty(1, dtype=torch.complex64)
    dist.reduce_scatter_tensor(share, torch.tensor([1j, 1 + 1j]).conj())
    same(share, torch.tensor([2 * job.rank - 2j]))

    parameter = torch.nn.Parameter(values(job.rank, 3, 2).t())
    dist.broadcast(parameter, 1)
    same(parameter.detach(), values(1, 3, 2).t())

    with torch.inference_mode():
        inferred = values(job.rank, 3, 2).t()
    dist.all_reduce(inferred)
    same(inferred, (values(0, 3, 2) + values(1, 3, 2)).t())

    small = torch.tensor([1.5, -2.0]).to(torch.float8_e4m3fn)
    dist.all_reduce(small)
    same(small.float(), torch.tensor([3.0, -4.0]))


@in_group(3)
def test_objects_travel(job):
    everyone, root = [{"rank": "x" * 1000 * rank} for rank in range(3)], job.rank == 2
    dist.all_gather_object(gathered := [None] * 3, everyone[job.rank])
    assert gathered == everyone
    dist.gather_object(everyone[job.rank], gathered := [None] * 3 if root else None, dst=2)
    assert gathered == (everyone if root else None)
    dist.broadcast_object_list(told := [everyone[job.rank]], src=2)
    assert told == [everyone[2]]
    dist.scatter_object_list(dealt := [None], everyone if root else None, src=2)
    assert dealt == [everyone[job.rank]]
    if root:
        dist.send_object_list(everyone, dst=0)
    elif job.rank == 0:
        dist.recv_object_list(received := [None] * 3, src=2)
        assert received == everyone


@in_group(3)
def test_a_batch_of_large_sends_and_receives_reaches_every_rank_and_oneself(job):
    received = torch.empty(3, 300_000, 2)[..., 0]
    sends = [dist.P2POp(dist.isend, values(job.rank, 300_000) + peer, peer, tag=peer) for peer in range(3)]
    receives = [dist.P2POp(dist.irecv, received[peer], peer, tag=job.rank) for peer in range(3)]
    for work in dist.batch_isend_irecv(sends + receives if job.rank else receives + sends):
        work.wait()
    same(received, torch.stack([values(rank, 300_000) + job.rank for rank in range(3)]))


@in_group(3)
def test_sparse_tensors_are_summed(job):
    everyone = [values(rank, 6, 4) * (values(rank + 3, 6, 1) < 2 * rank) for rank in range(3)]
    for sparse_dimensions in (1, 2):
        tensor = everyone[job.rank].to_sparse(sparse_dimensions)
        dist.all_reduce(tensor, async_op=True)
        dist.all_reduce(tensor)
        same(tensor.to_dense(), 3 * sum(everyone))
    with pytest.raises(dist.DistBackendError, match=r"ranks disagree: .*shape \[\d\]"):
        dist.all_reduce(torch.ones(2 + job.rank).to_sparse())


@in_group(2)
def test_the_groups_methods_have_their_short_forms(job):
    group, mine, root = dist.group.WORLD, torch.tensor([1.0 + job.rank]), job.rank == 1
    one, two, three = (torch.tensor([number]) for number in (1.0, 2.0, 3.0))

    def check(work, gives, expected):
        work.wait()
        same(gives, expected)

    check(group.allreduce(out := mine.clone()), out, three)
    check(group.allreduce([out := mine.clone()], ReduceOp.MAX), out, two)
    check(group.allreduce(out := mine.clone(), op=ReduceOp.MIN), out, one)
    check(group.broadcast(out := mine.clone(), 1), out, two)
    check(group.reduce(out := mine.clone(), root=1), out, three if root else one)
    check(group.allgather(out := list(torch.zeros(2, 1)), mine), out, [one, two])
    out = list(torch.zeros(2, 1)) if root else []
    check(group.gather(out, mine, 1), out, [one, two] if root else [])
    check(group.scatter(out := torch.zeros(1), [one, two] if root else [], 1), out, mine)
    check(group.reduce_scatter(out := torch.zeros(1), [one, two]), out, 2 * mine)
    check(group.alltoall_base(out := torch.zeros(2), mine.repeat(2), [], []), out, torch.cat([one, two]))
    group.barrier().wait()


@pytest.mark.skipif(not torch.cuda.device_count(), reason="it needs a real GPU")
@in_group(2)
def test_tensors_on_a_gpu_go_through_host_memory_in_their_streams_order(job):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1000, device="cuda")
        torch.cuda._sleep(100_000_000)
        tensor += 1 + job.rank
        dist.all_reduce(tensor, async_op=True)
        dist.all_gather(gathered := list(torch.empty(2, 1000, device="cuda")), tensor)
        (dist.recv if job.rank else dist.send)(message := tensor + job.rank, 1 - job.rank)
        same(torch.stack([*gathered, message]).cpu(), torch.full((3, 1000), 3.0))


@in_group(2)
def test_a_refused_argument_says_why_and_leaves_the_group_usable(job):
    four, eight, premultiplied = torch.ones(4), torch.ones(8), dist._make_nccl_premul_sum(0.5)
    for kind, text, call in [
        (TypeError, "float32 with 'xor'", lambda: dist.all_reduce(four, ReduceOp.BXOR)),
        (TypeError, "bool with 'avg'", lambda: dist.all_reduce(four.bool(), ReduceOp.AVG)),
        (TypeError, "int32 with PREMUL_SUM", lambda: dist.all_reduce(four.int(), premultiplied)),
        (TypeError, "torch.float64", lambda: dist.all_gather_into_tensor(eight.double(), four)),
        (ValueError, "output has 4 elements.* 8", lambda: dist.all_gather_into_tensor(four.clone(), four)),
        (ValueError, "input has 4 elements.* 8", lambda: dist.reduce_scatter_tensor(four.clone(), four)),
        (ValueError, "input has 4 elements.* 8", lambda: dist.all_gather([eight, eight], four)),
        (ValueError, "list has 1 tensors", lambda: dist.all_gather([four], four)),
        (ValueError, "split 4 rows", lambda: dist.all_to_all_single(eight, four, [4, 4], [4, 4])),
        (ValueError, "only with SUM", lambda: dist.all_reduce(four.to_sparse(), ReduceOp.MAX)),
        (dist.DistBackendError, "both halves", lambda: dist.irecv(four, job.rank).wait()),
    ]:
        with pytest.raises(kind, match=text):
            call()
    dist.all_reduce(four)
    same(four, torch.full((4,), 2.0))
