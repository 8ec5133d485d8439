"""PyTorch's own tools see the backend's calls, and not its insides."""

import pickle

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from ranks import on_ranks, run_script
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch_ranks import in_group, join, on_adapter, on_backend, same

import convoke


def summed(tensor):
    tensor = tensor.clone()
    dist.all_reduce(tensor)
    return tensor


@in_group(2)
def test_the_profiler_has_an_event_for_each_call(job):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(4))
        (dist.recv if job.rank else dist.send)(torch.ones(3), 1 - job.rank)
    events = [(event.name, event.input_shapes) for event in profile.events() if "convoke" in event.name]
    assert events == [("convoke:all_reduce", [[4]]), ("convoke:recv" if job.rank else "convoke:send", [[3]])]


@on_backend
@in_group(2)
def test_the_flight_recorder_shows_which_call_is_open(job):
    def entries():
        trace = torch._C._distributed_c10d._dump_fr_trace(backend="convoke")
        return [(entry["input_sizes"], entry["retired"]) for entry in pickle.loads(trace)["entries"]]

    dist.all_reduce(torch.ones(4))
    if job.rank:
        job.hear()
    work = dist.broadcast(torch.ones(5), 1, async_op=True)
    assert job.rank or entries() == [([[4]], True), ([[5]], False)]
    job.tell()
    work.wait()
    dist.barrier()
    assert entries()[:2] == [([[4]], True), ([[5]], True)]


@on_backend
@in_group(2)
def test_calls_are_counted_and_traced(job):
    with CommDebugMode() as mode:
        summed(torch.ones(2))
    assert mode.get_total_counts() == 1
    same(make_fx(summed)(torch.ones(2, 3).t())(torch.full((2, 3), 5.0).t()), torch.full((3, 2), 10.0))


@on_adapter
@in_group(2)
def test_a_mode_that_would_miss_a_call_is_an_error(job):
    with pytest.raises(RuntimeError, match="CommDebugMode cannot see"), CommDebugMode():
        summed(torch.ones(2))
    with pytest.raises(RuntimeError, match="cannot see"):
        make_fx(summed)(torch.ones(2))


@in_group(2)
def test_functional_collectives_are_counted_and_traced(job):
    def total(tensor):
        return functional.wait_tensor(functional.all_reduce(tensor, "sum", dist.group.WORLD))

    with CommDebugMode() as mode:
        total(torch.ones(2))
    assert mode.get_total_counts() == 1
    same(make_fx(total)(torch.ones(2))(torch.full((2,), 5.0)), torch.full((2,), 10.0))


@in_group(2)
def test_a_mode_does_not_see_the_backends_copies(job):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            seen.append(function.namespace)
            return function(*arguments, **named or {})

    seen, tensor = [], torch.ones(2, 3).t()
    with Recorder():
        dist.all_reduce(tensor, async_op=True).wait()
    assert "aten" not in seen
    same(tensor, torch.full((3, 2), 2.0))


@in_group(2)
def test_compiled_collectives_and_compiled_ddp_give_eager_results(job):
    def with_breaks(tensor):
        tensor = tensor + 1
        work = dist.all_reduce(tensor, async_op=True)
        work.wait()
        dist.barrier()
        return tensor * 3

    same(torch.compile(with_breaks, backend="eager")(torch.ones(2)), torch.full((2,), 12.0))
    same(torch.compile(summed, backend="aot_eager", fullgraph=True)(torch.ones(2)), torch.full((2,), 2.0))

    layer = nn.Linear(4, 1, bias=False)
    model = torch.compile(DistributedDataParallel(layer), backend="aot_eager")
    for _ in range(3):
        layer.zero_grad()
        model(torch.full((4,), 1.0 + job.rank)).sum().backward()
        same(layer.weight.grad, torch.full((1, 4), 1.5))
    compiled = [code() for code in torch._dynamo.convert_frame.input_codes.seen if code()]
    assert __file__ in [code.co_filename for code in compiled]
    assert not [code.co_name for code in compiled if code.co_filename.startswith(convoke.__path__[0])]


@on_backend
@pytest.mark.parametrize("backends", ["cpu:convoke,cuda:other", "cuda:other,cpu:convoke"])
@on_ranks(2)
def test_each_device_keeps_its_backend_in_a_combined_group(job, backends):
    dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cuda"])
    join(job, backends)
    same(summed(torch.ones(1)), torch.tensor([2.0]))
    names = [dist.group.WORLD._get_backend(torch.device(device)).name() for device in ("cpu", "cuda")]
    assert names == ["convoke", "gloo"]
    dist.destroy_process_group()


@on_adapter
@on_ranks(1)
def test_a_combined_group_is_refused(job):
    dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cuda"])
    with pytest.raises(ValueError, match="cannot combine"):
        join(job, "cuda:other,cpu:convoke")


@on_backend
@in_group(3)
def test_a_group_can_be_split(job):
    part = dist.split_group(split_ranks=[[0, 2]])
    if job.rank != 1:
        dist.all_reduce(total := torch.tensor(job.rank + 1), group=part)
        assert total == 4
    dist.destroy_process_group()


@on_backend
def test_the_backend_needs_no_import(tmp_path):
    script = """
        import os, sys, torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        dist.init_process_group("convoke", f"file://{sys.argv[1]}", rank=rank, world_size=2)
        dist.all_reduce(total := torch.tensor(1))
        print(int(total))
    """
    assert run_script(2, script, tmp_path / "store") == [(0, "2\n")] * 2
