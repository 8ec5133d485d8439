"""Times torch.distributed's collectives on CPU tensors, on convoke and on Gloo by turns.

    torchrun --master-addr 127.0.0.1 --nproc-per-node 2 beside_gloo.py

A figure is the median over several rounds of the slowest rank's time for a call. The size is that of the
larger buffer.
"""

import os
import statistics
import time
import warnings
from functools import partial

import torch
import torch.distributed as dist

import convoke.torch  # noqa: F401

SIZES = [1 << 10, 32 << 10, 1 << 20, 32 << 20]
ROUNDS = 5


def main():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    warnings.simplefilter("ignore", FutureWarning)  # The names that every version has are the old ones.
    dist.init_process_group("convoke")
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    say(f"{'':16}{'bytes':>10}{'convoke, µs':>14}{'Gloo, µs':>12}{'speed-up':>10}")
    for size in SIZES:
        repeats = max(3, min(100, (16 << 20) // size))
        for name, call in collectives(size).items():
            rounds = [[measure(call, group, repeats) for group in groups] for _ in range(ROUNDS)]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            say(f"{name:16}{size:10}{ours:14.1f}{theirs:12.1f}{theirs / ours:10.1f}")
    dist.destroy_process_group()


def collectives(size):
    ranks = dist.get_world_size()
    block = torch.zeros(size // 4 // ranks)
    whole, other = block.repeat(ranks), block.repeat(ranks)
    return {
        "all_reduce": partial(dist.all_reduce, whole),
        "async all_reduce": lambda group: (
            dist.all_reduce(whole, group=group, async_op=True).get_future().wait()
        ),
        "all_gather": partial(dist.all_gather_into_tensor, whole, block),
        "reduce_scatter": partial(dist.reduce_scatter_tensor, block, whole),
        "all_to_all": partial(dist.all_to_all_single, other, whole),
        "broadcast": partial(dist.broadcast, whole, 0),
    }


def measure(call, group, repeats):
    """Microseconds for a call."""
    call(group=group)
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(repeats):
        call(group=group)
    slowest = torch.tensor((time.perf_counter() - start) / repeats * 1e6)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def say(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


if __name__ == "__main__":
    main()
