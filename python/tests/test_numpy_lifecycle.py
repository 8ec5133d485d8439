"""How a communicator starts, fails and ends."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ranks import on_ranks, run_script

import convoke


def press_ctrl_c_soon():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)


@on_ranks(1)
def test_threads_can_be_ranks_because_a_wait_releases_the_gil(job):
    def be(rank):
        with convoke.Communicator(meeting, rank, 3) as world:
            return world.all_gather(rank).tolist()

    meeting = convoke.unique_id()
    assert list(ThreadPoolExecutor(3).map(be, range(3))) == [[0, 1, 2]] * 3


@on_ranks(1)
def test_bad_terms_of_joining_are_refused(job):
    meeting = convoke.unique_id()
    for text, terms, timeout in [
        ("128 bytes", (b"short", 0, 1), None),
        ("id", (bytes(128), 0, 1), None),
        ("rank is 2", (meeting, 2, 2), None),
        ("ranks", (meeting, 0, 2**32 + 1), None),
        ("timeout is 0", (meeting, 0, 1), 0),
        ("timeout is nan", (meeting, 0, 1), float("nan")),
    ]:
        with pytest.raises(ValueError, match=text):
            convoke.Communicator(*terms, timeout=timeout)


@on_ranks(2)
def test_a_mismatch_shows_both_calls_and_lasts(job):
    world = job.join()
    for _ in range(2):
        with pytest.raises(convoke.Error, match=r"rank 0 called .*\b10\b.* rank 1 called .*\b11\b"):
            world.all_reduce(np.ones(10 + job.rank))


@on_ranks(3, exits={1: -signal.SIGKILL})
def test_a_dead_rank_is_named(job):
    world = job.join()
    if job.rank == 1:
        job.hear(0)
        job.hear(2)
        os.kill(os.getpid(), signal.SIGKILL)
    job.tell(job.rank)
    with pytest.raises(convoke.Error, match=r"rank 1 .*died"):
        world.barrier()


@on_ranks(3)
def test_a_rank_that_ends_with_os_exit_fails_only_calls_that_need_it(job):
    world = job.join()
    if job.rank == 2:
        world.send(7, 0)
        os._exit(0)
    time.sleep(0.3)
    assert world.exchange(job.rank, to=1 - job.rank, source=1 - job.rank) == 1 - job.rank
    if job.rank == 0:
        assert world.receive(np.array(0), 2) == 7
        job.hear()
        with pytest.raises(convoke.Error, match=r"rank 2 .*died"):
            world.receive(np.array(0), 2)
    job.tell()


@on_ranks(2)
def test_a_time_out_names_the_rank_that_did_not_come(job):
    world = job.join(timeout=4)
    if job.rank == 0:
        with pytest.raises(convoke.Error, match="rank 1 has not arrived after 4 s"):
            world.barrier()
        job.tell()
    job.hear()


@on_ranks(2)
def test_ctrl_c_ends_a_wait_and_the_peer_hears_of_it(job):
    world = job.join()
    if job.rank == 0:
        press_ctrl_c_soon()
        with pytest.raises(KeyboardInterrupt):
            world.receive(np.empty(1), 1)
        job.hear()
    else:
        with pytest.raises(convoke.Error, match=r"rank 0 .*aborted"):
            world.barrier()
        job.tell()


@on_ranks(1)
def test_ctrl_c_ends_a_start_up(job):
    meeting = convoke.unique_id()
    press_ctrl_c_soon()
    with pytest.raises(KeyboardInterrupt):
        convoke.Communicator(meeting, 0, 2)


@on_ranks(2)
def test_abort_releases_a_call_on_another_thread(job):
    world = job.join()
    if job.rank == 0:
        waiting = ThreadPoolExecutor(1).submit(world.exchange, 1, to=1, source=1)
        job.hear(0)
        world.abort()
        with pytest.raises(convoke.Error, match="aborted"):
            waiting.result()
        job.tell(1)
    else:
        world.receive(np.array(0), 0)
        job.tell(0)
        job.hear(1)


@on_ranks(1)
def test_a_closed_communicator_says_so(job):
    with job.join() as world:
        pass
    world.close()
    world.abort()
    with pytest.raises(convoke.Error, match="closed"):
        world.barrier()


@on_ranks(2)
def test_a_forgotten_communicator_leaves(job):
    world = job.join()
    if job.rank == 0:
        del world
        job.hear()
    else:
        with pytest.raises(convoke.Error, match=r"rank 0 .*destroyed"):
            world.barrier()
        job.tell()


@on_ranks(1)
def test_calls_keep_no_array(job):
    world, array = job.join(), np.ones(3)
    before = sys.getrefcount(array)
    world.all_reduce(array, out=array)
    assert sys.getrefcount(array) == before


def test_a_forked_child_cannot_use_or_harm_its_parents_rank():
    script = """
        import os, sys, warnings, convoke
        warnings.simplefilter("ignore", DeprecationWarning)
        with convoke.Communicator.from_env() as world:
            if os.fork() == 0:
                try:
                    world.barrier()
                except convoke.Error as error:
                    sys.exit("fork" not in str(error))
                sys.exit(2)
            print(os.wait()[1], world.all_reduce(1))
    """
    assert run_script(2, script) == [(0, "0 2\n")] * 2


def test_exit_is_clean_while_a_thread_waits_in_a_call():
    script = """
        import contextlib, threading, numpy, convoke
        world = convoke.Communicator.from_env()
        def wait():
            with contextlib.suppress(convoke.Error):
                world.receive(numpy.empty(9), 1 - world.rank)
        threading.Thread(target=wait, daemon=True).start()
        world.barrier()
    """
    assert run_script(2, script) == [(0, "")] * 2
