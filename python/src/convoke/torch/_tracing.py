"""Hides the backend's Python from PyTorch's tracers, as a backend in C++ is hidden.

Dynamo would compile its frames, and a dispatch mode would record or fake the copies that it makes.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch.utils._python_dispatch import _disable_current_modes

_frames: Any = torch._C._dynamo.eval_frame

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Untraced:
    """The base of the classes that have :func:`untraced` methods."""

    def _check_modes(self) -> None:
        """Called when a method is entered under dispatch modes, before they are switched off."""


def untraced(method: _Method) -> _Method:
    @wraps(method)
    def hidden(self: Untraced, *given: Any, **named: Any) -> Any:
        if not torch._C._len_torch_dispatch_stack():
            return method(self, *given, **named)
        self._check_modes()
        with _disable_current_modes():
            return method(self, *given, **named)

    # What `torch.compiler.disable` does, without its import of Dynamo, which takes seconds.
    skip = _frames._FrameAction.SKIP
    code = cast(Any, hidden).__code__
    _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(skip, skip))
    hidden._torchdynamo_disable = True  # type: ignore[attr-defined]
    return cast(_Method, hidden)
