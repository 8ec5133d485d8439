"""Ways to run a test on several ranks, each a process."""

import functools
import inspect
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import uuid
from contextlib import ExitStack

import pytest

import convoke

# In seconds. It is only there to catch hangs.
DEADLINE = 240

_FORK = multiprocessing.get_context("fork")


class Job:
    """What a rank knows of its test. The events let ranks wait for each other without the library."""

    def __init__(self, ranks, folder):
        self.rank, self.ranks, self.folder = None, ranks, folder
        self.events = [_FORK.Event() for _ in range(3)]

    def tell(self, event=0):
        self.events[event].set()

    def hear(self, event=0):
        assert self.events[event].wait(DEADLINE)

    def join(self, **options):
        return convoke.Communicator.from_env(**options)


def on_ranks(ranks, *, exits=None):
    """Runs the test in forked processes, with a `Job` first. `exits` has the statuses that are not 0."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
                job, processes = Job(ranks, folder), []
                for rank, variables in enumerate(_launch(ranks)):
                    processes.append(_FORK.Process(target=_be, args=(rank, variables, job, test, arguments)))
                    processes[-1].start()
                    stack.callback(processes[-1].kill)
                for rank, process in enumerate(processes):
                    process.join(DEADLINE)
                    if process.exitcode != (exits or {}).get(rank, 0):
                        pytest.fail(f"rank {rank} ended with {process.exitcode}", pytrace=False)

        signature = inspect.signature(test)
        run.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return run

    return decorate


def run_script(ranks, source, *arguments):
    """Runs a whole interpreter for each rank, and returns each one's exit status and own output."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    with ExitStack() as stack:
        processes = []
        for variables in _launch(ranks):
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=os.environ | variables, **output))
            )
            stack.callback(processes[-1].kill)
        outputs = [process.communicate(timeout=DEADLINE)[0] for process in processes]
        outputs = [re.sub(r".* convoke WARN .*\n", "", output) for output in outputs]
        return [(process.returncode, output) for process, output in zip(processes, outputs, strict=True)]


def _launch(ranks):
    """The variables that torchrun would give each rank."""
    job = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "TORCHELASTIC_RUN_ID": uuid.uuid4().hex}
    return [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _be(rank, variables, job, test, arguments):
    os.environ.update(variables)
    job.rank = rank
    test(job, **arguments)
