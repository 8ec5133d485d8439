"""A process group's life: how its ranks meet, how its calls start, and how it ends."""

from __future__ import annotations

import os
import sys
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.constants import default_pg_timeout

from .._library import Error
from .._rank import Rank, unique_id
from ._tensors import TensorBatch
from ._work import ENDED, Completer, Work

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store, _DistributedBackendOptions

NAME = "convoke"

_ID_KEY = "convoke/id"


class Options(Protocol):
    """What the options of all collectives have."""

    asyncOp: bool
    timeout: timedelta


class Group(dist.ProcessGroup):
    """A process group without its collectives. Methods in camel case are called from C++."""

    supports_splitting = False

    def __init__(self, options: _DistributedBackendOptions, _backend_options: object) -> None:
        # PyTorch's stubs lack this constructor, the only one that a subclass can use.
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-arg, arg-type]
        self._name = ""
        self._store = options.store
        self._members = list(options.global_ranks_in_group)
        self._completer = Completer()
        self._coalesced: list[Work] | None = None
        try:
            self._rank = _meet(options.store, options.group_rank, options.group_size, options.timeout)
        except Error as error:
            raise self._explain(error) from None

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def get_group_store(self) -> Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Any:
        """PyTorch asks this of every type of device above. A group written in Python is its own backend."""
        return self if device.type == "cpu" else super()._get_backend(device)

    def shutdown(self) -> None:
        # In a `finally`, the peers may never make the calls that an exception has left open here.
        if isinstance(sys.exc_info()[1], Exception | KeyboardInterrupt) and self._rank.is_busy():
            self._rank.abort()
        self._rank.close()
        self._completer.stop()

    def abort(self) -> None:
        self._rank.abort()
        self._completer.stop()

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return Work([flight for work in works for flight in work.flights], [], self._completer, self._explain)

    def _batch(self) -> TensorBatch:
        return TensorBatch(self._rank.index, self._rank.ranks)

    def _submit(self, batch: TensorBatch, results: list[Tensor], options: Options | None) -> Work:
        """Starts the calls. If the caller will only wait for them, they run here, on its thread."""
        # A call's own time-out is negative when unset.
        timed = options is not None and options.timeout.days >= 0
        flights = ENDED
        try:
            if options is None or options.asyncOp or timed or self._coalesced is not None:
                flights = [self._rank.start(batch)]
            else:
                self._rank.run(batch)
        except Error as error:
            raise self._explain(error) from None
        work = Work(flights, results, self._completer, self._explain)
        if options is not None and timed:
            work.timeout = options.timeout
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _explain(self, error: Error) -> Exception:
        """The error as PyTorch's own kind, with what is needed to read its ranks."""
        if self._members == list(range(len(self._members))):
            return dist.DistBackendError(f"convoke: {error}")
        return dist.DistBackendError(f"convoke, counting ranks within the group {self._members}: {error}")


def _meet(store: Store, index: int, ranks: int, timeout: timedelta) -> Rank:
    if index == 0:
        store.set(_ID_KEY, unique_id().hex())
    try:
        rank = Rank(bytes.fromhex(store.get(_ID_KEY).decode()), index, ranks, _deadline(timeout))
    except dist.DistStoreError as error:
        raise Error(f"rank 0 has not come to make the group: {error}") from None
    finally:
        if index == 0:
            store.delete_key(_ID_KEY)
    # A later group can have the same name and store: nobody goes on until the id is gone.
    barrier = TensorBatch(index, ranks)
    barrier.barrier()
    rank.run(barrier)
    return rank


def _deadline(timeout: timedelta) -> float | None:
    """PyTorch's default gives way to the library's variable."""
    return None if timeout == default_pg_timeout and os.getenv("CONVOKE_TIMEOUT") else timeout.total_seconds()
