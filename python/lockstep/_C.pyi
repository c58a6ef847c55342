from collections.abc import Sequence
from datetime import timedelta

import torch
from torch._C._distributed_c10d import Backend, Store

version: str

def create_backend(
    store: Store, rank: int, size: int, timeout: timedelta, global_ranks: Sequence[int]
) -> Backend: ...
def shared_zeros(backend: Backend, sizes: Sequence[int], dtype: torch.dtype) -> torch.Tensor: ...
