"""Collective communication between processes, on NumPy arrays.

For PyTorch, ``import convoke.torch`` registers a backend of ``torch.distributed``.
"""

from ._communicator import Communicator
from ._library import Error
from ._numbers import Op
from ._rank import unique_id

__all__ = ["Communicator", "Error", "Op", "unique_id"]
