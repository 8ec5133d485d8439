"""Collective communication between processes, on NumPy arrays.

For PyTorch, ``import convoke.torch`` registers a backend of ``torch.distributed``.
"""

from typing import TYPE_CHECKING

from ._library import Error
from ._numbers import Op
from ._rank import unique_id

__all__ = ["Communicator", "Error", "Op", "unique_id"]

if TYPE_CHECKING:
    from ._communicator import Communicator
else:

    def __getattr__(name):
        """Puts off NumPy, and the threads that it starts, which the ``convoke`` command must not have."""
        if name != "Communicator":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._communicator import Communicator

        return Communicator
