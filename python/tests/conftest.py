"""Keeps the tests on loopback, and this process free of threads, so that it can fork its ranks."""

import os

os.environ.update(
    NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"
)
