"""What a call returns to PyTorch."""

from __future__ import annotations

import sys
import threading
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import WorkResult  # type: ignore[attr-defined]
from torch.futures import Future

from .._library import Error
from ._call import Call, Collective, Transfer
from ._futures import typed
from ._tracing import Untraced, untraced

if TYPE_CHECKING:
    from ._group import Group

# The seconds that a wait gives the group's thread, which a callback may hold up, to end a profiler's event.
_PROFILER_PATIENCE = 1


class Work(Untraced, dist.Work):
    """A call, and the tensors that it gives. The call goes on if this is dropped."""

    def __init__(self, group: Group, call: Call, tensors: list[Tensor], timeout: float | None = None) -> None:
        """``timeout`` is the call's own. When it passes, a wait raises and the call goes on."""
        dist.Work.__init__(self)
        self._group, self._call, self._tensors, self._timeout = group, call, tensors, timeout
        self._future: Future[list[Tensor]] | None = None
        self._profiled: threading.Event | None = None

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        group, call = self._group, self._call
        try:
            if call.done:
                pass
            elif not (seconds := timeout.total_seconds() if timeout else self._timeout):
                group.progress.finish(call)
            elif not group.progress.ends_within(call, seconds):
                raise Error(
                    f"{call.name} timed out after {seconds:g} s: a peer has not made its call, or is slow"
                )
        except Error as error:
            raise group.explain(error) from None
        if isinstance(call, Collective):
            group.futures.settle(call)
        if self._profiled is not None and not group.progress.attendant.is_current():
            self._profiled.wait(_PROFILER_PATIENCE)
        self._results()
        return True

    @untraced
    def is_completed(self) -> bool:
        if not self._call.done:
            self._group.progress.advance()
        return self._call.done

    def is_success(self) -> bool:
        return self._call.error is None

    def exception(self) -> Exception | None:
        return None if self._call.error is None else self._group.explain(self._call.error)

    @untraced
    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        if not isinstance(self._call, Transfer) or self._call.sends or self._call.peer is None:
            raise RuntimeError("only a receive that has ended has a source rank")
        return self._call.peer

    _source_rank = source_rank

    @untraced
    def get_future(self) -> Future[list[Tensor]]:
        for_python = _is_called_from_python("get_future")
        if self._future is None:
            self._future = self._group.futures.make(self._call, self._results, for_python=for_python)
        # DDP's built-in hook for float16 is the one caller that needs this.
        if not for_python and self._tensors and self._tensors[0].dtype is torch.float16:
            return typed(self._future, self._tensors)
        return self._future

    @untraced
    def get_future_result(self) -> Future[int]:
        """How the call ended. The flight recorder asks this of every call, which must not count as a wait."""
        call = self._call
        if call.done:
            return _completed(_outcome(call))
        if _is_called_from_python("get_future_result"):
            return self._group.futures.make(call, lambda: _outcome(call), for_python=True)
        future: Future[int] = Future()
        call.observe(lambda: future.set_result(_outcome(call)))
        return future

    def profile(self, event: Any) -> None:
        """Ends the profiler's event when the call ends.

        On the group's thread, which marks it as asynchronous.
        """
        ended: Future[None] = Future()
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, ended)
        profiled = self._profiled = threading.Event()

        def end() -> None:
            ended.set_result(None)
            profiled.set()

        self._group.progress.watch(self._call, end, waits=False, may_block=False)

    def _results(self) -> list[Tensor]:
        """The tensors of a call that has ended, or its error."""
        group, call = self._group, self._call
        if call.error is not None:
            raise group.explain(call.error)
        if isinstance(call, Collective) and group.progress.queue.has_overtaken(call):
            raise group.explain(group.progress.rank.ending())
        return self._tensors


def _outcome(call: Call) -> int:
    return int((WorkResult.SUCCESS if call.error is None else WorkResult.COMM_ERROR).value)


@cache
def _completed(outcome: int) -> Future[int]:
    future: Future[int] = Future()
    future.set_result(outcome)
    return future


def _is_called_from_python(method: str) -> bool:
    """PyTorch's C++ has no frames.

    If it is the method's caller, the nearest frame is one that does not name it.
    """
    # Between here and the caller are the method and `untraced`.
    caller = sys._getframe(2).f_back
    return caller is not None and method in caller.f_code.co_names
