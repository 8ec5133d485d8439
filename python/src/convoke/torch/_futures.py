"""Futures, and the order of the collectives that their callbacks make.

A callback runs on the group's thread, so its collectives race with those that the program makes meanwhile.
PowerSGD does that with each bucket, and relies on NCCL, whose callbacks run at once. So a callback's
collective counts as made at the *moment* when its future was asked for, and a later collective first waits
for the callback.

The exception is a call with ``async_op`` outside of callbacks and backward passes, which must return at once.
If it gets ahead of a callback's collective, the group fails.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from .._flight import SLICE
from ._call import Call, Collective
from ._progress import Progress

_clock = itertools.count(1)

# The seconds that a callback is waited for while no collective is open. It may itself be waiting for the
# program.
_CALLBACK_PATIENCE = 5


class _Context(threading.local):
    moment: int | None = None
    """That of the future whose callbacks this thread is running."""


_context = _Context()


class Futures:
    """Makes the futures of one group."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._unsettled: dict[int, threading.Event] = {}
        """By moment, the collectives' futures that Python has asked for, until their callbacks have returned.
        """

    def place(self, call: Collective, *, waits: bool) -> None:
        """Gives a collective that this thread is about to make its moment.

        ``waits`` says that it may block.
        """
        call.moment = _context.moment or next(_clock)
        if self._unsettled and (waits or _context.moment or _in_backward_pass()):
            self.settle(call)

    def settle(self, call: Collective) -> None:
        """Waits for the callbacks that come before the call, but not for one that this thread is running."""
        if not self._unsettled:
            return
        before = min(call.moment, _context.moment or call.moment)
        deadline = time.monotonic() + (call.timeout or self._progress.timeout)
        for moment, returned in list(self._unsettled.items()):
            idle = 0.0
            while moment < before and not returned.wait(SLICE):
                idle = 0 if self._progress.queue else idle + SLICE
                if idle > _CALLBACK_PATIENCE or time.monotonic() > deadline:
                    self._unsettled.pop(moment, None)
                    break

    def make(self, call: Call, value: Callable[[], Any], *, for_python: bool) -> Future[Any]:
        """A future that gets what ``value`` returns or raises, once the call has ended."""
        # Only an exception from a callback fails a future in a way that C++, and so DDP, can see.
        ended: Future[None] = Future()
        future = ended.then(lambda _: value())
        if _context.moment is not None:
            # The new future's callbacks then run within this one, and have its moment.
            self._progress.finish(call)
        if call.done:
            ended.set_result(None)
            return future
        moment, returned = next(_clock), threading.Event()
        if for_python and isinstance(call, Collective):
            self._unsettled[moment] = returned

        def complete() -> None:
            _context.moment = moment
            try:
                ended.set_result(None)
            finally:
                _context.moment = None
                self._unsettled.pop(moment, None)
                returned.set()

        self._progress.watch(call, complete, waits=True, may_block=for_python)
        return future


def typed(future: Future[list[Tensor]], tensors: list[Tensor]) -> Future[list[Tensor]]:
    """A future for C++ code that takes no Python list.

    TorchScript alone can make one that is not yet complete.
    """
    relayed: Future[list[Tensor]] = _relay().start(future, tensors)
    return relayed


@cache
def _relay() -> Any:
    unit: Any = torch._C.CompilationUnit()
    unit.define(
        "def finish(ended: Future[Any], tensors: List[Tensor]):\n"
        "    wait(ended)\n"
        "    return tensors\n"
        "def start(ended: Future[Any], tensors: List[Tensor]):\n"
        "    return fork(finish, ended, tensors)\n",
        {"fork": torch.jit._fork, "wait": torch.jit._wait}.get,
    )
    return unit


def _in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1
