"""Ranks that have a process group."""

import functools

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks

import convoke.torch  # noqa: F401

HAS_BACKENDS = torch.__version__ >= "2.16"
on_backend = pytest.mark.skipif(not HAS_BACKENDS, reason="it is about PyTorch 2.16 and later")
on_adapter = pytest.mark.skipif(HAS_BACKENDS, reason="it is about PyTorch 2.13 and earlier")


def join(job, backend="convoke", **options):
    store = dist.FileStore(f"{job.folder}/store")
    dist.init_process_group(backend, store=store, rank=job.rank, world_size=job.ranks, **options)


def in_group(ranks, *, exits=None, **options):
    """As `on_ranks`, with the default group made."""

    def decorate(test):
        @functools.wraps(test)
        def joined(job, **arguments):
            join(job, **options)
            test(job, **arguments)

        return on_ranks(ranks, exits=exits)(joined)

    return decorate


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers that differ by rank and by place."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(0, 6, shape, generator=generator).to(dtype)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def rank_0_first(job):
    """Holds the other ranks back until rank 0 has called `job.tell()`, which keeps its calls open."""
    if job.rank:
        job.hear()
