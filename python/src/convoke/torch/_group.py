"""A group's life: how its calls start, and how it ends. Methods in camel case are called from C++."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .._library import Error
from ._call import Call, Collective, Stages, Transfer
from ._futures import Futures
from ._meeting import meet
from ._progress import Progress
from ._tensors import TensorBatch
from ._tracing import Untraced, untraced
from ._work import Work

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

NAME = "convoke"


class Options(Protocol):
    """What the options of all collectives have."""

    asyncOp: bool
    timeout: timedelta


class Group(Untraced):
    """A group without its calls, and without the class of PyTorch's that it is mixed with."""

    def __init__(
        self, name: str, store: Store, index: int, ranks: int, timeout: timedelta, members: Sequence[int]
    ) -> None:
        """``name`` is the backend's.

        ``members`` are the ranks' numbers in the whole job, if they are known.
        """
        self._name, self._index, self._ranks, self._members = name, index, ranks, members
        try:
            self.progress = Progress(*meet(store, index, ranks, timeout))
        except Error as error:
            raise self.explain(error) from None
        self.futures = Futures(self.progress)
        self._coalesced: list[Call] | None = None

    @untraced
    def getBackendName(self) -> str:
        return self._name

    def set_timeout(self, timeout: timedelta) -> None:
        if timeout <= timedelta(0):
            raise ValueError(f"the timeout is {timeout}; it must be above 0")
        self.progress.timeout = timeout.total_seconds()

    _set_default_timeout = set_timeout

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def _get_sequence_number_for_group(self) -> int:
        return self.progress.queue.count

    @untraced
    def shutdown(self) -> None:
        # In a `finally`, the peers may never make the calls that an exception has left open here.
        if isinstance(sys.exc_info()[1], Exception | KeyboardInterrupt) and self.progress.unfinished():
            self.progress.abort()
        else:
            self.progress.close()

    @untraced
    def abort(self) -> None:
        self.progress.abort()

    @untraced
    def start_coalescing(self) -> None:
        self._coalesced = []

    @untraced
    def end_coalescing(self) -> Work:
        calls, self._coalesced = self._coalesced or [], None
        whole = Collective("coalesced", self._batch(), _ending_of(calls))
        whole.after = calls
        self.futures.place(whole, waits=False)
        self.progress.add_collective(whole, waits=False)
        return Work(self, whole, [])

    def explain(self, error: Exception) -> Exception:
        """The library's error as PyTorch's own kind, with what is needed to read its ranks."""
        if not isinstance(error, Error):
            return error
        if list(self._members) == list(range(len(self._members))):
            return dist.DistBackendError(f"convoke: {error}")
        return dist.DistBackendError(f"convoke, counting ranks within the group {self._members}: {error}")

    def _batch(self) -> TensorBatch:
        return TensorBatch(self._index, self._ranks)

    def _submit(
        self,
        name: str,
        batch: TensorBatch,
        results: list[Tensor],
        options: Options,
        stages: Stages | None = None,
    ) -> Work:
        """Starts a collective. If the caller will only wait for it, it runs here, on the caller's thread."""
        call, waits = Collective(name, batch, stages), not options.asyncOp and self._coalesced is None
        # A call's own timeout is negative when unset.
        timeout = seconds if (seconds := options.timeout.total_seconds()) > 0 else None
        call.timeout = timeout or self.progress.timeout
        work = Work(self, call, results, timeout)
        event = self._begin_event(call)
        try:
            self.futures.place(call, waits=waits)
            self.progress.add_collective(call, waits=waits)
            self._started(call, work, event)
            if waits:
                work.wait()
        except Error as error:
            raise self.explain(error) from None
        except BaseException as error:
            if waits and not isinstance(error, Exception):
                # Ctrl-C. The call cannot be taken back, and its caller no longer expects it to write.
                self.progress.abort()
            raise
        return work

    def _transfer(self, call: Transfer, tensors: list[Tensor]) -> Work:
        work, event = Work(self, call, tensors), self._begin_event(call)
        self.progress.add_transfer(call)
        self._started(call, work, event)
        return work

    def _begin_event(self, call: Call) -> object:
        if not torch._C._autograd._profiler_enabled():
            return None
        begin = torch._C._autograd._record_function_with_args_enter
        return begin(f"{self._name}:{call.name}", *(call.reads or call.writes))

    def _started(self, call: Call, work: Work, event: object) -> None:
        if event is not None:
            work.profile(event)
        # A failure is for whoever waits, but a refused argument is the caller's own mistake.
        if call.error is not None and not isinstance(call.error, Error):
            raise call.error
        if self._coalesced is not None:
            self._coalesced.append(call)


def refuse_reconfigure(is_asked_for: bool) -> None:
    if is_asked_for:
        raise ValueError(
            "the convoke backend does not offer enable_reconfigure: destroy the group and make another"
        )


def _ending_of(calls: list[Call]) -> Stages:
    for call in calls:
        if call.error is not None:
            raise call.error
    yield from ()
