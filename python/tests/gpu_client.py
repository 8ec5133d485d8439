"""Checks PyTorch and CuPy, unmodified, on convoke in NCCL's place. The ranks may share one NVIDIA GPU.

    convoke run -- torchrun --master-addr 127.0.0.1 --nproc-per-node 2 gpu_client.py
    convoke run -- python gpu_client.py kill [RANKS]

The first form replays a captured collective, uses CuPy's NCCL bindings, and looks for the real NCCL in the
process. The second kills one of several training processes, and times the others' errors. It starts them
itself, because torchrun would stop the survivors first.
"""

import faulthandler
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

REPLAYS = 100
# Seconds, from the kill to each survivor's error.
NOTICE = 10
# Seconds. It is only there to catch hangs.
DEADLINE = 120


def check_clients():
    """Goes on after a check that fails, so that one run shows all that is wrong."""
    faulthandler.dump_traceback_later(DEADLINE, exit=True)
    (rank, ranks), failed = join(), False
    for check in (replay_a_graph, use_cupy, find_no_real_nccl):
        try:
            check(rank, ranks)
            print(f"rank {rank}: {check.__name__}: ok", flush=True)
        except Exception:
            failed = True
            print(f"rank {rank}: {check.__name__}: FAILED\n{traceback.format_exc()}", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(failed)


def replay_a_graph(rank, ranks):
    for length in (256, 1 << 20):
        ramp = torch.arange(length, device="cuda") % 251
        source = torch.zeros(length, device="cuda")
        dist.all_reduce(source)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = 2 * source
            dist.all_reduce(result)
        for replay in range(REPLAYS):
            source.copy_(ramp + replay * (rank + 1))
            graph.replay()
            expected = sum(2 * (ramp + replay * (other + 1)) for other in range(ranks))
            assert torch.equal(result, expected.float()), f"replay {replay} of {length} elements is wrong"


def use_cupy(rank, ranks):
    import cupy
    import numpy
    from cupy.cuda import nccl

    meeting = [nccl.get_unique_id() if rank == 0 else None]
    dist.broadcast_object_list(meeting)
    cupy.cuda.Device(torch.cuda.current_device()).use()
    communicator = nccl.NcclCommunicator(ranks, meeting[0], rank)
    assert (communicator.rank_id(), communicator.size()) == (rank, ranks)

    length, kind, stream = 10_007, nccl.NCCL_FLOAT32, cupy.cuda.get_current_stream().ptr
    # Only copies and fills, so that CuPy needs no compiler.
    everyone = numpy.arange(ranks * length, dtype=numpy.float32).reshape(ranks, length)
    mine, gathered = cupy.asarray(everyone[rank]), cupy.zeros(everyone.shape, cupy.float32)
    total, told, passed = (cupy.zeros(length, cupy.float32) for _ in range(3))
    communicator.allReduce(mine.data.ptr, total.data.ptr, length, kind, nccl.NCCL_SUM, stream)
    communicator.allGather(mine.data.ptr, gathered.data.ptr, length, kind, stream)
    communicator.broadcast(mine.data.ptr, told.data.ptr, length, kind, ranks - 1, stream)
    nccl.groupStart()
    communicator.send(mine.data.ptr, length, kind, (rank + 1) % ranks, stream)
    communicator.recv(passed.data.ptr, length, kind, (rank - 1) % ranks, stream)
    nccl.groupEnd()

    for actual, expected in [
        (total, everyone.sum(0)),
        (gathered, everyone),
        (told, everyone[-1]),
        (passed, everyone[rank - 1]),
    ]:
        numpy.testing.assert_array_equal(actual.get(), expected)
    communicator.check_async_error()
    communicator.destroy()


def find_no_real_nccl(rank, ranks):
    """The files with NCCL's name that `convoke run` preloads are stubs of a few hundred bytes."""
    mapped = set(re.findall(r"/\S*/lib(?:nccl|convoke)\.so\S*", Path("/proc/self/maps").read_text()))
    libraries = [path for path in mapped if Path(path).stat().st_size > 1 << 16]
    assert [Path(path).name for path in libraries] == ["libconvoke.so"], f"the process has mapped {libraries}"


def kill_a_trainer(ranks):
    victim = ranks - 1
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(ranks) as readers, ExitStack() as stack:
        trainers = []
        for rank in range(ranks):
            command = [sys.executable, __file__, "train", f"file://{folder}/store"]
            variables = os.environ | {"RANK": str(rank), "WORLD_SIZE": str(ranks), "LOCAL_RANK": str(rank)}
            # After an error PyTorch's watchdog sleeps four times this, by default for a minute.
            variables.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "500")
            pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            trainers.append(subprocess.Popen(command, env=variables, **pipe))
            stack.callback(trainers[-1].kill)
        for trainer in trainers:
            readers.submit(read_until, trainer, "^training$").result(DEADLINE)

        trainers[victim].kill()
        killed = time.monotonic()
        # The library's own log line does not count: the error must have come through PyTorch.
        error = rf"(?s)(DistBackendError|NCCL error|ncclRemoteError).*rank {victim}\b[^\n]* died"
        notices = [readers.submit(read_until, trainer, error) for trainer in trainers[:victim]]
        for rank, notice in enumerate(notices):
            when, line = notice.result(DEADLINE)
            readers.submit(trainers[rank].communicate).result(DEADLINE)
            status, ended = trainers[rank].returncode, time.monotonic() - killed
            print(f"rank {rank} after {when - killed:.2f} s: {line.strip()}")
            print(f"rank {rank} had ended with {status} after {ended:.2f} s", flush=True)
            assert when - killed < NOTICE
            assert status != 0
    print("kill_a_trainer: ok")


def read_until(process, pattern):
    """When the process's output came to match, and the line with which it did."""
    output = ""
    for line in process.stdout:
        output += line
        print(f"  process {process.pid}: {line.rstrip()[:400]}", flush=True)
        if re.search(pattern, output, re.MULTILINE):
            return time.monotonic(), line
    raise AssertionError(f"a trainer ended without printing {pattern!r}")


def train(store):
    faulthandler.dump_traceback_later(DEADLINE - NOTICE)
    join(init_method=store, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).cuda())
    optimizer, end, step = torch.optim.SGD(model.parameters(), lr=0.01), time.monotonic() + DEADLINE, 0
    while time.monotonic() < end:
        optimizer.zero_grad()
        model(torch.randn(32, 512, device="cuda")).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()
        if (step := step + 1) == 10:
            print("training", flush=True)


def join(**options):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl", **options)
    return dist.get_rank(), dist.get_world_size()


if __name__ == "__main__":
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    match sys.argv[1:]:
        case []:
            check_clients()
        case ["kill"]:
            kill_a_trainer(3)
        case ["kill", ranks]:
            kill_a_trainer(int(ranks))
        case ["train", store]:
            train(store)
        case _:
            sys.exit(__doc__)
