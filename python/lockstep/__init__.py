"""Distributed training for PyTorch. Importing this registers the torch.distributed back end "lockstep"."""

import _lockstep_build
import torch  # noqa: F401  (loads the libraries that the extension module needs)

_lockstep_build.require_same_torch()

from lockstep import _C, _backend, data, optim
from lockstep._backend import Group, StopSignal, init, pick_device, shared_zeros
from lockstep._C import CommError, Error, InputError, NonFiniteError
from lockstep._checkpoint import Checkpointer, load, save
from lockstep._ddp import DistributedDataParallel
from lockstep._loader import DistributedSampler, Loader
from lockstep._metrics import Journal, Meter, Metrics, evaluate
from lockstep._model import shard
from lockstep._replayer import Replayer
from lockstep._step import TrainStep

__all__ = [
    "Checkpointer",
    "CommError",
    "DistributedDataParallel",
    "DistributedSampler",
    "Error",
    "Group",
    "InputError",
    "Journal",
    "Loader",
    "Meter",
    "Metrics",
    "NonFiniteError",
    "Replayer",
    "StopSignal",
    "TrainStep",
    "data",
    "evaluate",
    "init",
    "load",
    "optim",
    "pick_device",
    "save",
    "shard",
    "shared_zeros",
]
__version__ = _C.version

_backend.register()
