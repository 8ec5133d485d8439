"""``convoke`` as a backend of ``torch.distributed``, in the role of Gloo.

Importing this registers it. PyTorch 2.14 and later do that themselves, through the wheel's entry point.
"""

import torch

if torch.__version__ >= "2.16.0.dev0":
    from ._backend import register as _register
    from ._backend import replace_gloo as _replace_gloo
else:
    from ._adapter import register as _register
    from ._adapter import replace_gloo as _replace_gloo  # noqa: F401 (`convoke run --gloo` calls it)

__all__: list[str] = []

_register()
