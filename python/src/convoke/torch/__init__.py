"""Importing this registers ``convoke`` as a backend of ``torch.distributed``, for CPU tensors."""

import torch.distributed as dist

from ._collectives import ProcessGroupConvoke
from ._group import NAME

__all__: list[str] = []

dist.Backend.register_backend(NAME, ProcessGroupConvoke, extended_api=True, devices=["cpu"])
