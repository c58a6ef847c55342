"""Distributed training for PyTorch. Importing this registers the torch.distributed back end "lockstep"."""

import torch  # noqa: F401  (loads the libraries that the extension module needs)

from lockstep import _C, _backend
from lockstep._backend import shared_zeros

__all__ = ["shared_zeros"]
__version__ = _C.version

_backend.register()
