"""One host rank, as a handle of the library's: joining, running batches, leaving."""

from __future__ import annotations

import atexit
import operator
import time
import weakref
from ctypes import c_int, c_void_p, sizeof
from math import ceil

from ._batch import Batch, check_rank
from ._flight import SLICE, Flight, in_flight, land_ended
from ._library import IN_PROGRESS, NON_BLOCKING, Error, Id, check, failure, library

# Seconds between two looks at a start-up.
_LOOK = 0.002
_CENTURY = 3.2e9


def unique_id() -> bytes:
    """Where the ranks of a new communicator meet.

    One process makes it, passes it to the others by any means, and lives until they have joined.
    """
    meeting = Id()
    check(library.ncclGetUniqueId(meeting))
    return bytes(meeting)


class Rank:
    """A rank that has joined. The library checks every handle, so any thread may end it at any time."""

    def __init__(self, id: bytes, index: int, ranks: int, timeout: float | None) -> None:
        if len(id) != sizeof(Id):
            raise ValueError(
                f"an id has {sizeof(Id)} bytes, as unique_id() gives it, and this one has {len(id)}"
            )
        if not 0 < operator.index(ranks) < 2**31:
            raise ValueError(f"a communicator cannot have {ranks} ranks")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"the timeout is {timeout}; it must be a number of seconds above 0")
        self.index, self.ranks = check_rank("rank", index, ranks), operator.index(ranks)
        self.handle = c_void_p()
        self._timed = timeout is not None
        self._ended: str | None = None
        self._destroy = weakref.finalize(self, library.ncclCommDestroy, self.handle)
        # At exit the library itself says goodbye to the peers.
        self._destroy.atexit = False  # type: ignore[misc]
        try:
            self._join(Id.from_buffer_copy(id), ceil(1000 * min(timeout or 0, _CENTURY)))
        except BaseException:
            self.abort()
            raise

    @classmethod
    def from_launcher(cls, timeout: float | None) -> Rank:
        index, ranks, meeting = c_int(), c_int(), Id()
        check(library.convokeGetLaunch(index, ranks, c_int(), meeting))
        return cls(bytes(meeting), index.value, ranks.value, timeout)

    def run(self, batch: Batch) -> None:
        """Makes the calls on this thread. If that is interrupted, aborts: they cannot be taken back."""
        flight = Flight(self, batch)
        try:
            flight.launch(SLICE)
            flight.ends_within(None)
        except BaseException:
            self.abort()
            raise
        land_ended(thorough=True)
        if flight.error is not None:
            raise flight.error

    def start(self, batch: Batch) -> Flight:
        """Starts the calls, which go on in the background."""
        land_ended(thorough=False)
        flight = Flight(self, batch)
        flight.launch(0)
        # A failure is for whoever waits, but a refused argument is the caller's own mistake.
        if isinstance(flight.error, ValueError):
            raise flight.error
        return flight

    def failure(self, code: int) -> Exception:
        """What a result code from one of this rank's calls stands for."""
        if self._ended:
            return Error(f"rank {self.index} was {self._ended}")
        error = failure(code, self.handle)
        if self._timed and isinstance(error, Error):
            return Error(str(error).replace("(CONVOKE_TIMEOUT)", "(timeout=)"))
        return error

    def is_busy(self) -> bool:
        """Whether any call is still open."""
        return not all(flight.ends_within(0) for flight in self._flights())

    def close(self) -> None:
        """Waits for the calls so far, except receives, which nobody may ever match."""
        for flight in self._flights():
            if not flight.only_receives:
                flight.ends_within(None)
        if self.is_busy():
            self.abort()
        else:
            self._ended = self._ended or "closed"
            self._destroy()

    def abort(self) -> None:
        """Leaves at once, and waits for the library to let go of the buffers."""
        self.stop()
        for flight in self._flights():
            flight.ends_within(None)

    def stop(self) -> None:
        """The part of an abort that waits for nothing."""
        self._ended = self._ended or "aborted"
        if self._destroy.detach():
            library.ncclCommAbort(self.handle)

    def _flights(self) -> list[Flight]:
        return [flight for flight in in_flight() if flight.rank is self]

    def _join(self, meeting: Id, milliseconds: int) -> None:
        """Polls, so that signal handlers get to run."""
        terms = (self.ranks, meeting, self.index, b"host", milliseconds, NON_BLOCKING)
        state = c_int(library.convokeCommInitRank(self.handle, *terms))
        while state.value == IN_PROGRESS:
            time.sleep(_LOOK)
            check(library.ncclCommGetAsyncError(self.handle, state))
        if state.value:
            raise self.failure(state.value)


@atexit.register
def abandon_flights() -> None:
    """Ends all calls, before the interpreter frees their buffers."""
    for flight in in_flight():
        if not flight.ends_within(0):
            flight.rank.abort()
