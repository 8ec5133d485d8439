"""Matches sends with receives by source and tag, as MPI does.

The library's messages between two ranks arrive in order, into a buffer of their exact size. So each tensor
follows an envelope with its tag and size. An envelope is read only while a receive is open that it might be
for. If it is for none, its tensor goes into a buffer, to get at the messages behind it.
"""

from __future__ import annotations

import threading
from collections import Counter, defaultdict, deque
from ctypes import Array, addressof, c_int64, memmove, sizeof
from typing import NamedTuple

import torch
from torch import Tensor

from .._batch import Batch
from .._flight import Flight
from .._library import Error
from .._rank import Rank
from ._call import LOCK_PATIENCE, Stages, Transfer
from ._tensors import TensorBatch, raw

# The tag, and the size in bytes.
_Envelope = c_int64 * 2

# How long a new transfer is worked on, in seconds. A small one then ends without waking the library's thread.
_TRY = 5e-5


class _Message(NamedTuple):
    source: int
    tag: int
    size: int
    buffer: Tensor | None = None
    """Where its bytes go, if it came before its receive."""
    flight: Flight | None = None


class Matcher:
    """A group's open sends and receives."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._lock = threading.RLock()
        self._open: dict[Transfer, None] = {}
        self._held: list[Transfer] = []
        """Those that wait for a collective, or for another that does and has their tag."""
        self._unmatched: list[Transfer] = []
        self._wanted: Counter[int | None] = Counter()
        """The unmatched receives, by source."""
        self._early: list[_Message] = []
        self._moving: dict[tuple[int, bool], deque[Transfer]] = defaultdict(deque)
        """By peer and direction, in the order in which they will end."""
        self._listeners: dict[int, tuple[Flight, Array[c_int64]]] = {}
        """The receive of each peer's next envelope. One that no call needs any more cannot be taken back."""
        self._peers = deque(peer for peer in range(rank.ranks) if peer != rank.index)
        self.sent = [0] * rank.ranks
        self._read = [0] * rank.ranks
        self.draining: set[int] = set()
        """The ranks whose messages a barrier is waiting for."""

    def __bool__(self) -> bool:
        return bool(self._open)

    def open_calls(self) -> list[Transfer]:
        return list(self._open)

    def add(self, call: Transfer) -> None:
        with self._lock:
            self._open[call] = None
            self._held.append(call)
            self._advance()

    def advance(self) -> None:
        if self._open and self._lock.acquire(timeout=LOCK_PATIENCE):
            try:
                self._advance()
            finally:
                self._lock.release()

    def next_flight(self, call: Transfer) -> Flight | None:
        """What must end before the call can, if that is known."""
        with self._lock:
            if call.flight is not None or call.peer is None or call.sends or call in self._held:
                return call.flight
            listener = self._listeners.get(call.peer)
            return listener[0] if listener and not call.done else None

    def is_unmatched(self, call: Transfer) -> bool:
        return call in self._unmatched

    def has_received(self, counts: list[int]) -> bool:
        """Whether, of so many messages from each rank, all that have a receive are in place."""
        self.advance()
        if not self._lock.acquire(timeout=LOCK_PATIENCE):
            return False
        try:
            unread = {peer for peer in self._peers if self._read[peer] < counts[peer] and self._wants(peer)}
            self.draining = unread | {peer for peer, sends in self._moving if not sends}
            return not self.draining
        finally:
            self._lock.release()

    def drop_receives(self, error: Exception) -> None:
        """Ends the unmatched receives."""
        with self._lock:
            for call in self._unmatched.copy():
                self.drop_receive(call, error)

    def drop_receive(self, call: Transfer, error: Exception) -> None:
        """Ends the receive, unless a message has come for it."""
        with self._lock:
            if self.is_unmatched(call):
                self._unlist(call)
                call.end(error)
                del self._open[call]

    def _advance(self) -> None:
        held, self._held = self._held, []
        for call in held:
            if not call.is_free() or any(
                other.tag == call.tag and other.sends == call.sends for other in self._held
            ):
                self._held.append(call)
            elif call.sends:
                self._send(call)
            else:
                self._receive(call)
        if self._wanted[None]:
            # No rank may keep the others from a receive that takes any.
            self._peers.rotate()
        for peer in self._peers if self._wanted[None] else list(self._wanted):
            if peer is not None and peer != self._rank.index:
                self._read_envelopes(peer)
        for route, calls in list(self._moving.items()):
            while calls and calls[0].step(self._rank):
                del self._open[calls.popleft()]
            if not calls:
                del self._moving[route]

    def _send(self, call: Transfer) -> None:
        assert call.peer is not None
        [tensor] = call.reads
        call.stages = self._sending(tensor, call.peer, call.tag)
        self._start(call, call.peer)

    def _sending(self, tensor: Tensor, peer: int, tag: int) -> Stages:
        batch, size = self._batch(), tensor.nbytes
        address = batch.source(tensor).address
        if peer == self._rank.index:
            for prepare in batch.preparers:
                prepare()
            memmove((buffer := _bytes(size)).data_ptr(), address, size)
            self._arrive(_Message(peer, tag, size, buffer))
            return
        batch.held.append(envelope := _Envelope(tag, size))
        batch.send(raw(addressof(envelope), sizeof(envelope)), peer)
        if size:
            batch.send(raw(address, size), peer)
        self.sent[peer] += 1
        yield batch

    def _receive(self, call: Transfer) -> None:
        for index, message in enumerate(self._early):
            if _fit(call, message):
                self._deliver(self._early.pop(index), call)
                return
        self._unmatched.append(call)
        self._wanted[call.peer] += 1

    def _wants(self, peer: int) -> bool:
        return bool(self._wanted[peer] or self._wanted[None])

    def _read_envelopes(self, peer: int) -> None:
        while self._wants(peer):
            if peer not in self._listeners:
                batch = Batch(self._rank.index, self._rank.ranks)
                batch.held.append(envelope := _Envelope())
                batch.receive(raw(addressof(envelope), sizeof(envelope)), peer)
                self._listeners[peer] = self._rank.start(batch, _TRY), envelope
            flight, envelope = self._listeners[peer]
            if not flight.ends_within(0):
                return
            del self._listeners[peer]
            if flight.error is None:
                self._read[peer] += 1
                self._arrive(_Message(peer, envelope[0], envelope[1]))
            else:
                self.drop_receives(flight.error)

    def _arrive(self, message: _Message) -> None:
        call = next((call for call in self._unmatched if _fit(call, message)), None)
        if call is None:
            self._early.append(self._buffered(message))
        else:
            self._unlist(call)
            self._deliver(message, call)

    def _unlist(self, call: Transfer) -> None:
        self._unmatched.remove(call)
        self._wanted[call.peer] -= 1
        if not self._wanted[call.peer]:
            del self._wanted[call.peer]

    def _buffered(self, message: _Message) -> _Message:
        if message.buffer is not None:
            return message
        batch, buffer = self._batch(), _bytes(message.size)
        batch.receive(batch.target(buffer), message.source)
        return message._replace(buffer=buffer, flight=self._rank.start(batch, _TRY) if message.size else None)

    def _deliver(self, message: _Message, call: Transfer) -> None:
        [tensor] = call.writes
        call.peer, call.stages = message.source, self._filling(tensor, message)
        self._start(call, message.source)

    def _filling(self, tensor: Tensor, message: _Message) -> Stages:
        if message.size > tensor.nbytes or not message.size:
            message = self._buffered(message)
        if message.flight is not None:
            yield message.flight
        if message.size > tensor.nbytes:
            raise Error(
                f"rank {message.source} sent {message.size} bytes with tag {message.tag}, "
                f"but the tensor that receives them has room for {tensor.nbytes}"
            )
        batch = self._batch()
        address = batch.target(tensor, preloaded=message.size < tensor.nbytes).address
        if message.buffer is None:
            batch.receive(raw(address, message.size), message.source)
            yield batch
            return
        for prepare in batch.preparers:
            prepare()
        memmove(address, message.buffer.data_ptr(), message.size)
        for finish in batch.finishers:
            finish()

    def _start(self, call: Transfer, peer: int) -> None:
        if call.step(self._rank, _TRY):
            del self._open[call]
        else:
            self._moving[peer, call.sends].append(call)

    def _batch(self) -> TensorBatch:
        return TensorBatch(self._rank.index, self._rank.ranks)


def _fit(call: Transfer, message: _Message) -> bool:
    return call.tag == message.tag and call.peer in (message.source, None)


def _bytes(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
