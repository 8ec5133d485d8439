"""What a call returns to PyTorch, and the thread that completes its future.

The library moves the data without Python. Only futures need a thread of ours, to run their callbacks.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from queue import SimpleQueue

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._flight import Flight
from .._library import Error
from .._rank import abandon_flights

# How long the oldest work is waited for, in seconds, before the others get a look.
_TURN = 0.005
# PyTorch's way to say that there is no time-out.
_NEVER = timedelta(0)

ENDED: Sequence[Flight] = ()
"""The flights of calls that have already succeeded."""


class Work(dist.Work):
    """Calls that have started, and the tensors that they give."""

    def __init__(
        self,
        flights: Sequence[Flight],
        tensors: list[Tensor],
        completer: Completer,
        explain: Callable[[Error], Exception],
    ) -> None:
        super().__init__()
        self.flights = flights
        self.timeout = _NEVER
        self._tensors = tensors
        self._completer = completer
        self._explain = explain
        self._future: Future[list[Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Waits for the result. If ``timeout`` passes first, raises, and the call goes on."""
        if self.flights is ENDED:
            return True
        seconds = (timeout or self.timeout).total_seconds()
        if not self.ends_within(seconds if seconds > 0 else None):
            raise self._explain(
                Error(f"timed out after {seconds:g} s: a peer has not made its call, or is slow")
            )
        if (error := self.exception()) is not None:
            raise error
        return True

    def is_completed(self) -> bool:
        return self.ends_within(0)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        for flight in self.flights:
            if flight.error is not None:
                return self._explain(flight.error) if isinstance(flight.error, Error) else flight.error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            # Only an exception from a callback fails a future in a way that C++, and so DDP, can see.
            ended: Future[None] = Future()
            self._future = ended.then(lambda _: self.result())
            self._completer.complete(self, ended)
        return self._future

    def ends_within(self, seconds: float | None) -> bool:
        """Waits that long at most, or for good, and says whether all calls have ended."""
        if seconds is None:
            return all(flight.ends_within(None) for flight in self.flights)
        deadline = time.monotonic() + seconds
        return all(flight.ends_within(deadline - time.monotonic()) for flight in self.flights)


class Completer:
    """Completes the futures of one group, on a thread that starts when one first has to wait."""

    def __init__(self) -> None:
        self._inbox: SimpleQueue[tuple[Work, Future[None]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def complete(self, work: Work, ended: Future[None]) -> None:
        """Sets ``ended`` once the work has ended."""
        # A callback may start more work and wait for its future, as PowerSGD's do.
        if work.ends_within(None if threading.current_thread() is self._thread else 0):
            ended.set_result(None)
            return
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="convoke-futures", daemon=True)
                self._thread.start()
                _running.add(self)
            self._inbox.put((work, ended))

    def stop(self) -> None:
        """Lets the thread complete the futures that it has, and end."""
        with self._lock:
            thread, self._thread = self._thread, None
        if thread is not None:
            self._inbox.put(None)
            if thread is not threading.current_thread():
                thread.join()
            _running.discard(self)

    def _run(self) -> None:
        waiting: list[tuple[Work, Future[None]]] = []
        stopping = False
        while waiting or not stopping:
            if waiting and self._inbox.empty():
                waiting = _complete_some(waiting)
            elif (entry := self._inbox.get()) is None:
                stopping = True
            else:
                waiting.append(entry)
                del entry  # Or its tensors would live for as long as the thread sleeps.


def _complete_some(waiting: list[tuple[Work, Future[None]]]) -> list[tuple[Work, Future[None]]]:
    """Returns what is left. A receive that waits for long holds up nothing behind it."""
    left = []
    for index, (work, ended) in enumerate(waiting):
        if work.ends_within(_TURN if index == 0 else 0):
            ended.set_result(None)
        else:
            left.append((work, ended))
    return left


_running: set[Completer] = set()
os.register_at_fork(after_in_child=_running.clear)


@atexit.register
def _stop_completers() -> None:
    """A thread that is inside PyTorch when the interpreter ends takes the process down."""
    abandon_flights()
    for completer in list(_running):
        completer.stop()
