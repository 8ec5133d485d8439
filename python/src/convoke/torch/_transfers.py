"""Sends and receives, and the barriers, which have to know of them."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import BarrierOptions

from .._batch import check_rank
from ._call import Stages, Transfer
from ._group import Group
from ._short_forms import short_form
from ._tensors import Reduction, admit, only
from ._tracing import untraced

if TYPE_CHECKING:
    from ._work import Work

# PyTorch's tags have 32 bits.
_BARRIER_TAG = 1 << 32
_MAX = Reduction("max")


class Transfers(Group):
    """A group with sends, receives and barriers."""

    @untraced
    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        peer = check_rank("peer", dstRank, self._ranks)
        return self._transfer(Transfer(admit(only(tensors)), peer, tag, sends=True), tensors)

    @untraced
    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        peer = check_rank("peer", srcRank, self._ranks)
        return self._transfer(Transfer(admit(only(tensors)), peer, tag, sends=False), tensors)

    @untraced
    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        peer = None if self._ranks > 1 else 0
        return self._transfer(Transfer(admit(only(tensors)), peer, tag, sends=False), tensors)

    @short_form(BarrierOptions)
    def barrier(self, opts: BarrierOptions) -> Work:
        """Ends all earlier collectives, and every message whose send and receive were both made before it."""
        return self._submit("barrier", self._batch(), [], opts, self._barrier())

    def _barrier(self) -> Stages:
        matcher, batch = self.progress.matcher, self._batch()
        matcher.advance()
        receiving = _number(any(not call.sends for call in matcher.open_calls()))
        batch.barrier()
        batch.all_reduce(*batch.in_place(receiving, _MAX))
        yield batch
        if receiving:
            # The receivers learn what is on its way, and the senders then that it has arrived.
            batch, sent = self._batch(), torch.tensor(matcher.sent, device="cpu")
            batch.all_to_all(batch.source(sent), batch.target(due := torch.empty_like(sent)))
            yield batch
            while not matcher.has_received(due.tolist()):
                yield None
            batch = self._batch()
            batch.barrier()
            yield batch
        matcher.advance()

    @untraced
    def monitored_barrier(
        self, timeout: BarrierOptions | timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier whose error names the ranks that are missing. Programs look for Gloo's phrases in it."""
        if isinstance(timeout, BarrierOptions):
            timeout = timeout.timeout
        seconds = self.progress.timeout if timeout is None or timeout.days < 0 else timeout.total_seconds()
        earlier = self.progress.queue.open_calls()
        if self._index == 0:
            self._call_roll(seconds, wait_all_ranks)
        else:
            self._answer_roll(max(seconds, self.progress.timeout))
        for call in earlier:
            self.progress.finish(call)

    def _call_roll(self, seconds: float, names_all: bool) -> None:
        deadline, peers = time.monotonic() + seconds, range(1, self._ranks)
        answers = {peer: self._signal(_number(0), peer, sends=False) for peer in peers}
        for call in answers.values():
            self.progress.ends_within(call, deadline - time.monotonic())
        # If the group has failed, that has ended the receive of each rank that had not come.
        missing = [peer for peer, call in answers.items() if not call.done or call.error is not None]
        cause = next((f": {call.error}" for call in answers.values() if call.error is not None), "")
        verdicts = [self._signal(_number(missing[0] if missing else 0), peer, sends=True) for peer in peers]
        if missing and not seconds:
            raise dist.DistBackendError("Rank 0 timed out in monitoredBarrier, which was given no time")
        if missing:
            who = f"Ranks {', '.join(map(str, missing))}" if names_all else f"Rank {missing[0]}"
            raise dist.DistBackendError(
                f"{who} failed to pass monitoredBarrier in {seconds * 1000:.0f} ms{cause}"
            )
        for call in verdicts:
            self.progress.finish(call)

    def _answer_roll(self, seconds: float) -> None:
        self._signal(_number(0), 0, sends=True)
        verdict = self._signal(missing := _number(0), 0, sends=False)
        verdict.timeout = seconds
        self.progress.finish(verdict)
        if verdict.error is not None or missing:
            raise dist.DistBackendError(
                f"Rank {self._index} successfully reached monitoredBarrier, but received errors while "
                "waiting for send/recv from rank 0: "
                f"{verdict.error or f'rank {int(missing)} did not come in time'}"
            )

    def _signal(self, number: Tensor, peer: int, *, sends: bool) -> Transfer:
        self.progress.add_transfer(call := Transfer(number, peer, _BARRIER_TAG, sends=sends))
        return call


def _number(value: int) -> Tensor:
    return torch.tensor(value, dtype=torch.int32, device="cpu")
