"""Sends and receives.

Those between two ranks match in order. The tag travels behind each tensor, so a program that needs
tags to reorder its messages gets an error instead of the wrong tensor.
"""

from collections import deque
from functools import cached_property

import torch
from torch import Tensor
from torch.futures import Future

from .._library import Error
from ._group import Group
from ._tensors import TensorBatch
from ._work import Work


class Transfers(Group):
    """A process group with sends and receives."""

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        [tensor], batch = tensors, self._batch()
        batch.send(batch.source(tensor), peer)
        batch.send(batch.source(_label(tag)), peer)
        return self._transfer(batch, tensors, peer)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        [tensor], batch, label = tensors, self._batch(), _label(0)
        batch.receive(batch.target(tensor), peer)
        batch.receive(batch.target(label), peer)
        batch.finishers.append(lambda: _check_tag(int(label), tag, peer))
        return self._transfer(batch, tensors, peer)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        raise ValueError("the convoke backend cannot receive from whichever rank sends: give src")

    def _transfer(self, batch: TensorBatch, tensors: list[Tensor], peer: int) -> Work:
        if peer != self._rank.index:
            return self._submit(batch, tensors, None)
        # The library wants both halves of a message to oneself at once, and PyTorch gives one at a time.
        if not self._halves or self._halves[0][0].only_receives == batch.only_receives:
            work: Work = _Half([], tensors, self._completer, self._explain)
            self._halves.append((batch, work))
            return work
        first, first_work = self._halves.popleft()
        batch.extend(first)
        work = self._submit(batch, tensors, None)
        first_work.flights = work.flights
        return work

    @cached_property
    def _halves(self) -> deque[tuple[TensorBatch, Work]]:
        """This rank's sends to itself that lack their receives, or else the reverse."""
        return deque()


class _Half(Work):
    """A send to oneself, or a receive. It has a flight once the other half has come."""

    def ends_within(self, seconds: float | None) -> bool:
        if not self.flights and seconds is None:
            raise self._explain(Error("a rank must start both halves of a message to itself before it waits"))
        return bool(self.flights) and super().ends_within(seconds)

    def get_future(self) -> Future[list[Tensor]]:
        if not self.flights:
            self.wait()
        return super().get_future()


def _label(tag: int) -> Tensor:
    return torch.tensor(tag, dtype=torch.int64, device="cpu")


def _check_tag(sent: int, wanted: int, peer: int) -> None:
    if sent != wanted:
        raise Error(
            f"rank {peer} sent tag {sent} where tag {wanted} was expected: messages between two ranks "
            "must be received in the order in which they were sent"
        )
