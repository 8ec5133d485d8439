"""A Python program that starts ranks on two GPUs and ends. mod.rs explains the arguments and the output.

It reaches the library through ctypes, as vLLM does. With HIP_LIBRARY set it opens HIP itself, as `import
torch` does.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, c_void_p

GPUS, STATUS = 2, 42
FLOAT, SUM = 7, 0

starter, ending = sys.argv[1:]
libc = CDLL(None)
ranks, buffer = (c_void_p * GPUS)(), c_void_p()


def say_at_exit(line):
    """Has C's `exit` print the line. Python's own handlers would not run when another thread calls that."""
    libc.strdup.restype = c_void_p
    libc.__cxa_atexit(libc.puts, c_void_p(libc.strdup(c_char_p(line))), None)


def start():
    global nccl
    if "HIP_LIBRARY" in os.environ:
        assert CDLL(os.environ["HIP_LIBRARY"]).hipSetDevice(0) == 0
    nccl = CDLL(os.environ["CONVOKE_LIBRARY"])
    if nccl.ncclCommInitAll(ranks, GPUS, (c_int * GPUS)(0, GPUS if ending == "error" else 1)):
        say_at_exit(b"late handler")
        raise RuntimeError("no ranks")
    assert nccl.ncclMemAlloc(byref(buffer), c_size_t(4)) == 0


def work():
    nccl.ncclGroupStart()
    for rank in ranks:
        nccl.ncclAllReduce(buffer, buffer, c_size_t(1), FLOAT, SUM, c_void_p(rank), None)
    assert nccl.ncclGroupEnd() == 0
    say_at_exit(b"late handler")


def on_another_thread(body):
    with ThreadPoolExecutor() as pool:
        pool.submit(body).result()


say_at_exit(b"early handler")
libc.puts(b"buffered")
start() if starter == "main" else on_another_thread(start)

if ending == "exit-on-another":
    on_another_thread(lambda: (work(), libc.exit(STATUS)))
work()
if ending == "exit-on-a-bystander":
    on_another_thread(lambda: libc.exit(STATUS))
if ending == "exit":
    sys.exit(STATUS)
