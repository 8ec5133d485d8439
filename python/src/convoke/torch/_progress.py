"""Who moves a group's calls on: whichever thread waits for one, and a thread of the group's while any is
open.

The library moves the data without Python. That thread makes the copies, matches messages and completes
futures.
"""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakSet

from .._flight import SLICE, Flight
from .._library import Error
from .._rank import Rank
from ._attendant import Attendant
from ._call import Call, Collective, Transfer
from ._matching import Matcher
from ._queue import Queue

# A wait spins for this many seconds. Then it sleeps for a fraction of its age at a time, within bounds.
_SPIN = 0.002
_FRACTION, _SHORTEST_SLEEP, _LONGEST_SLEEP = 16, 0.0005, 0.01

_STRANDED = "a rank must start both halves of a message to itself before it waits"


class Wait:
    """Somebody's wait for a call. Once it has grown long, the library hears of it."""

    def __init__(self, progress: Progress, call: Call, timeout: float) -> None:
        self._progress, self._call, self._timeout = progress, call, timeout
        self._start = time.monotonic()
        self._peers: set[int | None] = set()
        self._expired = False

    def mind(self) -> float:
        """Fails the group if the timeout has passed. Returns the wait's age."""
        age, rank = time.monotonic() - self._start, self._progress.rank
        if age >= min(SLICE, self._timeout) and not self._expired:
            peers = self._progress.peers_of(self._call)
            self._expired = age >= self._timeout
            # The report should name every rank that could have sent.
            self._await(set(range(rank.ranks)) if self._expired and None in peers else peers)
            if self._expired:
                rank.expire(self._timeout)
        return age

    def close(self) -> None:
        if self._peers:
            self._await(set())

    def _await(self, peers: set[int | None]) -> None:
        before, self._peers = self._peers, peers
        for peer in peers ^ before:
            self._progress.rank.note_waiter(peer, peer in peers)


class _Watch(NamedTuple):
    call: Call
    wait: Wait | None
    callback: Callable[[], None]
    may_block: bool


class Progress:
    """All open calls of one group."""

    def __init__(self, rank: Rank, timeout: float) -> None:
        self.rank, self.timeout = rank, timeout
        self.queue, self.matcher = Queue(rank), Matcher(rank)
        self._watches: list[_Watch] = []
        self.attendant = Attendant(self._attend, self._is_busy)
        _groups.add(self)

    def add_collective(self, call: Collective, *, waits: bool) -> None:
        """``waits`` says that the caller will do nothing else until the call has ended."""
        if self.matcher:
            call.after = [other for other in self.matcher.open_calls() if call.conflicts_with(other)]
        self.queue.add(call, min(SLICE, call.timeout or SLICE) if waits else 0)
        if not (call.done or waits):
            self.attendant.summon()

    def add_transfer(self, call: Transfer) -> None:
        if self.queue:
            call.after = [other for other in self.queue.open_calls() if call.conflicts_with(other)]
        self.matcher.add(call)
        if not call.done:
            self.attendant.summon()

    def advance(self) -> None:
        self.queue.advance()
        self.matcher.advance()

    def finish(self, call: Call) -> None:
        """Waits until the call has ended. If its timeout passes first, the group fails, and that ends it."""
        self._wait(call, Wait(self, call, call.timeout or self.timeout), float("inf"))

    def ends_within(self, call: Call, seconds: float) -> bool:
        """Waits that long at most, and leaves the call open if it has not ended."""
        self._wait(call, Wait(self, call, float("inf")), seconds)
        return call.done

    def watch(self, call: Call, callback: Callable[[], None], *, waits: bool, may_block: bool) -> None:
        """Has the group's thread run ``callback`` once the call has ended.

        ``waits`` counts that as a wait.
        """
        # A program may well keep a receive's future for as long as it runs.
        is_receive = isinstance(call, Transfer) and not call.sends
        timeout = float("inf") if is_receive else call.timeout or self.timeout
        self._watches.append(_Watch(call, Wait(self, call, timeout) if waits else None, callback, may_block))
        self.attendant.summon(at_once=True)

    def peers_of(self, call: Call) -> set[int | None]:
        """The ranks whose sends or receives the call is waiting for."""
        peers: set[int | None] = {call.peer} if isinstance(call, Transfer) else set()
        if isinstance(call, Collective) or not call.is_free():
            peers |= self.matcher.draining
            for first_held in [other for other in self.queue.open_calls() if not other.is_free()][:1]:
                peers |= {it.peer for it in first_held.after if isinstance(it, Transfer) and not it.done}
        return peers

    def unfinished(self) -> list[Call]:
        """The open calls, but for receives that no message has come for."""
        self.advance()
        transfers = [call for call in self.matcher.open_calls() if not self.matcher.is_unmatched(call)]
        return [*self.queue.open_calls(), *transfers]

    def close(self) -> None:
        """Waits for the calls so far, drops unmatched receives, and leaves."""
        for call in self.unfinished():
            self.finish(call)
        self.rank.close()
        self._wind_up()

    def abort(self) -> None:
        self.rank.abort()
        self._wind_up()

    def prepare_exit(self) -> None:
        """Ends the thread.

        Only a group that has calls open is aborted, so later exit handlers can use the others.
        """
        self.advance()
        if self.queue or self.matcher:
            self.abort()
        else:
            self.attendant.dismiss()

    def _wait(self, call: Call, wait: Wait, seconds: float) -> None:
        try:
            self.advance()
            while not call.done and (age := wait.mind()) < seconds:
                if seconds == float("inf") and isinstance(call, Transfer) and call.peer == self.rank.index:
                    self.matcher.drop_receive(call, Error(_STRANDED))
                if (flight := self._next_flight(call)) is not None:
                    flight.ends_within(min(SLICE, seconds - age))
                elif age < _SPIN:
                    os.sched_yield()
                else:
                    time.sleep(min(age / _FRACTION, _LONGEST_SLEEP))
                self.advance()
        finally:
            wait.close()
            if not call.done:
                self.attendant.summon()

    def _next_flight(self, call: Call) -> Flight | None:
        return self.matcher.next_flight(call) if isinstance(call, Transfer) else self.queue.next_flight()

    def _wind_up(self) -> None:
        """Ends the calls of a rank that has left."""
        while self.unfinished():
            os.sched_yield()
        self.matcher.drop_receives(self.rank.ending())
        self.attendant.dismiss()

    def _is_busy(self) -> bool:
        return bool(self.queue or self.matcher or self._watches)

    def _attend(self, age: float) -> float:
        """One round of the group's thread, ``age`` after it was last given work.

        Returns the time until the next.
        """
        if age < _SPIN and self._watches and (flight := self._next_flight(self._watches[0].call)):
            flight.ends_within(_SPIN)
        self.advance()
        # From the last to the first, so that no call is seen to end before an earlier one.
        states = [(watch, watch.call.done) for watch in self._watches[::-1]]
        for watch, done in reversed(states):
            if done:
                self._watches.remove(watch)
                if watch.wait is not None:
                    watch.wait.close()
                if not watch.may_block:
                    watch.callback()
                elif not self.attendant.run_callback(watch.callback):
                    return 0
            elif watch.wait is not None:
                watch.wait.mind()
        if age < _SPIN and self._watches:
            return 0
        return max(_SHORTEST_SLEEP, min(age / _FRACTION, _LONGEST_SLEEP))


_groups: WeakSet[Progress] = WeakSet()
os.register_at_fork(after_in_child=_groups.clear)


@atexit.register
def _stop_threads() -> None:
    """A thread that is inside PyTorch when the interpreter ends takes the process down."""
    for progress in list(_groups):
        progress.prepare_exit()
