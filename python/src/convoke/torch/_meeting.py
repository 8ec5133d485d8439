"""How the ranks of a new group learn, through PyTorch's store, where they meet.

A store outlives a job that torchrun restarts, and holds whatever a killed attempt has left there. So no rank
reads a key that could be old. Each draws a ticket from a counter, and rank 0 writes the id under each
ticket's number.
"""

from __future__ import annotations

import os
from datetime import timedelta
from typing import TYPE_CHECKING

from torch.distributed.constants import default_pg_timeout

from .._batch import Batch
from .._library import CALLER_WAITS, Error
from .._rank import CENTURY, Rank, unique_id

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_TICKETS = "convoke/tickets"
_ID = "convoke/id/{}"
_VARIABLE = "CONVOKE_TIMEOUT"


def meet(store: Store, index: int, ranks: int, timeout: timedelta) -> tuple[Rank, float]:
    """The rank, and its timeout in seconds. PyTorch's default timeout gives way to the library's variable."""
    from_variable = _read_variable() if timeout == default_pg_timeout else None
    seconds = from_variable or timeout.total_seconds()
    deadline = None if from_variable else seconds
    if index == 0:
        host = _Host(store, ranks)
        rank = Rank(host.id, index, ranks, deadline, policy=CALLER_WAITS, meanwhile=host.answer)
    else:
        rank = Rank(_ask(store, seconds), index, ranks, deadline, policy=CALLER_WAITS)
    # A later group can have the same name and store: nobody goes on until rank 0 has stopped answering.
    barrier = Batch(index, ranks)
    barrier.barrier()
    if not (flight := rank.start(barrier, 0)).ends_within(max(seconds, 1)):
        rank.expire(seconds)
        flight.ends_within(None)
    if flight.error is not None:
        raise flight.error
    return rank, seconds


class _Host:
    """Rank 0's side."""

    def __init__(self, store: Store, ranks: int) -> None:
        self.id, self._store = unique_id(), store
        # The other ranks may all have come first.
        self._answered = max(0, store.add(_TICKETS, 0) - (ranks - 1))

    def answer(self) -> None:
        drawn = int(self._store.get(_TICKETS))
        for ticket in range(self._answered + 1, drawn + 1):
            self._store.set(_ID.format(ticket), self.id.hex())
        self._answered = drawn


def _ask(store: Store, seconds: float) -> bytes:
    key = _ID.format(store.add(_TICKETS, 1))
    try:
        store.wait([key], timedelta(seconds=seconds))
    except RuntimeError as error:
        raise Error(f"rank 0 has not come to make the group: {error}") from None
    return bytes.fromhex(store.get(key).decode())


def _read_variable() -> float | None:
    if not (text := os.getenv(_VARIABLE, "").strip()):
        return None
    try:
        if (seconds := float(text.lower().removesuffix("s"))) > 0:
            return min(seconds, CENTURY)
    except ValueError:
        pass
    raise ValueError(f"{_VARIABLE} is {text!r}; it must be a number of seconds above 0")
