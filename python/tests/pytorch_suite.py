"""PyTorch's own distributed tests, from the installed package, on three ranks with CPU tensors.

    python pytorch_suite.py [--real-gloo] [PATTERN ...]

The suite chooses its tests by the backend's name, so convoke runs under Gloo's. Gloo passes 90 and skips the
rest.
"""

import multiprocessing
import os
import sys
import unittest

os.environ.update(BACKEND="gloo", WORLD_SIZE="3", CUDA_VISIBLE_DEVICES="")
os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import torch
import torch._dynamo  # Once here, and not in each test's ranks.
from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend

import convoke.torch

# So that tests which are skipped do not count as a success.
FEWEST = 88
# It wants DDP's log to say "gloo". That takes Gloo's type, for which DDP reads the backend as Gloo's C++
# class.
KNOWN_FAILURE = "test_ddp_logging_data_cpu"


class Suite(TestDistBackend, DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


def main():
    patterns = [f"*{argument}*" for argument in sys.argv[1:] if argument != "--real-gloo"]
    if "--real-gloo" not in sys.argv:
        convoke.torch._replace_gloo()
    loader = unittest.TestLoader()
    loader.testNamePatterns = patterns or None
    result = unittest.TextTestRunner(verbosity=2, durations=10).run(loader.loadTestsFromTestCase(Suite))
    failed = [test.id().rpartition(".")[2] for test, _ in result.failures + result.errors]
    passed = result.testsRun - len(result.skipped) - len(failed)
    print(f"{passed} passed and {len(failed)} failed on PyTorch {torch.__version__}: {failed}")
    return bool(set(failed) - {KNOWN_FAILURE}) or passed < (1 if patterns else FEWEST)


if __name__ == "__main__":
    sys.exit(main())
