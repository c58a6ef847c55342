"""Distributed training for PyTorch. Importing this registers the torch.distributed back end "lockstep"."""

import torch  # noqa: F401  (loads the libraries that the extension module needs)

from lockstep import _C, _backend, optim
from lockstep._backend import shared_zeros
from lockstep._C import CommError, Error, InputError, NonFiniteError
from lockstep._step import TrainStep

__all__ = ["CommError", "Error", "InputError", "NonFiniteError", "TrainStep", "optim", "shared_zeros"]
__version__ = _C.version

_backend.register()
