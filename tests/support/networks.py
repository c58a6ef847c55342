"""A small model and its batches, and what one process of plain PyTorch makes of them."""

import torch
import torch.nn.functional as F
from support.forked import noise
from torch import nn


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 7), nn.Tanh(), nn.Linear(7, 3))


def batch(seed, size=8):
    return noise(seed, size, 5), noise(seed, size, 3).argmax(1)


def train_plainly(model, optimizer, batches, after_step=lambda: None):
    for inputs, targets in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        after_step()
    return model


def assert_same_weights(model, reference, tolerance=1e-5):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=tolerance, atol=tolerance)
