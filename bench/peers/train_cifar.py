"""The PyTorch twin of `lockstep train resnet18` on CIFAR-10, as image folders."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds train/ and test/")
    parser.add_argument("--pretrained", help="a safetensors file, whose head is left out")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    work = WORKLOADS["resnet18"]
    torch.manual_seed(args.seed)
    model = work.model().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if args.pretrained:
        body = {name: value for name, value in load_file(args.pretrained).items() if "fc." not in name}
        model.load_state_dict({**body, **model.fc.state_dict(prefix="fc.")})
    optimizer = work.optimizer(model.parameters(), fused=True, **work.options)
    plain = [transforms.ToTensor(), transforms.Normalize(work.mean, work.std)]
    augmented = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), *plain]
    train = DataLoader(ImageFolder(args.data / "train", transforms.Compose(augmented)), work.batch, True)
    valid = ImageFolder(args.data / "test", transforms.Compose(plain))

    for epoch in range(1, args.epochs + 1):
        model.train()
        for inputs, targets in train:
            optimizer.zero_grad()
            work.loss(model(inputs), targets).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            correct = sum(int((model(x).argmax(1) == y).sum()) for x, y in DataLoader(valid, 256))
        print(json.dumps({"epoch": epoch, "valid_accuracy": correct / len(valid)}), flush=True)


if __name__ == "__main__":
    main()
