"""Data-parallel training with five lines changed.  lockstep run --nproc-per-node 2 FILE"""

import lockstep
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
points = torch.randn(2048, 20)
dataset = TensorDataset(points, points[:, :4].argmax(1))
sampler = DistributedSampler(dataset)
loader = lockstep.Loader(dataset, batch_size=32, sampler=sampler)

model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 4))
loss_fn = nn.CrossEntropyLoss()
optimizer = lockstep.optim.AdamW(model.parameters(), lr=1e-2)
step = lockstep.TrainStep(model, optimizer, loss_fn, replay=True)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for inputs, targets in loader:
        loss = step(inputs, targets)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {loss.item():.6f}")
dist.destroy_process_group()
